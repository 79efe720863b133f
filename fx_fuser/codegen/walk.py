"""How a thread finds its place along one tiling: its block, its thread, its loops and its lanes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

from fx_fuser.codegen.values import Values
from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Index, Symbol
from fx_fuser.schedule.schedule import Tiling
from fx_fuser.schedule.split import block_symbol
from fx_fuser.schedule.tile import Cursor


@dataclass(frozen=True, eq=False)
class Walk:
    """A thread past the end is not sent away, for barriers need it. It repeats the last vector and is not `live`."""

    cursor: Cursor
    values: Values
    backwards: bool

    @property
    def tiling(self) -> Tiling:
        return self.cursor.tiling

    @property
    def name(self) -> str:
        return self.cursor.slot.name

    @cached_property
    def block(self) -> Index:
        return 0 if self.tiling.block_count == 1 else block_symbol(self.tiling, self.name).expr

    @cached_property
    def thread(self) -> Index:
        return self._counter("thread", self.tiling.threads)

    @cached_property
    def step(self) -> Index:
        return self._counter("step", self.tiling.steps or self.tiling.vectors + 2)

    @cached_property
    def copy(self) -> Index:
        """Which of the unrolled copies this is."""
        return self._counter("u", self.tiling.unroll)

    @cached_property
    def lane(self) -> Index:
        return self.cursor.lane.expr if self.cursor.lane else 0

    @cached_property
    def opened(self) -> Symbol:
        """Stands for all that must be known before the unrolled copies can start."""
        return ix.axis_symbol(f"{self.name}_opened", 1)

    @cached_property
    def count(self) -> Index:
        """How many whole vectors there are."""
        vectors = self.tiling.vectors
        return ix.axis_symbol(f"{self.name}_count", vectors + 1).expr if self.cursor.head else vectors

    @cached_property
    def live(self) -> str | None:
        """The variable that says whether the thread is within the tiling, if it can ever be outside."""
        tiling = self.tiling
        whole_tiles = tiling.peel is None and ix.divides(tiling.tile, self.count)
        none_spare = tiling.loops or tiling.block_count * tiling.tile == self.count
        return None if whole_tiles and none_spare else f"{self.name}_live"

    @cached_property
    def edge(self) -> Cursor:
        """Stands on one of the elements that peeling left over."""
        return Cursor(replace(self.tiling, vector=1), ix.axis_symbol(f"{self.name}_edge", self.tiling.extent), None)

    def first(self, step: Index) -> Index:
        """The block's first vector in a step."""
        return (step * self.tiling.block_count + self.block) * self.tiling.tile

    def open(self) -> None:
        self.values.scopes.current.binds.add(self.opened)
        if self.tiling.unroll == 1:
            self._bind_slot(self.step)

    def peel(self) -> None:
        """Called once the row is known, on which it depends where the vectors start."""
        index, scopes, head = self.values.index, self.values.scopes, self.cursor.head
        scopes.let(
            index.type, self.count, f"({index(self.tiling.extent)} - {index.operand(head)}) / {self.tiling.vector}"
        )
        if not self.tiling.loops:
            self.open()

    @contextmanager
    def at_step(self, step: Index) -> Iterator[None]:
        """A block in which the thread stands where it will in another step."""
        with self.values.scopes.block(""):
            self._bind_slot(step, clamp=True)
            yield

    @contextmanager
    def steps(self) -> Iterator[None]:
        if not self.tiling.loops:
            yield
            return
        index, step = self.values.index, self.step
        header = f"for ({index.type} {step} = 0; {index.nonnegative(self.count - 1 - self.first(step))}; ++{step})"
        with self.values.scopes.block(header, pragma="unroll 1"):
            self.open()
            yield

    @contextmanager
    def copies(self, positioned: bool = True) -> Iterator[None]:
        with self._unrolled(self.copy, self.tiling.unroll):
            if positioned and self.tiling.unroll > 1:
                self._bind_slot(self.step)
            yield

    @contextmanager
    def lanes(self) -> Iterator[None]:
        with self._unrolled(self.lane, self.tiling.vector):
            yield

    @contextmanager
    def edges(self) -> Iterator[None]:
        """The first block takes the elements before the first vector and after the last, one for each thread."""
        index, scopes, head = self.values.index, self.values.scopes, self.cursor.head
        body = self.count * self.tiling.vector
        within = ([f"{index(self.block)} == 0"] if self.block else []) + [f"e < {index(self.tiling.extent - body)}"]
        header = f"for ({index.type} e = {index(self.thread)}; {' && '.join(within)}; e += {self.tiling.threads})"
        with scopes.block(header, [self.edge.slot], pragma="unroll 1"):
            place = f"e < {index.operand(head)} ? e : e + {index(body)}" if head else f"e + {index(body)}"
            scopes.let(index.type, self.edge.slot, place)
            yield

    def _counter(self, role: str, count: Index) -> Index:
        return 0 if count == 1 else ix.axis_symbol(f"{self.name}_{role}", count).expr

    @contextmanager
    def _unrolled(self, counter: Index, count: int) -> Iterator[None]:
        if count == 1:
            yield
            return
        header = f"for ({self.values.index.type} {counter} = 0; {counter} < {count}; ++{counter})"
        with self.values.scopes.block(header, ix.symbols(counter), pragma="unroll"):
            yield

    def _bind_slot(self, step: Index, clamp: bool = False) -> None:
        index, scopes = self.values.index, self.values.scopes
        scopes.current.binds.add(self.cursor.slot)
        place, last = self.first(step) + self.copy * self.tiling.threads + self.thread, self.count - 1
        text = index(last - place if self.backwards else place)
        if self.live or clamp:
            live = f"{self.name}_live"
            scopes.let("bool", live, index.nonnegative(last - place))
            text = f"{live} ? {text} : {index(0 if self.backwards else last)}"
        scopes.let(index.type, self.name, text)
