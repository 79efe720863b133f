"""Checks on the tensors that no guard has seen: a custom op's results, a backward's inputs, and overlaps.

A kernel takes a raw pointer, so it may trust a tensor only if one of our kernels made it, a guard saw it, or a built-in
op returned it under the settings that it was traced with.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch

from fx_fuser.compat.tensors import (
    is_autocasting,
    is_dual,
    is_forward_ad_on,
    is_strided_memory,
    likeness_test,
    without_autocast,
)
from fx_fuser.errors import FuserError
from fx_fuser.ir.dtypes import dtype_name
from fx_fuser.runtime.arguments import ArgumentError
from fx_fuser.runtime.disjoint import overlap_check
from fx_fuser.runtime.layouts import is_lazy, may_overlap, resolved

Boxed = Callable[[list[Any]], Any]
Sizes = tuple[int | None, ...]  # None for one that depends on data


class Unserved(Exception):
    """The kernels cannot serve this call, and nothing has run yet. Whoever catches it runs the call on ATen."""


class WrongFakeError(FuserError):
    """A custom op returned something other than what its fake implementation promised."""


def checked_result(
    result: Any, op: str, dtype: torch.dtype, device: torch.device, shape: Sizes, strides: Sizes, is_fake_lazy: bool
) -> torch.Tensor:
    """A result of `op`, if it is what the fake promised. Other strides do no harm, as each kernel checks those."""
    is_plain = isinstance(result, torch.Tensor) and is_strided_memory(result)
    if not (is_plain and result.dtype is dtype and result.device == device and _fits(result.shape, shape)):
        raise _wrong_fake(op, _describe_value(result), _describe(dtype, shape, device))
    if result.stride() != strides and None not in strides and _loses_elements(result, strides):  # type: ignore[arg-type]
        raise _wrong_fake(op, f"strides {list(result.stride())}", f"strides {list(strides)}, which repeat elements")
    return result if is_fake_lazy else resolved(result)


@dataclass(frozen=True, slots=True)
class WrittenInputs:
    """A graph takes the inputs that it writes to be disjoint from the others, where tracing found them so."""

    places: tuple[int, ...]  # of its tensors among its inputs
    mutated: frozenset[int]  # these and `varying` count among those tensors
    varying: tuple[int, ...]  # the ones with symbolic sizes or strides

    def checked(self, run: Boxed) -> Boxed:
        check, tensors = (
            overlap_check(list(map(str, self.places)), self.mutated, self.varying),
            itemgetter(*self.places),
        )

        def run_if_disjoint(inputs: list[Any]) -> Any:
            try:
                check(*tensors(inputs))
            except ArgumentError:
                raise Unserved("an input that is written shares memory with another") from None
            return run(inputs)

        return run_if_disjoint


@dataclass(frozen=True, slots=True)
class TracedInput:
    """What one input of a backward was when it was traced."""

    place: int
    shape: tuple[Any, ...]  # integers and SymPy expressions. An integer input has its own value here.
    dtype: torch.dtype | None = None  # None for an integer
    device: torch.device | None = None
    is_lazy: bool = False


@dataclass(frozen=True, slots=True)
class TracedBackward:
    """All that a backward graph takes for granted."""

    inputs: tuple[TracedInput, ...]
    default_dtype: torch.dtype


class CheckedBackward:
    """Runs a backward under the settings that it was traced with, and on its kernels only if the inputs suit them.

    Dynamo guards only the forward's inputs. A gradient can be batched, dual or lazy, and a saved-tensor hook can hand
    back anything at all.
    """

    def __init__(self, traced: TracedBackward, run: Boxed, on_aten: Callable[[str, list[Any]], Any]) -> None:
        self._traced, self._run, self._on_aten = traced, run, on_aten
        self._tensors = [expected.place for expected in traced.inputs if expected.dtype]
        self._integers = [expected.place for expected in traced.inputs if not expected.dtype]
        self._last_fit: tuple[list[int], Callable[..., bool]] | None = None  # the integers, and a test of the tensors

    def __call__(self, inputs: list[Any]) -> Any:
        if is_autocasting() or torch.get_default_dtype() is not self._traced.default_dtype:
            with without_autocast(), _default_dtype(self._traced.default_dtype):
                return self._dispatch(inputs)
        return self._dispatch(inputs)

    def _dispatch(self, inputs: list[Any]) -> Any:
        try:
            if is_forward_ad_on() and any(map(is_dual, inputs)):
                raise Unserved("an input carries a forward-mode tangent")
            if not self._is_like_last_fit(inputs):
                self._conform(inputs)
            return self._run(inputs)
        except Unserved as unserved:
            reason = str(unserved)
        return self._on_aten(reason, inputs)

    def _is_like_last_fit(self, inputs: list[Any]) -> bool:
        if not (fit := self._last_fit) or fit[0] != [inputs[place] for place in self._integers]:
            return False
        return fit[1](*[inputs[place] for place in self._tensors])

    def _conform(self, inputs: list[Any]) -> None:
        """Give the inputs their traced dtypes and spell out the lazy ones, or raise if that is not enough."""
        sizes: set[tuple[Any, int]] = set()
        is_unchanged = True
        for expected in self._traced.inputs:
            given = inputs[expected.place]
            if not expected.dtype:
                sizes.add((expected.shape[0], given))
                continue
            if not (isinstance(given, torch.Tensor) and is_strided_memory(given)):
                raise Unserved(f"input {expected.place} is {_describe_value(given)}")
            if (
                given.dim() != len(expected.shape)
                or given.device != expected.device
                or expected.is_lazy > is_lazy(given)
            ):
                raise Unserved(f"input {expected.place} is {_describe_value(given)}, unlike the traced one")
            sizes.update(zip(expected.shape, given.shape, strict=True))
            if given.dtype is not expected.dtype or (is_lazy(given) and not expected.is_lazy):
                inputs[expected.place], is_unchanged = resolved(given).to(expected.dtype), False
        if not _agree(sizes):
            raise Unserved("an input has another shape than the traced one")
        if is_unchanged:
            test = likeness_test([inputs[place] for place in self._tensors])
            self._last_fit = [inputs[place] for place in self._integers], test


def _agree(sizes: set[tuple[Any, int]]) -> bool:
    """Whether one value for each symbol gives every traced size its actual one: (s, 3) and (2 * s, 6) agree."""
    values = dict(sizes)
    if len(values) != len(sizes):
        return False
    symbols = {size: value for size, value in values.items() if not isinstance(size, int) and size.is_Symbol}
    return all(
        size == value
        if isinstance(size, int)
        else size.free_symbols - symbols.keys() or size.xreplace(symbols) == value
        for size, value in values.items()
    )


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def _fits(found: Sequence[int], expected: Sizes) -> bool:
    if found == expected:
        return True
    return len(found) == len(expected) and all(b is None or a == b for a, b in zip(found, expected, strict=True))


def _loses_elements(tensor: torch.Tensor, strides: Sequence[int]) -> bool:
    """Whether a copy with these strides might give two different elements one address."""
    differs = any(n > 1 and a != b for n, a, b in zip(tensor.shape, tensor.stride(), strides, strict=True))
    return differs and tensor.numel() > 0 and may_overlap(tensor.shape, strides)


def _wrong_fake(op: str, found: str, promised: str) -> WrongFakeError:
    return WrongFakeError(f"{op} returned {found}, but its fake implementation promised {promised}")


def _describe_value(value: object) -> str:
    if isinstance(value, torch.Tensor) and is_strided_memory(value):
        return _describe(value.dtype, value.shape, value.device)
    return f"a {'batched, sparse or wrapped ' * isinstance(value, torch.Tensor)}{type(value).__name__}"


def _describe(dtype: torch.dtype, shape: Sequence[int | None], device: torch.device) -> str:
    return f"{dtype_name(dtype)}[{', '.join('?' if size is None else str(size) for size in shape)}] on {device}"
