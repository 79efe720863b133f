"""Shapes, and the ops that only move elements."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from fx_fuser.definition.ops.operands import (
    Dims,
    Tensor,
    axes_among,
    axis_of,
    checked_shape,
    common_dtype,
    expanded,
    scalar_of,
)
from fx_fuser.definition.ops.registry import operation
from fx_fuser.definition.trace import Host, Trace
from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Index, Shape
from fx_fuser.ir.tensor.build import require
from fx_fuser.ir.tensor.value import Value, concat, lift, positions, resized, where


@operation("ops.size")
def _size(trace: Trace, arg: Tensor, dim: int) -> Host:
    return scalar_of(arg.shape[axis_of(dim, arg.rank)])


@operation("ops.shape", "ops.tensor_sizes")
def _shape(trace: Trace, arg: Tensor) -> list[Host]:
    return [scalar_of(size) for size in arg.shape]


@operation("ops.at")
def _at(trace: Trace, arg: Sequence[Host], index: int) -> Host:
    require(-len(arg) <= index < len(arg), f"a vector of {len(arg)} has no element {index}")
    return arg[index]


@operation("ops.broadcast")
def _broadcast(trace: Trace, arg: Tensor, is_broadcast_dim: Sequence[bool]) -> Value:
    kept = [axis for axis, is_new in enumerate(is_broadcast_dim) if not is_new]
    require(len(kept) == arg.rank, f"is_broadcast_dim must have one False for each axis of shape {list(arg.shape)}")
    return arg.place(len(is_broadcast_dim), kept)


@operation("ops.broadcast_in_dim")
def _broadcast_in_dim(trace: Trace, arg: Tensor, shape: Shape, broadcast_dims: Sequence[int]) -> Value:
    places = axes_among(broadcast_dims, len(shape))
    fits = len(places) == arg.rank and places == sorted(places)
    require(fits, f"broadcast_dims must place each axis of shape {list(arg.shape)}, in order")
    return _expand(trace, arg.place(len(shape), places), shape)


@operation("ops.expand")
def _expand(trace: Trace, arg: Tensor, shape: Shape) -> Value:
    require(len(shape) == arg.rank, f"cannot expand shape {list(arg.shape)} to {list(shape)}")
    wanted = [old if new == -1 else new for old, new in zip(arg.shape, shape, strict=True)]
    return expanded(trace, arg, checked_shape(trace, wanted))


@operation("ops.reshape")
def _reshape(trace: Trace, arg: Tensor, new_shape: Shape, *, original_shape: object = None) -> Value:
    shape = list(new_shape)
    refusal = f"cannot reshape {list(arg.shape)} to {shape}"
    if -1 in shape:
        rest = ix.product(size for size in shape if size != -1)
        require(shape.count(-1) == 1 and rest != 0, refusal)
        shape[shape.index(-1)] = trace.sizes.settled(ix.product(arg.shape) // rest)
    # A size on both sides says nothing about the others, and should stay free.
    old, new = (Counter(sizes) for sizes in (arg.shape, checked_shape(trace, shape)))
    shared = Counter({size: count for size, count in (old & new).items() if size != 0})
    require(trace.sizes.equate(*(ix.product((sizes - shared).elements()) for sizes in (old, new))), refusal)
    return arg.reshape(shape)


@operation("ops.permute")
def _permute(trace: Trace, arg: Tensor, dims: Sequence[int]) -> Value:
    return arg.permute(axes_among(dims, arg.rank))


@operation("ops.squeeze")
def _squeeze(
    trace: Trace, arg: Tensor, dims: Dims, squeeze_expanded: bool = False, *, original_shape: object = None
) -> Value:
    """With `squeeze_expanded` the caller vouches that an axis only repeats its first element."""
    for axis in sorted(axes_among(dims, arg.rank), reverse=True):
        is_single = squeeze_expanded or trace.sizes.equate(arg.shape[axis], 1)
        require(is_single, f"axis {axis} of shape {list(arg.shape)} has more than one element")
        arg = arg.select(axis, 0)
    return arg


@operation("ops.slice")
def _slice(
    trace: Trace,
    arg: Tensor,
    start_indices: Shape,
    end_indices: Shape,
    strides: Shape | None = None,
    manual_normalization: bool = False,
) -> Value:
    """The bounds are Python's, which leave those that are already normalized as they are."""
    sizes, steps = trace.sizes, strides or (1,) * arg.rank
    fits = len(start_indices) == len(end_indices) == len(steps) == arg.rank
    require(fits, f"it needs a start, an end and a stride for each axis of shape {list(arg.shape)}")
    for axis, (extent, *bounds, step) in enumerate(zip(arg.shape, start_indices, end_indices, steps, strict=True)):
        require(not sizes.below(step, 1), f"a stride must be positive, not {step}")
        start, end = (sizes.clamp(x + extent if sizes.below(x, 0) else x, 0, extent) for x in bounds)
        length = 0 if sizes.below(end, start) else ix.ceil_div(end - start, step)
        if sizes.value(extent) is None and isinstance(length, int):  # a call may yet cut it short
            length = ix.minimum(length, extent)
        arg = arg.narrow(axis, start, sizes.settled(length), step)
    return arg


