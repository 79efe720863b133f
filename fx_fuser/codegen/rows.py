"""Keeping a row on chip between the passes over it, so that it is read from global memory once."""

from collections.abc import Mapping, Sequence

from fx_fuser.codegen.fragment import Layout
from fx_fuser.codegen.loads import Loads, pack_type
from fx_fuser.codegen.parameters import register_type
from fx_fuser.codegen.statements import Assign, Call, Code, Declare, code
from fx_fuser.codegen.sweep import Sink
from fx_fuser.codegen.values import Values
from fx_fuser.codegen.walk import Walk
from fx_fuser.ir import index as ix
from fx_fuser.ir.loop.nest import Nest
from fx_fuser.ir.loop.scalars import Load, Scalar
from fx_fuser.schedule.residence import loops_along_rows
from fx_fuser.schedule.resources import pack_bytes
from fx_fuser.schedule.reuse import reused_values
from fx_fuser.schedule.schedule import Residence, Schedule
from fx_fuser.schedule.tile import Run, Tile


class RowKeeper(Sink):
    """Holds a row in registers if it takes one step, and else stages it. As a sink, it saves computed values."""

    def __init__(
        self, nest: Nest, schedule: Schedule, tile: Tile, walks: Sequence[Walk], loads: Loads, values: Values
    ) -> None:
        self._nest, self._schedule, self._tile, self._walks = nest, schedule, tile, walks
        self._loads, self._values, self._builder = loads, values, values.builder
        self._packed: list[Run] = []
        self._reused: dict[int, list[Scalar]] = {}
        self._filling: dict[Scalar, Code] = {}

    def load_row(self, residences: Mapping[Run, Residence]) -> None:
        """Read the row once for all its passes, if there is a place for it."""
        part = self._nest.part
        if loops_along_rows(self._nest, self._schedule):
            self._stage([run for run, residence in residences.items() if residence is Residence.STAGED])
            return
        loads = [load for load in part.find(Load) if load.depth == 0]
        if all(walk.tiling.unroll == 1 for walk in self._walks):  # with registers to spare, the weights come now too
            loads = [load for load in loads if load.axes & self._nest.row_axes]
        else:
            asked = self._schedule.residences
            loads = [load for load in loads if part.covers(load) or (load.buffer, Residence.REGISTERS) in asked]
        runs = self._loads.fetch(loads, self._tile, self._walks)
        if self._schedule.recompute:
            self._packed = runs
        else:
            self._reused = reused_values(self._nest)

    def begin_pass(self, number: int) -> None:
        """Offer the values that the pass before has saved, and make arrays for those that this one will."""
        for value, entry in self._filling.items():
            self._values.hold(value, self._tile, entry)
        self._filling = {}
        for value in self._reused.get(number, ()):
            layout = Layout.of(self._tile.needs[value], self._walks)
            self._builder.add(Declare(register_type(value.dtype), name := self._builder.fresh("kept"), layout.sizes))
            self._filling[value] = layout.entry(name)
        if number > 1:
            self._loads.pin(self._packed)

    def take(self) -> None:
        for value, entry in self._filling.items():
            self._builder.add(Assign(entry, self._values.of(value, self._tile)))

    def _stage(self, runs: Sequence[Run]) -> None:
        """Copy the runs to shared memory. A thread reads back only what it copied itself, so no barrier is needed."""
        if not self._schedule.staged and not runs:
            return
        walk, threads = self._walks[-1], self._schedule.threads
        assert walk.tiling.steps is not None
        place = (walk.step * walk.tiling.unroll + walk.copy) * threads + ix.axis_symbol("thread", threads).expr
        for run in runs:
            size = walk.tiling.steps * walk.tiling.unroll * threads * pack_bytes(run)
            row = self._builder.shared_array("staged", pack_type(run), size)
            self._loads.staged[run] = code("&{}[{}]", row, self._values.index(place))
        with walk.steps(), walk.copies():
            for run in runs:
                self._loads.copy(run, self._tile, self._loads.staged[run])
        self._builder.add(Call(Code("wait_for_copies()")))
