"""Loading ahead of a loop, so that memory is busy while the threads compute."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from fx_fuser.codegen.fragment import Fragment, Layout
from fx_fuser.codegen.loads import Loads, pack_type
from fx_fuser.codegen.statements import Assign, Call, Code, Declare, For, code
from fx_fuser.codegen.values import Values
from fx_fuser.codegen.walk import Walk
from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Index
from fx_fuser.schedule.resources import pack_bytes
from fx_fuser.schedule.tile import Run, Tile

Ahead = Callable[[Index], AbstractContextManager[None]]  # opens a block in which the thread stands at a later turn


class View(NamedTuple):
    """A tile, and the walks that give its cursors their values."""

    tile: Tile
    walks: Sequence[Walk]


class RegisterPrefetch:
    """Keeps the next turn's packs of some runs in flight, in registers of their own."""

    def __init__(self, runs: Mapping[Run, View], ahead: Ahead, loads: Loads, values: Values) -> None:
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

    A thread reads back only what it copied itself, so the ring needs no barrier.
    """

    def __init__(
        self, runs: Mapping[Run, View], ahead: Ahead, stages: int, threads: int, loads: Loads, values: Values
    ) -> None:
        self._runs, self._ahead, self._stages, self._threads = runs, ahead, stages, threads
        self._loads, self._index, self._builder = loads, values.index, values.builder
        self._slots: dict[Run, Fragment] = {}
        self._stage = ix.axis_symbol("stage", stages).expr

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
        for run, slots in self._slots.items():
            packs = self._loads.declare(run, slots.layout)
            with slots.layout.each(positioned=False):
                self._loads.fill(packs, code("load_shared({})", self._slot(slots)))
        self._request(turn + self._stages)

    def _request(self, turn: Index) -> None:
        with self._ahead(turn):
            for run, (tile, walks) in self._runs.items():
                self._loads.fetch(run.operands, tile, walks)
                with self._slots[run].layout.each():
                    self._loads.copy(run, tile, self._slot(self._slots[run]))
        self._builder.add(Call(Code("commit_copies()")))  # also when there is nothing left, so that the count holds

    def _slot(self, slots: Fragment) -> Code:
        """The thread's own place for the current pack. Neighbouring threads lie side by side, so no banks conflict."""
        pack = self._stage * slots.layout.count + slots.layout.place
        return code(
            "&{}[{}]", slots.array, self._index(pack * self._threads + ix.axis_symbol("thread", self._threads).expr)
        )