@operation("ops.select")
def _select(trace: Trace, arg: Tensor, index: Index, dim: int) -> Value:
    sizes, axis = trace.sizes, axis_of(dim, arg.rank)
    extent = arg.shape[axis]
    outside = sizes.below(index, -extent) or sizes.below(extent - 1, index)
    require(not outside, f"index {index} is outside axis {axis} of shape {list(arg.shape)}")
    return arg.select(axis, index + extent if sizes.below(index, 0) else index)


@operation("ops.pad")
def _pad(trace: Trace, arg: Tensor, pad_widths: Shape, value: Host | None = None) -> Value:
    """The widths come in pairs, from the last axis to the first. A negative one trims."""
    sizes, fill = trace.sizes, lift(0 if value is None else value, arg.dtype)
    fits = len(pad_widths) % 2 == 0 and len(pad_widths) <= 2 * arg.rank
    require(fits, f"{list(pad_widths)} are not pairs of widths for shape {list(arg.shape)}")
    for axis, *widths in zip(reversed(range(arg.rank)), pad_widths[::2], pad_widths[1::2], strict=False):
        trims = [-width if sizes.below(width, 0) else 0 for width in widths]
        length = arg.shape[axis] - trims[0] - trims[1]
        require(not sizes.below(length, 0), f"{widths} trim more than axis {axis} of shape {list(arg.shape)} has")
        low, high = (fill.expand(resized(arg.shape, axis, w + t)) for w, t in zip(widths, trims, strict=True))
        arg = concat([low, arg.narrow(axis, trims[0], sizes.settled(length)), high], axis)
    return arg


@operation("ops.cat")
def _cat(trace: Trace, tensors: Sequence[Tensor], dim: int = 0, manual_padding: bool = False) -> Value:
    require(not manual_padding, "manual_padding is not supported")
    require(len(tensors) > 0, "it needs at least one tensor")
    first, axis = tensors[0], axis_of(dim, tensors[0].rank)
    for x in tensors:
        pairs = zip(resized(first.shape, axis, 0), resized(x.shape, axis, 0), strict=False)
        fits = x.rank == first.rank and all(trace.sizes.equate(a, b) for a, b in pairs)
        require(fits, f"shapes {list(first.shape)} and {list(x.shape)} do not join along axis {axis}")
    dtype = common_dtype(tensors)
    return concat([x.to(dtype) for x in tensors], axis)


@operation("ops.triu")
def _triu(trace: Trace, arg: Tensor, diagonal: Index = 0) -> Value:
    require(arg.rank >= 2, f"it needs a matrix, not shape {list(arg.shape)}")
    return where(positions(arg.shape, -1) - positions(arg.shape, -2) >= diagonal, arg, 0)
