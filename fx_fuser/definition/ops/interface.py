"""A definition's arguments and outputs."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fx_fuser.definition.boundary import Exit, as_signed
from fx_fuser.definition.layouts import order_of
from fx_fuser.definition.ops.operands import Moved, StoredType, Tensor, expanded, number
from fx_fuser.definition.ops.registry import operation
from fx_fuser.definition.trace import Host, Ordered, Trace, Unsigned
from fx_fuser.ir.index import Shape
from fx_fuser.ir.tensor.build import IllFormed, require
from fx_fuser.ir.tensor.nodes import Input, Output
from fx_fuser.ir.tensor.value import Value


@operation("define_tensor")
def _define_tensor(
    trace: Trace,
    shape: Sequence[int],
    contiguity: object = False,
    dtype: StoredType = torch.float32,
    is_cpu: bool = False,
    stride_order: Sequence[int] | None = None,
) -> Value:
    check_declaration(shape, contiguity, is_cpu, stride_order)
    if dtype != torch.uint64:
        return trace.tensor_argument(shape, dtype, is_cpu)
    trace.boundary.entries[len(trace.inputs)] = as_signed
    return Unsigned(trace.tensor_argument(shape, torch.int64, is_cpu).node)


def check_declaration(
    shape: Sequence[int], contiguity: object = False, is_cpu: bool = False, stride_order: Sequence[int] | None = None
) -> None:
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
    trace: Trace, output: Moved, alias_input: Tensor | None = None, stride_order: Sequence[int] | None = None
) -> None:
    if alias_input is None:
        trace.returns(
            output, output_strides(trace, output, stride_order), _exit(trace, output), may_alias=not stride_order
        )
    else:
        write_into(trace, output, alias_input)


def write_into(trace: Trace, output: Value, argument: Value) -> None:
    into = argument.node
    if not isinstance(into, Input) or into not in trace.inputs or into.strides is None:
        raise IllFormed("what is written in place must be one of the definition's tensors on the GPU")
    require(all(other.into is not into for other in trace.outputs), f"argument {into.position} is already written")
    write = Output(expanded(trace, trace.current(output).to(into.dtype), into.shape).node, into.strides, into)
    trace.outputs.append(write)
    trace.written[trace.tensors[into]] = write
    if output.dtype == into.dtype and output.shape == into.shape and not trace.is_argument(output):
        trace.written[output] = write


def output_strides(trace: Trace, x: Value, stride_order: Sequence[int] | None) -> Shape:
    return trace.natural_strides(Ordered(x.node, order_of(stride_order, x.rank)) if stride_order else trace.current(x))


def _exit(trace: Trace, output: Value) -> Exit | None:
    match output:
        case Unsigned():
            return lambda result, _: result.view(torch.uint64)
        case Value(node=Input(position=position, strides=None)) if trace.is_argument(output):
            return lambda _, arguments: arguments[position].detach().clone()  # a tensor on the CPU stays there
    return None
