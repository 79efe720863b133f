"""The table of everything that a definition can call, by its path after `fd.`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from fx_fuser.definition.ops.operands import read
from fx_fuser.definition.trace import Trace
from fx_fuser.ir.tensor.build import IllFormed

F = TypeVar("F", bound=Callable[..., Any])

# nvFuser has renamed keywords over the years. Within a group, any spelling stands for the one that an op has.
_SPELLINGS = (
    ("arg", "arg1", "input"),
    ("dims", "dim", "axes", "axis"),
    ("keepdim", "keep_dim"),
    ("shape", "new_shape", "output_shape", "symbolic_sizes"),
    ("contiguity", "contiguous"),
)


@dataclass(frozen=True)
class Operation:
    """`function` takes the trace and then nvFuser's parameters, each read as its annotation says."""

    function: Callable[..., Any]

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def __call__(self, trace: Trace, arguments: Sequence[object], keywords: Mapping[str, object]) -> Any:
        try:
            bound = self.signature.bind(trace, *arguments, **{self._own(k): value for k, value in keywords.items()})
        except TypeError as error:
            raise IllFormed(f"{error}; it takes ({', '.join(list(self.signature.parameters)[1:])})") from None
        for name, value in list(bound.arguments.items())[1:]:
            bound.arguments[name] = read(trace, name, self.signature.parameters[name].annotation, value)
        return self.function(*bound.args, **bound.kwargs)

    def _own(self, keyword: str) -> str:
        others = (name for group in _SPELLINGS if keyword in group for name in group)
        return next((name for name in (keyword, *others) if name in self.signature.parameters), keyword)


OPERATIONS: dict[str, Operation] = {}


def operation(*paths: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        OPERATIONS.update(dict.fromkeys(paths, Operation(function)))
        return function

    return register
