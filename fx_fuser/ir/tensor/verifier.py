"""Checks a whole fusion in one pass. It refuses what is provably wrong, and lets pass what it cannot decide."""

from collections.abc import Iterable

import torch

from fx_fuser.ir import index as ix
from fx_fuser.ir.dtypes import C_NAMES, dtype_name
from fx_fuser.ir.index import Expr, Index, Shape, Symbol
from fx_fuser.ir.layout import overlaps
from fx_fuser.ir.tensor import build
from fx_fuser.ir.tensor.build import IllFormed, normal_strides, require
from fx_fuser.ir.tensor.matmul import matmul
from fx_fuser.ir.tensor.nodes import (
    Cast,
    Concat,
    Constant,
    Elementwise,
    Fusion,
    Gather,
    Input,
    Iota,
    MatMul,
    Node,
    Output,
    Reduce,
    Reindex,
    Scan,
    Scatter,
    Sort,
    Where,
    axes_of,
)


def verify(fusion: Fusion) -> None:
    """Raise `IllFormed`, naming the first fault."""
    inputs = frozenset(fusion.inputs)
    positions = [x.position for x in fusion.inputs]
    require(len(set(positions)) == len(positions), f"two inputs share a position: {positions}")
    sizes = _bound_sizes(fusion)
    for node in dict.fromkeys((*fusion.inputs, *fusion.nodes)):
        if isinstance(node, Input):
            require(node in inputs, f"input {node.position} is read, but is not among the fusion's inputs")
        _check_symbols(node, sizes)
        _check_type(node)
        if isinstance(node, Reindex):
            _check_range(node)
    for number, output in enumerate(fusion.outputs):
        _require_bound(output.strides, sizes)
        _check_output(f"output {number}", output, inputs)
    written = [output.into for output in fusion.outputs if output.into is not None]
    require(len(set(written)) == len(written), "two outputs are written into the same input")


def _bound_sizes(fusion: Fusion) -> frozenset[Symbol]:
    declared = (size for x in fusion.inputs for size in (*x.shape, *(x.strides or ())))
    alone = [size.atom for size in declared if isinstance(size, Expr) and isinstance(size.atom, Symbol)]
    return frozenset(symbol for symbol in (*alone, *dict(fusion.sizes)) if symbol.stop is None)


def _require_bound(expressions: Iterable[Index], known: frozenset[Symbol], axes: tuple[Symbol, ...] = ()) -> None:
    for expression in expressions:
        if unknown := (ix.symbols(expression) - known).difference(axes):
            raise IllFormed(f"nothing gives a value to {min(map(str, unknown))} in {expression}")


def _check_symbols(node: Node, sizes: frozenset[Symbol]) -> None:
    _require_bound(node.shape, sizes)
    match node:
        case Input(strides=strides):
            _require_bound(strides or (), sizes)
        case Iota(value=value):
            _require_bound((value,), sizes, axes_of(node.shape))
        case Reindex(index=index):
            _require_bound(index, sizes, axes_of(node.shape))


def _check_type(node: Node) -> None:
    kind = type(node).__name__
    if node.dtype not in C_NAMES or any(isinstance(extent, int) and extent < 0 for extent in node.shape):
        raise IllFormed(f"{kind} cannot have the type {_type_name(node.dtype, node.shape)}")
    dtype, shape = _inferred_type(node)
    if (node.dtype, node.shape) != (dtype, shape):
        raise IllFormed(f"{kind} claims to be {_type_name(node.dtype, node.shape)}, but is {_type_name(dtype, shape)}")


def _type_name(dtype: torch.dtype, shape: Shape) -> str:
    return f"{dtype_name(dtype)}{list(shape)}"


