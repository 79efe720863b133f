"""The memory that emulated kernels may touch, and which of its bytes hold values."""

import ctypes
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from fx_fuser.emulator.errors import EmulatorError

POISON = 0xFF  # a NaN in every floating type


class Region(ctypes.Structure):
    """A range of addresses that kernels may touch. Its fields mirror `Region` in host/state.h."""

    _fields_ = (
        ("begin", ctypes.c_size_t),
        ("end", ctypes.c_size_t),
        ("written", ctypes.c_void_p),
        ("element_bytes", ctypes.c_int),
        ("writable", ctypes.c_int),
    )


@dataclass(frozen=True, slots=True)
class _Span:
    """A region, with the Python objects that keep its addresses valid."""

    region: Region
    storage: torch.UntypedStorage  # held so that nothing else can take the addresses
    written: np.ndarray | None  # a flag for each byte, in memory allocated here

    def flags_of(self, tensor: torch.Tensor) -> np.ndarray:
        """A view of the flags, with the tensor's axes and one more for an element's bytes."""
        assert self.written is not None
        size, flags = tensor.element_size(), self.written[tensor.data_ptr() - self.region.begin :]
        strides = [stride * size for stride in tensor.stride()]
        return np.lib.stride_tricks.as_strided(flags, (*tensor.shape, size), (*strides, 1))


class _Entered(threading.local):
    """The stack of `Memory` contexts that one host thread has entered."""

    def __init__(self) -> None:
        self.memories: list[Memory] = []


_entered = _Entered()


class Memory:
    """A context in which kernels can be launched. Each host thread uses the innermost one that it has entered."""

    def __init__(self) -> None:
        self._spans: list[_Span] = []

    def __enter__(self) -> Self:
        _entered.memories.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _entered.memories.pop()

    def admit(self, tensor: torch.Tensor, writable: bool = False) -> None:
        """Let kernels touch the bytes from the tensor's first element to its last."""
        if tensor.device.type != "cpu":
            raise EmulatorError(f"the emulator takes CPU tensors, not one on {tensor.device}")
        if tensor.numel() and not any(span.written is not None for span in self._spans_around(tensor)):
            region = Region(*_bounds(tensor), None, tensor.element_size(), writable)
            self._spans.append(_Span(region, tensor.untyped_storage(), None))

    def empty_strided(self, size: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """A writable tensor, in which reading a byte that no kernel has stored is an error."""
        tensor = torch.empty_strided(size, stride, dtype=dtype, device="cpu")
        if tensor.numel():
            begin, end = _bounds(tensor)
            ctypes.memset(begin, POISON, end - begin)
            written = np.zeros(end - begin, np.bool_)
            region = Region(begin, end, written.ctypes.data, tensor.element_size(), True)
            self._spans.append(_Span(region, tensor.untyped_storage(), written))
        return tensor

    def require_written(self, tensor: torch.Tensor) -> None:
        """Raise unless every element holds a value. Those of an admitted tensor always do."""
        if not tensor.numel():
            return
        spans = self._spans_around(tensor)
        if not spans:
            raise EmulatorError("the tensor was neither admitted to this Memory nor allocated by it")
        if spans[0].written is None or spans[0].written.all():
            return
        if len(missing := np.argwhere(~spans[0].flags_of(tensor).all(axis=-1))):
            raise EmulatorError(
                f"unwritten output: no kernel stored {len(missing)} of the {tensor.numel()} elements of a "
                f"{tensor.dtype} tensor of size {list(tensor.shape)}, the first at {missing[0].tolist()}"
            )

    def mark_written(self, tensor: torch.Tensor) -> None:
        """Note that something other than a kernel has stored every element."""
        for span in self._spans_around(tensor):
            if span.written is not None:
                span.flags_of(tensor)[...] = True

    def _spans_around(self, tensor: torch.Tensor) -> list[_Span]:
        begin, end = _bounds(tensor)
        return [span for span in self._spans if span.region.begin <= begin and end <= span.region.end]


def accessible_regions() -> list[Region]:
    """What a launch from this host thread may touch."""
    if not _entered.memories:
        raise EmulatorError("an emulated kernel can only be launched inside `with Memory():`")
    return [span.region for span in _entered.memories[-1]._spans]


def _bounds(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
