"""Reads and writes at positions that tensors hold. A position out of range is an error, as in eager."""

from collections.abc import Iterable, Sequence

import torch

from fx_fuser.ir import index as ix
from fx_fuser.ir.dtypes import compute_dtype, is_narrow_float
from fx_fuser.ir.index import Index, Shape
from fx_fuser.ir.layout import contiguous_strides
from fx_fuser.ir.reducers import MAX, MIN, PROD, SUM, Reducer
from fx_fuser.ir.tensor import compound
from fx_fuser.ir.tensor.build import require
from fx_fuser.ir.tensor.nodes import Constant, Iota
from fx_fuser.ir.tensor.value import (
    Value,
    apply,
    broadcast_shape,
    gather,
    iota,
    lift,
    positions,
    resized,
    scatter,
    where,
)
from fx_fuser.passes.convert.operands import Scalar, at_least_1d, axis_of, rounded
from fx_fuser.passes.convert.registry import Call, aten, rule

_REDUCERS = {"add": SUM, "sum": SUM, "mean": SUM, "multiply": PROD, "prod": PROD, "amax": MAX, "amin": MIN}
_LONG_ROW = 16  # beside which a row's slot takes little memory
_CROWD, _COPIES = 2048, 16  # additions to each row of a table, from which it has so many copies
_LARGE_TABLE = 4096  # rows, of which a symbolic number of indices is taken to touch only a few


def checked(index: Value, extent: Index) -> Value:
    """The index itself, once it has been found inside `range(extent)`."""
    return gather(positions([extent], 0), [index])


def along(axis: int, index: Value, shape: Shape) -> list[Value]:
    """The coordinates that take `index` along one axis, and walk the others."""
    return [index if other == axis else positions(shape, other) for other in range(len(shape))]


def accumulate(base: Value, updates: Value, coordinates: Sequence[Value], reducer: Reducer = SUM) -> Value:
    """A combining scatter, in a type of at least 32 bits: the GPU has atomics for those, and sums stay accurate."""
    is_small_integer = base.dtype.itemsize < 4 and not base.dtype.is_floating_point
    wide = torch.int32 if is_small_integer else compute_dtype(base.dtype)
    return scatter(base.to(wide), updates.to(wide), coordinates, reducer)


def add_rows(table: Value, index: Value, rows: Value) -> Value:
    """`table[index] += rows`, where `index` has an axis of one element for each that runs along a row.

    The sums are taken in float32. If they touch only a few rows of a 16-bit table, only those are widened: all that
    add to one row meet in the slot of the last of them, and the table then looks its rows up. If thousands meet in
    each row, they are spread over copies of the table, since atomics on one address take turns.
    """
    outer, row, count = index.shape[: index.rank - table.rank + 1], table.shape[1:], ix.product(index.shape)

    def within_row(shape: Shape) -> list[Value]:
        return [positions(shape, axis) for axis in range(len(shape) - len(row), len(shape))]

    columns = within_row((*outer, *row))
    if table.dtype.is_floating_point and ix.at_most(_CROWD * table.shape[0], count):
        copy = iota(index.shape, lambda place: ix.dot(place, contiguous_strides(index.shape)) % _COPIES)
        copies = lift(0, compute_dtype(table.dtype)).expand([_COPIES, *table.shape])
        return table.widen() + accumulate(copies, rows, [copy, index, *columns]).reduce(SUM, [0])
    is_few = ix.at_most(2 * count if isinstance(count, int) else _LARGE_TABLE, table.shape[0])
    if not (is_few and is_narrow_float(table.dtype) and ix.at_most(_LONG_ROW, ix.product(row))):
        return accumulate(table, rows, [index, *columns])
    numbers = iota(index.shape, lambda place: ix.dot(place, contiguous_strides(index.shape)))
    slots = scatter(lift(-1, torch.int64).expand(table.shape[:1]), numbers, [index], MAX)
    sums = accumulate(lift(0, torch.float32).expand([count, *row]), rows, [gather(slots, [index]), *columns])
    slot = slots.place(table.rank, [0])
    found = gather(sums, [apply("maximum", slot, 0), *within_row(table.shape)])
    return where(slot >= 0, table.widen() + found, table.widen())


