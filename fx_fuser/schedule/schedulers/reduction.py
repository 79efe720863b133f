"""Reductions over any axes, looped, and split among blocks where there are few results. It never declines.

A part that walks its rows more than once reads them again each time, and cannot be split.
"""

from collections.abc import Iterator
from dataclasses import replace

from fx_fuser.ir.index import Symbol
from fx_fuser.ir.loop.nest import Nest, Reducing
from fx_fuser.ir.loop.part import Part, extent
from fx_fuser.ir.reducers import WELFORD
from fx_fuser.plan.access import traffic
from fx_fuser.schedule.problem import Problem
from fx_fuser.schedule.resources import state_bytes
from fx_fuser.schedule.schedule import (
    Schedule,
    Tiling,
    power_of_two_at_least,
    power_of_two_at_most,
    team_width,
    whole_rows,
)
from fx_fuser.target import VECTOR_BYTES, WARP

_THREADS_PER_SM = 1024  # leaves each thread 64 registers
_BYTES_IN_FLIGHT = 64  # for each of those threads
_LAUNCH_STEPS = 4  # a second launch costs about as much as this many trips to memory
_LATENCY_BOUND_BYTES = 10 << 20
_BANDS = 96  # enough to occupy the SMs
_STATE_REGISTERS = 48  # of a thread, for the states of merged reductions
_COLUMN_REGISTERS = 28  # of a thread, for its columns' states and invariants
_SHORT_RUN_BYTES = 64
_SMALL_BYTES = 1 << 20  # the time for less than this is latency, however it is read


