"""Collecting statements in nested blocks, and remembering what each block has computed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from fx_fuser.codegen.statements import Code, Compound, Let, SharedArray, Statement, variable
from fx_fuser.ir.index import Symbol

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


@dataclass(eq=False)
class _Block:
    """A block of statements that is still open."""

    body: list[Statement] = field(default_factory=list)
    binds: set[Symbol] = field(default_factory=set)  # the counters that get their values here


class Builder:
    """The blocks that are open, outermost first.

    A block joins its parent only when it closes. A statement can therefore be hoisted at any time, to just before
    the loops that it does not depend on, by adding it to an outer block.
    """

    def __init__(self) -> None:
        self.open = [_Block()]
        self._taken = Counter[str]()

    @property
    def statements(self) -> list[Statement]:
        """Those of the outermost block."""
        return self.open[0].body

    def add(self, statement: Statement) -> None:
        self.open[-1].body.append(statement)

    def let(self, c_type: str, name: object, value: Code, has_effects: bool = False) -> Code:
        self.add(Let(c_type, str(name), value, has_effects))
        return variable(name)

    def shared_array(self, stem: str, c_type: str, size: int) -> str:
        """The name of a new array of `size` bytes in shared memory."""
        self.statements.append(SharedArray(c_type, name := self.fresh(stem), size))
        return name

    def fresh(self, stem: str) -> str:
        """A name that nothing has yet: `sum_0`, then `sum_1`."""
        self._taken[stem] += 1
        return f"{stem}_{self._taken[stem] - 1}"

    def bind(self, *counters: Symbol) -> None:
        """Note that the current block gives these counters their values."""
        self.open[-1].binds.update(counters)

    def has_values(self, counters: Iterable[Symbol]) -> bool:
        return all(any(counter in block.binds for block in self.open) for counter in counters)

    def depth_of(self, counters: Set[Symbol]) -> int:
        """How many blocks must be open for these counters to have the values that they have now."""
        depth = len(self.open)
        while depth > 1 and self.open[depth - 1].binds.isdisjoint(counters):
            depth -= 1
        return depth

    @contextmanager
    def inside(self, statement: Compound, binds: Iterable[Symbol] = ()) -> Iterator[None]:
        """What is added meanwhile becomes the statement's body. With none, the statement is left out."""
        self.open.append(_Block(binds=set(binds)))
        yield
        if body := self.open.pop().body:
            self.add(replace(statement, body=tuple(body)))

    @contextmanager
    def hoisted(self, depth: int) -> Iterator[None]:
        """What is added meanwhile goes into the block at this depth, before the blocks within it."""
        inner = self.open[depth:]
        del self.open[depth:]
        yield
        self.open += inner


class Scoped(Generic[K, V]):
    """A map whose entries last until the block that made them closes, as C++'s variables do."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._entries: dict[tuple[_Block, K], V] = {}

    def __setitem__(self, key: K, value: V) -> None:
        self._entries[self._builder.open[-1], key] = value

    def __getitem__(self, key: K) -> V:
        value = self.get(key)
        assert value is not None, f"the lowering has not provided {key!r}"
        return value

    def get(self, key: K, depth: int = 1) -> V | None:
        """The innermost entry. One from outside `depth` does not count, since its counters have changed."""
        for block in reversed(self._builder.open[depth - 1 :]):
            if (value := self._entries.get((block, key))) is not None:
                return value
        return None
