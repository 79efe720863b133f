"""Tensors made from nothing. An `empty` one holds zeros, which cost nothing until they are stored."""

from dataclasses import replace

import torch

from fx_fuser.ir.index import Index
from fx_fuser.ir.tensor.value import Value, apply, fma, lift, positions, where
from fx_fuser.passes.convert.operands import Scalar, rounded
from fx_fuser.passes.convert.registry import Call, Result, aten, prims, rule


@rule(aten.zeros.default, aten.zeros_like, aten.new_zeros, aten.zero, cheap=True)
@rule(aten.empty.memory_format, aten.empty_like, aten.new_empty, cheap=True)
@rule(aten.empty_strided, aten.empty_permuted, aten.new_empty_strided, cheap=True)
def zeros(call: Call, *description: object) -> int:
    return 0


@rule(aten.ones.default, aten.ones_like, aten.new_ones, cheap=True)
def _ones(call: Call, *description: object) -> int:
    return 1


@rule(aten.full.default, aten.full_like, aten.new_full, aten.fill, aten.scalar_tensor, cheap=True)
def _full(call: Call, *arguments: Scalar) -> Scalar:
    return arguments[-1]


@rule(aten.arange.default, cheap=True)
def _count(call: Call, end: Scalar) -> Value:
    return positions(call.shape, 0)


@rule(aten.arange.start, aten.arange.start_step, cheap=True)
def _arange(call: Call, start: Scalar, end: Scalar | None, step: Scalar = 1) -> Value:
    dtype = call.opmath if call.dtype.is_floating_point else torch.int64
    steps = positions(call.shape, 0).to(dtype)
    if step != 1:
        return fma(lift(step, dtype), steps, lift(start, dtype))
    return steps if start == 0 else steps + lift(start, dtype)


@rule(prims.iota.default, cheap=True)
def _iota(call: Call, length: Index, start: Index, step: Index, requires_grad: bool) -> Value:
    return positions(call.shape, 0) * step + start


@rule(aten.linspace, cheap=True)
def _linspace(call: Call, start: Scalar, end: Scalar, steps: Index) -> Scalar:
    """Each half counts from its own end, so that both ends are exact."""
    if steps == 1:
        return start
    dtype = call.opmath if call.dtype.is_floating_point else torch.float32
    first, last = (lift(x, call.dtype).to(dtype) for x in (start, end))
    step = (last - first) / (steps - 1)
    position = positions(call.shape, 0)
    from_last = (position - (steps - 1)).to(dtype)
    return where(position < steps // 2, fma(step, position.to(dtype), first), fma(step, from_last, last))


@rule(aten.logspace)
def _logspace(call: Call, start: Scalar, end: Scalar, steps: Index, base: Scalar) -> Value:
    """Eager on CUDA rounds the exponent to a float result's type, and computes an integer result in float32."""
    first, last = (lift(x, call.dtype) for x in (start, end))
    exact = replace(call, results=(Result(call.shape, call.dtype if call.dtype.is_floating_point else torch.float32),))
    return apply("pow", rounded(base, exact.dtype), rounded(_linspace(exact, first, last, steps), exact.dtype))


@rule(aten.eye, cheap=True)
def _eye(call: Call, *sizes: Index) -> Value:
    return positions(call.shape, 0).eq(positions(call.shape, 1))
