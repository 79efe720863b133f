"""Sorts and top-k. A team of threads holds a row in its registers, and merges it in its block's shared memory."""

from collections.abc import Iterator
from dataclasses import replace

from fx_fuser.ir.loop.nest import Sorting
from fx_fuser.ir.loop.part import address_axes, extent
from fx_fuser.ir.loop.scalars import Load
from fx_fuser.ir.reducers import MAX_SORTED
from fx_fuser.schedule.problem import Problem
from fx_fuser.schedule.schedule import Algorithm, Schedule, Tiling, power_of_two_at_least
from fx_fuser.target import WARP

_BLOCK = 128
_LARGEST_TEAM = 512  # which leaves each thread 128 registers
_STREAMED_ELEMENTS = 2048  # in one step along a row that may not fit a block
_NEIGHBOURS = 8  # rows side by side, where the row does not run along memory: a sector of float32


def propose(problem: Problem) -> Iterator[Schedule]:
    if not isinstance(level := problem.nest.rows, Sorting):
        return
    row, kept = problem.among(level.axes), problem.apart_from(level.axes | level.ranks.axes)
    length = problem.facts.ceiling(extent(row))
    steps: int | None = 1
    algorithm = Algorithm.LEAST_ARITHMETIC
    if length is None or length > MAX_SORTED:
        length, steps, algorithm = _STREAMED_ELEMENTS, None, Algorithm.FEWEST_PASSES
    loads = [x for x in problem.major if isinstance(x, Load) and row[-1] in address_axes(x)]
    is_across = bool(loads) and problem.innermost(loads[0]) in kept
    widest = problem.vectorized(row, along=loads) if loads and not is_across else Tiling(row)
    # Merging costs more than sorting in registers, so many rows want few threads each. A few rows want the least wait.
    crowded = problem.may_reach(kept, problem.target.resident_threads // length)
    shares = (8, 16, 4, 2) if crowded else (4, 2, 8, 16)
    is_light = not is_across and all(operand.dtype.itemsize <= 4 for operand in level.sort.operands)
    if is_light and problem.may_reach(kept, 4 * problem.target.resident_threads // length):
        shares = (16, 8, 4, 2)
    for threads in dict.fromkeys(min(_LARGEST_TEAM, power_of_two_at_least(-(-length // share))) for share in shares):
        share = -(-length // threads)
        vector = min(widest.vector, power_of_two_at_least(share))
        along = replace(widest, vector=vector, threads=threads, unroll=-(-share // vector), blocks=1, steps=steps)
        rows = max(1, (_BLOCK if crowded else WARP) // threads)
        if is_across and threads * _NEIGHBOURS <= _LARGEST_TEAM and share <= 8:
            yield Schedule("sort", (along, Tiling(kept, threads=max(rows, _NEIGHBOURS))), algorithm=algorithm)
        yield Schedule("sort", (Tiling(kept, threads=rows), along), algorithm=algorithm)
