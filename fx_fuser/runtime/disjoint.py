"""Checking that a written input shares no memory with the others, as tracing found. Dynamo does not guard that."""

from collections.abc import Callable, Collection, Sequence
from types import SimpleNamespace

import numpy as np
import torch

from fx_fuser.runtime.arguments import ArgumentError

_REMEMBERED = 64


def overlap_check(names: Sequence[str], mutated: Collection[int], varying: Sequence[int]) -> Callable[..., None]:
    """A function of the tensors with these names, which raises if a mutated one shares memory with another.

    It remembers the addresses that passed, with the layouts of the tensors whose sizes or strides are `varying`.
    """
    cleared: set[tuple[object, ...]] = set()

    def check_disjoint(*tensors: torch.Tensor) -> None:
        addresses = tuple(map(torch.Tensor.data_ptr, tensors))
        key = (addresses, *((tensors[p].shape, tensors[p].stride()) for p in varying)) if varying else addresses
        if key in cleared:
            return
        reaching: list[tuple[int, int]] = []  # where each tensor that may reach the next one ends
        for place in sorted(range(len(tensors)), key=addresses.__getitem__):
            reaching = [(end, other) for end, other in reaching if end > addresses[place]]
            for _, other in reaching:
                if (place in mutated or other in mutated) and _share_memory(tensors[place], tensors[other]):
                    raise ArgumentError(
                        f"inputs {names[other]} and {names[place]} share memory and one of them is written in place, "
                        "but they were separate when the function was compiled; clone one of them"
                    )
            reaching.append((addresses[place] + _span_bytes(tensors[place]), place))
        if len(cleared) >= _REMEMBERED:
            cleared.clear()
        cleared.add(key)

    return check_disjoint


def _span_bytes(tensor: torch.Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.nbytes
    return tensor.itemsize * (1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)))


def _share_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Exact, so that interleaved views pass. NumPy works on the addresses alone."""

    def addresses(tensor: torch.Tensor) -> np.ndarray:
        strides = tuple(step * tensor.itemsize for step in tensor.stride())
        layout = {"shape": tuple(tensor.shape), "strides": strides, "typestr": f"|V{tensor.itemsize}"}
        return np.asarray(
            SimpleNamespace(__array_interface__={**layout, "data": (tensor.data_ptr(), True), "version": 3})
        )

    return a.device == b.device and a.numel() > 0 and b.numel() > 0 and np.shares_memory(addresses(a), addresses(b))
