"""Reads and writes at positions that a tensor holds. A position out of range is an error when the kernel runs."""

from __future__ import annotations

import torch

from fx_fuser.definition.ops.operands import Operand, Tensor, axis_of, common_shape, expanded, number
from fx_fuser.definition.ops.registry import operation
from fx_fuser.definition.trace import Host, Trace
from fx_fuser.ir.index import Shape
from fx_fuser.ir.reducers import SUM
from fx_fuser.ir.tensor.build import require
from fx_fuser.ir.tensor.nodes import Cast, Constant, Node, Reindex, Where
from fx_fuser.ir.tensor.value import Value, apply, gather, positions, resized, scatter, where


def _along(axis: int, index: Value, shape: Shape) -> list[Value]:
    """The coordinates that take `index` along one axis, and walk the others."""
    if index.dtype.is_floating_point and _holds_integers(index.node):
        index = index.to(torch.int64)
    return [index.expand(shape) if other == axis else positions(shape, other) for other in range(len(shape))]


def _holds_integers(node: Node) -> bool:
    """Whether only promotion made it a float, as when some labels are replaced by 0.0."""
    match node:
        case Constant(value=value):
            return float(value).is_integer()
        case Where(operands=(_, *choices)):
            return all(map(_holds_integers, choices))
        case Cast(bitwise=False, operands=(source,)) | Reindex(operands=(source,)):
            return _holds_integers(source)
    return not node.dtype.is_floating_point


def _require_inside(trace: Trace, index: Value, x: Value, apart_from: int | None) -> None:
    pairs = enumerate(zip(index.shape, x.shape, strict=False))
    inside = index.rank == x.rank and not any(trace.sizes.below(n, i) for axis, (i, n) in pairs if axis != apart_from)
    require(inside, f"an index of shape {list(index.shape)} does not fit in shape {list(x.shape)}")


@operation("ops.index_select")
def _index_select(trace: Trace, arg: Tensor, index: Tensor, dim: int) -> Value:
    require(index.rank <= 1, f"the index must be a vector, not of shape {list(index.shape)}")
    axis, index = axis_of(dim, arg.rank), index.expand(index.shape or (1,))
    return gather(arg, _along(axis, index.place(arg.rank, [axis]), resized(arg.shape, axis, index.shape[0])))


@operation("ops.gather")
def _gather(trace: Trace, arg: Tensor, index: Tensor, dim: int) -> Value:
    axis = axis_of(dim, arg.rank)
    _require_inside(trace, index, arg, axis)
    return gather(arg, _along(axis, index, index.shape))


@operation("ops.take_along_axis")
def _take_along_axis(trace: Trace, arg: Tensor, index: Tensor, dim: int) -> Value:
    require(index.rank == arg.rank, f"an index of shape {list(index.shape)} does not fit shape {list(arg.shape)}")
    axis = axis_of(dim, arg.rank)
    others = common_shape(trace, [resized(x.shape, axis, 1) for x in (arg, index)])
    source = arg.expand(resized(others, axis, arg.shape[axis]))
    return gather(source, _along(axis, index, resized(others, axis, index.shape[axis])))


@operation("ops.scatter")
def _scatter(trace: Trace, arg: Tensor, index: Tensor, src: Operand, dim: int) -> Value:
    axis = axis_of(dim, arg.rank)
    _require_inside(trace, index, arg, axis)
    if isinstance(src, Host):
        updates = src.to(arg.dtype)
    else:
        _require_inside(trace, index, src, None)
        updates = src.reindex(index.shape, lambda position: position)
    return scatter(arg, updates, _along(axis, index, index.shape))


@operation("ops.index_put_accumulate")
def _index_put_accumulate(trace: Trace, acc: Tensor, index: Tensor, value: Tensor) -> Value:
    require(acc.rank > 0 and index.rank == 1, f"it adds rows by a vector, not by shape {list(index.shape)}")
    shape = (*index.shape, *acc.shape[1:])
    is_small_integer = acc.dtype.itemsize < 4 and not acc.dtype.is_floating_point
    base = acc.to(torch.int32) if is_small_integer else acc.widen()  # the types that have atomics
    updates = expanded(trace, value, shape).to(base.dtype)
    return scatter(base, updates, _along(0, index.place(acc.rank, [0]), shape), SUM).to(acc.dtype)


@operation("ops.embedding_fwd")
def _embedding(
    trace: Trace,
    input: Tensor,
    weight: Tensor,
    padding_idx: Host | None = None,
    max_norm: Host | None = None,
    norm_type: Host | None = None,
    scale_grad_by_freq: Host | None = None,
    sparse: Host | None = None,
) -> Value:
    """`max_norm` rescales the rows that are returned, and leaves `weight` alone. The rest concern only gradients."""
    require(weight.rank == 2, f"the weight must be a matrix, not of shape {list(weight.shape)}")
    shape = (*input.shape, weight.shape[1])
    rows = gather(weight, [input.place(input.rank + 1, range(input.rank)), positions(shape, -1)])
    if max_norm is None:
        return rows
    wide = rows.widen()
    limit, power = (x.to(wide.dtype) for x in (max_norm, number(2.0) if norm_type is None else norm_type))
    norm = apply("pow", apply("pow", apply("abs", wide), power).reduce(SUM, [input.rank]), 1 / power)
    return where(norm > limit, wide * (limit / (norm + 1e-7)), wide).to(rows.dtype)
