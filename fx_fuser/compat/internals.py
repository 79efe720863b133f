"""The single private names of torch that the compiler needs, so that a release which moves one changes one file.

Whole private subsystems, such as AOTAutograd or the CUDA graph trees, each have a module of their own.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx
from torch._decomp import get_decompositions
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

__all__ = [
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "get_decompositions",
    "is_traceable_wrapper_subclass",
    "tree_leaves",
    "unset_fake_temporarily",
]

COMPILED_CALL = "_op"  # the attribute of an OpOverload that calls it with no Python frame in between

reinterpret_tensor = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]  # a view, undispatched
dropout_with_generator = torch._fused_dropout
spin_gpu = torch.cuda._sleep  # for so many cycles


def without_data(values: Iterable[Any]) -> list[Any]:
    """The values, with a fake tensor of the same layout and device for each tensor."""
    mode = FakeTensorMode()
    return [mode.from_tensor(x) if isinstance(x, torch.Tensor) else x for x in values]


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def is_mutating(target: object) -> bool:
    return isinstance(target, OpOverload) and target._schema.is_mutable


def has_own_kernel(op: OpOverload) -> bool:
    """False for TorchScript's builtins, and for what the dispatcher always rewrites."""
    if not torch._C._dispatch_has_kernel(op.name()):
        return False
    return not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")


def dynamo_fma() -> OpOverload:
    """The op exists only once its module has been imported, which is too slow to do for every stage."""
    from torch._inductor import inductor_prims

    return inductor_prims.fma


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Whether it is only marked as zero, and has no memory."""
    return tensor._is_zerotensor()


def argument_position(placeholder: fx.Node) -> int | None:
    """Which argument of the traced function an input of AOTAutograd's graph is, if it is simply one of them."""
    origin = placeholder.meta.get("desc")
    return origin.idx if isinstance(origin, PlainAOTInput) else None


def next_autograd_number() -> int:
    """A thread numbers its autograd nodes in the order in which it makes them."""
    return torch.autograd._get_sequence_nr()


def autograd_number(node: torch.autograd.graph.Node) -> int:
    return node._sequence_nr()  # type: ignore[attr-defined]


def backend_failure(error: Exception) -> BaseException | None:
    """What a backend raised, if `error` is Dynamo's report of that."""
    from torch._dynamo.exc import BackendCompilerFailed

    return error.inner_exception if isinstance(error, BackendCompilerFailed) else None


def cuda_functions() -> dict[str, Callable[..., Any]]:
    """The public spellings of these cost several microseconds more for each call. A CPU build lacks them."""
    return {
        "empty": torch._C._dynamo.guards._empty_strided_cuda,  # type: ignore[attr-defined]
        "current_stream": torch._C._cuda_getCurrentRawStream,
        "current_device": torch._C._cuda_getDevice,
    }
