"""The table of everything that a definition can call, by its path after `fd.`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeVar

from fx_fuser.definition.ops.operands import WrongKind, is_complex, read
from fx_fuser.definition.trace import Trace
from fx_fuser.ir.tensor.build import IllFormed

F = TypeVar("F", bound=Callable[..., Any])
# It takes the trace, the op on real operands, and the arguments by name in the order of the op's parameters.
ComplexRule = Callable[[Trace, Callable[..., Any], dict[str, Any]], Any]

# nvFuser has renamed keywords over the years. Within a group, any spelling stands for the one that an op has.
_SPELLINGS = (
    ("arg", "arg1", "input"),
    ("dims", "dim", "axes", "axis"),
    ("keepdim", "keep_dim"),
    ("shape", "new_shape", "output_shape", "symbolic_sizes"),
    ("contiguity", "contiguous"),
    ("log_sumexp", "logsumexp"),
)


@dataclass(frozen=True)
class Overload:
    """One way to call an op. `function` takes the trace and then nvFuser's parameters."""

    function: Callable[..., Any]

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def bind(self, trace: Trace, arguments: Sequence[object], keywords: Mapping[str, object]) -> dict[str, Any]:
        """The arguments by name, each read as its parameter's annotation says."""
        parameters = self.signature.parameters
        try:
            bound = self.signature.bind(trace, *arguments, **{self._own(k): value for k, value in keywords.items()})
        except TypeError as error:
            raise WrongKind(f"{error}; it takes ({', '.join(list(parameters)[1:])})") from None
        given = list(bound.arguments.items())[1:]
        return {name: read(trace, name, parameters[name].annotation, value) for name, value in given}

    def _own(self, keyword: str) -> str:
        others = (name for group in _SPELLINGS if keyword in group for name in group)
        return next((name for name in (keyword, *others) if name in self.signature.parameters), keyword)


@dataclass
class Operation:
    """All the forms of one name that a definition can call."""

    overloads: list[Overload] = field(default_factory=list)  # the first that fits is taken
    on_complex: ComplexRule | None = None

    def __call__(self, trace: Trace, arguments: Sequence[object], keywords: Mapping[str, object]) -> Any:
        refusals = []
        for overload in self.overloads:
            try:
                named = overload.bind(trace, arguments, keywords)
            except WrongKind as refusal:
                refusals.append(refusal)
                continue
            if not any(map(is_complex, named.values())):
                return overload.function(trace, **named)
            if self.on_complex is None:
                raise IllFormed("it takes no complex numbers")
            return self.on_complex(trace, partial(overload.function, trace), named)
        raise refusals[0]


OPERATIONS: dict[str, Operation] = {}


def operation(*paths: str) -> Callable[[F], F]:
    """Register a function. A second one under the same path is an overload."""

    def register(function: F) -> F:
        for path in paths:
            OPERATIONS.setdefault(path, Operation()).overloads.append(Overload(function))
        return function

    return register


def on_complex(*paths: str) -> Callable[[ComplexRule], ComplexRule]:
    """Register what these ops do when an operand or the dtype asked for is complex."""

    def register(rule: ComplexRule) -> ComplexRule:
        for path in paths:
            OPERATIONS[path].on_complex = rule
        return rule

    return register