def _inferred_type(node: Node) -> tuple[torch.dtype, Shape]:
    """The dtype and shape that a node's operands imply. The rules live in `build`, so most nodes are built again."""
    match node, node.operands:
        case Input(position=position, strides=strides), ():
            if strides is None:
                return node.dtype, ()
            rebuilt: Node = build.tensor_input(position, node.shape, strides, node.dtype)
        case Constant(value=value), ():
            if isinstance(value, float) != node.dtype.is_floating_point:
                raise IllFormed(f"{value!r} is not a value of {dtype_name(node.dtype)}")
            return node.dtype, node.shape
        case Iota(), ():
            return torch.int64, node.shape
        case Reindex(index=index), (x,):
            require(len(index) == len(x.shape), f"an index of rank {len(index)} into a tensor of rank {len(x.shape)}")
            return x.dtype, node.shape
        case Cast(bitwise=False), (x,):
            return node.dtype, x.shape
        case Cast(), (x,):
            rebuilt = build.bitcast(x, node.dtype)
        case Elementwise(op=op), (_, *_):
            rebuilt = build.apply(op.name, *node.operands)
        case Where(), (condition, a, b):
            rebuilt = build.where(condition, a, b)
        case Concat(axis=axis), (_, *_):
            rebuilt = build.concat(node.operands, axis)
        case Gather(), (x, _, *_):
            rebuilt = build.gather(x, node.operands[1:])
        case Scatter(reducer=reducer), (base, updates, *coordinates):
            rebuilt = build.scatter(base, updates, coordinates, reducer)
        case Reduce(reducer=reducer, axes=axes, member=member), (x,):
            rebuilt = build.reduce(reducer, x, axes, member)
        case Sort(order=order, axis=axis, member=member), (x,):
            rebuilt = build.sort(x, axis, order.count, order.descending, member)
        case MatMul(alpha=alpha, beta=beta), (left, right, *addend):
            rebuilt = matmul(left, right, next(iter(addend), None), alpha, beta)
        case Scan(reducer=reducer, axis=axis, member=member), (x,):
            rebuilt = build.scan(reducer, x, axis, member)
        case _:
            raise IllFormed(f"{type(node).__name__} cannot have {len(node.operands)} operands")
    return rebuilt.dtype, rebuilt.shape


def _check_range(node: Reindex) -> None:
    """Refuse an index map that provably leaves its operand, as `d0 + 2` with d0 < 4 leaves an axis of 5.

    It tries the corners at which a linear map is least and greatest. `bounds` would not do: it need not be tight.
    """
    if any(ix.at_most(size, 0) for size in node.shape):
        return
    axes = axes_of(node.shape)
    for position, extent in zip(node.index, node.operands[0].shape, strict=True):
        used = [axis for axis in axes if axis in ix.symbols(position)]
        falling = {axis for axis in used if ix.at_most(ix.stride_of(position, axis) or 0, -1)}
        for greatest in (False, True):
            corner = {axis: (axis.stop or 0) - 1 if (axis in falling) != greatest else 0 for axis in used}
            reached = ix.substitute(position, corner)
            if ix.at_most(reached, -1) or ix.at_most(extent, reached):
                raise IllFormed(f"the index {position} reaches {reached}, outside an axis of {extent} elements")


def _check_output(name: str, output: Output, inputs: frozenset[Input]) -> None:
    value, into = output.value, output.into
    if len(output.strides) != len(value.shape):
        raise IllFormed(f"{name} has {len(output.strides)} strides for {len(value.shape)} axes")
    if overlaps(value.shape, output.strides):
        raise IllFormed(f"{name} overlaps itself: shape {list(value.shape)}, strides {list(output.strides)}")
    if into is None:
        return
    where = f"input {into.position}"
    if into not in inputs or into.strides is None:
        raise IllFormed(f"{name} is written into {where}, which is not one of the fusion's tensors")
    if (into.dtype, into.shape) != (value.dtype, value.shape):
        types = f"{_type_name(value.dtype, value.shape)}, but {where} is {_type_name(into.dtype, into.shape)}"
        raise IllFormed(f"{name} is {types}")
    if normal_strides(value.shape, output.strides) != normal_strides(into.shape, into.strides):
        raise IllFormed(f"{name} has strides {list(output.strides)}, but {where} has {list(into.strides)}")
