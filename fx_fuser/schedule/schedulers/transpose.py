"""Pointwise parts whose large operands run along different axes.

Each thread takes a small square and turns it in its registers: it reads vectors along one axis and writes them
along the other. A warp's squares form a patch whose rows fill whole memory sectors both ways, so no shared memory
and no barrier is needed.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from fx_fuser.ir.index import Symbol
from fx_fuser.ir.loop.part import extent
from fx_fuser.ir.loop.scalars import Store
from fx_fuser.schedule.problem import Problem
from fx_fuser.schedule.schedule import Schedule, Tiling, power_of_two_at_least
from fx_fuser.target import VECTOR_BYTES

_SHORTEST_SIDE = 8
_BLOCK_BYTES = 12 << 10  # the least that a block moves
_MAX_SQUARE_BYTES = 256  # of loads, for one thread
_MAX_SQUARE_SCALARS = 2048


class _Shapes(NamedTuple):
    """The choices for a block, each with the best first."""

    narrowings: tuple[int, ...]  # by how much the vectors down the square are shortened
    sizes: tuple[int, ...]  # in threads
    widths: tuple[int, ...]  # the threads across it


def propose(problem: Problem) -> Iterator[Schedule]:
    """Schedules for a nest with no levels whose large accesses have two different innermost axes."""
    if problem.nest.levels:
        return
    by_role = sorted(problem.major, key=lambda access: not isinstance(access, Store))
    sides = [axis for axis in dict.fromkeys(map(problem.innermost, by_role)) if axis]
    if len(sides) < 2 or problem.part.scatters:
        return
    across, down = sides[:2]
    crossed = any(problem.innermost(access) is down and across in access.axes for access in problem.major)
    if not crossed or min(problem.facts.hint(extent([axis])) for axis in (across, down)) < _SHORTEST_SIDE:
        return

    widest, cols = _side(problem, down), _side(problem, across)
    while widest.vector > 1 and not _fits(problem, widest.vector * cols.vector):
        widest = replace(widest, vector=widest.vector // 2)
    batch = Tiling(problem.apart_from((down, across)))
    moved = sum(access.dtype.itemsize for access in problem.major)
    narrowings, sizes, widths = _shapes(problem, down, cols)
    for narrower, threads, width in product(narrowings, (problem.block_threads or sizes[0], sizes[1]), widths):
        elements = max(min(2, widest.vector), widest.vector // narrower) * (2 if threads < 256 and narrower > 2 else 1)
        unroll = power_of_two_at_least(-(-_BLOCK_BYTES // (threads * elements * cols.vector * moved)))
        rows = replace(widest, vector=min(elements, widest.vector), unroll=min(8, unroll))
        wide = min(width, power_of_two_at_least(problem.facts.hint(cols.vectors)))
        tall = min(threads // wide, power_of_two_at_least(-(-problem.facts.hint(rows.vectors) // rows.unroll)))
        tilings = (replace(batch, threads=threads // (wide * tall)), replace(rows, threads=tall))
        yield Schedule("transpose", (*tilings, replace(cols, threads=wide)))


def _shapes(problem: Problem, down: Symbol, cols: Tiling) -> _Shapes:
    """The block shapes worth trying, which depend on the direction and the width of the stores."""
    if cols.vector <= 2:  # a row's runs are short, and wider blocks keep them whole
        return _Shapes((1, 2), (512, 256), (64, 32))
    stores = [access for access in problem.major if isinstance(access, Store)]
    if any(problem.innermost(store) is down for store in stores):  # a warp must fill the sectors that it writes
        return _Shapes((2, 1), (256, 128), (8, 16))
    if all(cols.vector * store.dtype.itemsize < VECTOR_BYTES for store in stores):  # 16 threads make a cache line
        return _Shapes((2, 4, 1), (256, 128), (16, 8))
    # Short vectors keep the registers few. Neighbouring warps find the rest of each sector in L1.
    return _Shapes((4, 2, 1), (256, 128), (8, 16))


def _side(problem: Problem, axis: Symbol) -> Tiling:
    """One side of the square, with the vectors of the operands that run along it."""
    return problem.vectorized([axis], along=[access for access in problem.major if problem.innermost(access) is axis])


def _fits(problem: Problem, points: int) -> bool:
    """Whether a square of this many points fits in one thread's registers, and its code stays short."""
    small = points * problem.loaded_bytes <= _MAX_SQUARE_BYTES
    return small and points * len(problem.part.scalars) <= _MAX_SQUARE_SCALARS
