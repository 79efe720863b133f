"""Statements, the scopes that collect them, and their text."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from fx_fuser.ir.index import Symbol


@dataclass
class Block:
    """Statements under a header such as `for (...)` or `if (...)`. A simple statement is its text."""

    header: str = ""
    pragma: str = ""
    body: list[Block | Let | str] = field(default_factory=list)
    binds: set[Symbol] = field(default_factory=set)  # the counters that get their values here
    names: dict[Hashable, str] = field(default_factory=dict)  # what has been computed here


@dataclass(frozen=True, slots=True)
class Let:
    """A constant whose value has no effects, so that it can be left out if nothing reads it."""

    type: str
    name: str
    value: str


def prune(block: Block) -> set[str]:
    """Drop the constants that nothing reads, and return the names that the block needs from outside."""
    read: set[str] = set()
    kept: list[Block | Let | str] = []
    for statement in reversed(block.body):
        match statement:
            case Let(name=name) if name not in read:
                continue
            case Let(name=name, value=value):
                read = (read - {name}) | _words(value)
            case Block():
                read |= prune(statement)
            case str():
                read |= _words(statement)
        kept.append(statement)
    block.body = kept[::-1]
    return read | _words(block.header)


def _words(text: str) -> set[str]:
    return set(re.findall(r"[A-Za-z_]\w*", text))


def render(statements: Iterable[Block | Let | str], depth: int = 1) -> Iterator[str]:
    indent = "  " * depth
    for statement in statements:
        match statement:
            case str():
                yield indent + statement if statement else ""
            case Let(type=c_type, name=name, value=value):
                yield f"{indent}const {c_type} {name} = {value};"
            case Block(header=header, pragma=pragma, body=body):
                if pragma:
                    yield f"{indent}#pragma {pragma}"
                if header and len(body) == 1 and isinstance(body[0], str) and len(indent + header + body[0]) < 110:
                    yield f"{indent}{header} {body[0]}"
                else:
                    yield indent + f"{header} {{".lstrip()
                    yield from render(body, depth + 1)
                    yield f"{indent}}}"


class Scopes:
    """The blocks that are open, outermost first.

    A block joins its parent only when it closes. A statement can therefore be hoisted at any time, to just before
    the loops that it does not depend on, by adding it to an outer block.
    """

    def __init__(self) -> None:
        self.root = Block()
        self._open = [self.root]
        self._taken = Counter[str]()

    @property
    def current(self) -> Block:
        return self._open[-1]

    def emit(self, statement: str) -> None:
        self.current.body.append(statement)

    def let(self, c_type: str, name: object, value: str) -> None:
        self.current.body.append(Let(c_type, str(name), value))

    def hide(self, keys: Iterable[Hashable]) -> None:
        """These have other values in the current block than the outer blocks have computed."""
        self.current.names |= dict.fromkeys(keys, "")

    def find(self, key: Hashable) -> str | None:
        return next((block.names[key] for block in reversed(self._open) if key in block.names), None)

    @contextmanager
    def block(self, header: str, binds: Iterable[Symbol] = (), pragma: str = "") -> Iterator[None]:
        self._open.append(Block(header, pragma, binds=set(binds)))
        yield
        closed = self._open.pop()
        if closed.body:
            self.current.body.append(closed)

    def has_values(self, counters: Iterable[Symbol]) -> bool:
        return all(any(counter in block.binds for block in self._open) for counter in counters)

    def depth_of(self, counters: Iterable[Symbol]) -> int:
        """How many blocks must be open for these counters to have the values that they have now."""
        depths = {counter: depth for depth, block in enumerate(self._open, start=1) for counter in block.binds}
        return max((depths[counter] for counter in counters), default=1)

    def fresh(self, stem: str) -> str:
        self._taken[stem] += 1
        return f"{stem}_{self._taken[stem] - 1}"

    @contextmanager
    def hoisted(self, depth: int) -> Iterator[None]:
        inner = self._open[depth:]
        del self._open[depth:]
        yield
        self._open += inner
