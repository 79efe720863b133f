"""Large matmuls on sm_90, with the part that reads them as their epilogue. panels.py explains the words.

Fed by TMA, a persistent block keeps the tensor cores busy while it finishes the tile before. Fed by its own threads, a
small block takes one tile: that serves any alignment, and batches of matrices too small for tiles of 128 rows.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise, product

from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Symbol
from fx_fuser.ir.loop.nest import Refusal
from fx_fuser.ir.loop.part import extent
from fx_fuser.ir.loop.scalars import Buffer, Load
from fx_fuser.schedule.matmul_times import instructions, tiled_microseconds
from fx_fuser.schedule.panels import VECTOR, Tiled, result_loads, tiled_under
from fx_fuser.schedule.problem import Problem
from fx_fuser.schedule.schedule import STRIP_ROWS, Algorithm, Feed, Residence, Schedule, Tiling, power_of_two_at_most
from fx_fuser.schedule.validate import ScheduleError, validate
from fx_fuser.target import HOPPER, PANEL, WARP

FEEDS = tuple(Feed)

_POINTS = (128, 96, 64, 32)  # along a strip
_MOST_STAGES = 6
_REGISTERS = 176  # for a strip's operands and the slab that waits, of a consumer's 232
_BESIDE_SUMS = 64  # registers, while a tile of one multiplication is summed
_MOST_UNROLLED = 5120  # instructions in a strip's code, which has no loop. Several times that takes minutes to build.
_TALLEST_BAND = 32
_MANY_ROWS = 1 << 15  # past this, one schedule serves every count


def propose(problem: Problem) -> Iterator[Schedule | Refusal]:
    if problem.target.arch != HOPPER:
        yield Refusal("large matmuls are generated only for sm_90")
        return
    if isinstance(roles := _rows_and_columns(problem), Refusal):
        yield roles
        return
    rows, columns = roles
    problem.size(rows, _MANY_ROWS)
    answers = [
        _finished(problem, Schedule("tiles", tilings, feed=feed, labels=("batch", "group", "row", "col")))
        for feed, tilings in product(FEEDS, _tilings(problem, rows, columns))
    ]
    schedules = [answer for answer in answers if isinstance(answer, Schedule)]
    yield from sorted(schedules, key=lambda schedule: tiled_microseconds(problem, schedule))
    yield from (answer for answer in reversed(answers) if isinstance(answer, Refusal))


def _rows_and_columns(problem: Problem) -> tuple[tuple[Symbol, ...], tuple[Symbol, ...]] | Refusal:
    """The axes that run down a tile, and all those that move along the results' columns. Outermost come first."""
    part = problem.part
    places = [product.coordinates(load.index) for load, product in result_loads(part)]
    _, row, column = places[0]

    def moving(index: ix.Index) -> list[Symbol]:
        strides = {axis: ix.stride_of(index, axis) for axis in part.axes if axis in ix.symbols(index)}
        return sorted(strides, key=lambda axis: -problem.facts.hint(strides[axis] or 0))

    rows, columns = moving(row), moving(column)
    if not (rows and columns and set(rows).isdisjoint(columns) and all(part.covers(x) for x, _ in result_loads(part))):
        return Refusal("its reader does not take the result in whole tiles")
    if problem.order[-1] is not columns[-1] or not problem.stores_agree():
        return Refusal("its reader runs along memory where the result does not")
    rows = _alike(problem, rows)
    for outer, inner in reversed(list(pairwise(rows))):
        if ix.stride_of(row, outer) != (ix.stride_of(row, inner) or 0) * extent([inner]):
            return tuple(rows[rows.index(inner) :]), tuple(columns)
    return tuple(rows), tuple(columns)


def _alike(problem: Problem, axes: Sequence[Symbol]) -> list[Symbol]:
    """The last of the axes, and those just before it that take part in the same reductions."""
    kinds = [[axis in over for over in problem.part.reduced] for axis in axes]
    return list(axes[max((place + 1 for place, kind in enumerate(kinds) if kind != kinds[-1]), default=0) :])


