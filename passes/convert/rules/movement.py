"""Joining, padding, rolling, and writing into part of a tensor. Most are concats."""

from collections.abc import Iterator, Sequence

from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Index, Shape
from fx_fuser.ir.reducers import SUM
from fx_fuser.ir.tensor.value import Value, concat, iota, lift, positions, resized, where
from fx_fuser.passes.convert.operands import Scalar, axis_of, from_end
from fx_fuser.passes.convert.registry import Call, aten, rule
from fx_fuser.passes.convert.rules.views import pieces_of, slice_start


@rule(aten.cat, cheap=True)
def _cat(call: Call, pieces: Sequence[Value], dim: int) -> Value:
    filled = [piece.to(call.dtype) for piece in pieces if 0 not in piece.shape]
    return concat(filled, axis_of(dim, len(call.shape)))


@rule(aten.stack, cheap=True)
def _stack(call: Call, pieces: Sequence[Value], dim: int) -> Value:
    axis = axis_of(dim, len(call.shape))
    return concat([piece.to(call.dtype).reshape(resized(call.shape, axis, 1)) for piece in pieces], axis)


@rule(aten.roll, cheap=True)
def _roll(call: Call, x: Value, shifts: Sequence[Index], dims: Sequence[int]) -> Value:
    rolled = x if dims and x.rank else x.reshape([ix.product(x.shape)])
    for shift, dim in zip(shifts, dims or [0], strict=True):
        axis = axis_of(dim, rolled.rank)
        extent = rolled.shape[axis]
        cut = -shift % extent
        if axis < rolled.rank - 1 and isinstance(cut, int) and isinstance(extent, int):
            rolled = _rotated(rolled, axis, cut)
        else:  # along a row, two pieces keep their vectors
            rolled = concat([rolled.narrow(axis, cut, extent - cut), rolled.narrow(axis, 0, cut)], axis)
    return rolled.reshape(call.shape)


def _rotated(x: Value, axis: int, first: int) -> Value:
    return x.reindex(x.shape, lambda index: resized(index, axis, (index[axis] + first) % x.shape[axis]))


@rule(aten.slice_scatter, cheap=True)
def _slice_scatter(
    call: Call, base: Value, source: Value, dim: int, start: Index | None, end: Index | None, step: Index
) -> Value:
    axis = axis_of(dim, base.rank)
    extent, length = base.shape[axis], source.shape[axis]
    if length == 0:
        return base
    first, source = slice_start(start, extent), source.to(base.dtype).expand(resized(base.shape, axis, length))
    if not ix.at_most(1, length):
        first = ix.minimum(first, extent)
    if step != 1 and isinstance(step, int) and extent == length * step and ix.at_most(first, step - 1):
        # One element of every group is replaced, so the groups can be an axis of their own.
        before, after = base.shape[:axis], base.shape[axis + 1 :]
        groups, source = base.reshape((*before, length, step, *after)), source.reshape((*before, length, 1, *after))
        return _slice_scatter(call, groups, source, axis + 1, first, None, 1).reshape(base.shape)
    if step != 1:
        source = _interleave(source, base, axis, first, step)
    stop = first + source.shape[axis]
    return concat([*pieces_of(base, axis, 0, first), source, *pieces_of(base, axis, stop, extent - stop)], axis)


