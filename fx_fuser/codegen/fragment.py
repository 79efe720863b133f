"""A thread's share of a tile, as an array in registers."""

from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from math import prod
from typing import Self

from fx_fuser.codegen.builder import Builder
from fx_fuser.codegen.statements import Code
from fx_fuser.codegen.walk import Walk
from fx_fuser.ir.index import Index, Symbol
from fx_fuser.ir.layout import flatten


@dataclass(frozen=True, slots=True)
class Layout:
    """The counters that tell a thread's values apart: the unrolled copies of some walks, and the elements of some.

    A value that varies with 4 unrolled copies and 8 elements takes an array `[4][8]`, in which it is `[col_u][cv]`.
    """

    copies: tuple[Walk, ...] = ()
    elements: tuple[Walk, ...] = ()

    @classmethod
    def of(cls, needs: Set[Symbol], walks: Sequence[Walk]) -> Self:
        """The layout of a value that varies with these counters."""
        copies = (walk for walk in walks if walk.tiling.unroll > 1 and walk.cursor.slot in needs)
        return cls(tuple(copies), tuple(walk for walk in walks if walk.cursor.element in needs))

    @classmethod
    def whole(cls, walks: Iterable[Walk]) -> Self:
        """The layout with an entry for each of a thread's positions along these walks."""
        return cls(*[tuple(walks)] * 2)

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(size for size, _ in self._counters)

    @property
    def count(self) -> int:
        return prod(self.sizes)

    @property
    def place(self) -> Index:
        """The current entry's number, if the array were flat."""
        return flatten([counter for _, counter in self._counters], self.sizes)

    def depth_for(self, needs: Set[Symbol], builder: Builder) -> int:
        """The outermost block in which an array with this layout can be filled with a value that `needs` counters."""
        inner = {walk.cursor.slot for walk in self.copies} | {walk.cursor.element for walk in self.elements}
        return builder.depth_of((needs - inner) | {walk.opened for walk in self.copies})

    def entry(self, array: str) -> Code:
        """The current entry of an array with this layout."""
        return Code(array + "".join(f"[{counter}]" for _, counter in self._counters))

    @contextmanager
    def each(self, positioned: bool = True) -> Iterator[None]:
        """Loops over the entries. Unless `positioned`, they count, but do not say where in the tensor they are."""
        with ExitStack() as loops:
            for walk in self.copies:
                loops.enter_context(walk.copies(positioned))
            for walk in self.elements:
                loops.enter_context(walk.elements())
            yield

    @property
    def _counters(self) -> list[tuple[int, Index]]:
        counters = [(w.tiling.unroll, w.copy) for w in self.copies] + [
            (w.tiling.vector, w.element) for w in self.elements
        ]
        return [(size, counter) for size, counter in counters if size > 1]


@dataclass(frozen=True, slots=True)
class Fragment:
    """A named array with a layout."""

    array: str
    layout: Layout

    @property
    def entry(self) -> Code:
        return self.layout.entry(self.array)
