"""The table of rules, and what a rule is given.

A rule is a function of a `Call` and of the op's arguments, all by position in the order of its schema, with defaults
filled in. Tensors arrive as `Operand`s, sizes as `Index`es, and other numbers as themselves or, when they are known
only at run time, as host `Operand`s. Keywords that only describe the result (dtype, device, layout...) are left out,
since the `Call` has the traced result. A rule returns a value for each result; the converter then rounds it to the
traced dtype and gives it the traced shape: by a reshape if it has too many axes, and else by a broadcast.
To decline, a rule calls `require`. An op that takes or gives a complex number has its rule in a table of its own.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch
from torch import fx

from fx_fuser.compat.internals import OpOverload, OpOverloadPacket, has_own_kernel, is_mutating, schema_of
from fx_fuser.ir.dtypes import compute_dtype, is_narrow_float
from fx_fuser.ir.index import Index, Shape
from fx_fuser.ir.tensor.value import Value

aten = torch.ops.aten
prims = torch.ops.prims

Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)
RULES: dict[OpOverload, Rule] = {}
COMPLEX_RULES: dict[OpOverload, Rule] = {}
_CHEAP: set[OpOverload] = set()

_DESCRIBES_RESULT = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking")
_UNDECLARED_VIEWS = (aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes)


@dataclass(frozen=True, eq=False)
class Operand(Value):
    """An argument, with what tracing knew about it beyond its elements."""

    strides: Shape = ()
    offset: Index | None = None  # into its storage; None where that can differ from call to call
    on_host: bool = False  # a number, or a 0-d CPU tensor given to a CUDA op
    is_number: bool = False


@dataclass(frozen=True, slots=True)
class Result:
    """What tracing found one result of an op to be."""

    shape: Shape
    dtype: torch.dtype  # of each part, if it is complex
    is_complex: bool = False


@dataclass(frozen=True, slots=True)
class Call:
    """One use of an op. `shape` and `dtype` are those of its first result."""

    results: tuple[Result | None, ...]
    exact_math: bool
    inside_compound: bool  # whether it is a step of a compound op that was decomposed
    deterministic: bool  # whether deterministic algorithms are on

    @property
    def shape(self) -> Shape:
        return next(filter(None, self.results)).shape

    @property
    def dtype(self) -> torch.dtype:
        return next(filter(None, self.results)).dtype

    @property
    def is_complex(self) -> bool:
        return next(filter(None, self.results)).is_complex

    @property
    def opmath(self) -> torch.dtype:
        return compute_dtype(self.dtype)

    @property
    def may_approximate(self) -> bool:
        """Whether rounding the result hides the error of the `fast_` ops."""
        return is_narrow_float(self.dtype) and not self.exact_math


def overloads(*targets: OpOverload | OpOverloadPacket) -> list[OpOverload]:
    """The given overloads, and of a packet those that a functional graph can hold."""
    found = []
    for target in targets:
        if isinstance(target, OpOverload):
            found.append(target)
        else:
            found += filter(_is_functional_kernel, (getattr(target, name) for name in target.overloads()))
    return found


def rule(*targets: OpOverload | OpOverloadPacket, cheap: bool = False) -> Callable[[R], R]:
    """Register the rule of these ops.

    A `cheap` op spends a few instructions on each element and reads nothing twice, so a backward may compute it again
    where that spares saving its result.
    """

    def register(function: R) -> R:
        for target in overloads(*targets):
            assert target not in RULES, f"{target} has two rules"
            RULES[target] = function
            if cheap and not is_mutating(target):
                _CHEAP.add(target)
        return function

    return register


def complex_rule(*targets: OpOverload | OpOverloadPacket) -> Callable[[R], R]:
    """Register the rule of these ops for calls that take or give a complex number."""

    def register(function: R) -> R:
        for target in overloads(*targets):
            assert target not in COMPLEX_RULES, f"{target} has two complex rules"
            COMPLEX_RULES[target] = function
        return function

    return register


def rule_parameters(target: OpOverload) -> list[torch.Argument]:
    """The arguments of the op's schema that its rule is given."""
    return [x for x in schema_of(target).arguments if not (x.kwarg_only and x.name in _DESCRIBES_RESULT)]


def has_rule(target: object) -> bool:
    return target in RULES


def is_cheap(target: object) -> bool:
    return target in _CHEAP


def rule_targets() -> set[OpOverload]:
    return set(RULES)


def is_view(node: fx.Node) -> bool:
    """Whether the node's result shares its operand's storage."""
    if node.target is operator.getitem:
        return isinstance(node.args[0], fx.Node) and is_view(node.args[0])
    return isinstance(node.target, OpOverload) and _returns_view(node.target)


@cache
def _returns_view(op: OpOverload) -> bool:
    return op.is_view or op.overloadpacket in _UNDECLARED_VIEWS


def _is_functional_kernel(op: OpOverload) -> bool:
    return has_own_kernel(op) and not is_mutating(op)