def _interleave(source: Value, base: Value, axis: int, first: Index, step: Index) -> Value:
    """The part of `base` from the first element that `source` replaces to the last."""
    length = ix.maximum((source.shape[axis] - 1) * step + 1, 0)
    shape = resized(base.shape, axis, length)
    spread = source.reindex(shape, lambda index: resized(index, axis, index[axis] // step))
    return where(iota(shape, lambda index: index[axis] % step).eq(0), spread, base.narrow(axis, first, length))


@rule(aten.select_scatter, cheap=True)
def _select_scatter(call: Call, base: Value, source: Value, dim: int, position: Index) -> Value:
    axis = axis_of(dim, base.rank)
    row = source.place(base.rank, [other for other in range(base.rank) if other != axis])
    return _slice_scatter(call, base, row, axis, from_end(position, base.shape[axis]), None, 1)


@rule(aten.diagonal_scatter, cheap=True)
def _diagonal_scatter(call: Call, base: Value, source: Value, offset: int, first: int, second: int) -> Value:
    rows, columns = axis_of(first, base.rank), axis_of(second, base.rank)
    if source.shape[-1] == 0:
        return base

    def along_diagonal(index: Shape) -> list[Index]:
        others = [i for axis, i in enumerate(index) if axis not in (rows, columns)]
        return [*others, ix.minimum(index[rows if ix.at_most(0, offset) else columns], source.shape[-1] - 1)]

    on_diagonal = iota(base.shape, lambda index: index[columns] - index[rows]).eq(offset)
    return where(on_diagonal, source.to(base.dtype).reindex(base.shape, along_diagonal), base)


def _zeros(call: Call) -> Value:
    return lift(0, call.dtype).expand(call.shape)


@rule(aten.slice_backward, cheap=True)
def _slice_backward(call: Call, grad: Value, shape: Shape, dim: int, start: Index, end: Index, step: Index) -> Value:
    return _slice_scatter(call, _zeros(call), grad, dim, start, end, step)


@rule(aten.select_backward, cheap=True)
def _select_backward(call: Call, grad: Value, shape: Shape, dim: int, position: Index) -> Value:
    return _select_scatter(call, _zeros(call), grad, dim, position)


@rule(aten.diagonal_backward, cheap=True)
def _diagonal_backward(call: Call, grad: Value, shape: Shape, offset: int, first: int, second: int) -> Value:
    return _diagonal_scatter(call, _zeros(call), grad, offset, first, second)


@rule(aten.diag_embed, cheap=True)
def _diag_embed(call: Call, x: Value, offset: int, first: int, second: int) -> Value:
    return _diagonal_scatter(call, _zeros(call), x, offset, first, second)


@rule(aten.tril, cheap=True)
def _tril(call: Call, x: Value, diagonal: Index) -> Value:
    return where(positions(x.shape, -1) <= iota(x.shape, lambda index: index[-2] + diagonal), x, 0)


@rule(aten.triu, cheap=True)
def _triu(call: Call, x: Value, diagonal: Index) -> Value:
    return where(positions(x.shape, -1) >= iota(x.shape, lambda index: index[-2] + diagonal), x, 0)


def _margins(rank: int, amounts: Sequence[Index]) -> Iterator[tuple[int, Index, Index]]:
    """Each padded axis, with what is added before and after. ATen lists the last axis first."""
    return zip(range(rank - 1, -1, -1), amounts[::2], amounts[1::2], strict=False)


def _trim(x: Value, axis: int, before: Index, after: Index) -> Value:
    """Do what negative amounts of padding ask for."""
    return x.pad(axis, ix.minimum(before, 0), ix.minimum(after, 0))


@rule(aten.constant_pad_nd, cheap=True)
def _constant_pad(call: Call, x: Value, amounts: Sequence[Index], value: Scalar) -> Value:
    for axis, before, after in _margins(x.rank, amounts):
        low, high = (lift(value, x.dtype).expand(resized(x.shape, axis, ix.maximum(n, 0))) for n in (before, after))
        x = _trim(concat([low, x, high], axis), axis, before, after)
    return x


@rule(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d, cheap=True)
def _reflection_pad(call: Call, x: Value, amounts: Sequence[Index]) -> Value:
    for axis, before, after in _margins(x.rank, amounts):
        low, high = ix.maximum(before, 0), ix.maximum(after, 0)
        pieces = [x.narrow(axis, low, low, -1), x, x.narrow(axis, x.shape[axis] - 2, high, -1)]
        x = _trim(concat(pieces, axis), axis, before, after)
    return x


@rule(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d, cheap=True)
def _replication_pad(call: Call, x: Value, amounts: Sequence[Index]) -> Value:
    for axis, before, after in _margins(x.rank, amounts):
        low, high = ix.maximum(before, 0), ix.maximum(after, 0)
        pieces = [x.narrow(axis, 0, low, 0), x, x.narrow(axis, x.shape[axis] - 1, high, 0)]
        x = _trim(concat(pieces, axis), axis, before, after)
    return x


def _unpad(grad: Value, axis: int, before: Index, extent: Index, after: Index) -> tuple[Value, Value, Value]:
    """The gradients of the first margin, of the padded tensor itself and of the last margin."""
    low, high = ix.maximum(before, 0), ix.maximum(after, 0)
    whole = grad.pad(axis, low - before, high - after)
    return whole.narrow(axis, 0, low), whole.narrow(axis, low, extent), whole.narrow(axis, low + extent, high)


@rule(aten.reflection_pad1d_backward, aten.reflection_pad2d_backward, aten.reflection_pad3d_backward)
def _reflection_pad_backward(call: Call, grad: Value, x: Value, amounts: Sequence[Index]) -> Value:
    grad = grad.widen()
    for axis, before, after in _margins(x.rank, amounts):
        low, grad, high = _unpad(grad, axis, before, x.shape[axis], after)
        room = x.shape[axis] - 1
        grad += low.flip(axis).pad(axis, 1, room - low.shape[axis])
        grad += high.flip(axis).pad(axis, room - high.shape[axis], 1)
    return grad


@rule(aten.replication_pad1d_backward, aten.replication_pad2d_backward, aten.replication_pad3d_backward)
def _replication_pad_backward(call: Call, grad: Value, x: Value, amounts: Sequence[Index]) -> Value:
    grad = grad.widen()
    for axis, before, after in _margins(x.rank, amounts):
        low, grad, high = _unpad(grad, axis, before, x.shape[axis], after)
        room = x.shape[axis] - 1
        grad = grad + low.reduce(SUM, [axis]).pad(axis, 0, room) + high.reduce(SUM, [axis]).pad(axis, room, 0)
    return grad
