"""Reduce, then use the result on the same data. A row is read once, and stays in a warp, a block or a cluster."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from math import log2, prod

from fx_fuser.ir.index import Symbol
from fx_fuser.ir.loop.nest import Reducing, Refusal
from fx_fuser.ir.loop.part import extent
from fx_fuser.ir.loop.scalars import Load
from fx_fuser.schedule.problem import Problem
from fx_fuser.schedule.reuse import reused_values
from fx_fuser.schedule.schedule import Algorithm, Schedule, Tiling, power_of_two_at_least, team_width
from fx_fuser.target import ASYNC_BYTES, WARP

_ROOMY_THREADS = 768  # on an SM, which leaves each 80 registers
_BLOCK = 128  # the least threads in a block
_LARGE_BLOCK = 384  # a larger one can be left alone on an SM, with nothing to hide its barriers
_LEAST_TEAM = 4  # on an H200 one thread takes four times as long over a row of seven vectors as four threads do
_BYTES_IN_FLIGHT = 64  # for each thread
_MAX_REGISTER_BYTES = 160  # of a row, in one thread
_MAX_REGISTER_ROW = 48 << 10
_STAGED_BYTES = 72 << 10  # of a row that one block takes alone: three such share an SM and hide each other's waits
_SHARE_BYTES = 42 << 10  # of a row, for 256 threads. Five such blocks are 5% quicker on an H200 than three larger ones.
_HEAVY_BYTES = 8  # moved for each point, from which whole lines matter more than the shuffles of a wider team
_TALL_UNROLL = 32  # of a column with no vectors
_LIVE_VALUES = 64  # the most computed values that a thread keeps from one pass to the next


def propose(problem: Problem) -> Iterator[Schedule | Refusal]:
    """Schedules for a nest that walks its rows more than once: with the row in registers, and then in shared memory."""
    nest = problem.nest
    if not isinstance(nest.rows, Reducing) or nest.columns or (nest.passes == 1 and not nest.groups):
        return
    row, group = nest.rows.axes, nest.groups.axes if nest.groups else None
    if nest.passes == 1:
        yield Refusal("rows and the groups within them share a kernel only where the row is used again")
    elif (length := problem.facts.ceiling(extent(row))) is None:
        yield Refusal("the row's length has no bound, so it cannot be kept on chip")
    elif problem.order[-1] in (group or row):
        yield from map(_with_algorithm, _along_memory(problem, row, group, length))
        yield Refusal("the row is too long to be kept on chip")
    elif group:
        yield Refusal("the groups within a row do not run along memory")
    else:
        yield from map(_with_algorithm, _columns_in_registers(problem, row, length))


def _with_algorithm(schedule: Schedule) -> Schedule:
    """The schedule with the cheapest arithmetic, if its row is in one block's registers, where a pass costs little."""
    in_registers = not schedule.cluster and not any(tiling.loops for tiling in schedule.tilings)
    return replace(schedule, algorithm=Algorithm.LEAST_ARITHMETIC) if in_registers else schedule


