"""Cumulative sums and products. A team of threads walks a row and carries the total from one tile to the next."""

from collections.abc import Iterator

from fx_fuser.ir.loop.nest import Scanning
from fx_fuser.schedule.problem import Problem
from fx_fuser.schedule.schedule import Schedule, Tiling, power_of_two_at_least, power_of_two_at_most
from fx_fuser.target import WARP

_BLOCK = 256


def propose(problem: Problem) -> Iterator[Schedule]:
    """The one schedule for a scan. Its team grows as the rows get fewer, since a row cannot leave its block."""
    if not isinstance(level := problem.nest.rows, Scanning):
        return
    axis = level.axis
    kept = problem.apart_from([axis])
    capacity = problem.target.resident_threads // 2
    rows, length = problem.size(kept, capacity), problem.size([axis], 1 << 12)
    idle = power_of_two_at_most(capacity // rows)
    if axis is problem.order[-1]:
        team = min(1024, max(WARP, idle), power_of_two_at_least(length))
        along = Tiling((axis,), threads=team, unroll=min(4, -(-length // team)), blocks=1, steps=None)
        yield Schedule("scan", (Tiling(kept, threads=max(1, _BLOCK // team)), along))
    else:
        team = min(WARP, idle, power_of_two_at_least(length))
        along = Tiling((axis,), threads=team, unroll=min(8, -(-length // team)), blocks=1, steps=None)
        yield Schedule("scan", (along, Tiling(kept, threads=max(WARP, _BLOCK // team))))
