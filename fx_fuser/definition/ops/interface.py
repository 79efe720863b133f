"""A definition's arguments and outputs."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fx_fuser.definition.layouts import order_of
from fx_fuser.definition.ops.operands import Operand, Tensor, expanded, number
from fx_fuser.definition.ops.registry import operation
from fx_fuser.definition.trace import Host, Ordered, Trace
from fx_fuser.ir.tensor.build import IllFormed, require
from fx_fuser.ir.tensor.nodes import Input, Output
from fx_fuser.ir.tensor.value import Value


@operation("define_tensor")
def _define_tensor(
    trace: Trace,
    shape: Sequence[int],
    contiguity: object = False,
    dtype: torch.dtype = torch.float32,
    is_cpu: bool = False,
    stride_order: Sequence[int] | None = None,
) -> Value:
    """The declared layout is only checked for sense. Kernels are made for the strides that each call really has."""
    require(all(size >= -1 for size in shape), f"{list(shape)} is not a shape; -1 stands for any size")
    if isinstance(contiguity, list):  # early releases left out the axes of one element
        counts = len(shape), sum(size != 1 for size in shape)
        require(len(contiguity) in counts, f"contiguity has {len(contiguity)} entries for shape {list(shape)}")
    flags = contiguity if isinstance(contiguity, list) else [contiguity]
    require(all(flag in (True, False, None) for flag in flags), f"contiguity is True, False or None, not {contiguity}")
    if stride_order:
        order_of(stride_order, len(shape))
    require(not (is_cpu and shape), f"only a tensor with no axes can be on the CPU, not one of shape {list(shape)}")
    return trace.tensor_argument(shape, dtype, is_cpu)


@operation("define_scalar")
def _define_scalar(trace: Trace, value: object = None, dtype: torch.dtype | None = None) -> Host:
    if value is None:
        return trace.scalar_argument(dtype or torch.float64)
    if not isinstance(value, int | float):
        raise IllFormed(f"value must be a bool, an int, a float or None, not a {type(value).__name__}")
    return number(value, dtype)


@operation("define_vector")
def _define_vector(
    trace: Trace, values: Sequence[Host] | None = None, dtype: torch.dtype = torch.int64, *, size: int = 0
) -> list[Host]:
    if values is None:
        return [trace.scalar_argument(torch.int64) for _ in range(size)]
    require(not any(x.dtype.is_floating_point for x in values), "a vector holds integers, not floats")
    return list(values)


@operation("add_output")
def _add_output(
    trace: Trace, output: Operand, alias_input: Tensor | None = None, stride_order: Sequence[int] | None = None
) -> None:
    if alias_input is None:
        if written := next((other for other in trace.outputs if other.into is output.node), None):
            output = Value(written.value)
        laid_out = Ordered(output.node, order_of(stride_order, output.rank)) if stride_order else output
        trace.outputs.append(Output(output.node, trace.natural_strides(laid_out)))
        return
    into = alias_input.node
    if not isinstance(into, Input) or into not in trace.inputs or into.strides is None:
        raise IllFormed("alias_input must be one of the definition's tensors on the GPU")
    require(all(other.into is not into for other in trace.outputs), f"argument {into.position} is already written")
    trace.outputs.append(Output(expanded(trace, output.to(into.dtype), into.shape).node, into.strides, into))
