"""Row and column reductions of the same data in one pass, as in a norm's backward.

Blocks stride over the rows. A thread keeps its columns' states in registers all the while, and a second launch
adds up the blocks.
"""

from collections.abc import Iterator
from dataclasses import replace

from fx_fuser.ir.index import Symbol
from fx_fuser.plan.part import Part, extent
from fx_fuser.plan.scalars import Accumulate, Scalar, reachable, within_pass
from fx_fuser.schedule.normalization import row_teams
from fx_fuser.schedule.problem import Problem
from fx_fuser.schedule.schedule import Schedule, Tiling

_REGISTER_FILE = 1 << 16
_SPARE_REGISTERS = 28  # for addresses, row statistics and the values in flight
_MIN_STEPS = 2  # rows for each thread: with fewer, the partial sums outweigh the data


def propose(problem: Problem) -> Iterator[Schedule]:
    part = problem.part
    inner, outer = sorted(part.reduced, key=lambda over: problem.order[-1] not in over)
    length = problem.facts.ceiling(extent(inner))
    if length is None or not _columns_come_last(part, inner, outer):
        return
    cols = problem.vectorized(problem.among(inner))
    rows = problem.size(outer, 1 << 14)
    carried = sum(len(s.reducer.state) * max(1, s.dtype.itemsize // 4) for s in part.reductions if s.over == outer)
    # Besides the column states, a thread holds its share of the row twice over: as loaded, and unpacked.
    per_vector = cols.vector * carried + cols.vector * problem.loaded_bytes * 3 // 4
    for threads, unroll in row_teams(length // cols.vector, 2, max(1, 160 // per_vector))[:3]:
        registers = _SPARE_REGISTERS + unroll * per_vector
        for block in (256, 512, 128):
            down = max(1, block // threads)
            occupancy = min(_REGISTER_FILE // (registers * down * threads), 1024 // (down * threads))
            scratch = down * threads * unroll * cols.vector * carried * 4
            if not occupancy and registers * down * threads > 1.2 * _REGISTER_FILE:
                continue
            if down > 1 and scratch * max(1, occupancy) > problem.target.shared_bytes * 3 // 4:
                continue
            blocks = max(1, min(problem.target.processors * max(1, occupancy), rows // (down * _MIN_STEPS)))
            tilings = (
                Tiling(problem.among(outer), threads=down, blocks=blocks, steps=None),
                replace(cols, threads=threads, unroll=unroll, blocks=1),
            )
            schedule = Schedule("inner_outer", tilings, prefetch=True, occupancy=max(1, occupancy))
            yield schedule
            yield replace(schedule, recompute=True)
            fewer = max(
                1, _REGISTER_FILE // ((registers + unroll * cols.vector * problem.loaded_bytes // 4) * down * threads)
            )
            fewer = min(fewer, schedule.occupancy)
            tilings = (replace(tilings[0], blocks=min(blocks, problem.target.processors * fewer)), tilings[1])
            yield Schedule("inner_outer", tilings, double_buffer=True, occupancy=fewer)
            yield Schedule("inner_outer", tilings, double_buffer=True, recompute=True, occupancy=fewer)


def _columns_come_last(part: Part, inner: frozenset[Symbol], outer: frozenset[Symbol]) -> bool:
    """A column's result is known only at the end, so nothing in the loop may need it, nor it a row's."""

    def states(scalars: list[Scalar]) -> set[frozenset[Symbol]]:
        return {scalar.over for scalar in scalars if isinstance(scalar, Accumulate)}

    in_loop = [*(s for s in part.stores if s.axes & outer), *(t for s in part.reductions for t in s.operands)]
    at_end = [store for store in part.stores if not store.axes & outer]
    return outer not in states(reachable(in_loop)) and inner not in states(within_pass(at_end))
