"""Where each run of loads waits for its use. A schedule asks, and the part's loops decide whether that can be."""

from collections.abc import Collection
from typing import assert_never

from fx_fuser.ir import index as ix
from fx_fuser.ir.loop.nest import Nest, Reducing
from fx_fuser.ir.loop.scalars import TRUE, Load, Scalar, reachable
from fx_fuser.schedule.reuse import replacing_loads, runs_read_later
from fx_fuser.schedule.schedule import Residence, Schedule, Tiling
from fx_fuser.schedule.tile import Run, Tile
from fx_fuser.target import ASYNC_BYTES, VECTOR_BYTES


def residences(nest: Nest, schedule: Schedule, tile: Tile) -> dict[Run, Residence]:
    """The runs that do not simply go to registers, each with where it waits."""
    chosen = dict(schedule.residences)
    ahead = [Residence.NEXT_ROWS] * schedule.rings_rows + [Residence.NEXT_ROW] * schedule.prefetch
    flagged = [Residence.STAGED] * schedule.staged + ahead
    found: dict[Run, Residence] = {}
    for load in nest.part.find(Load) if chosen or flagged else ():
        wishes = [chosen[load.buffer]] if load.buffer in chosen else flagged
        wishes = [*wishes, Residence.NEXT_STEP] if Residence.RING in wishes else wishes
        if granted := next((x for x in wishes if _is_possible(x, load, nest, schedule, tile)), None):
            found.setdefault(tile.place[load][0], granted)
    return {run: residence for run, residence in found.items() if residence is not Residence.REGISTERS}


def overwritten(nest: Nest, tile: Tile, staged: Collection[Run]) -> dict[Scalar, Run]:
    """The values that a staged row's first pass leaves in the place of runs which only it reads, or else none.

    So `silu(x) * y` replaces `x`, and is computed once. Both must be a piece of 16 bytes, as in a stash.
    """
    if not staged:
        return {}
    computed = replacing_loads(nest)
    still_read = runs_read_later(nest, tile, computed)
    free = [run for run in staged if run not in still_read and run.length * run.buffer.dtype.itemsize == VECTOR_BYTES]
    fits = all(value.dtype.itemsize * tile.cursors[-1].tiling.vector == VECTOR_BYTES for value in computed)
    return dict(zip(computed, free, strict=False)) if fits and len(computed) <= len(free) else {}


def lies_in_one_word(run: Run) -> bool:
    """Whether a run is too small for `cp.async`, but the aligned word around it lies within the tensor."""
    size, span = run.buffer.dtype.itemsize, run.buffer.span
    is_small = run.length == run.width and run.length * size < ASYNC_BYTES
    return is_small and run.buffer.aligned and ix.divides(ASYNC_BYTES, span * size)


def rows_tiling(nest: Nest, schedule: Schedule) -> Tiling | None:
    """The tiling whose loop goes from one row to the next, if there is one along which rows can be loaded ahead."""
    kept = [tiling for tiling in schedule.tilings if not tiling.within(nest.row_axes)]
    return kept[-1] if kept and kept[-1].loops and kept[-1].unroll == 1 else None


def stepping_tiling(nest: Nest, schedule: Schedule) -> Tiling | None:
    """The tiling along a row whose loads `prefetch` runs a step ahead, if that is the one loop and is a plain one."""
    looping = [tiling for tiling in schedule.tilings if tiling.loops]
    streams = not {Residence.RING, Residence.NEXT_STEP}.isdisjoint(dict(schedule.residences).values())
    is_plain = len(looping) == 1 and not (streams or schedule.tensor_cores or nest.part.sorts)
    return looping[0] if schedule.prefetch and is_plain and looping[0].within(nest.row_axes) else None


def loops_along_rows(nest: Nest, schedule: Schedule) -> bool:
    return any(tiling.loops and tiling.within(nest.row_axes) for tiling in schedule.tilings)


def _is_possible(residence: Residence, load: Load, nest: Nest, schedule: Schedule, tile: Tile) -> bool:
    run, _ = tile.place[load]
    is_plain = run.operands == (TRUE,) and not run.buffer.is_on_chip  # what is on chip may be read only past a barrier
    match residence:
        case Residence.REGISTERS:
            return True
        case Residence.PATCH:
            return False  # patches.py lays those out, for stores as well
        case Residence.STAGED:
            is_row = nest.part.covers(load) and load.depth == 0 and run.along is not None
            is_unmasked = load.mask is TRUE and not run.buffer.is_on_chip
            return is_unmasked and is_row and nest.passes > 1 and loops_along_rows(nest, schedule)
        case Residence.NEXT_ROW:
            rows = rows_tiling(nest, schedule)
            return is_plain and any(cursor.tiling is rows and cursor.slot in run.needs for cursor in tile.cursors)
        case Residence.NEXT_ROWS:
            return _can_copy(run) and _is_possible(Residence.NEXT_ROW, load, nest, schedule, tile)
        case Residence.NEXT_STEP:
            return _streams(load, nest, schedule, tile)
        case Residence.NEXT_STRIP:
            return is_plain and schedule.feed is not None and load.depth == 0 and bool(run.needs)
        case Residence.RING:
            return _can_copy(run) and load.mask is TRUE and _streams(load, nest, schedule, tile)
        case _:
            assert_never(residence)


def _can_copy(run: Run) -> bool:
    return run.width * run.buffer.dtype.itemsize >= ASYNC_BYTES or lies_in_one_word(run)


def _streams(load: Load, nest: Nest, schedule: Schedule, tile: Tile) -> bool:
    """Whether a load moves with the one loop along a row that is walked once, at an address known steps ahead."""
    *others, last = schedule.tilings
    is_one_loop = last.loops and last.within(nest.row_axes) and last.peel is None and not any(t.loops for t in others)
    if not (is_one_loop and isinstance(nest.rows, Reducing) and len(nest.levels) == nest.passes == 1):
        return False
    slot = tile.cursors[-1].slot
    inputs = (x for x in reachable(load.operands) if isinstance(x, Load))
    is_global = all(x.buffer.role != "shared" for x in reachable([load]) if isinstance(x, Load))
    return is_global and load.depth == 0 and slot in tile.needs[load] and not any(slot in tile.needs[x] for x in inputs)
