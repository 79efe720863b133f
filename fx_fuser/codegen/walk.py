"""How a thread finds its place along one tiling: its block, its thread, its loops and its vector's elements."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property

from fx_fuser.codegen.indices import IndexPrinter
from fx_fuser.codegen.statements import Call, Code, Declare, For, If, Scope, code, joined, variable
from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Index, Symbol
from fx_fuser.schedule.schedule import Tiling
from fx_fuser.schedule.split import block_symbol
from fx_fuser.schedule.tile import Cursor

_ZERO = Code("0")


@dataclass(frozen=True, eq=False)
class Walk:
    """The digits and the loops that give a cursor its values.

    A thread past the end is not sent away, for barriers need it. It repeats the last vector and is not `live`.
    """

    cursor: Cursor
    index: IndexPrinter
    backwards: bool
    lockstep: bool = False  # every block takes `step_count` steps, though the last may find nothing to do
    adjoining: bool = False  # a block's steps follow one another, and do not take turns with the other blocks'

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
    def warp(self) -> Index:
        return self._counter("warp", self.tiling.warps)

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
    def element(self) -> Index:
        return self.cursor.element.expr if self.cursor.element else 0

    @property
    def in_tile(self) -> Index:
        """The thread's vector, counted from the block's first in this step."""
        return (self.warp * self.tiling.unroll + self.copy) * self.tiling.threads + self.thread

    @cached_property
    def opened(self) -> Symbol:
        """A stand-in counter, bound where the block, the thread and the step are known.

        An array over the unrolled copies can be hoisted as far as that, and no further.
        """
        return ix.axis_symbol(f"{self.name}_opened", 1)

    @cached_property
    def count(self) -> Index:
        """How many whole vectors there are."""
        vectors = self.tiling.vectors
        return ix.axis_symbol(f"{self.name}_count", vectors + 1).expr if self.cursor.head else vectors

    @property
    def step_count(self) -> Index:
        """How many steps the first block takes."""
        return ix.ceil_div(self.count, self.tiling.block_count * self.tiling.tile)

    @cached_property
    def live(self) -> Code | None:
        """The variable that says whether the thread is within the tiling, if it can ever be outside."""
        tiling = self.tiling
        whole_tiles = tiling.peel is None and ix.divides(tiling.tile, self.count)
        steps = self.step_count if self.lockstep else 1
        none_spare = (tiling.loops and not self.lockstep) or steps * tiling.block_count * tiling.tile == self.count
        return None if whole_tiles and none_spare else variable(f"{self.name}_live")

    @cached_property
    def edge(self) -> Cursor:
        """The cursor that stands on one of the elements which peeling left over."""
        return Cursor(replace(self.tiling, vector=1), ix.axis_symbol(f"{self.name}_edge", self.tiling.extent), None)

    def open(self) -> None:
        """Start the walk in the current block, where its digits and its step are known."""
        self.index.builder.bind(self.opened)
        if self.tiling.unroll == 1:
            self._bind_slot(self.step)

    def peel(self) -> None:
        """Count the whole vectors of the current row, on which it depends where they start."""
        index, tiling = self.index, self.tiling
        count = code("({} - {}) / {}", index(tiling.extent), index.operand(self.cursor.head), tiling.vector)
        index.builder.let(index.type, self.count, count)
        if not tiling.loops:
            self.open()

    @contextmanager
    def at_step(self, step: Index) -> Iterator[None]:
        """A block in which the thread stands where it will in another step."""
        with self.index.builder.inside(Scope()):
            self._bind_slot(step, clamp=True)
            yield

    @contextmanager
    def if_at_step(self, step: Index) -> Iterator[None]:
        """`at_step` for a tiling that may be unrolled. It is skipped if the block has no such step."""
        builder, index = self.index.builder, self.index
        own = [index.nonnegative((self.tiling.steps or 1) - 1 - step)] if self.adjoining else []
        with builder.inside(If(joined(" && ", [*own, index.nonnegative(self.count - 1 - self.first(step))]))):
            later = builder.let(index.type, builder.fresh("later"), index(step))
            builder.let(index.type, self.step, later)
            self.open()
            yield

    @contextmanager
    def steps(self) -> Iterator[None]:
        if not self.tiling.loops:
            yield
            return
        left = self.step_count - 1 - self.step if self.lockstep else self.count - 1 - self.first(self.step)
        tests = [self._has_step] * self.adjoining + [self.index.nonnegative(left)]
        loop = For(self.index.type, str(self.step), _ZERO, joined(" && ", tests), unrolled=False)
        with self.index.builder.inside(loop):
            self.open()
            yield

    @contextmanager
    def all_steps(self, after_each: Call) -> Iterator[None]:
        """`steps`, in which every block makes a call as many times as the tiling has steps, even if it ends sooner."""
        builder = self.index.builder
        with builder.inside(For(self.index.type, str(self.step), _ZERO, self._has_step, unrolled=False)):
            with builder.inside(If(self.index.nonnegative(self.count - 1 - self.first(self.step)))):
                self.open()
                yield
            builder.add(after_each)

    @contextmanager
    def copies(self, positioned: bool = True) -> Iterator[None]:
        with self._unrolled(self.copy, self.tiling.unroll):
            if positioned and self.tiling.unroll > 1:
                self._bind_slot(self.step)
            yield

    def elements(self) -> AbstractContextManager[None]:
        return self._unrolled(self.element, self.tiling.vector)

    @contextmanager
    def first_element(self) -> Iterator[None]:
        """A block in which the thread stands on the first element of its vector."""
        with self.index.builder.inside(Scope(), ix.symbols(self.element)):
            self.index.builder.add(Declare("const int", str(self.element), value=_ZERO))
            yield

    @contextmanager
    def edges(self) -> Iterator[None]:
        """A loop in which the first block takes the elements before the first vector and after the last, singly."""
        index, head, body = self.index, self.cursor.head, self.count * self.tiling.vector
        within = [code("{} == 0", index(self.block))] if self.block else []
        within.append(code("e < {}", index(self.tiling.extent - body)))
        loop = For(index.type, "e", index(self.thread), joined(" && ", within), False, self.tiling.threads)
        with index.builder.inside(loop, [self.edge.slot]):
            place = (
                code("e < {} ? e : e + {}", index.operand(head), index(body)) if head else code("e + {}", index(body))
            )
            index.builder.let(index.type, self.edge.slot, place)
            yield

    def first(self, step: Index) -> Index:
        """The block's first vector in a step."""
        if self.adjoining and self.tiling.steps:
            return (self.block * self.tiling.steps + step) * self.tiling.tile
        return (step * self.tiling.block_count + self.block) * self.tiling.tile

    @property
    def _has_step(self) -> Code:
        return Code(f"{self.step} < {self.tiling.steps}")

    def _counter(self, role: str, count: Index) -> Index:
        return 0 if count == 1 else ix.axis_symbol(f"{self.name}_{role}", count).expr

    def _unrolled(self, counter: Index, count: int) -> AbstractContextManager[None]:
        if count == 1:
            return nullcontext()
        loop = For(self.index.type, str(counter), _ZERO, Code(f"{counter} < {count}"), unrolled=True)
        return self.index.builder.inside(loop, ix.symbols(counter))

    def _bind_slot(self, step: Index, clamp: bool = False) -> None:
        index = self.index
        index.builder.bind(self.cursor.slot)
        place = self.first(step) + self.in_tile
        last = self.count - 1
        slot = index(last - place if self.backwards else place)
        if self.live or clamp:
            live = index.builder.let("bool", f"{self.name}_live", index.nonnegative(last - place))
            slot = code("{} ? {} : {}", live, slot, index(0 if self.backwards else last))
        index.builder.let(index.type, self.name, slot)
