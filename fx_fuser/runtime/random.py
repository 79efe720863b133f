"""Taking a stretch of the generator's numbers on the host, for a kernel to compute later.

A kernel finds its stretch from a seed, a counter, and a shift, which it loads and adds to the counter. Mostly it gets
the first two by value, and the shift is zero. A CUDA graph repeats every argument, so before each replay of ours the
host puts the seed and the shift on the device. A capture of the caller's own gives the host no such turn. There ATen
draws the shift, and each replay lands somewhere new among 2^61 counters.
"""

import threading
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from fx_fuser.compat.internals import dropout_with_generator
from fx_fuser.compat.modes import untraced
from fx_fuser.runtime.devices import device_of

_COUNTERS = 2**61
_HOST = torch.device("cpu")
_advancing = threading.Lock()


def reserve_random(device: torch.device, words: int, serial: int) -> tuple[Tensor, Tensor, Tensor]:
    """The seed, the counter and the shift of the next `words` words of every stream.

    `serial` differs between the calls of one graph, so that no pass takes two of them for a common subexpression.
    """
    if _is_capturing(device):
        return _scalar(0, _HOST), _scalar(0, _HOST), _draw_shift(device)
    seed, offset = advance(device, words)
    counter = torch.scalar_tensor(offset // 4, dtype=torch.int64, device=_HOST)
    return _scalar(seed, _HOST), counter, _zero(device)


def reserve_on_device(device: torch.device, words: int, serial: int) -> tuple[Tensor, Tensor]:
    """The seed and the shift of the next `words` words, in tensors that a backward may keep."""
    if _is_capturing(device):
        return (shift := _draw_shift(device)), shift
    seed, offset = advance(device, words)
    return _scalar(seed, device), torch.full((), offset // 4, dtype=torch.int64, device=device)


class KeptReservation(threading.local):
    """`reserve_on_device` into tensors that stay where they are, so that a replay reads them with no copy."""

    def __init__(self) -> None:
        self._states: dict[object, list[Any]] = {}  # by stream: the seed, and the tensors of the seed and the shift

    def reserve(self, device: torch.device, words: int, serial: int) -> tuple[Tensor, Tensor]:
        if _is_capturing(device):
            return reserve_on_device(device, words, serial)
        stream = device_of(device).functions["current_stream"](device.index)
        if (state := self._states.get(stream)) is None:
            with torch.inference_mode(False):
                state = self._states[stream] = [None, *(_zero(device).clone() for _ in range(2))]
        seed, offset = advance(device, words)
        if seed != state[0]:
            state[0] = seed
            state[1].fill_(_signed(seed))
        return state[1], state[2].fill_(offset // 4)

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptReservation, ()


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


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _draw_shift(device: torch.device) -> Tensor:
    return torch.randint(_COUNTERS, (), device=device)


def _signed(bits: int) -> int:
    return bits - (bits >> 63 << 64)


@lru_cache(maxsize=16)
def _scalar(bits: int, device: torch.device) -> Tensor:
    """It may be saved for a backward, whatever the mode of the call that first asked for it."""
    with torch.inference_mode(False):
        return torch.tensor(_signed(bits), dtype=torch.int64, device=device)


@cache
def _zero(device: torch.device) -> Tensor:
    """Never freed, as a kernel on any stream may still be reading it."""
    return _scalar(0, device)
