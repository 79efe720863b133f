"""Keeping a row on chip between the passes over it, so that it is read from global memory once."""

from collections.abc import Mapping, Sequence

from fx_fuser.codegen.fragment import Fragment, Layout
from fx_fuser.codegen.loads import Loads, pack_type
from fx_fuser.codegen.parameters import register_type
from fx_fuser.codegen.statements import Assign, Call, Code, Declare, code
from fx_fuser.codegen.sweep import Sink
from fx_fuser.codegen.values import Values
from fx_fuser.codegen.walk import Walk
from fx_fuser.ir import index as ix
from fx_fuser.ir.dtypes import C_NAMES
from fx_fuser.ir.loop.nest import Nest
from fx_fuser.ir.loop.scalars import Load, Scalar
from fx_fuser.schedule.pairing import fills_a_pack
from fx_fuser.schedule.residence import loops_along_rows
from fx_fuser.schedule.resources import pack_bytes
from fx_fuser.schedule.reuse import kept_values, runs_read_later
from fx_fuser.schedule.schedule import Residence, Schedule
from fx_fuser.schedule.tile import Run, Tile

_COMMIT = Call(Code("commit_copies()"))


class RowKeeper(Sink):
    """Holds a row in registers if it takes one step, and else stages it. As a sink, it saves computed values."""

    def __init__(
        self, nest: Nest, schedule: Schedule, tile: Tile, walks: Sequence[Walk], loads: Loads, values: Values
    ) -> None:
        self._nest, self._schedule, self._tile, self._walks = nest, schedule, tile, walks
        self._loads, self._values, self._builder = loads, values, values.builder
        self.arrays: dict[Run, str] = {}  # of the staged runs
        self._pinned: list[Fragment] = []
        self._reused: dict[int, list[Scalar]] = {}
        self._filling: dict[Scalar, Fragment] = {}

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
        self._reused = kept_values(self._nest, self._tile, self._schedule.recompute)
        if self._schedule.recompute:
            still_read = runs_read_later(self._nest, self._tile, self._reused.get(1, ()))
            self._pinned = [self._values.packs[run] for run in runs if run in still_read]

    def begin_pass(self, number: int) -> None:
        """Offer the values that the pass before has saved, and make arrays for those that this one will."""
        for value, kept in self._filling.items():
            if value in self.packed:
                self._values.hold_pack(value, self._tile, kept.entry, Layout(elements=tuple(self._walks)).place)
                self._pinned += [kept] * self._schedule.recompute
            else:
                self._values.hold(value, self._tile, kept.entry)
        self.roots = self._reused.get(number, ())
        self.packed = [value for value in self.roots if fills_a_pack(value, self._tile, self._tile.cursors)]
        self._filling = {value: self._declare(value) for value in self.roots}
        for packs in self._pinned if number > 1 else ():
            # The compiler must forget what it has computed from them, which frees the registers that held it.
            with packs.layout.each(positioned=False):
                self._builder.add(Call(code("{}.pin()", packs.entry)))

    def begin_step(self, number: int) -> None:
        """In the first pass, wait for this step's copies alone. An empty group keeps the count of those that follow."""
        if number == 1 and self.arrays:
            later = (self._walks[-1].tiling.steps or 1) - 1
            self._builder.add(Call(Code(f"wait_for_copy_groups<{later}>()")))
            self._builder.add(_COMMIT)

    def take(self) -> None:
        for value, kept in self._filling.items():
            if value not in self.packed:
                self._builder.add(Assign(kept.entry, self._values.of(value, self._tile)))

    def close(self) -> None:
        for value in self.packed:
            self._builder.add(Assign(self._filling[value].entry, self._values.pack_of(value, self._tile)))

    def _declare(self, value: Scalar) -> Fragment:
        layout, c_type = Layout.of(self._tile.needs[value], self._walks), register_type(value.dtype)
        if value in self.packed:
            layout, c_type = Layout(layout.copies), f"Pack<{C_NAMES[value.dtype]}, {layout.elements[0].tiling.vector}>"
        self._builder.add(Declare(c_type, name := self._builder.fresh("kept"), layout.sizes))
        return Fragment(name, layout)

    def _stage(self, runs: Sequence[Run]) -> None:
        """Copy the runs to shared memory. A thread reads back only what it copied itself, so no barrier is needed."""
        if not runs:
            return
        walk, threads = self._walks[-1], self._schedule.threads
        assert walk.tiling.steps is not None
        place = (walk.step * walk.tiling.unroll + walk.copy) * threads + ix.axis_symbol("thread", threads).expr
        places, indices = {}, [operand for run in runs for operand in run.operands]
        for run in runs:
            size = walk.tiling.steps * walk.tiling.unroll * threads * pack_bytes(run)
            row = self.arrays[run] = self._builder.shared_array("staged", pack_type(run), size)
            places[run] = code("&{}[{}]", row, self._values.index(place))
        with walk.all_steps(after_each=_COMMIT):
            self._loads.fetch(indices, self._tile, self._walks)
            with walk.copies():
                for run in runs:
                    self._loads.copy(run, self._tile, places[run])
        self._loads.staged |= places
