"""Sorts: a team puts its row in order in shared memory, and then walks the ranks as it walked the row."""

from collections.abc import Sequence
from dataclasses import replace

from fx_fuser.codegen.collectives.base import Collective
from fx_fuser.codegen.collectives.reduce import Accumulator
from fx_fuser.codegen.collectives.team import Team
from fx_fuser.codegen.fragment import Layout
from fx_fuser.codegen.frame import Frame
from fx_fuser.codegen.parameters import register_type
from fx_fuser.codegen.statements import Call, Code, Comment, Declare, code, joined
from fx_fuser.codegen.stores import Writer
from fx_fuser.codegen.sweep import Sink
from fx_fuser.codegen.walk import Walk
from fx_fuser.ir.index import Index
from fx_fuser.ir.layout import flatten
from fx_fuser.ir.loop.nest import Reducing, Sorting
from fx_fuser.ir.loop.scalars import Accumulate
from fx_fuser.schedule.resources import sort_bytes
from fx_fuser.schedule.schedule import Tiling
from fx_fuser.schedule.tile import Tile, cursors_of


class Sorts(Collective, Sink):
    """The sort, the reductions along its row, and all that is done with its result. `Sorter` has its own barriers."""

    def __init__(self, frame: Frame, level: Sorting) -> None:
        super().__init__(frame)
        self._level, self._values, self._builder = level, frame.values, frame.values.builder
        (self._along,), self._kept = frame.along(level.axes), frame.across(level.axes)
        self._team = Team(frame, Reducing(level.axes, level.states, ()), self._kept)
        self._sorter = Code(self._builder.fresh("sorter"))
        self.roots = level.sort.operands

    def begin_pass(self, number: int) -> None:
        for state in self._states(number):
            self._team.declare(state)
        if number == self._level.sort.depth:
            self._declare_sorter()

    def step(self, number: int, tile: Tile, walks: Sequence[Walk], sinks: Sequence[Sink]) -> None:
        sinks = [Accumulator(self._values, self._states(number), tile, walks), *sinks]
        if number != self._level.sort.depth:
            self.frame.sweep(tile, walks, sinks)
            return
        self.frame.sweep(tile, walks, [self, *sinks])
        self._builder.add(Call(code("{}.sort()", self._sorter)))

    def take(self) -> None:
        place, live = self._values.index(Layout.whole([self._along]).place), self._along.live
        term = [self._values.of(operand, self.frame.tile) for operand in self.roots]
        self._builder.add(Call(code("{}.put({})", self._sorter, joined(", ", [place, *term, *filter(None, [live])]))))

    def end_pass(self, number: int, lap: Index) -> None:
        self._team.combine(self._states(number), True, lap)

    def end_row(self) -> None:
        self._builder.add(Comment("Along the ranks"))
        frame, level = self._along_ranks(), self._level
        team = Team(frame, level.ranks, self._kept)
        for depth in sorted({state.depth for state in level.ranks.states}):
            states = [state for state in level.ranks.states if state.depth == depth]
            for state in states:
                team.declare(state)
            frame.sweep(frame.tile, frame.walks, [Accumulator(self._values, states, frame.tile, frame.walks)])
            team.combine(states, True, 0)
        frame.sweep(frame.tile, frame.walks, [Writer(self._values, level.stores, frame.tile, frame.walks)])
        team.store_results([self._along.thread])

    def _states(self, number: int) -> list[Accumulate]:
        return [state for state in self._level.states if state.depth == number]

    def _declare_sorter(self) -> None:
        level, tiling, index = self._level, self._along.tiling, self._values.index
        sizes = (level.order.descending, level.order.count, tiling.threads, tiling.unroll * tiling.vector, tiling.loops)
        arguments = [*(register_type(x.dtype) for x in self.roots), *(str(size).lower() for size in sizes)]
        slots = self._builder.shared_array("sorted", "char", sort_bytes(level, self.frame.schedule))
        team = flatten([walk.thread for walk in self._kept], [walk.tiling.threads for walk in self._kept])
        start = code("{{{}, u32({}), u32({})}}", slots, index(team), index(self._along.thread))
        self._builder.add(Declare(f"Sorter<{', '.join(arguments)}>", self._sorter.text, value=start))
        self._values.provide(level.sort, self._sorter)

    def _along_ranks(self) -> Frame:
        """The frame in which the row's threads take the ranks. Of 50 ranks, thread 3 of 32 takes 3 and 35."""
        frame, index, threads = self.frame, self._values.index, self._along.tiling.threads
        axes = tuple(axis for axis in frame.nest.part.axes if axis in self._level.ranks.axes)
        tiling = Tiling(axes, threads=threads, unroll=-(-self._level.order.count // threads), blocks=1)
        walk = Walk(cursors_of([tiling], ["rank"])[0], index, backwards=False)
        if walk.thread:
            self._builder.let(index.type, walk.thread, index(self._along.thread))
        walk.open()
        walks = [walk if other is self._along else other for other in frame.walks]
        schedule = replace(frame.schedule, tilings=tuple(other.tiling for other in walks))
        return replace(frame, schedule=schedule, tile=Tile(frame.nest.part, [w.cursor for w in walks]), walks=walks)