def _tilings(problem: Problem, rows: tuple[Symbol, ...], columns: tuple[Symbol, ...]) -> Iterator[tuple[Tiling, ...]]:
    """The ways to lay a warp over a strip. Its lanes take a whole panel's width side by side where they can."""
    batch = Tiling(problem.apart_from((*rows, *columns)))
    longest = tuple(_alike(problem, columns))
    for along in dict.fromkeys((longest, longest[-1:])):
        vector = min(VECTOR, problem.vectorized(along).vector)
        most = WARP // 2 if any(along[-1] in over for over in problem.part.reduced) else WARP  # each costs shuffles
        for points in (x for x in _POINTS if x == _POINTS[-1] or x - 32 < problem.facts.hint(extent(along))):
            lanes = min(most, (PANEL if points % PANEL == 0 else PANEL // 2) // vector)
            col = Tiling(along, vector, lanes, points // (lanes * vector))
            row = Tiling(rows, threads=WARP // lanes, unroll=STRIP_ROWS * lanes // WARP)
            yield batch, Tiling(columns[: -len(along)]), row, col


def _finished(problem: Problem, schedule: Schedule) -> Schedule | Refusal:
    """The schedule with its ring and its algorithm, if it can run the part."""
    if isinstance(tiled := tiled_under(problem.part, schedule), Refusal):
        return tiled
    *_, row, col = schedule.tilings
    if row.unroll * col.unroll * col.vector * instructions(problem.part) > _MOST_UNROLLED:
        return Refusal("its reader has too much arithmetic to be unrolled over a strip")
    loaded = _loaded_registers(problem, schedule)
    spare = _REGISTERS - sum(loaded.values()) - _other_registers(problem, schedule, tiled)
    if spare < 0:
        return Refusal("the operands of its reader would not fit in registers beside the sums")
    if tiled.feed is Feed.TMA:
        room = problem.target.shared_bytes - tiled.strip_bytes
        stages = max((count for count in range(2, _MOST_STAGES + 1) if tiled.ring_bytes(count) <= room), default=2)
        schedule = replace(schedule, stages=stages, persistent_blocks=problem.target.sm_count, occupancy=1)
        ahead = _loaded_ahead(loaded, min(spare, _BESIDE_SUMS // len(tiled.multiplications) ** 2))
        schedule = replace(schedule, residences=tuple((x, Residence.NEXT_STRIP) for x in ahead), prefetch=True)
        schedule = replace(schedule, band=_band(problem, schedule))
    if problem.nest.passes > 1:
        schedule = replace(schedule, algorithm=Algorithm.LEAST_ARITHMETIC)
    try:
        validate(problem.part, schedule, problem.target)
    except ScheduleError:
        return Refusal("its reader needs more of a row or a column at once than a tile holds")
    return schedule


def _band(problem: Problem, schedule: Schedule) -> int:
    """How many rows of tiles to take together. Each band reads all the right operands again, from DRAM if they are
    large, so it is then as tall as L2 can keep its left ones. That saves 4% of a vocabulary's logits."""
    hint, room = problem.facts.hint, problem.target.rates.l2_share * problem.target.l2_bytes
    if sum(2 * hint(x.depth * x.columns) for x in problem.part.products) <= room:
        return schedule.band
    row_bytes = sum({x.left: 2 * Feed.TMA.rows * hint(x.depth) for x in problem.part.products}.values())
    return min(_TALLEST_BAND, max(schedule.band, power_of_two_at_most(int(room / row_bytes))))


def _loaded_registers(problem: Problem, schedule: Schedule) -> Counter[Buffer]:
    """How many registers a thread fills from each buffer in one strip."""
    *_, row, col = schedule.tilings
    registers = Counter[Buffer]()
    for load in problem.part.find(Load):
        down = row.unroll if load.axes & set(row.axes) else 1
        across = col.unroll * -(-col.vector * load.dtype.itemsize // 4) if load.axes & set(col.axes) else 1
        registers[load.buffer] += down * across
    return registers


def _other_registers(problem: Problem, schedule: Schedule, tiled: Tiled) -> int:
    """Those of the slab that waits, and of a value that is kept between passes."""
    *_, row, col = schedule.tilings
    kept = row.unroll * col.unroll * col.vector * (problem.nest.passes > 1)
    return kept + 16 * (tiled.feed.slabs - 1) * sum(len(x.panels) for x in tiled.multiplications)


def _loaded_ahead(loaded: Counter[Buffer], room: int) -> Iterator[Buffer]:
    """The buffers that get a second set of registers. With one warp to a scheduler, nothing else hides a load."""
    for buffer, count in reversed(loaded.most_common()):
        if not buffer.is_on_chip and (room := room - count) >= 0:
            yield buffer
