"""Matmuls of few rows on tensor cores. A warp's lanes supply their operands, and `mma.sync` sums over them.

The operands are ordinary scalars, so a weight may be decoded in any way, and the results feed ordinary stores.
`schedule/fragments.py` has the layouts.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from fx_fuser.codegen.collectives.base import Collective
from fx_fuser.codegen.collectives.team import Team
from fx_fuser.codegen.fragment import Layout
from fx_fuser.codegen.frame import Frame
from fx_fuser.codegen.narrow import before_rounding
from fx_fuser.codegen.pairs import Field, Formula, Leaf, as_leaf, formula_of
from fx_fuser.codegen.prefetch import Viewpoint
from fx_fuser.codegen.statements import Assign, Call, Code, Declare, If, code
from fx_fuser.codegen.sweep import Sink
from fx_fuser.codegen.values import Values
from fx_fuser.codegen.walk import Walk
from fx_fuser.ir.dtypes import C_NAMES
from fx_fuser.ir.index import Index
from fx_fuser.ir.loop.nest import Reducing
from fx_fuser.ir.loop.scalars import Accumulate, Load, Scalar, within_pass
from fx_fuser.schedule import fragments
from fx_fuser.schedule.schedule import Tiling
from fx_fuser.schedule.tile import IN_TILE, Tile, cursors_of


class TensorCores(Collective):
    """The matmuls of a part. Those with the same rows are stacked along n, and share instructions."""

    def __init__(self, frame: Frame, level: Reducing) -> None:
        super().__init__(frame)
        self._level, self._values, self._builder = level, frame.values, frame.values.builder
        *_, m, self._n, self._k = frame.walks
        self.view = self._seen_with(fragments.supplied(m.tiling), "in")
        self._results = self._seen_with(fragments.received(m.tiling), "out")
        self._m_in, self._m_out = self.view.walks[-3], self._results.walks[-3]
        self._kept = [*frame.walks[:-3], self._n, self._m_out]
        self._team = Team(replace(frame, tile=self._results.tile, walks=self._results.walks), level, self._kept)
        self._stacks: dict[tuple[Scalar, ...], list[Accumulate]] = defaultdict(list)  # by their rows
        for state in level.states:
            self._stacks[_side(state, 0)].append(state)
        self._sums: dict[tuple[Scalar, ...], str] = {}
        self._along_n = Layout.whole([self._n])

    def locate(self) -> None:
        for walk, digit in ((self._m_in, fragments.supplier(self._n.thread)), (self._m_out, self._k.thread)):
            self._builder.let(self._values.index.type, walk.thread, self._values.index(digit))
            walk.open()

    def begin_pass(self, number: int) -> None:
        """Declare the sums, and ask for what the stores will read, so that it comes while the weights stream."""
        per_point = 2 * self._m_in.tiling.unroll  # an instruction gives a lane two results for each point along n
        for rows, states in self._stacks.items():
            name = self._sums[rows] = self._builder.fresh("dot")
            size = len(states) * self._along_n.count * per_point
            self._builder.add(Declare(self._values.state_type(states[0]), name, (size,)))
            for place, state in enumerate(states):
                entry = self._point(place) * per_point + self._m_out.copy
                self._values.provide(state, code("{}[{}]", name, self._values.index(entry)))
        loads = [x for x in within_pass(self._level.stores) if isinstance(x, Load) and x.depth == 0]
        self.frame.loads.fetch(loads, self._results.tile, self._kept)

    def step(self, number: int, tile: Tile, walks: Sequence[Walk], sinks: Sequence[Sink]) -> None:
        for rows, states in self._stacks.items():
            weights = self._pairs("weights", _formulas([_side(state, 1) for state in states]), self._n)
            self._builder.add(
                Call(
                    code(
                        "multiply({}, {}, {})",
                        self._sums[rows],
                        weights,
                        self._pairs("rows", _formulas([rows]), self._m_in),
                    )
                )
            )

    def end_pass(self, number: int, lap: Index) -> None:
        self._team.combine(self._level.states, False, lap)

    def end_row(self) -> None:
        """Only the first warp along k has the whole sums, so the others go straight on to the next tile."""
        if not self._k.warp:
            self._team.store_results(())
            return
        with self._builder.inside(If(code("{} == 0", self._values.index(self._k.warp))), [IN_TILE]):
            self._team.store_results(())

    def _seen_with(self, m: Tiling, suffix: str) -> Viewpoint:
        """The frame's tile and walks, with another tiling of m."""
        walks, names = list(self.frame.walks), [walk.name for walk in self.frame.walks]
        names[-3] += f"_{suffix}"
        cursors = cursors_of([m if walk is walks[-3] else walk.tiling for walk in walks], names)
        walks[-3] = replace(walks[-3], cursor=cursors[-3])
        return Viewpoint(Tile(self.frame.nest.part, cursors), walks)

    def _point(self, place: int) -> Index:
        """The number of the current point along n, in the `place`-th matmul of a stack."""
        return place * self._along_n.count + self._along_n.place

    def _pairs(self, stem: str, formulas: Sequence[Sequence[Formula]], across: Walk) -> Code:
        """The thread's operands in this step, as `Pairs`. There is a formula for each matmul and each of its terms.

        Each leaf of the formulas is first gathered in an array: `[each point across][each point along k]`.
        """
        layout, along_k, first = Layout.whole([across]), Layout.whole([self._k]), formulas[0][0]
        c_type, terms = C_NAMES[self._level.states[0].operands[0].dtype], len(formulas[0])
        sinks, leaves = [], []
        for number, leaf in enumerate(first.leaves):
            is_loaded = all(isinstance(formula.leaves[number], Load) for own in formulas for formula in own)
            given = "Field" if isinstance(leaf, Field) else c_type if is_loaded else "float"
            array = Declare(given, self._builder.fresh(stem), (len(formulas) * layout.count, along_k.count * terms))
            entries = [
                (place * layout.count + layout.place, along_k.place * terms + term, formula.leaves[number])
                for place, own in enumerate(formulas)
                for term, formula in enumerate(own)
            ]
            self._builder.add(array)
            sinks.append(_Operands(self._values, self.view.tile, array, entries, self._k.live))
            bits = f", {leaf.width}, {str(leaf.is_signed).lower()}, {leaf.bias}" if isinstance(leaf, Field) else ""
            leaves.append(f"pairs<{c_type}{bits}>({array.name})")
        self.frame.sweep(self.view.tile, [across, self._k], sinks)
        return self._builder.let("auto", self._builder.fresh(stem), code(first.template, *leaves))


