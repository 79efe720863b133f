"""Matmuls of few rows with what stands around them, as plain PyTorch."""

import torch
import torch.nn.functional as F

from tests.support.programs import rms_norm, rope


def normed_gate(x, gain, gate, up):
    normed = rms_norm(x, gain)
    return F.silu(F.linear(normed, gate)) * F.linear(normed, up)


def swiglu_mlp(x, gain, gate, up, down):
    return x + F.linear(normed_gate(x, gain, gate, up), down)


def gate_of_halves(x, weight, bias):
    gate, value = F.linear(x, weight, bias).chunk(2, -1)
    return F.silu(gate) * value


def int8_linear(x, codes, scale):
    return F.linear(x, codes.to(x.dtype)) * scale


def int4_linear(x, packed, scale, zero):
    codes = torch.stack((packed >> 4, packed & 15), -1).view(*scale.shape[:2], -1)
    return F.linear(x, (codes.to(x.dtype) * scale + zero).flatten(1))


def int4_words_linear(x, words, scale):
    """Eight codes to an int32, and k as the outer axis, as GPTQ stores them."""
    shifts = torch.arange(0, 32, 4, device=x.device, dtype=torch.int32)
    codes = (words[:, None] >> shifts[:, None]) & 15
    return x @ ((codes.flatten(0, 1) - 8).to(x.dtype).unflatten(0, (len(scale), -1)) * scale[:, None]).flatten(0, 1)


def fp8_linear(x, codes, scale):
    blocks = codes.to(torch.float32).view(scale.shape[0], -1, scale.shape[1], codes.shape[1] // scale.shape[1])
    return F.linear(x, (blocks * scale[:, None, :, None]).view(codes.shape).to(x.dtype))


def table_linear(x, codes, table):
    return F.linear(x, table[codes.long()])


def chosen_experts(x, chosen, share, up, down):
    gate, value = (up[chosen] @ x).chunk(2, -1)
    return ((down[chosen] @ (F.silu(gate) * value)[..., None])[..., 0] * share[:, None]).sum(0)


def attention_inputs(x, gain, wq, wk, wv, cos, sin, position, keys, values):
    """A norm, three projections, RoPE, and the writes into a cache of [batch, heads, slots, width]."""
    normed = rms_norm(x, gain)
    q, k, v = (F.linear(normed, w).view(len(x), -1, 1, keys.shape[-1]) for w in (wq, wk, wv))
    keys.index_copy_(2, position, rope(k, cos, sin))
    values.index_copy_(2, position, v)
    return rope(q, cos, sin)