def _add_into(base: Value, updates: Value, coordinates: Sequence[Value]) -> Value:
    """Eager's `index_add` rounds after each atomic add too, and a few updates are not worth widening all the base."""
    is_sparse = ix.at_most(ix.product(updates.shape), ix.product(base.shape))
    if is_sparse and base.dtype in (torch.float16, torch.bfloat16):
        return scatter(base, updates.to(base.dtype), coordinates, SUM)
    return accumulate(base, updates, coordinates)


def overwrite(call: Call, base: Value, updates: Value, coordinates: Sequence[Value], axes: Iterable[int]) -> Value:
    """A replacing scatter. Updates with the same coordinates along `axes` are rivals, and any of them may win.

    With deterministic algorithms on, each takes the value of its last rival, so the order of the writes cannot matter.
    """
    keys = {axis: coordinates[axis] for axis in axes}
    block = broadcast_shape([key.shape for key in keys.values()])
    if call.deterministic and updates.rank and ix.product(block) != 1:
        strides, places = contiguous_strides(block), list(keys.values())
        nobody = lift(-1, torch.int64).expand([base.shape[axis] for axis in keys])
        last = gather(scatter(nobody, iota(block, lambda index: ix.dot(index, strides)), places, MAX), places)
        sources = [
            positions(updates.shape, axis) if size == 1 else apply("fmod", apply("trunc_divide", last, step), size)
            for axis, (size, step) in enumerate(zip(block, strides, strict=True))
        ]
        updates = gather(updates, sources)
    return scatter(base, updates, coordinates)


def _wrapped(index: Value, extent: Index) -> Value:
    if isinstance(index.node, Iota) and ix.at_most(0, index.node.value):
        return index
    index = index.to(torch.int64)
    return where(index < 0, index + extent, index)


def _rows(x: Value, dim: int, index: Value) -> tuple[Shape, list[Value]]:
    """The shape and the coordinates of the slices of `x` that a vector of indices picks."""
    axis, index = axis_of(dim, x.rank), at_least_1d(index)
    shape = resized(x.shape, axis, index.shape[0])
    return shape, along(axis, index.place(x.rank, [axis]), shape)


