"""Cumulative sums and products. A team of threads walks a row and carries the total from one tile to the next."""

from collections.abc import Iterator
from dataclasses import replace

from fx_fuser.ir.loop.nest import Scanning
from fx_fuser.schedule.problem import Problem
from fx_fuser.schedule.schedule import Schedule, Tiling, power_of_two_at_least, power_of_two_at_most, team_width
from fx_fuser.target import WARP

_BLOCK = 256


def propose(problem: Problem) -> Iterator[Schedule]:
    """The one schedule for a scan. Its team grows as the rows get fewer, since a row cannot leave its block."""
    if not isinstance(level := problem.nest.rows, Scanning):
        return
    axis = level.axis
    kept = problem.apart_from([axis])
    capacity = problem.target.resident_threads // 2
    rows = problem.size(kept, capacity)
    idle = power_of_two_at_most(capacity // rows)
    if axis is problem.order[-1]:
        along = problem.vectorized([axis])
        vectors = max(1, problem.size([axis], 1 << 12) // along.vector)
        team = min(1024, team_width(vectors, max(WARP, idle)))
        along = replace(along, threads=team, unroll=min(4, -(-vectors // team)), blocks=1, steps=None)
        yield Schedule("scan", (Tiling(kept, threads=max(1, _BLOCK // team)), along))
    else:
        length = problem.size([axis], 1 << 12)
        team = min(WARP, idle, power_of_two_at_least(length))
        along = Tiling((axis,), threads=team, unroll=min(8, -(-length // team)), blocks=1, steps=None)
        yield Schedule("scan", (along, Tiling(kept, threads=max(WARP, _BLOCK // team))))
