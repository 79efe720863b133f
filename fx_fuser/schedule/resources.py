"""How much shared memory a schedule takes, known before it is lowered."""

from collections.abc import Sequence
from math import prod

from fx_fuser.ir.dtypes import compute_dtype
from fx_fuser.ir.loop.nest import Nest, Sorting
from fx_fuser.ir.loop.scalars import Accumulate, Buffer, Prefix, Scalar
from fx_fuser.schedule import fragments
from fx_fuser.schedule.panels import Tiled, tiled_under
from fx_fuser.schedule.patches import Patch, patches_of
from fx_fuser.schedule.residence import residences
from fx_fuser.schedule.reuse import stashed_values
from fx_fuser.schedule.rewrites import suited
from fx_fuser.schedule.schedule import Residence, Schedule, nest_under
from fx_fuser.schedule.teams import team_shape
from fx_fuser.schedule.tile import Run, Tile, cursors_of
from fx_fuser.target import LINE_BYTES, VECTOR_BYTES


def shared_bytes(nest: Nest, schedule: Schedule, patches: Sequence[Patch] | None = None) -> int:
    """A bound on the shared memory of one block: its teams' slots, and the operands that wait there."""
    sizes = [schedule.threads * state_bytes(prefix) for prefix in nest.part.find(Prefix)]
    for first, own in zip(nest.part.prologue, schedule.prologues, strict=False):
        sizes += [buffer_bytes(buffer) for buffer in first.writes]
        sizes += [shared_bytes(x, own) for x in [nest_under(suited(first, own), own)] if isinstance(x, Nest)]
    if schedule.feed and isinstance(tiled := tiled_under(nest.part, schedule), Tiled):
        sizes += [tiled.ring_bytes(schedule.stages), tiled.strip_bytes]
    states = nest.part.reductions
    if isinstance(level := nest.rows, Sorting):  # the team along its row also reduces the ranks
        states, slots = [], team_shape(schedule, level.axes).slots
        sizes += [sort_bytes(level, schedule), *(slots * state_bytes(x) for x in level.states + level.ranks.states)]
    for state in states:
        kept = [tiling for tiling in schedule.tilings if not tiling.within(state.over)]
        if schedule.tensor_cores:
            kept[-2] = fragments.received(kept[-2])
        sets = 2 if schedule.persistent_blocks or any(tiling.loops for tiling in kept) else 1
        held = prod(tiling.unroll * tiling.vector for tiling in kept)
        shape = team_shape(schedule, state.over)
        sizes.append(sets * held * shape.slots * state_bytes(state))
        sizes.append(shape.adds_up(held) * shape.totals(held) * state_bytes(state))
    sizes += [patch.bytes for patch in (patches_of(nest, schedule) if patches is None else patches)]
    sizes += [stash_bytes(value, nest, schedule) for value in stashed_values(nest)] if schedule.stashes else []
    if (
        schedule.staged
        or schedule.rings_rows
        or any(residence is not Residence.PATCH for _, residence in schedule.residences)
    ):
        tile = Tile(nest.part, cursors_of(schedule.tilings, schedule.names))
        steps = dict.fromkeys((Residence.RING, Residence.NEXT_ROWS), schedule.stages)
        steps[Residence.STAGED] = schedule.tilings[-1].steps or 1
        for run, residence in residences(nest, schedule, tile).items():
            sizes.append(steps.get(residence, 0) * packs_in_step(run, tile) * schedule.threads * pack_bytes(run))
    return sum(size + -size % VECTOR_BYTES for size in sizes)


def stash_bytes(value: Scalar, nest: Nest, schedule: Schedule) -> int:
    """The shared memory that keeps a value for a block's whole rows. A thread's share of a step is whole words."""
    size = prod(tiling.unroll * tiling.vector for tiling in schedule.tilings) * value.dtype.itemsize
    steps = prod(tiling.steps or 1 for tiling in schedule.tilings if tiling.within(nest.row_axes))
    return steps * schedule.threads * (size + -size % 4)


def sort_bytes(level: Sorting, schedule: Schedule) -> int:
    """The shared memory in which a block merges its rows, as `Sorter` in sort.cuh lays it out."""
    (along,) = (tiling for tiling in schedule.tilings if tiling.within(level.axes))
    carried = -(-level.order.count // along.threads) if along.loops else 0
    items = schedule.threads * min(level.order.count, along.unroll * along.vector + carried)
    return (items + items // 16) * 2 * max(4, *(operand.dtype.itemsize for operand in level.sort.operands))


def packs_in_step(run: Run, tile: Tile) -> int:
    """How many packs of a run a thread loads in one step: one for each copy and element that the run varies with."""
    copies = (cursor.tiling.unroll for cursor in tile.cursors if cursor.slot in run.needs)
    return prod(copies) * prod(cursor.tiling.vector for cursor in tile.cursors if cursor.element in run.needs)


def buffer_bytes(shared: Buffer) -> int:
    """The size of a shared buffer: whole lines, since its pieces are swizzled within each."""
    assert isinstance(shared.span, int)
    return -(-shared.span * shared.dtype.itemsize // LINE_BYTES) * LINE_BYTES


def pack_bytes(run: Run) -> int:
    """The size of the `Pack` that holds a run, which is whole 32-bit words."""
    size = run.length * run.buffer.dtype.itemsize
    return size + -size % 4


def state_bytes(state: Accumulate | Prefix) -> int:
    """The size of a reducer's struct, at most."""
    members = [compute_dtype(state.reducer.member_dtype(name, state.dtype)) for name in state.reducer.state]
    return len(members) * max(dtype.itemsize for dtype in members)