def _advanced(x: Value, indices: Sequence[Value | None]) -> tuple[Shape, list[Value]]:
    """The shape and the coordinates of `x[indices]`. Axes that are indexed apart move to the front."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    has_mask = any(index.dtype in (torch.bool, torch.uint8) for index in given.values())
    require(not has_mask, "how many elements a mask selects is known only at run time")
    block = broadcast_shape([index.shape for index in given.values()])
    start = min(given) if max(given) - min(given) < len(given) else 0
    walked = [axis for axis in range(x.rank) if axis not in given]
    shape = (*(x.shape[axis] for axis in walked[:start]), *block, *(x.shape[axis] for axis in walked[start:]))
    coordinates = {axis: positions(shape, k if k < start else k + len(block)) for k, axis in enumerate(walked)}
    for axis, index in given.items():
        spread = _wrapped(index, x.shape[axis]).expand(block)
        coordinates[axis] = spread.place(len(shape), range(start, start + len(block)))
    return shape, [coordinates[axis] for axis in range(x.rank)]


@rule(aten.embedding)
def _embedding(call: Call, table: Value, index: Value, *gradient_options: object) -> Value:
    return gather(table, [index.place(index.rank + 1, range(index.rank)), positions(call.shape, -1)])


@rule(aten.embedding_dense_backward)
def _embedding_backward(call: Call, grad: Value, index: Value, rows: Index, padding: Index, by_count: bool) -> Value:
    grad, index = grad.widen(), index.place(index.rank + 1, range(index.rank))
    if by_count:
        counts = scatter(lift(0, torch.int32).expand([rows]), lift(1, torch.int32), [index], SUM)
        grad = grad / gather(counts, [index]).to(grad.dtype)
    if padding != -1:
        grad = where(index.eq(padding), 0, grad)
    return add_rows(lift(0, call.dtype).expand(call.shape), index, grad)


@rule(aten.gather)
def _gather(call: Call, x: Value, dim: int, index: Value, sparse_grad: bool) -> Value:
    index = at_least_1d(index)
    return gather(at_least_1d(x), along(axis_of(dim, x.rank), index, index.shape))


@rule(aten.index_select)
def _index_select(call: Call, x: Value, dim: int, index: Value) -> Value:
    x = at_least_1d(x)
    return gather(x, _rows(x, dim, index)[1])


@rule(aten.index.Tensor, aten._unsafe_index)
def _index(call: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    return gather(x, _advanced(x, indices)[1])


@rule(aten.take)
def _take(call: Call, x: Value, index: Value) -> Value:
    size = ix.product(x.shape)
    return gather(x.reshape([size]), [_wrapped(index, size)])


@rule(aten.put)
def _put(call: Call, x: Value, index: Value, source: Value, adds: bool) -> Value:
    flat = x.reshape([ix.product(x.shape)])
    return _index_put(call, flat, [index], source.reshape(index.shape), adds).reshape(x.shape)


@rule(aten.index_put, aten._unsafe_index_put, aten._index_put_impl)
def _index_put(
    call: Call, x: Value, indices: Sequence[Value | None], values: Value, adds: bool, unsafe: bool = False
) -> Value:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    values = values.to(x.dtype)
    if len(given) == 1 and given[0][1].dtype == torch.bool:
        axis, mask = given[0]
        spread = _spread_over_mask(values, mask, axis, x.shape)
        filled = (x.widen() + spread.widen()).to(x.dtype) if adds else spread
        return where(mask.place(x.rank, range(axis, axis + mask.rank)), filled, x)
    shape, coordinates = _advanced(x, indices)
    updates = values.reshape(values.shape[max(values.rank - len(shape), 0) :]).expand(shape)
    if adds and list(dict(given)) == [0]:
        return add_rows(x, coordinates[0], updates)
    return accumulate(x, updates, coordinates) if adds else overwrite(call, x, updates, coordinates, dict(given))


def _spread_over_mask(values: Value, mask: Value, axis: int, shape: Shape) -> Value:
    """The value that `x[..., mask] = values` has for each element of `x`, where the mask starts at `axis`.

    With the mask [True, False, True] and the values [7, 9], the first element gets 7 and the last 9. Several values
    must be as many as the mask selects, which is a device-side assert.
    """
    after = axis + mask.rank
    rank = len(shape) - mask.rank + 1
    values = values.reshape((*[1] * rank, *values.shape)[-rank:])
    count, block = values.shape[axis], (*values.shape[:axis], *mask.shape, *values.shape[axis + 1 :])
    if count == 1:
        return values.reshape((*block[:axis], *[1] * mask.rank, *block[after:]))
    require(ix.at_most(2, count), "it may have one value for all that its mask selects, or one for each")
    size = ix.product(mask.shape)
    taken = compound.scan(SUM, mask.reshape([size]).to(torch.int64), 0)
    place = where(taken.select(0, size - 1).eq(count), apply("maximum", taken - 1, 0), count)
    flat = resized(values.shape, axis, size)
    return gather(values, along(axis, place.place(rank, [axis]), flat)).reshape(block)


@rule(aten.index_add)
def _index_add(call: Call, x: Value, dim: int, index: Value, source: Value, alpha: Scalar) -> Value:
    x = at_least_1d(x)
    updates = source if alpha == 1 else (source.widen() * rounded(alpha, x.dtype)).to(x.dtype)
    return _add_into(x, updates, _rows(x, dim, index)[1])


@rule(aten.index_copy)
def _index_copy(call: Call, x: Value, dim: int, index: Value, source: Value) -> Value:
    x = at_least_1d(x)
    shape, coordinates = _rows(x, dim, index)
    return overwrite(call, x, source.expand(shape), coordinates, [axis_of(dim, x.rank)])


@rule(aten.index_fill)
def _index_fill(call: Call, x: Value, dim: int, index: Value, value: Scalar) -> Value:
    x = at_least_1d(x)
    return scatter(x, lift(value, x.dtype), _rows(x, dim, _wrapped(index, x.shape[axis_of(dim, x.rank)]))[1])


@rule(aten.index_reduce)
def _index_reduce(call: Call, x: Value, dim: int, index: Value, source: Value, how: str, include_self: bool) -> Value:
    x = at_least_1d(x)
    return _reduce_into(x, source, _rows(x, dim, index)[1], how, include_self)


@rule(aten.scatter, aten.scatter_reduce)
def _scatter(
    call: Call, x: Value, dim: int, index: Value, source: Scalar, how: str | None = None, include_self: bool = True
) -> Value:
    if 0 in index.shape:
        return x
    x, index, axis = at_least_1d(x), at_least_1d(index), axis_of(dim, x.rank)
    updates = lift(source, x.dtype)
    if updates.rank:
        updates = updates.reindex(index.shape, lambda position: position)
    is_one_hot = isinstance(x.node, Constant) and index.shape == resized(x.shape, axis, 1)
    if is_one_hot and how in (None, "add"):
        hit = positions(x.shape, axis).eq(checked(index, x.shape[axis]))
        element = x.reindex((), lambda _: [0] * x.rank)
        return where(hit, updates if how is None else (element.widen() + updates.widen()).to(x.dtype), x)
    coordinates = along(axis, index, index.shape)
    if how is None:
        return overwrite(call, x, updates, coordinates, range(x.rank))
    return _reduce_into(x, updates, coordinates, how, include_self)


@rule(aten.scatter_add)
def _scatter_add(call: Call, x: Value, dim: int, index: Value, source: Value) -> Value:
    return _scatter(call, x, dim, index, source, "add")


def _reduce_into(x: Value, updates: Value, coordinates: Sequence[Value], how: str, include_self: bool) -> Value:
    require(how in _REDUCERS, f"there is no {how!r} reduction")
    reducer = _REDUCERS[how]
    if not include_self:
        x = scatter(x, lift(_identity(reducer, x.dtype), x.dtype), coordinates)
    result = accumulate(x, updates, coordinates, reducer)
    if how != "mean":
        return result
    counts = scatter(lift(include_self, torch.int32).expand(x.shape), lift(1, torch.int32), coordinates, SUM)
    divisor = apply("maximum", counts, 1).to(result.dtype)
    return apply("div" if x.dtype.is_floating_point else "floor_divide", result, divisor)


def _identity(reducer: Reducer, dtype: torch.dtype) -> int | float:
    if reducer in (SUM, PROD) or dtype == torch.bool:
        return reducer in (PROD, MIN)
    if dtype.is_floating_point:
        return -torch.inf if reducer == MAX else torch.inf
    return torch.iinfo(dtype).min if reducer == MAX else torch.iinfo(dtype).max


@rule(aten.masked_scatter_backward)
def _masked_scatter_backward(call: Call, grad: Value, mask: Value, shape: Shape) -> Value:
    """The selected gradients, packed to the front. The others go to a spare last place, which is cut off."""
    count, size = ix.product(grad.shape), ix.product(call.shape)
    flat = mask.expand(grad.shape).reshape([count])
    place = where(flat, compound.scan(SUM, flat.to(torch.int64), 0) - 1, size)
    packed = scatter(lift(0, grad.dtype).expand([size + 1]), grad.reshape([count]), [place])
    return packed.narrow(0, 0, size).reshape(call.shape)


@rule(aten.masked_scatter)
def _masked_scatter(call: Call, x: Value, mask: Value, source: Value) -> Value:
    if 0 in source.shape:
        return x
    flat = mask.expand(call.shape).reshape([ix.product(call.shape)])
    taken = compound.scan(SUM, flat.to(torch.int64), 0)
    picked = gather(source.reshape([ix.product(source.shape)]), [apply("maximum", taken - 1, 0)])
    return where(mask, picked.reshape(call.shape), x)
