"""The statements of a kernel: the last form that a part takes before it is text."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, TypeAlias


@dataclass(frozen=True, slots=True)
class Code:
    """A C++ expression, with the local variables that it reads. No pass looks inside the text."""

    text: str
    reads: frozenset[str] = frozenset()

    def __str__(self) -> str:
        return self.text


def variable(name: object) -> Code:
    return Code(str(name), frozenset({str(name)}))


def code(template: str, *parts: Code | str | int) -> Code:
    """The template with its `{}` filled in: `code("{} + {}", a, 1)`."""
    return Code(template.format(*parts), _reads(parts))


def joined(separator: str, parts: Iterable[Code]) -> Code:
    listed = list(parts)
    return Code(separator.join(part.text for part in listed), _reads(listed))


def _reads(parts: Iterable[object]) -> frozenset[str]:
    return frozenset[str]().union(*(part.reads for part in parts if isinstance(part, Code)))


Reach: TypeAlias = Literal["block", "cluster"]


@dataclass(frozen=True, slots=True)
class Let:
    """A constant. Unless computing it has effects, it is left out if nothing reads it."""

    type: str
    name: str
    value: Code
    has_effects: bool = False


@dataclass(frozen=True, slots=True)
class Declare:
    """A variable in registers, or with `sizes` an array of them."""

    type: str
    name: str
    sizes: tuple[int, ...] = ()
    value: Code | None = None


@dataclass(frozen=True, slots=True)
class SharedArray:
    """A pointer to `size` bytes of the block's shared memory. A pass decides at which `offset`."""

    type: str
    name: str
    size: int
    offset: int | None = None


@dataclass(frozen=True, slots=True)
class Assign:
    """`target = value;`"""

    target: Code
    value: Code


@dataclass(frozen=True, slots=True)
class Call:
    """A call that is made for its effect, such as a store, by the threads for which `when` holds."""

    call: Code
    when: Code | None = None


@dataclass(frozen=True, slots=True)
class Publish:
    """A statement that writes to a shared array, for other threads to read."""

    array: str
    statement: Call | Collect


@dataclass(frozen=True, slots=True)
class Collect:
    """A statement that reads what other threads of the block, or of the cluster, have published in a shared array."""

    array: str
    reach: Reach
    statement: Assign | Declare | Call


@dataclass(frozen=True, slots=True)
class Barrier:
    """No thread of the block, or of the cluster, goes on until all have come here. A pass places most of them."""

    reach: Reach
    why: str = ""


@dataclass(frozen=True, slots=True)
class Comment:
    """A heading for the statements that follow."""

    text: str


@dataclass(frozen=True, slots=True)
class For:
    """`for (type counter = start; condition; counter += stride)`. Only an `unrolled` counter may index registers."""

    type: str
    counter: str
    start: Code
    condition: Code
    unrolled: bool
    stride: int | None = None  # None: `++`
    body: tuple[Statement, ...] = ()


@dataclass(frozen=True, slots=True)
class If:
    """`if (condition) { body }`"""

    condition: Code
    body: tuple[Statement, ...] = ()


@dataclass(frozen=True, slots=True)
class Scope:
    """Braces, within which a name can mean something else."""

    body: tuple[Statement, ...] = ()


Simple: TypeAlias = Let | Declare | SharedArray | Assign | Call | Publish | Collect | Barrier | Comment
Compound: TypeAlias = For | If | Scope
Statement: TypeAlias = Simple | Compound
