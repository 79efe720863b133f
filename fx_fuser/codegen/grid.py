"""Where a thread stands in the launch: its block's and its own number, taken apart into a digit for each tiling."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fx_fuser.codegen.indices import IndexPrinter
from fx_fuser.codegen.statements import Call, Code, For, If
from fx_fuser.codegen.walk import Walk
from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Index, Symbol
from fx_fuser.ir.layout import unflatten
from fx_fuser.schedule.schedule import Schedule
from fx_fuser.schedule.tile import IN_TILE


class Grid:
    """A launch's blocks and threads. A block does one tile, or if it is persistent many: 1 of 132 does 1, 133..."""

    def __init__(self, schedule: Schedule, walks: Sequence[Walk], index: IndexPrinter, reduced: frozenset[Symbol]):
        self._schedule, self._walks, self._index, self._builder = schedule, walks, index, index.builder
        # A cluster is neighbouring blocks, so the digits that it reduces over come last.
        in_order = walks[::-1] if schedule.banded else walks
        self._by_block = sorted(in_order, key=lambda walk: schedule.cluster and walk.tiling.within(reduced))
        self._block = ix.axis_symbol("block", schedule.blocks).expr
        self.lap: Index = ix.axis_symbol("lap", schedule.tiles + 1).expr if schedule.persistent_blocks else 0

    @property
    def turn(self) -> Index:
        """How many steps along the last tiling the block has taken, in all its tiles."""
        return self.lap * self._walks[-1].step_count + self._walks[-1].step

    def locate(self) -> None:
        """Give the digits that never change their values, and start the walks that need no others."""
        self._builder.let("int", "thread", Code("thread_index()"))
        # Two guards give each unrolled copy a predicate of its own, which stays in a register for all the passes.
        # Most are always true, but nvcc does not learn that from the launch bounds.
        guarded = [walk.tiling for walk in self._walks if walk.live and walk.thread and isinstance(walk.count, int)]
        if len(guarded) > 1 and any(tiling.unroll > 1 for tiling in guarded):
            self._builder.add(Call(Code(f"assume(thread_index() < {self._schedule.launched_threads})")))
        if self._schedule.backwards and self._schedule.has_patches:  # within a patch the order stays
            self._builder.let(self._index.type, "tile", self._index(self._schedule.tiles - 1 - self._block))
            self._take_apart_tile("tile")
        elif not self.lap:
            self._take_apart_tile("block")
        self._take_apart_thread()
        self._open([walk for walk in self._walks if not (self.lap and walk.block)])

    @contextmanager
    def tiles(self) -> Iterator[None]:
        """The loop over a persistent block's tiles."""
        if not self.lap:
            yield
            return
        loop = For(self._index.type, str(self.lap), Code("0"), self._has_tile(self.lap), unrolled=False)
        with self._builder.inside(loop, [IN_TILE]):
            self._enter_tile(self.lap)
            yield

    @contextmanager
    def at_turn(self, turn: Index) -> Iterator[None]:
        """A block in which the thread stands where it will in a later turn. It is skipped if there is no such turn."""
        index, last = self._index, self._walks[-1]
        if not isinstance(turn, int):
            name = self._builder.fresh("turn")
            self._builder.let(index.type, name, index(turn))
            turn = ix.axis_symbol(name, ix.size_symbol("turns", 1).expr).expr
        lap, step = (turn // last.step_count, turn % last.step_count) if self.lap else (0, turn)
        exists = self._has_tile(lap) if self.lap else index.nonnegative(last.step_count - 1 - step)
        with self._builder.inside(If(exists)):
            self._builder.let(index.type, last.step, index(step))
            if self.lap:
                self._enter_tile(lap)
            last.open()
            yield

    def _tile(self, lap: Index) -> Index:
        return lap * (self._schedule.persistent_blocks or 0) + self._block

    def _has_tile(self, lap: Index) -> Code:
        return self._index.nonnegative(self._schedule.tiles - 1 - self._tile(lap))

    def _enter_tile(self, lap: Index) -> None:
        self._builder.let(self._index.type, "tile", self._index(self._tile(lap)))
        self._take_apart_tile("tile")
        self._open([walk for walk in self._walks if walk.block])

    def _take_apart_thread(self) -> None:
        walks = self._walks
        digits = [*(w.warp for w in walks), *(w.thread for w in walks)]
        self._take_apart("thread", digits, [*(w.tiling.warps for w in walks), *(w.tiling.threads for w in walks)])

    def _take_apart_tile(self, name: str) -> None:
        self._take_apart(name, [w.block for w in self._by_block], [w.tiling.block_count for w in self._by_block])

    def _take_apart(self, name: str, digits: Sequence[Index], counts: Sequence[Index]) -> None:
        """Give each digit its value. With counts 4 and 32, `thread` becomes `thread / 32` and `thread % 32`."""
        index, whole = self._index, ix.axis_symbol(name, ix.product(counts)).expr
        for digit, value in zip(digits, unflatten(whole, counts), strict=True):
            self._builder.bind(*ix.symbols(digit))
            if digit and value == whole and index.type == "int":
                index.aliases[digit] = name
            elif digit:
                self._builder.let(index.type, digit, index(value))

    def _open(self, walks: Sequence[Walk]) -> None:
        for walk in walks:
            if not walk.tiling.loops and not walk.cursor.head:
                walk.open()
