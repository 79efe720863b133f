"""What all the pieces of one part's lowering have in common."""

from collections.abc import Sequence
from dataclasses import dataclass

from fx_fuser.codegen.loads import Loads
from fx_fuser.codegen.sweep import Sink, sweep
from fx_fuser.codegen.values import Values
from fx_fuser.codegen.walk import Walk
from fx_fuser.ir.index import Symbol
from fx_fuser.ir.loop.nest import Nest
from fx_fuser.schedule.schedule import Schedule
from fx_fuser.schedule.tile import Tile


@dataclass(frozen=True, slots=True)
class Frame:
    """A nest under a schedule as one thread sees it, with the means to write its loads and its values."""

    nest: Nest
    schedule: Schedule
    tile: Tile
    walks: Sequence[Walk]  # one for each tiling
    values: Values
    loads: Loads

    def along(self, axes: frozenset[Symbol]) -> list[Walk]:
        return [walk for walk in self.walks if walk.tiling.within(axes)]

    def across(self, axes: frozenset[Symbol]) -> list[Walk]:
        return [walk for walk in self.walks if not walk.tiling.within(axes)]

    def sweep(self, tile: Tile, walks: Sequence[Walk], sinks: Sequence[Sink]) -> None:
        sweep(self.values, self.loads, tile, walks, sinks)
