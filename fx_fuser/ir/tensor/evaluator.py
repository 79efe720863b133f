"""Runs a fusion with ATen, one node at a time.

It is plain so that it can be the oracle for every later stage. It is also what a segment falls back on when its kernels
cannot be built, and is slow there: each view becomes a gather through int64 indices of its full size.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, assert_never

import torch
from torch import Tensor

from fx_fuser.ir import index as ix
from fx_fuser.ir.dtypes import dtype_name
from fx_fuser.ir.index import Expr, Shape, Symbol
from fx_fuser.ir.reducers import Reducer
from fx_fuser.ir.tensor.build import require
from fx_fuser.ir.tensor.nodes import (
    Cast,
    Computed,
    Concat,
    Constant,
    Elementwise,
    Fusion,
    Gather,
    Input,
    Iota,
    MatMul,
    Node,
    Reduce,
    Reindex,
    Scan,
    Scatter,
    Sort,
    Where,
    axes_of,
)

Sizes = Mapping[Symbol, int]

_SCANS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "sum": torch.cumsum,
    "prod": torch.cumprod,
    "max": lambda x, axis: x.cummax(axis).values,
    "min": lambda x, axis: x.cummin(axis).values,
}
_SCATTER_REDUCTIONS = {"sum": "sum", "prod": "prod", "max": "amax", "min": "amin"}


def bind_sizes(fusion: Fusion, arguments: Sequence[Any]) -> dict[Symbol, int]:
    """The value that these arguments give each size symbol."""
    sizes = {symbol: int(arguments[position]) for symbol, position in fusion.sizes}
    tensors = [(x, arguments[x.position]) for x in fusion.inputs if x.strides is not None]
    # Shapes come first, because an axis of one element may have any stride.
    pairs = [pair for x, tensor in tensors for pair in zip(x.shape, tensor.shape, strict=False)]
    pairs += [pair for x, tensor in tensors for pair in zip(x.strides or (), tensor.stride(), strict=False)]
    for declared, actual in pairs:
        if isinstance(declared, Expr) and isinstance(declared.atom, Symbol):
            sizes.setdefault(declared.atom, actual)
    return sizes


@torch.no_grad()
def evaluate(fusion: Fusion, arguments: Sequence[Any], device: torch.device | str | None = None) -> tuple[Tensor, ...]:
    """One tensor for each output. The device is by default that of the tensor arguments, or else the CPU."""
    sizes = bind_sizes(fusion, arguments)
    devices = (arguments[x.position].device for x in fusion.inputs if x.strides is not None)
    where = torch.device(device or next(devices, "cpu"))
    values: dict[Node, Tensor] = {}
    readers = Counter(operand for node in fusion.nodes for operand in node.operands)
    readers.update(output.value for output in fusion.outputs)
    for node in fusion.nodes:
        if isinstance(node, Input):
            values[node] = _argument(node, arguments[node.position], sizes).to(where)
        else:
            values[node] = _compute(node, [values[operand] for operand in node.operands], sizes, where)
        readers.subtract(node.operands)
        for finished in {operand for operand in node.operands if not readers[operand]}:
            del values[finished]

    # Every result is copied out before any input is written, since a value may be a view of an input.
    results = []
    for output in fusion.outputs:
        value = values[output.value]
        result = torch.empty_strided(value.shape, _concrete(output.strides, sizes), dtype=value.dtype, device=where)
        results.append(result.copy_(value))
    return tuple(
        result if output.into is None else arguments[output.into.position].copy_(result)
        for output, result in zip(fusion.outputs, results, strict=True)
    )


def _concrete(shape: Shape, sizes: Sizes) -> tuple[int, ...]:
    return tuple(ix.evaluate(extent, sizes) for extent in shape)


def _argument(node: Input, argument: Any, sizes: Sizes) -> Tensor:
    if not isinstance(argument, Tensor):
        argument = torch.tensor(argument, dtype=torch.float64 if isinstance(argument, float) else None, device="cpu")
    if node.strides is None:
        argument = argument.to(node.dtype)
    shape = _concrete(node.shape, sizes)
    require(
        (argument.dtype, argument.shape) == (node.dtype, shape),
        f"argument {node.position} is {dtype_name(argument.dtype)}{list(argument.shape)}, "
        f"not {dtype_name(node.dtype)}{list(shape)}",
    )
    return argument


def _compute(node: Computed, operands: list[Tensor], sizes: Sizes, device: torch.device) -> Tensor:
    shape = _concrete(node.shape, sizes)
    if 0 in shape and not isinstance(node, Scatter):
        return torch.empty(shape, dtype=node.dtype, device=device)
    match node:
        case Constant(value=value):
            wide = torch.float64 if node.dtype.is_floating_point else torch.int64
            return torch.tensor(value, dtype=wide, device=device).to(node.dtype).expand(shape)
        case Iota(value=position):
            return _tabulate((position,), node.shape, sizes, device)[0]
        case Elementwise(op=op):
            return op.reference(*operands)
        case Cast(bitwise=bitwise):
            return operands[0].view(node.dtype) if bitwise else operands[0].to(node.dtype)
        case Where():
            return torch.where(operands[0], _movable(operands[1]), _movable(operands[2])).view(node.dtype)
        case Reindex(index=index):
            return _gather(operands[0], _tabulate(index, node.shape, sizes, device)).expand(shape)
        case Concat(axis=axis):
            return torch.cat([_movable(piece) for piece in operands], axis).view(node.dtype)
        case Gather():
            return _gather(operands[0], operands[1:])
        case Scatter(reducer=reducer):
            return _scatter(operands[0], operands[1], operands[2:], reducer)
        case Reduce(reducer=reducer, axes=axes, member=member):
            x = operands[0]
            kept = [axis for axis in range(x.ndim) if axis not in axes]
            rows = x.permute((*kept, *axes)).reshape(*shape, math.prod(x.shape[axis] for axis in axes))
            return _reduce_rows(reducer, rows, member).to(node.dtype)
        case Sort(order=order, axis=axis, member=member):
            values, places = operands[0].sort(stable=True, dim=axis, descending=order.descending)
            return (places if member == "position" else values).narrow(axis, 0, order.count)
        case MatMul(alpha=alpha, beta=beta):
            left, right, *addend = operands
            with torch.autocast(device.type, enabled=False):
                if not addend:
                    return left @ right
                return (torch.addmm if left.dim() == 2 else torch.baddbmm)(
                    addend[0], left, right, beta=beta, alpha=alpha
                )
        case Scan(reducer=reducer, axis=axis):
            return _SCANS[reducer.name](operands[0], axis).to(node.dtype)
        case _:
            assert_never(node)


def _movable(x: Tensor) -> Tensor:
    """The 8-bit floats as bytes, since few of ATen's ops take them."""
    return x.view(torch.uint8) if x.is_floating_point() and x.itemsize == 1 else x