def propose(problem: Problem) -> Iterator[Schedule]:
    """Schedules for a nest with one reducing level, the last of which fits any GPU."""
    if not _has_one_reduction(problem.nest) or problem.part.prologue:
        return
    reduced = problem.nest.row_axes
    if problem.nest.passes == 1 and short_inner_run(problem):
        reduced -= {problem.order[-1]}  # kept at first, so that vectors can span it, and left to the second launch
    lay_out = _along_rows if problem.order[-1] in reduced else _down_columns
    for threads, depth, crowd in ((256, 1, 1), (512, 1, 1), (256, 2, 1), (256, 1, 2), (1024, 1, 1)):
        capacity = problem.target.sm_count * _THREADS_PER_SM * crowd
        tilings = lay_out(problem, reduced, threads, depth * _BYTES_IN_FLIGHT // crowd, capacity)
        schedule = Schedule("reduction", tilings)
        schedule = replace(schedule, occupancy=_THREADS_PER_SM // schedule.threads)
        if clustered := _in_cluster(problem, schedule, reduced):
            yield clustered
        yield schedule
    # The last resort needs no shared memory, however many states there are: a thread for each result.
    whole = Tiling(problem.among(problem.nest.row_axes), blocks=1, steps=None)
    yield Schedule("reduction", (whole, Tiling(problem.apart_from(whole.axes), threads=WARP)))


def _has_one_reduction(nest: Nest) -> bool:
    return isinstance(nest.rows, Reducing) and nest.levels == [nest.rows]


def is_crowded(problem: Problem) -> bool:
    """Whether the states would not fit in a thread's registers. Down columns, each element has its own."""
    part = problem.part
    elements = 1 if problem.order[-1] in problem.nest.row_axes else VECTOR_BYTES // problem.major[0].dtype.itemsize
    return len(part.reductions) > 1 and _state_words(part) * elements > _STATE_REGISTERS


def _state_words(part: Part) -> int:
    return sum(-(-state_bytes(state) // 4) for state in part.reductions)


def _in_cluster(problem: Problem, schedule: Schedule, reduced: frozenset[Symbol]) -> Schedule | None:
    """The schedule with a row's blocks in one cluster, which saves the second launch, or None if they are many.

    It is also None down long columns, where each element would fetch its own states from every peer: 89 us against 52
    on an H200.
    """
    split = next(tiling for tiling in schedule.tilings if tiling.within(reduced))
    blocks = split.blocks or 1
    if reduced != problem.nest.row_axes or not 1 < blocks <= problem.target.max_cluster:
        return None
    if problem.order[-1] not in reduced and traffic(problem.major[0], problem.facts) > _LATENCY_BOUND_BYTES:
        return None
    even = replace(split, blocks=power_of_two_at_most(blocks), steps=None)
    return replace(schedule, tilings=tuple(even if t is split else t for t in schedule.tilings), cluster=True)


def short_inner_run(problem: Problem) -> bool:
    """Whether a row lies in short, distant runs, as the channels of one group do in a channels-last image."""
    reduced, (*outer, inner) = problem.nest.row_axes, problem.order
    short = problem.facts.hint(extent([inner])) * problem.major[0].dtype.itemsize < _SHORT_RUN_BYTES
    large = traffic(problem.major[0], problem.facts) > _SMALL_BYTES
    return short and large and inner in reduced and len(reduced) > 1 and outer[-1] not in reduced


def _along_rows(
    problem: Problem, reduced: frozenset[Symbol], threads: int, in_flight: int, capacity: int
) -> tuple[Tiling, ...]:
    """The tilings for reduced axes that run along memory, as in `sum(-1)`: neighbouring threads share a result."""
    kept = problem.apart_from(reduced)
    cols = problem.vectorized(problem.among(reduced), peel=True)
    rows = problem.size(kept, capacity // WARP)
    vectors = max(1, problem.size(reduced, capacity * 64) // cols.vector)
    unroll = _unroll(problem, cols, in_flight)
    # Enough threads for a row that each has a few steps of work, or more if the rows alone leave the GPU idle.
    idle = min(capacity // rows, max(WARP, vectors // 2))
    wanted = max(min(threads, vectors // (4 * unroll)), min(WARP, vectors // unroll), idle)
    # One large block for a row beats several small ones that have to meet, as long as it leaves few SMs idle.
    largest = 1024 if rows >= problem.target.sm_count * 3 // 4 or vectors <= 1024 * unroll * 2 else threads
    team = min(largest, power_of_two_at_most(wanted), power_of_two_at_least(vectors))
    cols = _spread(problem, replace(cols, threads=team, unroll=unroll), vectors, capacity // (rows * team))
    return Tiling(kept, threads=max(1, min(threads // team, power_of_two_at_least(rows)), WARP // team)), cols


def _down_columns(
    problem: Problem, reduced: frozenset[Symbol], threads: int, in_flight: int, capacity: int
) -> tuple[Tiling, ...]:
    """The tilings for reduced axes that run across memory, as in `sum(0)`: neighbouring threads have their own."""
    cols = _within_registers(problem, reduced, problem.vectorized(problem.apart_from(reduced)))
    width, height = problem.size(cols.axes, capacity * cols.vector), problem.size(reduced, capacity)
    # A large problem is split among blocks that read long runs. A small one is bound by latency, not bandwidth:
    # narrow bands put it on more SMs, with no second launch.
    small = width * height * problem.loaded_bytes <= _LATENCY_BOUND_BYTES
    if small:
        narrowest = max(1, 4 // problem.major[0].dtype.itemsize)
        cols = replace(cols, vector=min(cols.vector, max(narrowest, power_of_two_at_most(width // (8 * _BANDS)))))
    width = max(1, width // cols.vector)
    unroll = _unroll(problem, cols, in_flight * (1 + small), most=16 if problem.loaded_bytes * cols.vector < 4 else 8)
    across, threads = (team_width(width, 8), max(threads, 512)) if small else (team_width(width, WARP), threads)
    down = min(threads // across, power_of_two_at_most(capacity // width), power_of_two_at_least(height))
    across = max(across, min(128 // down, power_of_two_at_least(width)), WARP // down)
    if not small and cols.vectors == width and (shape := whole_rows(width, threads)) and height >= capacity // width:
        down, across = shape
    bands, sm_count = -(-width // across), problem.target.sm_count
    room = max(1, capacity // sm_count // (across * down)) * sm_count // bands
    rows = Tiling(problem.among(reduced), threads=down, unroll=unroll)
    return _spread(problem, rows, height, room), replace(cols, threads=across)


def _within_registers(problem: Problem, reduced: frozenset[Symbol], cols: Tiling) -> Tiling:
    """The tiling with vectors short enough for two in flight, and for each column's states and invariants to fit."""
    gaps = sum(state.reducer is WELFORD for state in problem.part.reductions)  # from the mean, during each update
    held = _state_words(problem.part) + gaps + problem.invariants(reduced)
    longest = min(_COLUMN_REGISTERS // held, _BYTES_IN_FLIGHT // (2 * problem.loaded_bytes))
    return replace(cols, vector=min(cols.vector, max(2, power_of_two_at_most(longest))))


def _unroll(problem: Problem, vectorized: Tiling, in_flight: int, most: int = 8) -> int:
    """How many vectors a thread loads at once to have `in_flight` bytes under way: 4 of 16 bytes for 64."""
    return power_of_two_at_most(min(most, in_flight // (problem.loaded_bytes * vectorized.vector)))


def _spread(problem: Problem, tiling: Tiling, vectors: int, room: int) -> Tiling:
    """The reduced tiling as a loop, in as many blocks as there is room for if that pays for finishing them."""
    tiling = replace(tiling, unroll=min(tiling.unroll, -(-vectors // tiling.threads)))
    steps = -(-vectors // tiling.tile)
    blocks = max(1, min(room, steps)) if problem.nest.passes == 1 else 1
    if steps - steps // blocks <= _LAUNCH_STEPS:
        blocks = 1
    single_step = isinstance(tiling.vectors, int) and tiling.vectors <= blocks * tiling.tile
    return replace(tiling, blocks=blocks, steps=1 if single_step else None)
