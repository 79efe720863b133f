"""Views, and the copies that only reorder or repeat. Each is one index map."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Index, Shape
from fx_fuser.ir.layout import span
from fx_fuser.ir.tensor.build import require
from fx_fuser.ir.tensor.nodes import Concat
from fx_fuser.ir.tensor.value import Value, iota, scatter
from fx_fuser.passes.convert.operands import axis_of, from_end, static
from fx_fuser.passes.convert.registry import Call, Operand, aten, rule


@rule(
    aten.alias,
    aten.alias_copy,
    aten.detach,
    aten.detach_copy,
    aten.lift_fresh,
    aten.expand,
    aten.expand_copy,
    cheap=True,
)
def _expand(call: Call, x: Value, *description: object) -> Value:
    return x


@rule(aten._neg_view, cheap=True)
def _negated(call: Call, x: Value) -> Value:
    """The imaginary part of a lazy conjugate is such a view."""
    return -x.widen()


@rule(aten.view.default, aten.view_copy.default, aten._unsafe_view, aten._reshape_alias, aten._reshape_copy, cheap=True)
@rule(aten.squeeze, aten.squeeze_copy, aten.unsqueeze, aten.unsqueeze_copy, cheap=True)
def _reshape(call: Call, x: Value, *description: object) -> Value:
    return x.reshape(call.shape)


@rule(aten.permute, aten.permute_copy, cheap=True)
def _permute(call: Call, x: Value, dims: Sequence[int]) -> Value:
    return x.permute([axis_of(dim, x.rank) for dim in dims])


@rule(aten.transpose, aten.transpose_copy, aten.t, aten.t_copy, cheap=True)
def _transpose(call: Call, x: Value, first: int = 0, second: int = -1) -> Value:
    a, b = axis_of(first, x.rank), axis_of(second, x.rank)
    return x.permute([{a: b, b: a}.get(axis, axis) for axis in range(x.rank)])


def slice_start(start: Index | None, extent: Index) -> Index:
    """Where a slice begins, if it has any element."""
    return 0 if start is None else ix.maximum(from_end(start, extent), 0)


def pieces_of(x: Value, axis: int, start: Index, length: Index) -> list[Value]:
    """A stretch along an axis, as the pieces of a concat that it meets, or else as one view.

    Of pieces of 4, 1 and 3 elements, the stretch of 3 from 2 has the first's last two, and the second. So a tensor that
    is filled slab by slab stays one flat concat, and to read a slab takes only that slab's work.
    """
    pieces = x.node.operands if isinstance(x.node, Concat) and x.node.axis == axis else ()
    edges: list[Any] = list(accumulate((piece.shape[axis] for piece in pieces), initial=0))
    stretch: Any = start, start + length
    if not all(isinstance(n, int) for n in (*edges, *stretch)) or not 0 <= stretch[0] < stretch[1] <= edges[-1]:
        return [x.narrow(axis, start, length)]
    spans = ((max(stretch[0], low) - low, min(stretch[1], high) - low) for low, high in pairwise(edges))
    return [Value(piece).narrow(axis, a, b - a) for piece, (a, b) in zip(pieces, spans, strict=True) if a < b]


@rule(aten.slice.Tensor, aten.slice_copy, cheap=True)
def _slice(call: Call, x: Value, dim: int, start: Index | None, end: Index | None, step: Index = 1) -> Value:
    axis = axis_of(dim, x.rank)
    first, length = slice_start(start, x.shape[axis]), call.shape[axis]
    pieces = pieces_of(x, axis, first, length) if step == 1 else []
    return pieces[0] if len(pieces) == 1 else x.narrow(axis, first, length, step)


rule(aten.narrow_copy, cheap=True)(_slice)


@rule(aten.select, aten.select_copy, cheap=True)
def _select(call: Call, x: Value, dim: int, position: Index) -> Value:
    axis = axis_of(dim, x.rank)
    (piece,) = pieces_of(x, axis, from_end(position, x.shape[axis]), 1)
    return piece.select(axis, 0)


@rule(aten.split.Tensor, aten.split_copy, aten.unsafe_split, cheap=True)
@rule(aten.split_with_sizes, aten.split_with_sizes_copy, aten.unsafe_split_with_sizes, cheap=True)
def _split(call: Call, x: Value, sizes: object, dim: int) -> list[Value]:
    axis = axis_of(dim, x.rank)
    lengths = [result.shape[axis] for result in call.results if result]
    starts = accumulate(lengths[:-1], initial=0)
    return [x.narrow(axis, start, length) for start, length in zip(starts, lengths, strict=True)]


@rule(aten.unbind, aten.unbind_copy, cheap=True)
def _unbind(call: Call, x: Value, dim: int) -> list[Value]:
    return [x.select(axis_of(dim, x.rank), position) for position in range(len(call.results))]


@rule(aten.diagonal, aten.diagonal_copy, cheap=True)
def _diagonal(call: Call, x: Value, offset: int, first: int, second: int) -> Value:
    starts = {axis_of(first, x.rank): ix.maximum(-offset, 0), axis_of(second, x.rank): ix.maximum(offset, 0)}

    def source(index: Shape) -> list[Index]:
        others = iter(index)
        return [index[-1] + starts[axis] if axis in starts else next(others) for axis in range(x.rank)]

    return x.reindex(call.shape, source)


@rule(aten.unfold, aten.unfold_copy, cheap=True)
def _unfold(call: Call, x: Value, dim: int, size: Index, step: Index) -> Value:
    axis = axis_of(dim, x.rank)
    if x.rank == 0:
        return x
    return x.reindex(call.shape, lambda i: (*i[:axis], i[axis] * step + i[-1], *i[axis + 1 : -1]))


@rule(aten.flip, cheap=True)
def _flip(call: Call, x: Value, dims: Sequence[int]) -> Value:
    for dim in dims if x.rank else ():
        x = x.flip(axis_of(dim, x.rank))
    return x


@rule(aten.repeat, cheap=True)
def _repeat(call: Call, x: Value, repeats: Sequence[Index]) -> Value:
    added = len(call.shape) - x.rank
    return x.reindex(call.shape, lambda index: [i % n for i, n in zip(index[added:], x.shape, strict=True)])


@rule(aten.pixel_shuffle, cheap=True)
def _pixel_shuffle(call: Call, x: Value, factor: int) -> Value:
    def source(index: Shape) -> Shape:
        *batch, channel, row, column = index
        return (*batch, (channel * factor + row % factor) * factor + column % factor, row // factor, column // factor)

    return x.reindex(call.shape, source)


@rule(aten.pixel_unshuffle, cheap=True)
def _pixel_unshuffle(call: Call, x: Value, factor: int) -> Value:
    def source(index: Shape) -> Shape:
        *batch, channel, row, column = index
        down, across = channel // factor % factor, channel % factor
        return (*batch, channel // (factor * factor), row * factor + down, column * factor + across)

    return x.reindex(call.shape, source)


@rule(aten.channel_shuffle, cheap=True)
def _channel_shuffle(call: Call, x: Value, groups: int) -> Value:
    width = x.shape[1] // static(groups, "number of groups")
    return x.reindex(call.shape, lambda i: (i[0], i[1] % groups * width + i[1] // groups, *i[2:]))


@rule(aten.as_strided, aten.as_strided_copy, cheap=True)
def _as_strided(call: Call, x: Operand, shape: Shape, strides: Shape, offset: Index | None) -> Value:
    storage, start = x.permute(_memory_order(x)), _start_inside(x, shape, strides, offset)
    return storage.reshape([ix.product(x.shape)]).reindex(call.shape, lambda index: [start + ix.dot(index, strides)])


@rule(aten.as_strided_scatter, cheap=True)
def _as_strided_scatter(
    call: Call, x: Operand, source: Value, shape: Shape, strides: Shape, offset: Index | None
) -> Value:
    order, start = _memory_order(x), _start_inside(x, shape, strides, offset)
    storage = x.permute(order)
    places = iota(source.shape, lambda index: start + ix.dot(index, strides))
    written = scatter(storage.reshape([ix.product(x.shape)]), source.to(x.dtype), [places])
    return written.reshape(storage.shape).permute([order.index(axis) for axis in range(x.rank)])


def _memory_order(x: Operand) -> list[int]:
    """The axes, outermost first, of a tensor whose elements are all of its storage between its first and its last."""
    order = [axis for axis, extent in enumerate(x.shape) if extent == 1]
    block: Index = 1
    while len(order) < x.rank:
        fitting = [axis for axis in range(x.rank) if axis not in order and x.strides[axis] == block]
        require(bool(fitting), "it addresses the storage of a tensor that has gaps or repeats")
        order.insert(0, fitting[0])
        block *= x.shape[fitting[0]]
    return order


def _start_inside(x: Operand, shape: Shape, strides: Shape, offset: Index | None) -> Index:
    """Where a strided window begins, counted from the first element of `x`."""
    require(offset is None or x.offset is not None, "it depends on where its operand lies in its storage")
    start = 0 if offset is None or x.offset is None else offset - x.offset
    inside = ix.at_most(0, start) and ix.at_most(start + span(shape, strides), ix.product(x.shape))
    require(inside, "it addresses storage outside its operand")
    return start
