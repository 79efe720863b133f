"""What the caller passes and gets, where that is not what the kernels take and give.

A complex tensor crosses as its pairs of reals, a complex scalar as two arguments, and `UInt64` as its bits in `Int`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fx_fuser.ir.dtypes import dtype_name
from fx_fuser.runtime.arguments import ArgumentError
from fx_fuser.runtime.layouts import is_lazy, resolved

Entry = Callable[[int, Any], Sequence[Any]]  # from a position and the caller's argument, what stands in for it
Exit = Callable[[torch.Tensor, Sequence[Any]], torch.Tensor]  # from a result and the arguments, what the caller gets


@dataclass
class Boundary:
    """The conversions of a definition's arguments on their way in, and of its results on their way out."""

    entries: dict[int, Entry] = field(default_factory=dict)  # by the position of the first argument that it gives
    exits: dict[int, Exit] = field(default_factory=dict)  # by the result's place among those returned
    added: int = 0  # how many more arguments the kernels take than the caller passes

    def enter(self, given: Sequence[Any]) -> list[Any]:
        arguments: list[Any] = []
        for x in given:
            entry = self.entries.get(len(arguments))
            arguments += entry(len(arguments), x) if entry else [x]
        return arguments

    def leave(self, results: list[torch.Tensor], arguments: Sequence[Any]) -> list[torch.Tensor]:
        for place, convert in self.exits.items():
            results[place] = convert(results[place], arguments)
        return results


def check_tensor(position: int, given: object, declared: Sequence[int], dtype: torch.dtype) -> None:
    wanted = f"argument {position} must be a {dtype_name(dtype)} tensor of shape {list(declared)}"
    if not isinstance(given, torch.Tensor):
        raise ArgumentError(f"{wanted}, not a {type(given).__name__}")
    fits = given.dim() == len(declared) and all(d in (-1, n) for d, n in zip(declared, given.shape, strict=True))
    if given.dtype != dtype or not fits:
        raise ArgumentError(f"{wanted}, not a {dtype_name(given.dtype)} tensor of shape {list(given.shape)}")


def check_scalar(position: int, given: object, dtype: torch.dtype) -> None:
    if not isinstance(given, (int | float) if dtype.is_floating_point else int):
        kind = "a number" if dtype.is_floating_point else "a bool" if dtype == torch.bool else "an integer"
        raise ArgumentError(f"argument {position} must be {kind}, not a {type(given).__name__}")


def as_pairs(shape: Sequence[int], dtype: torch.dtype, position: int, given: Any, written: bool = False) -> list[Any]:
    check_tensor(position, given, shape, dtype)
    if written and is_lazy(given):
        raise ArgumentError(f"argument {position} is written in place, so it cannot be lazily conjugated")
    return [torch.view_as_real(resolved(given.detach()))]


def as_two_numbers(tensor_dtype: torch.dtype | None, position: int, given: Any) -> list[Any]:
    """The parts of a Python number or, with `tensor_dtype`, of a tensor that has no axes."""
    if tensor_dtype:
        check_tensor(position, given, (), tensor_dtype)
    elif not isinstance(given, int | float | complex):
        raise ArgumentError(f"argument {position} must be a number, not a {type(given).__name__}")
    number = complex(given)
    return [number.real, number.imag]


def as_signed(position: int, given: Any) -> list[Any]:
    """Attention's seed or offset, which may be declared and passed as either `Int` or `UInt64`."""
    is_unsigned = isinstance(given, torch.Tensor) and given.dtype == torch.uint64
    return [given.view(torch.int64) if is_unsigned else given]
