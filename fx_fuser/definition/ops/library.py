"""Matrix products and attention. They run in PyTorch's libraries, between kernels."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fx_fuser.definition.ops.operands import Tensor, common_shape, expanded
from fx_fuser.definition.ops.registry import operation
from fx_fuser.definition.trace import Host, Trace
from fx_fuser.ir.dtypes import compute_dtype, dtype_name
from fx_fuser.ir.tensor.build import require
from fx_fuser.ir.tensor.value import Value

aten = torch.ops.aten


def _require_floats(*operands: Value) -> None:
    dtypes = [x.dtype for x in operands]
    alike = len(set(dtypes)) == 1 and dtypes[0].is_floating_point and dtypes[0].itemsize > 1
    require(alike, f"it takes floats of one type, not {' and '.join(map(dtype_name, dtypes))}")


@operation("ops.matmul")
def _matmul(trace: Trace, arg1: Tensor, arg2: Tensor) -> Value:
    _require_floats(arg1, arg2)
    a, b = arg1.shape, arg2.shape
    fits = len(a) > 0 and len(b) > 0 and trace.sizes.equate(a[-1], b[-2:][0])
    require(fits, f"cannot multiply shapes {list(a)} and {list(b)}")
    shape = (*common_shape(trace, [a[:-2], b[:-2]]), *a[-2:-1], *b[1:][-1:])
    return trace.call(lambda _, x, y: [torch.matmul(x, y)], (arg1, arg2), [(shape, arg1.dtype)])[0]


@operation("ops.linear")
def _linear(trace: Trace, arg1: Tensor, arg2: Tensor, bias: Tensor | None = None) -> Value:
    _require_floats(arg1, arg2, *([] if bias is None else [bias]))
    a, weight = arg1.shape, arg2.shape
    fits = len(a) > 0 and len(weight) == 2 and trace.sizes.equate(a[-1], weight[1])
    require(fits, f"cannot apply a weight of shape {list(weight)} to shape {list(a)}")
    operands = arg1, arg2, None if bias is None else expanded(trace, bias, weight[:1])
    return trace.call(lambda _, *xs: [torch.nn.functional.linear(*xs)], operands, [((*a[:-1], weight[0]), arg1.dtype)])[
        0
    ]


def _require_heads(trace: Trace, query: Value, key: Value, value: Value) -> None:
    _require_floats(query, key, value)
    q, k, v = query.shape, key.shape, value.shape
    pairs = zip((*q[:2], *q[3:], *k), (*k[:2], *k[3:], *v), strict=False)
    fits = len(q) == len(k) == len(v) == 4 and all(trace.sizes.equate(a, b) for a, b in pairs)
    require(fits, f"shapes {list(q)}, {list(k)} and {list(v)} are not [batch, heads, tokens, features] of one model")


@operation("ops.sdpfa_fwd")
def _attention(
    trace: Trace,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: Host | None = None,
    is_causal: Host | None = None,
    scale: Host | None = None,
) -> tuple[Value, ...]:
    """The output, the log of each row's sum, and two tensors from which the backward redraws the dropout."""
    _require_heads(trace, query, key, value)
    results = [(query.shape, query.dtype), (query.shape[:3], compute_dtype(query.dtype))]
    results += [((2,), torch.int64), ((), torch.int64)]
    return tuple(trace.call(_run_attention, (dropout_p, is_causal, scale, query, key, value), results))


@operation("ops.sdpfa_bwd")
def _attention_backward(
    trace: Trace,
    grad_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_sumexp: Tensor,
    dropout_p: Host | None = None,
    is_causal: Host | None = None,
    philox_seed: Tensor | None = None,
    philox_offset: Tensor | None = None,
    scale: Host | None = None,
) -> tuple[Value, ...]:
    _require_heads(trace, query, key, value)
    _require_floats(query, grad_output, output)
    require(philox_seed is not None and philox_offset is not None, "it needs philox_seed and philox_offset")
    grad_output, output = (expanded(trace, x, query.shape) for x in (grad_output, output))
    tensors = grad_output, query, key, value, output, expanded(trace, log_sumexp, query.shape[:3])
    operands = dropout_p, is_causal, scale, philox_seed, philox_offset, *tensors
    return tuple(trace.call(_run_attention_backward, operands, [(x.shape, x.dtype) for x in (query, key, value)]))


def _packed(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Flash attention reads the last axis as if it had no gaps."""
    return [x if x.stride(-1) == 1 else x.contiguous() for x in tensors]


def _run_attention(
    device: torch.device, dropout: float | None, causal: bool | None, scale: float | None, *tensors: torch.Tensor
) -> Sequence[torch.Tensor]:
    arguments = *_packed(tensors), float(dropout or 0), bool(causal)
    if device.type == "cpu":
        output, log_sum = aten._scaled_dot_product_flash_attention_for_cpu(*arguments, scale=scale)
        return output, log_sum, torch.zeros(2, dtype=torch.int64), torch.zeros((), dtype=torch.int64)
    output, log_sum, *_, seed, offset, _ = aten._scaled_dot_product_flash_attention(*arguments, scale=scale)
    return output, log_sum, seed.view(torch.int64), offset.view(torch.int64)


def _run_attention_backward(
    device: torch.device,
    dropout: float | None,
    causal: bool | None,
    scale: float | None,
    seed: torch.Tensor,
    offset: torch.Tensor,
    *tensors: torch.Tensor,
) -> Sequence[torch.Tensor]:
    settings, packed = (float(dropout or 0), bool(causal)), [*_packed(tensors[:-1]), tensors[-1].contiguous()]
    if device.type == "cpu":
        return aten._scaled_dot_product_flash_attention_for_cpu_backward(*packed, *settings, scale=scale)
    lengths = None, None, tensors[1].size(2), tensors[2].size(2)
    state = seed.view(torch.uint64), offset.to(device).view(torch.uint64)
    return aten._scaled_dot_product_flash_attention_backward(*packed, *lengths, *settings, *state, scale=scale)
