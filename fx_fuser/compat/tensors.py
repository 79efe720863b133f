"""What kind of thing a tensor is, beyond its dtype and layout, and the modes that change what ops do to it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.autograd import forward_ad

_PYTHON = torch._C.DispatchKey.Python

is_autocasting: Callable[[], bool] = torch._C._is_any_autocast_enabled


def without_autocast() -> AbstractContextManager[Any]:
    return torch._C._DisableAutocast()  # type: ignore[return-value]


def is_forward_ad_on() -> bool:
    return forward_ad._current_level >= 0


def is_dual(value: object) -> bool:
    """Whether it is a tensor that carries a tangent of forward-mode AD."""
    return isinstance(value, torch.Tensor) and forward_ad.unpack_dual(value).tangent is not None


def is_transforming() -> bool:
    """Whether autocast, forward-mode AD or `torch.func` is changing what ops do."""
    return is_autocasting() or is_forward_ad_on() or torch._C._are_functorch_transforms_active()


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether `vmap` or `grad` made it, around the tensor that has the memory."""
    functorch = torch._C._functorch
    return functorch.is_functorch_wrapped_tensor(tensor) or functorch.is_legacy_batchedtensor(tensor)


def is_strided_memory(tensor: torch.Tensor) -> bool:
    """Whether its pointer and strides locate its elements: it is not sparse, nested, wrapped or run by Python."""
    if tensor.layout != torch.strided or tensor.is_nested or is_wrapper(tensor):
        return False
    return not torch._C._dispatch_keys(tensor).has(_PYTHON)


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that autograd takes this one to be a view of."""
    return tensor._base


def has_symbolic_layout(tensor: torch.Tensor) -> bool:
    return tensor._has_symbolic_sizes_strides


def likeness_test(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A quick test that its arguments equal these in type, dispatch keys, dtype, device, sizes and strides.

    It keeps no tensor alive. It also says no to a tensor that is given twice.
    """
    guards = torch._C._dynamo.guards.TensorGuards  # type: ignore[attr-defined]
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
