"""Scans: a team takes one vector each, and carries its total on to the next."""

from collections.abc import Sequence

from fx_fuser.codegen.collectives.base import Collective, team_type
from fx_fuser.codegen.fragment import Layout
from fx_fuser.codegen.frame import Frame
from fx_fuser.codegen.parameters import register_type
from fx_fuser.codegen.statements import Assign, Call, Declare, code
from fx_fuser.codegen.sweep import Sink
from fx_fuser.codegen.walk import Walk
from fx_fuser.ir.loop.nest import Scanning
from fx_fuser.ir.loop.scalars import Prefix
from fx_fuser.schedule.resources import state_bytes
from fx_fuser.schedule.teams import team_shape
from fx_fuser.schedule.tile import Tile


class Scans(Collective, Sink):
    """Gives each point its prefixes, before the stores ask for them. `Team::scan` has its own barriers."""

    def __init__(self, frame: Frame, level: Scanning) -> None:
        super().__init__(frame)
        self._level, self._rows = level, Layout.whole(frame.across(level.axes))
        self.roots = [prefix.operands[0] for prefix in level.prefixes]
        self._variables: dict[Prefix, tuple[str, str]] = {}  # each prefix's carry, and its shared slots

    def begin_pass(self, number: int) -> None:
        values, shape = self.frame.values, team_shape(self.frame.schedule, self._level.axes)
        held = self._rows.count
        for prefix in self._level.prefixes:
            c_type, size = values.state_type(prefix), shape.threads // shape.lanes * state_bytes(prefix)
            values.builder.add(Declare(c_type, name := values.builder.fresh("carry"), (held,) if held > 1 else ()))
            carry = f"{name}[{self._rows.place}]" if held > 1 else name
            self._variables[prefix] = carry, values.builder.shared_array("slots", c_type, size)

    def step(self, number: int, tile: Tile, walks: Sequence[Walk], sinks: Sequence[Sink]) -> None:
        self.frame.sweep(tile, walks, [self, *sinks])

    def open(self) -> None:
        values, tile, team = self.frame.values, self.frame.tile, team_type(self.frame, self._level.axes)
        (along,), rows = self.frame.along(self._level.axes), Layout(elements=self._rows.elements)
        for prefix, (carry, slots) in self._variables.items():
            name = values.builder.fresh("prefix")
            values.builder.add(Declare(register_type(prefix.dtype), name, (*rows.sizes, along.tiling.vector)))
            entry = code("{}[{}]", rows.entry(name), str(along.element))
            with rows.each():
                with along.elements():
                    values.builder.add(Assign(entry, values.of(prefix.operands[0], tile)))
                values.builder.add(Call(code("{}::scan({}, {}, {})", team, carry, rows.entry(name), slots)))
            values.provide(prefix, entry)
