"""Loading ahead of a loop, so that memory is busy while the threads compute."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from math import prod
from typing import NamedTuple

from fx_fuser.codegen.fragment import Fragment, Layout
from fx_fuser.codegen.loads import Loads, pack_type
from fx_fuser.codegen.statements import Assign, Call, Code, Declare, For, code
from fx_fuser.codegen.values import Values
from fx_fuser.codegen.walk import Walk
from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Index
from fx_fuser.ir.loop.scalars import Load, reachable
from fx_fuser.schedule.residence import lies_in_one_word
from fx_fuser.schedule.resources import pack_bytes
from fx_fuser.schedule.schedule import Schedule
from fx_fuser.schedule.tile import Run, Tile
from fx_fuser.target import VECTOR_BYTES, WARP

Ahead = Callable[[Index], AbstractContextManager[None]]  # opens a block in which the thread stands at a later turn


class Viewpoint(NamedTuple):
    """A tile, and the walks that give its cursors their values."""

    tile: Tile
    walks: Sequence[Walk]


class RegisterPrefetch:
    """Keeps the next turn's packs of some runs in flight, in registers of their own."""

    def __init__(self, runs: Mapping[Run, Viewpoint], ahead: Ahead, loads: Loads, values: Values) -> None:
        self._runs, self._ahead, self._loads, self._builder = runs, ahead, loads, values.builder
        self._next: dict[Run, Fragment] = {}

    def start(self) -> None:
        """Before the loop: ask for the first turn."""
        for run, view in self._runs.items():
            packs = self._next[run] = Fragment(self._builder.fresh("next"), Layout.of(run.needs, view.walks))
            self._builder.add(Declare(pack_type(run), packs.array, packs.layout.sizes))
        self._request(0)

    def advance(self, turn: Index) -> None:
        """First in the loop: take over what has arrived, and ask for the next turn."""
        for run, arrived in self._next.items():
            packs = self._loads.declare(run, arrived.layout)
            with arrived.layout.each(positioned=False):
                self._loads.fill(packs, arrived.entry)
        self._request(turn + 1)

    def _request(self, turn: Index) -> None:
        if not self._runs:
            return
        with self._ahead(turn):
            for run, (tile, walks) in self._runs.items():
                self._loads.fetch(run.operands, tile, walks)
                with self._next[run].layout.each():
                    self._builder.add(Assign(self._next[run].entry, self._loads.load(run, tile)))


class Ring:
    """Keeps `stages` turns of some runs in flight, on their way to shared memory. Turn `t` has stage `t % stages`.

    A thread reads back only what its own warp copied, so the ring needs no barrier of the block.
    """

    def __init__(
        self, runs: Mapping[Run, Viewpoint], ahead: Ahead, schedule: Schedule, loads: Loads, values: Values
    ) -> None:
        self._runs, self._ahead, self._stages, self._threads = runs, ahead, schedule.stages, schedule.threads
        self._loads, self._values, self._index, self._builder = loads, values, values.index, values.builder
        self._slots: dict[Run, Fragment] = {}
        self._stage = ix.axis_symbol("stage", schedule.stages).expr
        self._together = {run: apart for run, view in runs.items() if (apart := self._lanes_apart(run, view))}

    def reads_only(self, inputs: Collection[int]) -> bool:
        """Whether there is a ring, and filling it touches nothing but these arguments."""
        lookups = reachable(operand for run in self._runs for operand in run.operands)
        buffers = [*(run.buffer for run in self._runs), *(x.buffer for x in lookups if isinstance(x, Load))]
        return bool(buffers) and all(buffer.role == "in" and buffer.number in inputs for buffer in buffers)

    def start(self) -> None:
        """Before the loop: ask for a turn in every stage."""
        for run, view in self._runs.items():
            layout = Layout.of(run.needs, view.walks)
            size = self._stages * layout.count * self._threads * pack_bytes(run)
            self._slots[run] = Fragment(self._builder.shared_array("ring", pack_type(run), size), layout)
        if self._runs:
            with self._builder.inside(
                For(self._index.type, "stage", Code("0"), Code(f"stage < {self._stages}"), False)
            ):
                self._request(self._stage)

    def advance(self, turn: Index) -> None:
        """First in the loop: wait for the oldest stage, take it into registers, and refill it."""
        if not self._runs:
            return
        self._builder.let(self._index.type, self._stage, self._index(turn % self._stages))
        self._builder.add(Call(Code(f"wait_for_copy_groups<{self._stages - 1}>()")))
        self._sync_warp()
        for run, slots in self._slots.items():
            tile, walks = self._runs[run]
            packs, is_word = self._loads.declare(run, slots.layout), lies_in_one_word(run)
            self._loads.fetch(run.operands if is_word else (), tile, walks)
            with slots.layout.each(positioned=is_word):
                if is_word:
                    value = code("load_copied_word({}, {})", self._slot(slots), self._values.place(run, tile)[1])
                else:
                    value = code(
                        "load_copied_together({})" if run in self._together else "load_shared({})", self._slot(slots)
                    )
                self._loads.fill(packs, value)
        self._sync_warp()
        self._request(turn + self._stages)

    def _request(self, turn: Index) -> None:
        with self._ahead(turn):
            for run, (tile, walks) in self._runs.items():
                self._loads.fetch(run.operands, tile, walks)
                with self._slots[run].layout.each():
                    self._copy(run, tile, self._slot(self._slots[run]))
        self._builder.add(Call(Code("commit_copies()")))  # also when there is nothing left, so that the count holds

    def _copy(self, run: Run, tile: Tile, slot: Code) -> None:
        if run in self._together or lies_in_one_word(run):
            function = f"copy_async_together<{self._together[run]}>" if run in self._together else "copy_async_word"
            self._builder.add(Call(code("{}({}, {}, {})", function, slot, *self._values.place(run, tile))))
        else:
            self._loads.copy(run, tile, slot)

    def _lanes_apart(self, run: Run, view: Viewpoint) -> int | None:
        """How many lanes apart the threads with neighbouring runs are, if the warp had better copy those together."""
        place = next((n for n, walk in enumerate(view.walks) if run.along and walk.cursor.element is run.along), None)
        if place is None or run.width * run.buffer.dtype.itemsize != VECTOR_BYTES:
            return None
        apart = prod(walk.tiling.threads for walk in view.walks[place + 1 :] if walk.tiling.axes)
        is_scattered = apart > 1 or run.length > run.width
        return apart if is_scattered and WARP % apart == 0 else None

    def _sync_warp(self) -> None:
        if self._together:
            self._builder.add(Call(Code("sync_warp()")))

    def _slot(self, slots: Fragment) -> Code:
        """The thread's own place for the current pack. Neighbouring threads lie side by side, so no banks conflict."""
        pack = self._stage * slots.layout.count + slots.layout.place
        return code(
            "&{}[{}]", slots.array, self._index(pack * self._threads + ix.axis_symbol("thread", self._threads).expr)
        )
