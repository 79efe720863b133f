"""The one lowering: any nest, under any valid schedule, to statements.

    start the loads that run ahead; run the prologue, if there is one
    for each of the block's tiles, if it is persistent, or each strip of a large matmul's tiles:
        for each step along the kept axes:
            for each pass over the row:
                for each step along it:   load; compute; give the collective its share; in the last pass, store
                the collective brings the threads' states together
            it stores the results of the row and its groups
        it stores the results of the columns

A pointwise part is the case of one pass, no row, and a collective that does nothing.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from fx_fuser.codegen import tidy
from fx_fuser.codegen.builder import Builder
from fx_fuser.codegen.collectives import collective_for
from fx_fuser.codegen.frame import Frame
from fx_fuser.codegen.grid import Grid
from fx_fuser.codegen.indices import index_type
from fx_fuser.codegen.loads import Loads
from fx_fuser.codegen.overlap import Overlap
from fx_fuser.codegen.parameters import Parameter, Parameters
from fx_fuser.codegen.patches import Patches
from fx_fuser.codegen.prefetch import RegisterPrefetch, Ring, Viewpoint
from fx_fuser.codegen.printer import format_statements
from fx_fuser.codegen.rows import RowKeeper
from fx_fuser.codegen.stash import Stash
from fx_fuser.codegen.statements import Call, Code, Comment, Scope
from fx_fuser.codegen.stores import Writer
from fx_fuser.codegen.strips import Strips
from fx_fuser.codegen.values import Values
from fx_fuser.codegen.walk import Walk
from fx_fuser.ir import index as ix
from fx_fuser.ir.dtypes import C_NAMES
from fx_fuser.ir.facts import Facts
from fx_fuser.ir.loop.nest import Nest, Refusal
from fx_fuser.ir.loop.part import Part
from fx_fuser.ir.loop.scalars import TRUE, Load, Scalar
from fx_fuser.schedule.panels import tiled_under
from fx_fuser.schedule.patches import holds_whole_row
from fx_fuser.schedule.residence import residences, stepping_tiling
from fx_fuser.schedule.resources import buffer_bytes
from fx_fuser.schedule.reuse import fetched_for
from fx_fuser.schedule.rewrites import suited
from fx_fuser.schedule.schedule import Residence, Schedule, nest_under
from fx_fuser.schedule.teams import team_shape
from fx_fuser.schedule.tile import IN_TILE, Run, Tile, cursors_of

_ROWS_AHEAD = Residence.NEXT_ROW, Residence.NEXT_ROWS


@dataclass(frozen=True, slots=True)
class Body:
    """A part's code, in terms of its parameters and of `block`, which counts from the part's first block."""

    nest: Nest
    schedule: Schedule
    text: str
    parameters: tuple[Parameter, ...]
    shared_bytes: int
    waits_itself: bool  # it starts loading first, and then waits for the kernel before

    @property
    def part(self) -> Part:
        return self.nest.part

    @property
    def cluster(self) -> int:
        """How many neighbouring blocks must be launched as one cluster."""
        return team_shape(self.schedule, self.nest.row_axes).blocks


def lower(part: Part, schedule: Schedule, facts: Facts, overlap: Overlap = Overlap()) -> Body:  # noqa: B008
    c_type = index_type(part, facts)
    values = Values(Builder(), Parameters(part.writes, c_type), c_type)
    lowering = _Lowering(part, schedule, values)
    waits_itself = overlap.shielded and lowering.ring.reads_only(overlap.settled)
    lowering.run(waits_itself)
    statements = tidy.with_cluster_exit(tidy.with_barriers(tidy.without_dead_code(values.builder.statements)))
    statements, shared_bytes = tidy.with_shared_offsets(statements)
    text, parameters = format_statements(statements), values.parameters.in_order()
    return Body(lowering.nest, schedule, text, parameters, shared_bytes, waits_itself)


class _Lowering:
    """Writes the loops of one part, and calls on its collective, loads and stores at each point of them."""

    def __init__(self, part: Part, schedule: Schedule, values: Values) -> None:
        tiled = tiled_under(part, schedule) if schedule.feed else None
        assert not isinstance(tiled, Refusal), tiled.reason
        nest = nest_under(tiled.epilogue if tiled else part, schedule)
        assert isinstance(nest, Nest), nest.reason
        self.nest, self.values, self.loads = nest, values, Loads(values)
        cursors = cursors_of(schedule.tilings, schedule.names)
        self.tile = Tile(nest.part, cursors)
        self.residences = residences(nest, schedule, self.tile)
        streams = not {Residence.RING, Residence.NEXT_STEP}.isdisjoint(self.residences.values())
        backwards = schedule.backwards and not schedule.has_patches
        adjoining = [c for c in cursors if schedule.has_patches and holds_whole_row(nest, schedule, c.tiling)]
        self.walks = [Walk(c, values.index, backwards, streams and c is cursors[-1], c in adjoining) for c in cursors]
        self.frame = Frame(nest, schedule, self.tile, self.walks, values, self.loads)
        self.patches, self.stash = Patches(self.frame), Stash(self.frame)
        self.collective = collective_for(self.frame)
        self.grid = Grid(schedule, self.walks, values.index, nest.row_axes)
        if tiled:
            self.grid = Strips(self.frame, tiled, self._runs(Residence.NEXT_STRIP))
        self.keeper = RowKeeper(nest, schedule, self.tile, self.walks, self.loads, values)
        ahead = self.grid.at_turn
        self.ring = Ring(self._runs(Residence.RING), ahead, schedule, self.loads, values)
        self.next_step = RegisterPrefetch(self._runs(Residence.NEXT_STEP), ahead, self.loads, values)

    def run(self, waits: bool = False) -> None:
        self.grid.locate()
        self.collective.locate()
        self.ring.start()
        if waits:
            self.values.builder.add(Call(Code("wait_for_predecessor()")))
        self.next_step.start()
        for first, schedule in zip(self.nest.part.prologue, self.frame.schedule.prologues, strict=True):
            self._prologue(suited(first, schedule), schedule)
        with self.grid.tiles():
            self.collective.begin_rows()
            with self._rows(), self.patches.around_passes():
                self._row()
            self.collective.end_rows(self.grid.lap)

    def _prologue(self, part: Part, schedule: Schedule) -> None:
        """Lower another part within this one. The barrier before its buffers are read follows from the statements."""
        builder, index = self.values.builder, self.values.index
        for buffer in part.writes:
            self.values.parameters.shared[buffer] = builder.shared_array(
                "shared", C_NAMES[buffer.dtype], buffer_bytes(buffer)
            )
        aliases, index.aliases = index.aliases, {}
        builder.add(Comment("Prologue"))
        with builder.inside(Scope(), [IN_TILE]):
            _Lowering(part, schedule, self.values).run()
        index.aliases = aliases

    def _runs(self, residence: Residence) -> dict[Run, Viewpoint]:
        """The runs with this residence, as the collective sees them."""
        view = self.collective.view
        loads = (x for x in self.nest.part.find(Load) if self.residences.get(self.tile.place[x][0]) is residence)
        return {view.tile.place[load][0]: view for load in loads} if self.residences else {}

    def _step_ahead(self, roots: Sequence[Scalar], number: int, walk: Walk) -> RegisterPrefetch:
        """The loads of a pass that run a step ahead along the row. Beside staged runs each would be a wait."""
        is_wanted = self.keeper.arrays or walk.tiling is stepping_tiling(self.nest, self.frame.schedule)
        needed = fetched_for(roots, self.stash.known_in(number)) if is_wanted else ()
        runs = (self.tile.place[x][0] for x in needed if isinstance(x, Load) and x.operands == (TRUE,))
        moving = (run for run in runs if walk.cursor.slot in run.needs and not run.buffer.is_on_chip)
        direct = {run: self.collective.view for run in moving if run not in {*self.residences, *self.values.patched}}
        return RegisterPrefetch(direct, walk.if_at_step, self.loads, self.values)

    @contextmanager
    def _rows(self) -> Iterator[None]:
        """The loops along the kept axes. The last of them may load rows ahead."""
        kept = self.frame.across(self.nest.row_axes)
        with ExitStack() as loops:
            for walk in kept:
                one, more = (self._runs(x) if walk is kept[-1] else {} for x in _ROWS_AHEAD)
                next_row = RegisterPrefetch(one, walk.at_step, self.loads, self.values)
                next_rows = Ring(more, walk.if_at_step, self.frame.schedule, self.loads, self.values)
                next_rows.start()
                next_row.start()
                loops.enter_context(walk.steps())
                next_rows.advance(walk.step)
                next_row.advance(walk.step)
            yield

    def _row(self) -> None:
        passes = self.nest.passes
        for walk in self.walks:
            if walk.cursor.head:
                walk.peel()
        if passes > 1:
            self.keeper.load_row(self.residences)
            self.stash.begin_row(self.keeper.arrays)
        lap = ix.total([self.grid.lap, *(walk.step for walk in self.frame.across(self.nest.row_axes))])
        for number in range(1, passes + 1):
            if passes > 1:
                self.values.builder.add(Comment(f"Pass {number} of {passes}"))
            self.keeper.begin_pass(number)
            self.collective.begin_pass(number)
            self._pass(number)
            self.collective.end_pass(number, lap)
        self.collective.end_row()

    def _pass(self, number: int) -> None:
        stores = self.nest.stores if number == self.nest.passes else ()
        *others, inner = self.walks
        along = self.frame.along(self.nest.row_axes)

        def writer(tile: Tile, walks: Sequence[Walk]) -> Writer:
            return Writer(self.values, stores, tile, walks)

        if inner.tiling.peel is not None:
            if not any(walk.tiling.loops for walk in along):  # the vectors are on their way while the edges are done
                self.loads.fetch([*self.collective.needs(number), *stores], self.tile, self.walks)
            edge = Tile(self.nest.part, [*(walk.cursor for walk in others), inner.edge])
            with inner.edges():
                self.collective.step(number, edge, others, [writer(edge, others)])
        roots = [*self.collective.needs(number), *stores]
        stepping = next((walk for walk in along if walk.tiling.loops), inner)
        ahead = self._step_ahead(roots, number, stepping)
        ahead.start()
        with ExitStack() as loops:
            for walk in along:
                loops.enter_context(walk.steps())
            ahead.advance(stepping.step)
            self.keeper.begin_step(number)
            if inner.lockstep:
                self.ring.advance(self.grid.turn)
                self.next_step.advance(self.grid.turn)
            with self.stash.step(number), self.patches.around_step(roots):
                sinks = [self.keeper, self.stash, writer(self.tile, self.walks)]
                self.collective.step(number, self.tile, self.walks, sinks)
