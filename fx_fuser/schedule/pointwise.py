"""Parts with no reduction. This scheduler never declines."""

from collections.abc import Iterator
from dataclasses import replace

from fx_fuser.plan.part import extent
from fx_fuser.schedule.problem import Problem
from fx_fuser.schedule.schedule import Schedule, Tiling, power_of_two_at_least, power_of_two_at_most

THREADS = 256
_BYTES_IN_FLIGHT = 32  # for each thread: twice what hides the latency at full occupancy
_LONG_ROW = 256


def propose(problem: Problem) -> Iterator[Schedule]:
    inner = _inner_tiling(problem)
    outer = problem.apart_from(inner.axes)
    vectors = problem.facts.hint(extent(problem.order)) // inner.vector
    wanted = power_of_two_at_most(min(4, _BYTES_IN_FLIGHT // (problem.loaded_bytes * inner.vector)))
    fills_card = vectors >= 2 * wanted * problem.target.resident_threads
    for unroll in dict.fromkeys((wanted if fills_card else 1, 1, 2, 4)):
        for threads in (THREADS, 128, 512):
            across = threads
            if outer:
                across = min(threads, power_of_two_at_least(-(-problem.facts.hint(inner.vectors) // unroll)))
            rows = (Tiling(outer, threads=threads // across),) if outer else ()
            yield Schedule("pointwise", (*rows, replace(inner, threads=across, unroll=unroll)))


def _inner_tiling(problem: Problem) -> Tiling:
    """All axes as one, unless its vectors would straddle rows that are long enough to be aligned one by one."""
    order = problem.order
    flat = problem.vectorized(order, peel=True)
    if len(order) > 1 and problem.facts.hint(extent(order[-1:])) >= _LONG_ROW:
        rows = problem.vectorized(order[-1:], peel=True)
        if rows.vector > flat.vector or (rows.vector == flat.vector and rows.peel is not None):
            return rows
    return flat
