"""Finishing a reduction that one launch cannot: the blocks store their states, and a second part merges them."""

from collections.abc import Iterator

from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Symbol
from fx_fuser.ir.layout import flatten
from fx_fuser.ir.loop import scalars as sc
from fx_fuser.ir.loop.part import Part, extent
from fx_fuser.ir.loop.scalars import Accumulate, Buffer, Scalar
from fx_fuser.schedule.schedule import Schedule, Tiling


def block_symbol(tiling: Tiling, name: str) -> Symbol:
    """The symbol that says which of the tiling's blocks a thread is in."""
    return ix.axis_symbol(f"{name}_block", tiling.block_count)


def unfinished(schedule: Schedule, over: frozenset[Symbol]) -> tuple[Symbol, ...]:
    """The axes along which a reduction over `over` still has several states when the launch ends.

    For a `col` tiling of 4 blocks with no cluster, that is `col_block < 4`.
    """
    left: list[Symbol] = []
    for tiling, name in zip(schedule.tilings, schedule.names, strict=True):
        if not tiling.within(over):
            left += [axis for axis in tiling.axes if axis in over]
        elif tiling.block_count != 1 and not schedule.cluster:
            left.append(block_symbol(tiling, name))
    return tuple(left)


def split_off_finish(part: Part, schedule: Schedule, numbers: Iterator[int]) -> tuple[Part, Part | None]:
    """The part as the schedule can run it, and the part that must follow, if any.

    A sum of 4096 elements in 4 blocks becomes a part that stores `tmp[block]`, and one that merges those 4 states and
    makes the stores that needed the sum. `numbers` names the new temporaries.
    """
    over = next((over for over in part.reduced if unfinished(schedule, over)), None)
    if over is None:
        return part, None
    left = unfinished(schedule, over)
    now = frozenset(axis for tiling in schedule.tilings if tiling.within(over) for axis in tiling.axes)
    blocks = [axis for axis in left if axis not in over]
    axes = (*blocks, *(axis for tiling in schedule.tilings for axis in tiling.axes if axis not in now))
    offset = flatten([axis.expr for axis in axes], [extent([axis]) for axis in axes])

    partials: list[sc.Store] = []
    merged: dict[Scalar, Scalar] = {}
    for state in (state for state in part.reductions if state.over == over):
        partial = Accumulate(state.dtype, state.operands, state.reducer, now, state.merges)
        members = [sc.member(partial, name) for name in state.reducer.state]
        buffers = [Buffer("tmp", next(numbers), member.dtype, extent(axes), True) for member in members]
        partials += [sc.store(buffer, offset, member) for buffer, member in zip(buffers, members, strict=True)]
        loads = tuple(sc.load(buffer, offset) for buffer in buffers)
        merged[state] = Accumulate(state.dtype, loads, state.reducer, frozenset(left), True)

    first = part.keeping([*(store for store in part.stores if store.axes & over), *partials])
    finish = Part(axes, tuple(store for store in part.stores if not store.axes & over), part.origins, part.scatters)
    return first, finish.replacing(merged)
