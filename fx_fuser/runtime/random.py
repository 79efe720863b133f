"""Taking a stretch of the generator's numbers on the host, for a kernel to compute later.

A kernel finds its stretch from a seed and a counter, which it gets by value, and a shift, which it loads and adds
to the counter. The shift is zero unless a CUDA graph is being captured. A replay repeats every argument, so there
ATen draws the shift on the device, and each replay lands somewhere new among 2^61 counters.
"""

import threading
from functools import cache, lru_cache

import torch
from torch import Tensor

from fx_fuser.compat.internals import dropout_with_generator
from fx_fuser.compat.modes import untraced

_COUNTERS = 2**61
_HOST = torch.device("cpu")
_advancing = threading.Lock()


def reserve_random(device: torch.device, words: int, serial: int) -> tuple[Tensor, Tensor, Tensor]:
    """The seed, the counter and the shift of the next `words` words of every stream.

    `serial` differs between the calls of one graph, so that no pass takes two of them for a common subexpression.
    """
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return _scalar(0, _HOST), _scalar(0, _HOST), *draw_shifts(device, 1)  # type: ignore[return-value]
    seed, offset = advance(device, words)
    counter = torch.scalar_tensor(offset // 4, dtype=torch.int64, device=_HOST)
    return _scalar(seed, _HOST), counter, _zero(device)


def draw_shifts(device: torch.device, count: int) -> tuple[Tensor, ...]:
    """Shifts for `count` ops, in one launch. They lie 16 bytes apart, as kernels like their inputs aligned."""
    return torch.randint(_COUNTERS, (count, 2), device=device)[:, 0].unbind()


def advance(device: torch.device, words: int) -> tuple[int, int]:
    """The generator's seed and offset, which then moves on. The CPU's generator has no offset, and draws a seed."""
    if device.type != "cuda":
        return int(torch.randint(2**63 - 1, (), device=_HOST)), 0
    generator = torch.cuda.default_generators[device.index]
    with _advancing:
        offset = generator.get_offset()
        generator.set_offset(offset + words)
        return generator.initial_seed(), offset


@cache
def is_dropout_known(device: torch.device) -> bool:
    """Whether eager's dropout deals out its words as the rules assume.

    A later revision of that kernel deals them otherwise. It shows by reserving 8 words for a short 16-bit tensor.
    """
    if device.type != "cuda":
        return True
    generator = torch.Generator(device)
    with untraced(), torch.no_grad():
        dropout_with_generator(torch.zeros(8, dtype=torch.float16, device=device), 0.5, generator)
    return generator.get_offset() == 4


@lru_cache(maxsize=16)
def _scalar(bits: int, device: torch.device) -> Tensor:
    """It may be saved for a backward, whatever the mode of the call that first asked for it."""
    with torch.inference_mode(False):
        return torch.tensor(bits - (bits >> 63 << 64), dtype=torch.int64, device=device)


@cache
def _zero(device: torch.device) -> Tensor:
    """Never freed, as a kernel on any stream may still be reading it."""
    return _scalar(0, device)