class _Operands(Sink):
    """Puts leaves into an array. Past the end of k it puts zeros, since an instruction cannot leave a term out."""

    def __init__(
        self,
        values: Values,
        tile: Tile,
        array: Declare,
        entries: Sequence[tuple[Index, Index, Leaf]],
        live: Code | None,
    ) -> None:
        self.roots = [leaf.source if isinstance(leaf, Field) else leaf for *_, leaf in entries]
        self._values, self._tile, self._array, self._entries = values, tile, array, entries
        self._live = None if array.type == "Field" else live  # an integer is finite, so zeros in the rows are enough

    def take(self) -> None:
        index, array = self._values.index, self._array
        for across, along, leaf in self._entries:
            value = code("{} ? {} : {}()", self._live, self._leaf(leaf), array.type) if self._live else self._leaf(leaf)
            self._values.builder.add(Assign(code("{}[{}][{}]", array.name, index(across), index(along)), value))

    def _leaf(self, leaf: Leaf) -> Code:
        match leaf:
            case Field(source=Load() as load, shift=shift) if load.dtype.itemsize <= 4:
                return code("field({}, {}, {})", *self._in_pack(load), shift)
            case Field(source=source, shift=shift):
                return code("field({}, {})", self._values.of(source, self._tile), shift)
            case Load() if self._array.type != "float":
                return code("{}.raw({})", *self._in_pack(leaf))
            case _:
                return self._values.of(before_rounding(leaf), self._tile)

    def _in_pack(self, load: Load) -> tuple[Code, Code]:
        run, element = self._tile.place[load]
        return self._values.packs[run].entry, self._values.index(element)


def _formulas(operands: Sequence[Sequence[Scalar]]) -> list[list[Formula]]:
    """A formula for each scalar, all of one form."""
    formulas = [[formula_of(scalar) for scalar in terms] for terms in operands]
    is_one_form = len({formula.form for terms in formulas for formula in terms}) == 1
    return formulas if is_one_form else [[as_leaf(scalar) for scalar in terms] for terms in operands]


def _side(state: Accumulate, side: int) -> tuple[Scalar, ...]:
    """The rows (0) or the weights (1) of a matmul's terms. Unpacking two codes from a byte makes two terms."""
    return tuple(term[side] for term in state.terms)
