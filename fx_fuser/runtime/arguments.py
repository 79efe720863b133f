"""What a fusion's arguments say about its sizes, and whether they fit it."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch

from fx_fuser.errors import FuserError
from fx_fuser.ir import index as ix
from fx_fuser.ir.dtypes import dtype_name
from fx_fuser.ir.index import Index, Symbol
from fx_fuser.ir.tensor.nodes import Fusion, Input
from fx_fuser.runtime.layouts import has_strides, may_overlap, resolved, with_strides
from fx_fuser.target import VECTOR_BYTES

# An argument's position, and the axis whose size or stride gives the value if the argument is a tensor.
SizeSource = tuple[int, Literal["value", "size", "stride"], int]


class ArgumentError(FuserError, ValueError):
    """A compiled function was called with arguments other than those it was compiled for."""


def tensor_inputs(fusion: Fusion) -> list[Input]:
    return [node for node in fusion.inputs if node.strides is not None]


def argument_count(fusion: Fusion) -> int:
    return 1 + max([-1, *(node.position for node in fusion.inputs), *(position for _, position in fusion.sizes)])


def size_sources(fusion: Fusion) -> dict[Symbol, SizeSource]:
    places: list[tuple[Index, SizeSource]] = [(s.expr, (position, "value", 0)) for s, position in fusion.sizes]
    for node in tensor_inputs(fusion):
        places += [(size, (node.position, "size", axis)) for axis, size in enumerate(node.shape)]
    for node in tensor_inputs(fusion):
        places += [(stride, (node.position, "stride", axis)) for axis, stride in enumerate(node.strides or ())]
    sources: dict[Symbol, SizeSource] = {}
    for value, source in places:
        if isinstance(value, ix.Expr) and isinstance(value.atom, Symbol):
            sources.setdefault(value.atom, source)
    return sources


def read_size(source: SizeSource, arguments: Sequence[Any]) -> Any:
    position, kind, axis = source
    return arguments[position] if kind == "value" else getattr(arguments[position], kind)(axis)


def misaligned_inputs(fusion: Fusion, arguments: Sequence[Any]) -> frozenset[int]:
    return frozenset(n.position for n in tensor_inputs(fusion) if arguments[n.position].data_ptr() % VECTOR_BYTES)


def check_types(fusion: Fusion, arguments: Sequence[Any], device: torch.device) -> None:
    for node in tensor_inputs(fusion):
        given = arguments[node.position]
        expected = _describe(len(node.shape), node.dtype, device)
        found = _describe(given.dim(), given.dtype, given.device) if isinstance(given, torch.Tensor) else repr(given)
        if found != expected:
            raise ArgumentError(f"argument {node.position} must be {expected}, not {found}")


def check_shapes(fusion: Fusion, arguments: Sequence[Any], sizes: Mapping[Symbol, int]) -> None:
    for node in tensor_inputs(fusion):
        expected, found = [ix.evaluate(size, sizes) for size in node.shape], list(arguments[node.position].shape)
        if found != expected:
            raise ArgumentError(f"argument {node.position} must have shape {expected}, not {found}")


def laid_out(node: Input, tensor: torch.Tensor, sizes: Mapping[Symbol, int], guarded: bool) -> torch.Tensor:
    """Only a `guarded` caller vouches that the elements which would share an address are equal."""
    strides = tuple(ix.evaluate(stride, sizes) for stride in node.strides or ())
    if not guarded and may_overlap(tensor.shape, strides) and not has_strides(tensor, strides):
        raise ArgumentError(f"argument {node.position} must have strides {list(strides)}, not {list(tensor.stride())}")
    return with_strides(resolved(tensor), strides)


def _describe(rank: int, dtype: torch.dtype, device: torch.device) -> str:
    return f"a {rank}-d {dtype_name(dtype)} tensor on {device}"
