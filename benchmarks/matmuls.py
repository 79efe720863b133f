"""Matmuls with what stands around them.

    python yardstick.py --file matmuls.py --backends inductor inductor-tuned fx_fuser --jobs 16

Those named `few_*` have a few rows, as in decoding, and are bound by their weights' bytes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from workloads import Builder, Inputs, Workload, rms_norm, rotate

WORKLOADS: dict[str, Builder] = {}


def workload(builder: Builder) -> Builder:
    WORKLOADS[builder.__name__] = builder
    return builder


def weight(m: Inputs, *shape: int, grad: bool = False, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return (m.randn(*shape, dtype=dtype) * shape[-1] ** -0.5).requires_grad_(grad)


def mlp(m: Inputs, rows: int, width: int, act: Callable[[Tensor], Tensor], grad: bool, **more: Any) -> Workload:
    shapes = (4 * width, width), (4 * width,), (width, 4 * width), (width,)
    args = m.randn(m.n(rows), width, grad=grad, **more), *(weight(m, *s, grad=grad, **more) for s in shapes)
    return Workload(lambda x, w1, b1, w2, b2: x + F.linear(act(F.linear(x, w1, b1)), w2, b2), args)


def gated(
    m: Inputs, rows: int, width: int, inner: int, grad: bool, act: Callable[[Tensor], Tensor] = F.silu
) -> Workload:
    def fn(x: Tensor, gain: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        normed = rms_norm(x, gain)
        return x + F.linear(act(F.linear(normed, gate)) * F.linear(normed, up), down)

    weights = (weight(m, *s, grad=grad) for s in ((inner, width), (inner, width), (width, inner)))
    return Workload(fn, (m.randn(rows, width, grad=grad), m.randn(width, grad=grad), *weights))


@workload
def gelu_mlp(m: Inputs) -> Workload:
    return mlp(m, 16384, 768, F.gelu, grad=False)


@workload
def gelu_mlp_train(m: Inputs) -> Workload:
    return mlp(m, 8192, 1024, lambda x: F.gelu(x, approximate="tanh"), grad=True)


@workload
def narrow_mlp_train(m: Inputs) -> Workload:
    return mlp(m, 200704, 96, F.gelu, grad=True)


@workload
def swiglu_mlp(m: Inputs) -> Workload:
    return gated(m, m.n(4096), 2048, 5632, grad=False)


@workload
def swiglu_mlp_train(m: Inputs) -> Workload:
    return gated(m, m.n(4000), 1536, 4096, grad=True)


@workload
def qkv_with_rope(m: Inputs) -> Workload:
    def fn(x: Tensor, cos: Tensor, sin: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        q, k, v = (F.linear(x, w).unflatten(-1, (-1, 128)).transpose(1, 2) for w in weights)
        return rotate(q, cos, sin), rotate(k, cos, sin), v

    n = m.n(2048)
    return Workload(
        fn, (m.randn(4, n, 2048), m.randn(n, 128), m.randn(n, 128), *(weight(m, h, 2048) for h in (2048, 512, 512)))
    )


@workload
def lora_linear_train(m: Inputs) -> Workload:
    args = (
        m.randn(m.n(8192), 2048, grad=True),
        weight(m, 2048, 2048),
        weight(m, 16, 2048, grad=True),
        weight(m, 2048, 16, grad=True),
    )
    return Workload(lambda x, w, a, b: F.linear(x, w) + F.linear(F.linear(x, a), b) * 2, args)


@workload
def head_and_loss_train(m: Inputs) -> Workload:
    args = m.randn(m.n(8192), 768, grad=True), weight(m, 50257, 768, grad=True), m.ints(50257, m.n(8192))
    return Workload(lambda x, w, labels: F.cross_entropy(F.linear(x, w).float(), labels), args)


@workload
def nearest_centroid(m: Inputs) -> Workload:
    return Workload(
        lambda x, c: (x @ c.T - 0.5 * c.square().sum(1)).amax(1), (m.randn(m.n(131072), 128), m.randn(1024, 128))
    )


@workload
def window_scores_train(m: Inputs) -> Workload:
    args = *(m.randn(m.n(4096), 3, 49, 32, grad=True) for _ in "qkv"), m.randn(3, 49, 49, grad=True)
    return Workload(lambda q, k, v, bias: (q * 0.17 @ k.mT + bias).softmax(-1) @ v, args)


@workload
def few_swiglu_mlp(m: Inputs) -> Workload:
    return gated(m, 1, 4096, 14336, grad=False)


@workload
def few_swiglu_mlp_by_eight(m: Inputs) -> Workload:
    return gated(m, 8, 2048, 8192, grad=False)


@workload
def few_int8_weights(m: Inputs) -> Workload:
    args = m.randn(4, 4096), m.ints(127, m.n(28672), 4096, dtype=torch.int8), m.randn(m.n(28672))
    return Workload(lambda x, w, scale: F.linear(x, w.to(x.dtype)) * scale, args)


@workload
def few_int4_weights(m: Inputs) -> Workload:
    def fn(x: Tensor, packed: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        codes = torch.stack((packed >> 4, packed & 15), -1).view(*scale.shape[:2], -1)
        return F.linear(x, (codes.to(x.dtype) * scale + zero).flatten(1))

    n = m.n(28672)
    return Workload(
        fn, (m.randn(1, 8192), m.ints(256, n, 4096, dtype=torch.uint8), m.randn(n, 128, 1), m.randn(n, 128, 1))
    )


@workload
def few_chosen_experts(m: Inputs) -> Workload:
    def fn(x: Tensor, chosen: Tensor, share: Tensor, up: Tensor, down: Tensor) -> Tensor:
        gate, value = (up[chosen] @ x).chunk(2, -1)
        return ((down[chosen] @ (F.silu(gate) * value)[..., None])[..., 0] * share[:, None]).sum(0)

    up, down = weight(m, 32, 4096, 4096), weight(m, 32, 4096, 2048)
    args = m.randn(4096), torch.randperm(32, device=m.device)[:8], m.randn(8), up, down
    return Workload(fn, args, floor_bytes=(up.nbytes + down.nbytes) // 4)