def _along_memory(
    problem: Problem, row: frozenset[Symbol], group: frozenset[Symbol] | None, length: int
) -> Iterator[Schedule]:
    """Schedules for rows that run along memory, so that a thread's vectors lie within one row."""
    cols = problem.vectorized(problem.among(group or row), peel=not group)
    if length * problem.loaded_bytes <= _MAX_REGISTER_ROW:
        yield from _rows_in_registers(problem, row, cols, max(1, length // cols.vector))
    if not group and cols.vector * problem.major[0].dtype.itemsize >= ASYNC_BYTES and length >= 2048:
        yield from _rows_in_shared_memory(problem, problem.apart_from(row), cols, length // cols.vector)


def row_teams(
    vectors: int, wanted_unroll: float, max_unroll: int, large: int = 1024, narrow: float = 0.25
) -> list[tuple[int, int]]:
    """The pairs of threads and unroll that cover a row, best first: few idle threads, the wanted unroll, no barrier.

    A row of 512 vectors is covered by 128 threads x 4 unrolled, by 256 x 2, and so on. `narrow` is what a
    team of four counts for, whose accesses take half a line each.
    """

    def badness(choice: tuple[int, int]) -> float:
        threads, unroll = choice
        idle = threads * unroll / vectors - 1
        scattered = 0 if threads >= min(8, vectors) else narrow if threads == 4 else 1
        bulk = 0.7 * (threads > WARP) + 0.5 * (threads > large) + (threads > 512)
        return 6 * idle + abs(log2(unroll / wanted_unroll)) + bulk + 2 * scattered

    counts = (1, 2, 4, 8, 16, *range(WARP, 1024 + 1, WARP))
    fewest = {-(-vectors // threads): threads for threads in reversed(counts)}
    return sorted(((threads, unroll) for unroll, threads in fewest.items() if unroll <= max_unroll), key=badness)


def _rows_in_registers(problem: Problem, row: frozenset[Symbol], cols: Tiling, vectors: int) -> Iterator[Schedule]:
    """Schedules in which one block, or a part of one, holds a whole row in its registers."""
    kept, across_groups = problem.apart_from(row), problem.among(row.difference(cols.axes))
    vector_bytes = max(4, problem.loaded_bytes * cols.vector)
    # With few rows the time is one row's latency, which more threads shorten.
    crowded = problem.may_reach(
        kept, _BYTES_IN_FLIGHT * problem.target.resident_threads // (4 * vectors * vector_bytes)
    )
    kept_values = max(1, sum(map(len, reused_values(problem.nest).values())) - 1)
    all_bytes = cols.vector * sum(load.dtype.itemsize for load in problem.part.find(Load) if cols.axes[-1] in load.axes)
    held_bytes = max(vector_bytes * kept_values, all_bytes / 2)
    wanted = min(8, max(1, _BYTES_IN_FLIGHT / held_bytes)) if crowded else 1
    most = max(1, min(16, _MAX_REGISTER_BYTES // vector_bytes))
    for along in islice(_row_tilings(problem, across_groups, cols, wanted, most), 4):
        threads, unroll = prod(tiling.threads for tiling in along), prod(tiling.unroll for tiling in along)
        rows = _rows_of_block(kept, threads, is_light=crowded and unroll * vector_bytes < 32)
        tight = rows.unroll * unroll * cols.vector * kept_values > _LIVE_VALUES
        occupancy = _occupancy(rows.threads * threads, rows.unroll * unroll)
        yield Schedule("normalization", (rows, *along), recompute=tight, occupancy=occupancy)
        yield Schedule("normalization", (rows, *along), recompute=not tight)


def _rows_of_block(kept: tuple[Symbol, ...], team: int, is_light: bool) -> Tiling:
    """The rows that a block takes: twice as many if a thread loads little of each, for blocks start only so fast.

    Part of a warp then takes two rows itself, which keeps more loads in flight than a larger block does.
    """
    if is_light and team < WARP:
        return Tiling(kept, threads=_BLOCK // team, unroll=2)
    return Tiling(kept, threads=max(1, _BLOCK * (1 + is_light) // team))


def _occupancy(threads: int, unroll: int) -> int:
    """How many such blocks ptxas must leave registers for on an SM, or 0 to let it choose."""
    if _LARGE_BLOCK < threads <= 512:
        return 2  # which still leaves each thread 64 registers
    # Told that it has registers to spare, ptxas keeps a small tile's loads ahead of the reduction.
    return _ROOMY_THREADS // threads if unroll == 1 else 0


def _row_tilings(
    problem: Problem, across_groups: tuple[Symbol, ...], cols: Tiling, wanted_unroll: float, max_unroll: int
) -> Iterator[tuple[Tiling, ...]]:
    """Ways to cover a row in one step, best first. Where it has groups, each of them stays within a warp."""
    count, length = (problem.facts.ceiling(extent(axes)) for axes in (across_groups, cols.axes))
    if count is None or length is None:
        return
    is_heavy = not across_groups and sum(access.dtype.itemsize for access in problem.major) >= _HEAVY_BYTES
    vectors, narrow = max(1, length // cols.vector), 0.6 if is_heavy else 0.25
    for threads, unroll in row_teams(vectors, wanted_unroll, max_unroll, _LARGE_BLOCK, narrow):
        team = replace(cols, threads=threads, unroll=unroll, blocks=1)
        if not across_groups and threads >= min(_LEAST_TEAM, vectors):
            yield (team,)
        elif across_groups and threads <= WARP:
            whole = row_teams(count * threads, max(1, wanted_unroll / unroll), max_unroll // unroll)
            if best := next((choice for choice in whole if choice[0] >= threads), None):
                yield Tiling(across_groups, threads=best[0] // threads, unroll=best[1], blocks=1), team


def _rows_in_shared_memory(
    problem: Problem, kept: tuple[Symbol, ...], cols: Tiling, vectors: int
) -> Iterator[Schedule]:
    """Schedules for long rows, which are staged in the shared memory of a block or spread over a cluster."""
    target, vector_bytes = problem.target, problem.loaded_bytes * cols.vector
    row_bytes = vectors * vector_bytes
    needed = 1 if row_bytes <= _STAGED_BYTES else power_of_two_at_least(-(-row_bytes // _SHARE_BYTES))
    busy = power_of_two_at_least(min(target.sm_count // problem.size(kept, target.sm_count), vectors // 512))
    for more_blocks, more_threads in ((1, 1), (1, 2), (2, 1), (2, 0.5)):
        blocks = min(target.max_cluster, max(needed * more_blocks, busy))
        is_large = row_bytes > blocks * _SHARE_BYTES
        threads = int(more_threads * (512 if is_large else 256))
        unroll = 1 if blocks > 1 and (is_large or vector_bytes >= 32) else 2
        steps = -(-vectors // (blocks * threads * unroll))
        if steps * threads * unroll * vector_bytes <= target.shared_bytes - (8 << 10):
            tiling = replace(cols, threads=threads, unroll=unroll, blocks=blocks, steps=steps)
            yield Schedule("normalization", (Tiling(kept), tiling), cluster=blocks > 1, staged=steps > 1)


def _columns_in_registers(problem: Problem, reduced: frozenset[Symbol], height: int) -> Iterator[Schedule]:
    """Schedules for a reduction across memory, as in `softmax(0)`: a block holds a band of whole columns."""
    cols = problem.vectorized(problem.apart_from(reduced))
    max_unroll = max(1, min(8, _MAX_REGISTER_BYTES // (problem.loaded_bytes * cols.vector)))
    if cols.vector == 1 and height <= min(_TALL_UNROLL, _MAX_REGISTER_BYTES // problem.loaded_bytes):
        whole = Tiling(problem.among(reduced), unroll=height, blocks=1)  # then no thread has to meet another
        yield Schedule("normalization", (whole, replace(cols, threads=_BLOCK)))
    schedules = []
    for widest in (WARP, 16, 8):
        across = team_width(problem.facts.hint(cols.vectors), widest)
        down = max(
            power_of_two_at_least(-(-height // max_unroll)), min(_BLOCK // across, power_of_two_at_least(height))
        )
        if across * down <= 512:
            rows = Tiling(problem.among(reduced), threads=down, unroll=-(-height // down), blocks=1)
            tilings = rows, replace(cols, threads=max(across, WARP // down))
            schedules.append(Schedule("normalization", tilings, recompute=rows.unroll * cols.vector > _LIVE_VALUES))
    yield from sorted(schedules, key=lambda schedule: schedule.threads > 256)
