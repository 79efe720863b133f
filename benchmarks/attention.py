"""Attention with grouped heads, in every way that torch offers, against what the backend makes of a repeat.

    python attention.py --batch 1 16 --slots 1024 8192

There are 32 query heads and 8 KV heads of 128, in bfloat16. Decoding is replayed as a CUDA graph over caches that
together exceed L2. Flash attention takes no mask, so its decoding rows are only a bound. Times are for one call.
"""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.benchmark import Timer

from fx_fuser.backend import backend

HEADS, KV_HEADS, WIDTH = 32, 8, 128
GROUP = HEADS // KV_HEADS
CACHE_BYTES = 128 << 20
KERNELS = (SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION)

Way = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


def repeated(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    return F.scaled_dot_product_attention(q, k.repeat_interleave(GROUP, 1), v.repeat_interleave(GROUP, 1), mask)


def grouped(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


def as_positions(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    return F.scaled_dot_product_attention(q.view(-1, KV_HEADS, GROUP, WIDTH), k, v, mask).reshape(q.shape)


def as_reductions(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    scores = (q.view(-1, KV_HEADS, GROUP, 1, WIDTH).float() * k[:, :, None]).sum(-1) * WIDTH**-0.5 + mask
    return (scores.softmax(-1)[..., None] * v[:, :, None]).sum(-2).to(q.dtype).view(q.shape)


def runs(ways: list[Way], compiled: list[Way]) -> Iterator[tuple[str, Way]]:
    """Each way under each kernel, and then the compiled ones. A kernel stays chosen until the next way."""
    for kernel, way in itertools.product(KERNELS, ways):
        if not (kernel is SDPBackend.EFFICIENT_ATTENTION and way is grouped):
            with sdpa_kernel(kernel):
                yield f"{kernel.name.split('_')[0].lower()} {way.__name__}", way
    for way in compiled:
        yield f"fx_fuser {way.__name__}", torch.compile(way, backend=backend, dynamic=False)


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def microseconds(step: Callable[[], Any]) -> float:
    step()
    return Timer("step()", globals={"step": step}).timeit(20).median * 1e6


def decoding(batch: int, slots: int) -> None:
    layers = max(2, CACHE_BYTES // (4 * batch * KV_HEADS * slots * WIDTH))
    q, caches = randn(batch, HEADS, 1, WIDTH), randn(layers, 2, batch, KV_HEADS, slots, WIDTH)
    visible = torch.zeros(batch, 1, 1, slots).to(q)
    visible[..., slots // 2 :] = -torch.inf
    for name, way in runs([repeated, grouped, as_positions], [repeated, as_reductions]):
        mask = None if name.startswith("flash") else visible
        way(q, *caches[0], mask)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for k, v in caches:
                way(q, k, v, mask)
        print(f"decode {batch} x {slots}  {name:24} {microseconds(graph.replay) / layers:8.1f} us", flush=True)


def training(batch: int, length: int) -> None:
    inputs = [randn(batch, length, heads, WIDTH).transpose(1, 2).requires_grad_() for heads in (HEADS, *[KV_HEADS] * 2)]
    gradient, causal = torch.randn_like(inputs[0]), torch.full((length, length), -torch.inf).to(inputs[0]).triu(1)
    for name, way in runs([repeated, grouped], [repeated]):
        if not name.startswith("flash"):
            time = microseconds(lambda way=way: torch.autograd.grad(way(*inputs, causal), inputs, gradient))
            print(f"train {batch} x {length}  {name:24} {time:8.1f} us", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, nargs="+", default=[1])
    parser.add_argument("--slots", type=int, nargs="+", default=[1024], help="the lengths of the cache")
    options = parser.parse_args()
    for sizes in itertools.product(options.batch, options.slots):
        decoding(*sizes)
    training(4, 1024)