def _tabulate(index: Shape, shape: Shape, sizes: Sizes, device: torch.device) -> list[Tensor]:
    """The value of each expression at every element of `shape`."""
    extents = _concrete(shape, sizes)
    values: dict[Symbol, Any] = dict(sizes)
    for place, axis in enumerate(axes_of(shape)):
        values[axis] = torch.arange(extents[place], device=device).view(-1, *[1] * (len(shape) - place - 1))
    return [torch.as_tensor(ix.evaluate(i, values), device=device).expand(extents) for i in index]


def _positions(x: Tensor, coordinates: Sequence[Tensor]) -> Tensor:
    """The row-major position in `x` of each coordinate: 11 for (2, 3) in a [5, 4] tensor. Raises if one is outside."""
    positions = torch.zeros((), dtype=torch.int64, device=x.device)
    for axis, (coordinate, extent) in enumerate(zip(coordinates, x.shape, strict=True)):
        wide = coordinate.long()
        outside = wide[(wide < 0) | (wide >= extent)]
        if outside.numel():
            raise IndexError(f"index {outside[0].item()} is out of bounds for axis {axis} with size {extent}")
        positions = positions * extent + wide
    return positions


def _gather(x: Tensor, coordinates: Sequence[Tensor]) -> Tensor:
    return _movable(x).reshape(-1)[_positions(x, coordinates)].view(x.dtype)


def _scatter(base: Tensor, updates: Tensor, coordinates: Sequence[Tensor], reducer: Reducer | None) -> Tensor:
    positions = _positions(base, coordinates).expand(updates.shape).reshape(-1)
    flat, updates = base.reshape(-1), updates.reshape(-1)
    if reducer is None:
        return _movable(flat).index_put((positions,), _movable(updates)).view(base.dtype).view(base.shape)
    wide = torch.int64 if not base.is_floating_point() else torch.float32 if base.itemsize == 1 else base.dtype
    combined = flat.to(wide).scatter_reduce(0, positions, updates.to(wide), _SCATTER_REDUCTIONS[reducer.name])
    return combined.to(base.dtype).view(base.shape)


def _reduce_rows(reducer: Reducer, rows: Tensor, member: str) -> Tensor:
    match reducer.name, member:
        case "sum", _:
            return rows.sum(-1)
        case "prod", _:
            return rows.prod(-1)
        case ("max", _) | ("argmax", "value") | ("softmax", "max"):
            return _or_initial(rows, greatest=False).amax(-1)
        case ("min", _) | ("argmin", "value"):
            return _or_initial(rows, greatest=True).amin(-1)
        case "argmax", "position":
            return _or_initial(rows, greatest=False).max(-1).indices
        case "argmin", "position":
            return _or_initial(rows, greatest=True).min(-1).indices
        case "welford", "mean":
            return rows.mean(-1)
        case "welford", "m2":
            return (rows - rows.mean(-1, keepdim=True)).square().sum(-1)
        case "softmax", "sum":
            return (rows - _or_initial(rows, greatest=False).amax(-1, keepdim=True)).exp().sum(-1)
    raise TypeError(f"cannot evaluate the {member} of {reducer}")


def _or_initial(rows: Tensor, greatest: bool) -> Tensor:
    """`rows`, or if they are empty, rows that hold the greatest or the least value of their type."""
    if rows.shape[-1]:
        return rows
    limits: tuple[float, float] = (-math.inf, math.inf) if rows.is_floating_point() else (False, True)
    if not rows.is_floating_point() and rows.dtype != torch.bool:
        limits = torch.iinfo(rows.dtype).min, torch.iinfo(rows.dtype).max
    return rows.new_full((*rows.shape[:-1], 1), limits[greatest])
