"""How a real tensor lies in memory, and copies of one that lies otherwise than a kernel needs."""

from collections.abc import Sequence
from typing import Any

import torch

from fx_fuser.compat.internals import is_zero_tensor
from fx_fuser.target import VECTOR_BYTES


def with_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """The tensor itself, or a copy of it. Elements that would share an address must be equal.

    A library call or a saved-tensor hook does not always return the layout that tracing foretold.
    """
    if tensor.stride() == strides or has_strides(tensor, strides):
        return tensor
    once = tensor[tuple(slice(None) if stride else slice(1) for stride in strides)]
    return tensor.new_empty_strided(once.shape, strides).copy_(once).expand(tensor.shape)


def as_view_of(tensor: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """`tensor` as a view of another with the same storage, so that autograd counts writes to the two together."""
    if tensor.untyped_storage() is not other.untyped_storage():
        return tensor
    return other.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself if its address suits vector loads, and else a copy."""
    return tensor.clone() if tensor.data_ptr() % VECTOR_BYTES else tensor


def may_overlap(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether two elements may have one address. It errs only towards yes."""
    reach = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False


def is_lazy(value: object) -> bool:
    """Whether a tensor is only marked as zero, negated or conjugated, so that its memory does not hold its values."""
    return isinstance(value, torch.Tensor) and (is_zero_tensor(value) or value.is_neg() or value.is_conj())


def resolved(value: Any) -> Any:
    """The same value, and not lazy."""
    if not is_lazy(value):
        return value
    if is_zero_tensor(value):
        return torch.zeros(value.shape, dtype=value.dtype, device=value.device)
    return value.resolve_neg().resolve_conj()


def has_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> bool:
    """Whether every element lies where these strides would put it."""
    axes = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return tensor.numel() == 0 or all(size == 1 or found == wanted for size, found, wanted in axes)
