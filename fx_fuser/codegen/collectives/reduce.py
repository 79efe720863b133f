"""Reductions: each thread takes its own elements into a state, and then the teams combine those."""

from collections.abc import Sequence

from fx_fuser.codegen.collectives.base import Collective
from fx_fuser.codegen.collectives.team import Team
from fx_fuser.codegen.frame import Frame
from fx_fuser.codegen.parameters import register_type
from fx_fuser.codegen.statements import Assign, Call, Code, Declare, code, joined
from fx_fuser.codegen.sweep import Sink
from fx_fuser.codegen.values import Values, take_in
from fx_fuser.codegen.walk import Walk
from fx_fuser.ir.index import Index
from fx_fuser.ir.loop.nest import Reducing
from fx_fuser.ir.loop.scalars import Accumulate, Scalar
from fx_fuser.ir.reducers import WELFORD
from fx_fuser.schedule.tile import Tile


class Reductions(Collective):
    """The reductions of the rows, and those of the groups or the columns if the nest has any. Each level has a team."""

    def __init__(self, frame: Frame) -> None:
        super().__init__(frame)
        levels = {level.axes: level for level in frame.nest.levels if isinstance(level, Reducing)}
        self._teams = {over: Team(frame, levels[over], frame.across(over)) for over in frame.nest.part.reduced}

    def begin_rows(self) -> None:
        for state in self.frame.nest.carried:
            self._teams[state.over].declare(state)

    def begin_pass(self, number: int) -> None:
        for state in self.frame.nest.filled_in(number):
            self._teams[state.over].declare(state)

    def needs(self, number: int) -> Sequence[Scalar]:
        return [operand for state in self._states(number) for operand in state.operands]

    def step(self, number: int, tile: Tile, walks: Sequence[Walk], sinks: Sequence[Sink]) -> None:
        self.frame.sweep(tile, walks, [Accumulator(self.frame.values, self._states(number), tile, walks), *sinks])

    def end_pass(self, number: int, lap: Index) -> None:
        nest = self.frame.nest
        for_all = number < nest.passes or bool(nest.groups)  # each group's result may need the row's
        for over, team in self._teams.items():
            team.combine([state for state in nest.filled_in(number) if state.over == over], for_all, lap)

    def end_row(self) -> None:
        for level in (self.frame.nest.groups, self.frame.nest.rows):
            if isinstance(level, Reducing):
                self._store_results(level)

    def end_rows(self, lap: Index) -> None:
        if columns := self.frame.nest.columns:
            self._teams[columns.axes].combine(columns.states, False, lap)
            self._store_results(columns)

    def _states(self, number: int) -> list[Accumulate]:
        nest = self.frame.nest
        return [*nest.filled_in(number), *(nest.carried if number == nest.passes else ())]

    def _store_results(self, level: Reducing) -> None:
        walks = self.frame.along(level.axes)
        blocks = [walk.block for walk in walks] if self.frame.schedule.cluster else []
        self._teams[level.axes].store_results([*(w.warp for w in walks), *(w.thread for w in walks), *blocks])


class Accumulator(Sink):
    """Takes each position's terms into the states: one by one, or a vector at a time if the reducer `batches`."""

    def __init__(self, values: Values, states: Sequence[Accumulate], tile: Tile, walks: Sequence[Walk]) -> None:
        self.roots = [operand for state in states for operand in state.operands]
        self._values, self._builder, self._states, self._tile, self._walks = values, values.builder, states, tile, walks
        self._batches: dict[Accumulate, list[Code]] = {}  # an array for each operand of a term

    def open(self) -> None:
        vectors = [walk for walk in self._walks if walk.cursor.element]
        if not vectors or vectors != [self._walks[-1]]:
            return
        for state in self._states:
            is_along = vectors[0].tiling.within(state.over)
            is_batch = state.reducer.batches if is_along else state.reducer is WELFORD and len(state.terms) == 1
            if is_batch and not state.merges:
                types = [register_type(state.dtype), *[self._values.index.type] * state.reducer.finds_position]
                arrays = {self._builder.fresh("batch"): c_type for c_type in types}
                for name, c_type in arrays.items():
                    self._builder.add(Declare(c_type, name, (vectors[0].tiling.vector * len(state.terms),)))
                self._batches[state] = list(map(Code, arrays))

    def take(self) -> None:
        for state in self._states:
            for number, term in enumerate(state.terms):
                operands = [self._values.of(operand, self._tile) for operand in term]
                if state in self._batches:
                    place = self._values.index(self._walks[-1].element * len(state.terms) + number)
                    for array, operand in zip(self._batches[state], operands, strict=True):
                        self._builder.add(Assign(code("{}[{}]", array, place), operand))
                else:
                    self._call(state, take_in(state, self._values.of(state, self._tile), operands))

    def close(self) -> None:
        for state, arrays in self._batches.items():
            if self._walks[-1].tiling.within(state.over):
                self._call(state, take_in(state, self._values.of(state, self._tile), arrays))
                continue
            with self._walks[-1].first_element():  # each element has a state of its own
                first, c_type = self._values.of(state, self._tile), self._values.state_type(state)
                self._call(state, code("{}::add_across(&{}, {})", c_type, first, *arrays))

    def _call(self, state: Accumulate, call: Code) -> None:
        """Make a call that changes a state, in the threads that stand within its axes."""
        live = [walk.live for walk in self._walks if walk.live and walk.tiling.within(state.over)]
        self._builder.add(Call(call, when=joined(" && ", live) if live else None))
