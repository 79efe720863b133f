"""A step of decoding with a Triton kernel and a custom op, which both write in place. It needs Triton."""

import torch
import triton
import triton.language as tl

from tests.support.writing import add_into


@triton.jit
def accumulate(total, source, doubled, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = places < count
    value = tl.load(source + places, mask=inside)
    tl.store(total + places, tl.load(total + places, mask=inside) + value, mask=inside)
    tl.store(doubled + places, value * 2, mask=inside)


def decode(cache, total, weight, x):
    for layer in range(len(cache)):
        hidden = (x @ weight / 8).tanh()
        doubled = torch.empty_like(hidden)
        accumulate[(2,)](total, hidden, doubled, hidden.numel(), BLOCK=128)
        add_into(cache[layer, 4:8], doubled.sin())
        x = (cache[layer, 4:8] + total).tanh()
    return x
