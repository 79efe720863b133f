"""What the lowering asks of a collective, and when."""

from collections.abc import Sequence

from fx_fuser.codegen.frame import Frame
from fx_fuser.codegen.prefetch import Viewpoint
from fx_fuser.codegen.sweep import Sink
from fx_fuser.codegen.walk import Walk
from fx_fuser.ir.index import Index, Symbol
from fx_fuser.ir.loop.scalars import Scalar
from fx_fuser.schedule.teams import team_shape
from fx_fuser.schedule.tile import Tile


class Collective:
    """The collective of a pointwise part, which does nothing. The lowering calls its methods in the order below.

    `lap` counts the trips of the loop around the call, so that two sets of shared slots can take turns.
    """

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self.view = Viewpoint(frame.tile, frame.walks)  # in which it reads a row's operands

    def locate(self) -> None:
        """Give values to digits of its own, once the thread's are known."""

    def begin_rows(self) -> None:
        """Declare what lasts from one row to the next."""

    def begin_pass(self, number: int) -> None:
        """Declare what this pass fills."""

    def needs(self, number: int) -> Sequence[Scalar]:
        """The scalars that it takes at each point in this pass."""
        return ()

    def step(self, number: int, tile: Tile, walks: Sequence[Walk], sinks: Sequence[Sink]) -> None:
        """Do one step along the row. The `sinks` get the same positions, and may use what it gives each."""
        self.frame.sweep(tile, walks, sinks)

    def end_pass(self, number: int, lap: Index) -> None:
        """Bring the threads' states together."""

    def end_row(self) -> None:
        """Make the stores that need the whole row."""

    def end_rows(self, lap: Index) -> None:
        """Make the stores that need all the rows."""


def team_type(frame: Frame, over: frozenset[Symbol]) -> str:
    """The `Team` of reduce.cuh for the threads that differ only along these axes."""
    shape = team_shape(frame.schedule, over)
    return f"Team<{shape.size}, {shape.stride}, {shape.threads}{f', {shape.blocks}' * (shape.blocks > 1)}>"
