"""`fd.ir`: the IR's own nodes, which nvFuser has no words for. Saved reproducers use them, so they may only grow.

Sizes and indices are formulas over the names that `let` gives, and over `d0`, `d1`... for the axes of the result.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fx_fuser.definition.ops.operands import Dims, Operand, Tensor, checked_shape, common_shape, formula, number, read
from fx_fuser.definition.ops.registry import operation
from fx_fuser.definition.trace import Trace
from fx_fuser.ir import reducers
from fx_fuser.ir.index import Index, Shape
from fx_fuser.ir.ops import OPS
from fx_fuser.ir.reducers import Reducer
from fx_fuser.ir.tensor import build
from fx_fuser.ir.tensor import value as values
from fx_fuser.ir.tensor.build import IllFormed, require
from fx_fuser.ir.tensor.matmul import matmul
from fx_fuser.ir.tensor.nodes import Input, Output
from fx_fuser.ir.tensor.value import Value

_REDUCERS = {reducer.name: reducer for reducer in vars(reducers).values() if isinstance(reducer, Reducer)}


def _reducer(name: str) -> Reducer:
    require(name in _REDUCERS, f"there is no reducer {name!r}; the reducers are {', '.join(_REDUCERS)}")
    return _REDUCERS[name]


def _shape(trace: Trace, texts: Sequence[object]) -> Shape:
    return checked_shape(trace, [formula(text, trace.names) for text in texts])


def _at(trace: Trace, text: object, index: Shape) -> Index:
    return formula(text, trace.names | {f"d{axis}": position for axis, position in enumerate(index)})


@operation("ir.let")
def _let(trace: Trace, name: str, arg: Operand, *, size: int | None = None, stride: int | None = None) -> None:
    """Name an integer scalar, or one size or stride of an argument."""
    if size is None and stride is None:
        trace.names[name] = read(trace, "arg", "Index", arg)
        return
    if not isinstance(arg.node, Input):
        raise IllFormed("only an argument's sizes and strides can be named")
    axis, among = (stride, arg.node.strides or ()) if size is None else (size, arg.shape)
    if axis is None or not 0 <= axis < len(among):
        raise IllFormed(f"there is no axis {axis} among {len(among)}")
    trace.names[name] = among[axis]


@operation("ir.expect")
def _expect(trace: Trace, arg: Tensor, shape: Sequence[object]) -> None:
    wanted = _shape(trace, shape)
    fits = len(wanted) == arg.rank and all(trace.sizes.equate(a, b) for a, b in zip(arg.shape, wanted, strict=True))
    require(fits, f"shape {list(arg.shape)} is not {list(wanted)}")


@operation("ir.constant")
def _constant(trace: Trace, value: object, shape: Sequence[object], dtype: torch.dtype) -> Value:
    if not isinstance(value, int | float):
        raise IllFormed(f"value must be a number, not {value!r}")
    return Value(number(value, dtype).expand(_shape(trace, shape)).node)


@operation("ir.iota")
def _iota(trace: Trace, value: object, shape: Sequence[object]) -> Value:
    return values.iota(_shape(trace, shape), lambda index: _at(trace, value, index))


@operation("ir.apply")
def _apply(trace: Trace, name: str, operands: Sequence[Operand]) -> Value:
    require(name in OPS and len(operands) > 0, f"the IR has no op {name!r} of {len(operands)} operands")
    common_shape(trace, [x.shape for x in operands])
    return values.apply(name, *operands)


@operation("ir.bitcast")
def _bitcast(trace: Trace, arg: Operand, dtype: torch.dtype) -> Value:
    return Value(build.bitcast(arg.node, dtype))


@operation("ir.reindex")
def _reindex(trace: Trace, arg: Operand, shape: Sequence[object], index: Sequence[object]) -> Value:
    return arg.reindex(_shape(trace, shape), lambda own: [_at(trace, text, own) for text in index])


@operation("ir.gather")
def _gather(trace: Trace, arg: Operand, at: Sequence[Operand]) -> Value:
    require(len(at) > 0, "it needs a coordinate for each axis")
    return values.gather(arg, at)


@operation("ir.scatter")
def _scatter(trace: Trace, arg: Operand, updates: Operand, at: Sequence[Operand], by: str | None = None) -> Value:
    return values.scatter(arg, updates, at, None if by is None else _reducer(by))


@operation("ir.reduce")
def _reduce(trace: Trace, arg: Operand, by: str, dims: Dims, member: str = "value") -> Value:
    return Value(build.reduce(_reducer(by), arg.node, dims, member))


@operation("ir.scan")
def _scan(trace: Trace, arg: Operand, by: str, dim: int) -> Value:
    return Value(build.scan(_reducer(by), arg.node, dim))


@operation("ir.sort")
def _sort(trace: Trace, arg: Operand, dim: int, count: int, descending: bool, member: str = "value") -> Value:
    return Value(build.sort(arg.node, dim, count, descending, member))


@operation("ir.matmul")
def _matmul(
    trace: Trace, left: Operand, right: Operand, addend: Operand | None = None, alpha: float = 1, beta: float = 1
) -> Value:
    return Value(matmul(left.node, right.node, None if addend is None else addend.node, alpha, beta))


@operation("ir.output")
def _output(trace: Trace, arg: Operand, strides: Sequence[object]) -> None:
    require(len(strides) == arg.rank, f"{len(strides)} strides do not fit shape {list(arg.shape)}")
    trace.outputs.append(Output(arg.node, _shape(trace, strides)))
