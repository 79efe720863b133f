"""Where a row waits between the passes over it, and how the next row is fetched ahead."""

from collections.abc import Sequence

from fx_fuser.codegen.memory import Memory, array_shape, counters, entries, load_runs, nest, pack_type
from fx_fuser.codegen.parameters import register_type
from fx_fuser.codegen.values import Values
from fx_fuser.codegen.walk import Walk
from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Index, Symbol
from fx_fuser.ir.loop.part import Part
from fx_fuser.ir.loop.scalars import TRUE, Load, Scalar
from fx_fuser.schedule.passes import reused_values
from fx_fuser.schedule.schedule import Schedule
from fx_fuser.schedule.tile import Run, Tile


class Residence:
    def __init__(
        self, part: Part, schedule: Schedule, tile: Tile, walks: Sequence[Walk], memory: Memory, values: Values
    ) -> None:
        self._part, self._schedule, self._tile, self._walks = part, schedule, tile, walks
        self._memory, self._values, self._scopes = memory, values, values.scopes
        self._packed: list[Run] = []
        self._reused: dict[int, list[Scalar]] = {}
        self._filling: dict[Scalar, str] = {}
        self._ahead: dict[Run, str] = {}

    def load_row(self, row: frozenset[Symbol]) -> None:
        """Read a row once for all its passes, if there is a place for it."""
        loads = [load for load in self._part.find(Load) if self._part.covers(load) and load.stage == 0]
        if not any(walk.tiling.loops for walk in self._walks if walk.tiling.within(row)):
            if all(walk.tiling.unroll == 1 for walk in self._walks):
                # There are registers to spare, so no later pass need wait for its weights.
                loads = [load for load in self._part.find(Load) if load.stage == 0 and load.axes & row]
            rounds = load_runs(loads, self._tile)
            self._memory.fetch(rounds, self._tile, self._walks)
            if self._schedule.recompute:
                self._packed = [run for runs in rounds for run in runs]
            else:
                self._reused = reused_values(self._part, row)
        elif self._schedule.staged:
            self._stage([self._tile.place[load][0] for load in loads])

    def begin_pass(self, number: int) -> None:
        """Make arrays for the values that later passes take over, and offer those of the pass before."""
        self._scopes.current.names |= {(self._tile, value): name for value, name in self._filling.items()}
        self._filling = {}
        for value in self._reused.get(number, ()):
            name = self._scopes.fresh("kept")
            sizes, subscripts = array_shape(*counters(self._tile.needs[value], self._walks))
            self._scopes.emit(f"{register_type(value.dtype)} {name}{sizes};")
            self._filling[value] = name + subscripts
        if number > 1:
            self._memory.pin(self._packed)

    def keep_values(self, tile: Tile) -> None:
        """Called inside the lanes. The peeled edges have a tile of their own, and keep nothing."""
        for value, name in self._filling.items() if tile is self._tile else ():
            self._scopes.emit(f"{name} = {self._values.of(value, tile)};")

    def start_fetching_ahead(self, rows: Walk) -> None:
        """Called before the loop over `rows`: load the first row."""
        runs = dict.fromkeys(self._tile.place[load][0] for load in self._part.find(Load))
        for run in runs:
            if (
                run.operands == (TRUE,)
                and rows.cursor.slot in run.needs
                and not any(w.cursor.head for w in self._walks)
            ):
                self._ahead[run] = name = self._scopes.fresh("next")
                self._scopes.emit(f"{pack_type(run)} {name}{array_shape(*self._counters(run))[0]};")
        self._fetch_ahead(rows, 0)

    def advance(self, rows: Walk) -> None:
        """Called first in that loop: take over the row that has arrived, and ask for the next."""
        for run, ahead in self._ahead.items():
            copies, lanes = self._counters(run)
            name = self._memory.declare(run, copies, lanes)
            with entries(copies, lanes):
                self._scopes.emit(f"{name} = {ahead}{array_shape(copies, lanes)[1]};")
        self._fetch_ahead(rows, rows.step + 1)

    def _fetch_ahead(self, rows: Walk, step: Index) -> None:
        with rows.at_step(step):
            for run, name in self._ahead.items():
                copies, lanes = self._counters(run)
                with nest(copies, lanes):
                    self._scopes.emit(f"{name}{array_shape(copies, lanes)[1]} = {self._memory.load(run, self._tile)};")

    def _counters(self, run: Run) -> tuple[list[Walk], list[Walk]]:
        return counters(run.needs, self._walks)

    def _stage(self, runs: Sequence[Run]) -> None:
        """A thread reads back only what it copied itself, so no barrier is needed."""
        walk, threads, memory = self._walks[-1], self._schedule.threads, self._memory
        assert walk.tiling.steps is not None
        plain = [run for run in dict.fromkeys(runs) if run.lane and run.operands == (TRUE,)]
        place = (walk.step * walk.tiling.unroll + walk.copy) * threads + ix.axis_symbol("thread", threads).expr
        for run in plain:
            count, size = walk.tiling.steps * walk.tiling.unroll * threads, run.length * run.buffer.dtype.itemsize
            row = memory.allocate_shared("staged", pack_type(run), count, -(-size // 4) * 4)
            memory.staged[run] = f"&{row}[{self._values.index(place)}]"
        with walk.steps(), walk.copies():
            for run in plain:
                source = memory.address(run, self._tile)
                self._scopes.emit(f"copy_async<{run.length}, {run.width}>({memory.staged[run]}, {source});")
        self._scopes.emit("wait_for_copies();")
