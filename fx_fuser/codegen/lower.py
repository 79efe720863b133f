"""The one lowering: any part, under any valid schedule, to statements.

    for each step along the kept axes:
        for each pass over the reduced axes:
            for each step along them:   load a tile; compute; accumulate; in the last pass, store
            combine the states of the threads that share a row, or a group within it
        store the results of the rows and groups
    combine and store the columns' results, if the kept axes are reduced too

A pointwise part is the case of one pass and no reduced axes.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch

from fx_fuser.codegen.indices import index_type
from fx_fuser.codegen.memory import Memory, Writer, load_runs, nest
from fx_fuser.codegen.narrow import needed_by
from fx_fuser.codegen.parameters import Parameter, Parameters, register_type
from fx_fuser.codegen.residence import Residence
from fx_fuser.codegen.statements import Scopes, prune, render
from fx_fuser.codegen.teams import Team
from fx_fuser.codegen.values import Values
from fx_fuser.codegen.walk import Walk
from fx_fuser.ir import index as ix
from fx_fuser.ir.facts import Facts
from fx_fuser.ir.index import Symbol
from fx_fuser.ir.layout import unflatten
from fx_fuser.ir.loop.part import Part
from fx_fuser.ir.loop.scalars import Accumulate, Apply, Prefix, Scalar, Store
from fx_fuser.ir.traversal import postorder
from fx_fuser.schedule.passes import row_axes
from fx_fuser.schedule.schedule import Schedule
from fx_fuser.schedule.tile import Tile, cursors_of


@dataclass(frozen=True, slots=True)
class Body:
    """A part's code, in terms of its parameters and of `block`, which counts from the part's first block."""

    part: Part
    schedule: Schedule
    text: str
    parameters: tuple[Parameter, ...]
    shared_bytes: int
    cluster: int


def lower(part: Part, schedule: Schedule, facts: Facts) -> Body:
    return _Lowering(part, schedule, index_type(part, facts)).run()


class _Lowering:
    def __init__(self, part: Part, schedule: Schedule, c_type: str) -> None:
        self.part, self.schedule = part, schedule
        self.scopes = Scopes()
        self.values = Values(self.scopes, Parameters(part.writes, c_type), c_type)
        self.memory = Memory(self.values)
        cursors = cursors_of(schedule.tilings, schedule.names)
        self.walks = [Walk(cursor, self.values, schedule.backwards) for cursor in cursors]
        self.tile = Tile(part, cursors)
        self.residence = Residence(part, schedule, self.tile, self.walks, self.memory, self.values)

        self.row_axes = row_axes(part, schedule)
        self.teams = {over: self._team(over) for over in (*part.reduced, self.row_axes)}
        self.row_team = self.teams[self.row_axes]
        self.scans: dict[Prefix, str] = {}

    def run(self) -> Body:
        part, team = self.part, self.row_team
        carried = [state for state in part.reductions if not state.over <= self.row_axes]
        column_team = self.teams[carried[0].over] if carried else team
        at_end = [store for store in part.stores if carried and not store.axes & carried[0].over]
        in_loop = [store for store in part.stores if store not in at_end]
        per_row = [store for store in in_loop if team.reduced and not store.axes & self.row_axes]
        per_group = [store for store in in_loop if part.group and not store.axes & part.group and store not in per_row]
        per_point = [store for store in in_loop if store not in per_row + per_group]

        self._locate()
        for state in carried:
            column_team.declare(state)
        with ExitStack() as loops:
            for walk in team.kept:
                ahead = (
                    self.schedule.prefetch and walk is team.kept[-1] and walk.tiling.loops and walk.tiling.unroll == 1
                )
                if ahead:
                    self.residence.start_fetching_ahead(walk)
                loops.enter_context(walk.steps())
                if ahead:
                    self.residence.advance(walk)
            self._passes(per_point, carried)
            self._store_results(per_group, self.teams[part.group or self.row_axes])
            self._store_results(per_row, team)
        column_team.combine(carried, for_all=False)
        self._store_results(at_end, column_team)
        prune(self.scopes.root)
        text = "\n".join(render(self.scopes.root.body))
        return Body(part, self.schedule, text, self.values.parameters.in_order(), self.memory.shared_bytes, team.blocks)

    def _team(self, over: frozenset[Symbol]) -> Team:
        reduced = [walk for walk in self.walks if walk.tiling.within(over)]
        return Team(reduced, self.walks, self.schedule, self.memory, self.values)

    def _store_results(self, stores: Sequence[Store], team: Team) -> None:
        self._sweep(self.tile, team.kept, stores, guards=team.leads)

    def _locate(self) -> None:
        """Take the block's and the thread's numbers apart, into a digit for each tiling."""
        index, schedule = self.values.index, self.schedule
        by_block = sorted(self.walks, key=lambda walk: schedule.cluster and walk in self.row_team.reduced)
        numbers = (
            ("block", [w.block for w in by_block], [w.tiling.block_count for w in by_block]),
            ("thread", [w.thread for w in self.walks], [w.tiling.threads for w in self.walks]),
        )
        self.scopes.let("int", "thread", "thread_index()")
        for name, digits, counts in numbers:
            whole = ix.axis_symbol(name, ix.product(counts)).expr
            for digit, value in zip(digits, unflatten(whole, counts), strict=True):
                self.scopes.root.binds |= ix.symbols(digit)
                if digit and value == whole and index.type == "int":
                    index.aliases[digit] = name
                elif digit:
                    self.scopes.let(index.type, digit, index(value))
        for walk in self.walks:
            if not walk.tiling.loops and not walk.cursor.head:
                walk.open()

    def _passes(self, stores: Sequence[Store], carried: Sequence[Accumulate]) -> None:
        team = self.row_team
        for walk in self.walks:
            if walk.cursor.head:
                walk.peel()
        states = [state for state in self.part.reductions if state not in carried]
        last = max([1, *(state.stage for state in (*states, *carried)), *(store.stage + 1 for store in stores)])
        self.scans = {prefix: team.start_scan(prefix) for prefix in self.part.find(Prefix)}
        if last > 1:
            self.residence.load_row(self.row_axes)
        lap = ix.total(walk.step for walk in team.kept)
        for number in range(1, last + 1):
            finishing = [state for state in states if state.stage == number]
            if last > 1:
                self.scopes.emit("")
                self.scopes.emit(f"// Pass {number} of {last}")
            self.residence.begin_pass(number)
            for state in finishing:
                self.teams[state.over].declare(state)
            if number == last:
                self._pass(stores, [*finishing, *carried])
            else:
                self._pass((), finishing)
            for_all = number < last or bool(self.part.group)  # each group's result may need the row's
            for over, sharers in self.teams.items():
                sharers.combine([state for state in finishing if state.over == over], for_all, lap)
            if team.blocks > 1 and number == max(state.stage for state in states):
                self.scopes.emit("sync_cluster();  // no block may exit while another reads its shared memory")

    def _pass(self, stores: Sequence[Store], states: Sequence[Accumulate]) -> None:
        *others, inner = self.walks
        reduced = self.row_team.reduced
        if inner.tiling.peel is not None:
            if not any(walk.tiling.loops for walk in reduced):
                # The vectors are on their way while the edges are done.
                self.memory.fetch(load_runs(_roots(stores, states), self.tile), self.tile, self.walks)
            edge = Tile(self.part, [*(walk.cursor for walk in others), inner.edge])
            with inner.edges():
                self.scopes.hide(scalar for scalar, needs in edge.needs.items() if inner.edge.slot in needs)
                self._sweep(edge, others, stores, states)
        with ExitStack() as loops:
            for walk in reduced:
                loops.enter_context(walk.steps())
            self._sweep(self.tile, self.walks, stores, states)

    def _sweep(
        self,
        tile: Tile,
        walks: Sequence[Walk],
        stores: Sequence[Store],
        states: Sequence[Accumulate] = (),
        guards: Sequence[str] = (),
    ) -> None:
        """Do these stores and reductions at each of the thread's positions along `walks`."""
        if not stores and not states:
            return
        self.memory.fetch(load_runs(_roots(stores, states), tile), tile, walks)
        with nest(copies=walks):
            self._divide_together(_roots(stores, states), tile, walks)
            writer = Writer(self.memory, self.values, stores, tile, walks)
            batches = {state: self._declare_batch(state, walks) for state in states}
            with nest(lanes=walks):
                for prefix, scan in self.scans.items():
                    name, element = self.scopes.fresh("prefix"), self.values.of(prefix.operands[0], tile)
                    self.scopes.emit(f"const {register_type(prefix.dtype)} {name} = {scan.format(element)};")
                    self.scopes.current.names[prefix] = name
                for state, batch in batches.items():
                    for number, term in enumerate(state.terms):
                        elements = [self.values.of(operand, tile) for operand in term]
                        if batch:
                            slot = self.values.index(walks[-1].lane * len(state.terms) + number)
                            for array, element in zip(batch, elements, strict=True):
                                self.scopes.emit(f"{array}[{slot}] = {element};")
                        else:
                            self._take_in(state, elements, walks)
                self.residence.keep_values(tile)
                writer.gather()
            for state, batch in batches.items():
                if batch:
                    self._take_in(state, batch, walks)
            if stores:
                writer.write([*(walk.live for walk in walks if walk.live), *guards])

    def _divide_together(self, roots: Sequence[Scalar], tile: Tile, walks: Sequence[Walk]) -> None:
        """Where a vector's lanes divide by one number, they share its reciprocal and one test for the hard cases."""
        vectors = [walk for walk in walks if walk.tiling.vector >= 4]
        if len(vectors) != 1 or self.scans or any(walk.cursor.lane for walk in walks if walk not in vectors):
            return
        lane = vectors[0].cursor.lane

        def pending(scalar: Scalar) -> tuple[Scalar, ...]:
            return needed_by(scalar) if lane in tile.needs[scalar] and not self.scopes.find((tile, scalar)) else ()

        for scalar in postorder(roots, lambda scalar: () if isinstance(scalar, Accumulate) else pending(scalar)):
            if isinstance(scalar, Apply) and scalar.op.name == "div" and scalar.dtype == torch.float32:
                numerator, denominator = scalar.operands
                if pending(scalar) and lane not in tile.needs[denominator]:
                    name = self.scopes.fresh("div")
                    self.scopes.emit(f"float {name}[{vectors[0].tiling.vector}];")
                    with nest(lanes=vectors):
                        self.scopes.emit(f"{name}[{lane}] = {self.values.of(numerator, tile)};")
                    self.scopes.emit(f"divide_all({name}, {self.values.of(denominator, tile)});")
                    self.scopes.current.names[tile, scalar] = f"{name}[{lane}]"

    def _declare_batch(self, state: Accumulate, walks: Sequence[Walk]) -> list[str]:
        """An array for each element of a term, if the state takes in a whole vector at once."""
        vectors = [walk for walk in walks if walk.cursor.lane]
        along = vectors and vectors == [walks[-1]] and vectors[0].tiling.within(state.over)
        if not (along and state.reducer.batches and not state.merges):
            return []
        types = [register_type(state.dtype), *([self.values.index.type] if state.reducer.finds_position else [])]
        arrays = {self.scopes.fresh("batch"): c_type for c_type in types}
        for name, c_type in arrays.items():
            self.scopes.emit(f"{c_type} {name}[{vectors[0].tiling.vector * len(state.terms)}];")
        return list(arrays)

    def _take_in(self, state: Accumulate, term: Sequence[str], walks: Sequence[Walk]) -> None:
        statement = self.values.take_in(state, self.values.of(state, self.tile), term)
        guards = [walk.live for walk in walks if walk.live and walk.tiling.within(state.over)]
        self.scopes.emit(f"if ({' && '.join(guards)}) {statement}" if guards else statement)


def _roots(stores: Sequence[Store], states: Sequence[Accumulate]) -> list[Scalar]:
    return [*(operand for state in states for operand in state.operands), *stores]
