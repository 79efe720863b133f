"""Attention, which runs in PyTorch's libraries, between kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import torch

from fx_fuser.definition.boundary import as_signed
from fx_fuser.definition.layouts import Order, natural_order
from fx_fuser.definition.ops.operands import Seed, Tensor, expanded, require_floats
from fx_fuser.definition.ops.registry import operation
from fx_fuser.definition.trace import Host, Trace, Unsigned
from fx_fuser.ir.dtypes import compute_dtype
from fx_fuser.ir.reducers import MAX, SUM
from fx_fuser.ir.tensor.build import require
from fx_fuser.ir.tensor.nodes import Input
from fx_fuser.ir.tensor.value import Value, apply, lift, positions, where

aten = torch.ops.aten


def _require_heads(trace: Trace, query: Value, key: Value, value: Value) -> None:
    require_floats(query, key, value)
    q, k, v = query.shape, key.shape, value.shape
    pairs = zip((*q[:2], *q[3:], *k[:3]), (*k[:2], *k[3:], *v[:3]), strict=False)
    fits = len(q) == len(k) == len(v) == 4 and all(trace.sizes.equate(a, b) for a, b in pairs)
    require(fits, f"shapes {list(q)}, {list(k)} and {list(v)} are not [batch, heads, tokens, features] of one model")


def _require_one_width(trace: Trace, key: Value, value: Value) -> None:
    fits = trace.sizes.equate(key.shape[3], value.shape[3])
    require(fits, f"flash attention needs keys and values of one width, not {key.shape[3]} and {value.shape[3]}")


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
    _require_one_width(trace, key, value)
    order = natural_order(query.node, trace.sizes)
    results = [(query.permute(order).shape, query.dtype), (query.shape[:3], compute_dtype(query.dtype))]
    results += [((2,), torch.int64), ((), torch.int64)]
    operands = dropout_p, is_causal, scale, query, key, value
    output, log_sum, seed, offset = trace.call(partial(_run_flash, order), operands, results)
    return _unpermuted(output, order), log_sum, Unsigned(seed.node), Unsigned(offset.node)


@operation("ops.sdpfa_fwd")
def _masked_attention(
    trace: Trace,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    dropout_p: Host | None = None,
    is_causal: Host | None = None,
    scale: Host | None = None,
) -> tuple[Value, ...]:
    """`bias` is added to the scores, as is `mask` unless it holds bools, when False hides a score.

    `sdpfa_bwd` takes neither, so there is no dropout to redraw, and the seed and the offset are zero.
    """
    if bias is None and mask is None:
        return _attention(trace, query, key, value, dropout_p, is_causal, scale)
    _require_heads(trace, query, key, value)
    added = _added_to_scores(trace, query, key, [x for x in (bias, mask) if x is not None], is_causal)
    order, shape = natural_order(query.node, trace.sizes), (*query.shape[:3], value.shape[3])
    results = [(tuple(shape[axis] for axis in order), query.dtype)]
    (output,) = trace.call(partial(_run_masked, order), (dropout_p, scale, query, key, value, added), results)
    zero = lift(0, torch.int64)
    state = Unsigned(zero.expand([2]).node), Unsigned(zero.node)
    return _unpermuted(output, order), _log_sum(query, key, added, scale), *state


def _added_to_scores(trace: Trace, query: Value, key: Value, terms: Sequence[Value], is_causal: Host | None) -> Value:
    """The biases and masks as one tensor of four axes. An axis along which none of them varies has one element."""
    scores, nothing = (*query.shape[:3], key.shape[2]), lift(0, compute_dtype(query.dtype))
    total = nothing.expand((1, 1, *scores[2:]))
    for x in terms:
        expanded(trace, x, scores)
        total += where(x, nothing, -math.inf) if x.dtype == torch.bool else x.to(nothing.dtype)
    if is_causal is not None:
        is_future = positions(scores[2:], 1) > positions(scores[2:], 0)
        total = where(is_future & is_causal.to(torch.bool), -math.inf, total)
    return total.to(query.dtype)


def _log_sum(query: Value, key: Value, added: Value, scale: Host | None) -> Value:
    """PyTorch's masked attention does not return it. Written in the IR, it costs nothing unless it is used."""
    q, k = query.widen().place(5, [0, 1, 2, 4]), key.widen().place(5, [0, 1, 3, 4])
    factor = apply("rsqrt", lift(query.shape[3], q.dtype)) if scale is None else scale.to(q.dtype)
    scores = (q * k).reduce(SUM, [4]).select(4, 0) * factor + added.widen()
    top = scores.reduce(MAX, [3])
    top = where(apply("isinf", top), 0, top)
    return (top + apply("log", apply("exp", scores - top).reduce(SUM, [3]))).select(3, 0)


def _unpermuted(x: Value, order: Order) -> Value:
    """A library's result is contiguous. The output is taken with its axes in the query's order, which saves a copy."""
    return x.permute([order.index(axis) for axis in range(x.rank)])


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
    philox_seed: Seed | None = None,
    philox_offset: Seed | None = None,
    scale: Host | None = None,
) -> tuple[Value, ...]:
    _require_heads(trace, query, key, value)
    _require_one_width(trace, key, value)
    require_floats(query, grad_output, output)
    state = [x for x in (philox_seed, philox_offset) if x is not None and x.dtype == torch.int64]
    require(len(state) == 2, "it needs philox_seed and philox_offset, of type UInt64 or Int")
    for node in (x.node for x in state):
        if isinstance(node, Input) and node in trace.inputs:
            trace.boundary.entries[node.position] = as_signed
    grad_output, output = (expanded(trace, x, query.shape) for x in (grad_output, output))
    tensors = grad_output, query, key, value, output, expanded(trace, log_sumexp, query.shape[:3])
    operands = dropout_p, is_causal, scale, *state, *tensors
    return tuple(trace.call(_run_flash_backward, operands, [(x.shape, x.dtype) for x in (query, key, value)]))


def _packed(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Flash attention reads the last axis as if it had no gaps."""
    return [x if x.stride(-1) == 1 else x.contiguous() for x in tensors]


def _run_flash(
    order: Order,
    device: torch.device,
    dropout: float | None,
    causal: bool | None,
    scale: float | None,
    *tensors: torch.Tensor,
) -> Sequence[torch.Tensor]:
    arguments = *_packed(tensors), float(dropout or 0), bool(causal)
    if device.type == "cpu":
        output, log_sum = aten._scaled_dot_product_flash_attention_for_cpu(*arguments, scale=scale)
    else:
        output, log_sum, *_, seed, _, _ = aten._scaled_dot_product_flash_attention(*arguments, scale=scale)
    # Flash attention keeps the offset beside the seed. It writes neither without dropout, and never its own offset.
    zeros = torch.zeros(3, dtype=torch.int64, device=device)
    return output.permute(order), log_sum, seed.view(torch.int64) if dropout else zeros[:2], zeros[2].clone()


def _run_masked(
    order: Order, device: torch.device, dropout: float | None, scale: float | None, *tensors: torch.Tensor
) -> Sequence[torch.Tensor]:
    query, key, value, added = tensors
    output = torch.nn.functional.scaled_dot_product_attention(query, key, value, added, dropout or 0.0, scale=scale)
    return [output.permute(order)]


def _run_flash_backward(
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
