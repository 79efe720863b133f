"""A part's loops, made explicit: which levels it has, what each of them finishes, and where each store goes.

A part says only what to store. Every part that can run has this shape, in which any level may be missing:

    columns level, over the rows:                  a bias's gradient
        for each pass:
            rows level, along one row:             a norm's statistics, a scan or a sort
                groups level, within the row:      the maximum of each block of 32
                    the stores at each point       (in the last pass)
        the stores of each group, and of the row
    the stores of each column

Merging asks whether there is such a nest, schedulers choose by its levels, `validate` holds a schedule against it, and
the lowering writes it out.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Symbol
from fx_fuser.ir.loop.part import Part
from fx_fuser.ir.loop.scalars import Accumulate, Prefix, Ranked, Scalar, Store, reachable, within_pass
from fx_fuser.ir.reducers import Order


@dataclass(frozen=True, slots=True)
class Refusal:
    """A no, with its reason in words for the user. `explain` shows it."""

    reason: str


@dataclass(frozen=True, slots=True)
class Reducing:
    """A loop over `axes` that fills `states`. The threads that share them then combine them, and `stores` follow."""

    axes: frozenset[Symbol]
    states: tuple[Accumulate, ...]
    stores: tuple[Store, ...]


@dataclass(frozen=True, slots=True)
class Scanning:
    """A loop along `axis`, in order, in which each point gets the `prefixes` up to itself."""

    axis: Symbol
    prefixes: tuple[Prefix, ...]

    @property
    def axes(self) -> frozenset[Symbol]:
        return frozenset({self.axis})


@dataclass(frozen=True, slots=True)
class Sorting:
    """A loop over `axes` that fills the state `sort` and other `states`, and after it a loop over the sorted ranks.

    A router's softmax over 128 experts is in `states`, the sum of its 8 best in `ranks`, and their shares in `stores`.
    """

    axes: frozenset[Symbol]
    order: Order
    sort: Accumulate
    states: tuple[Accumulate, ...]
    ranks: Reducing  # with the stores that are made once for the row
    stores: tuple[Store, ...]  # made at each rank


Level: TypeAlias = (
    Reducing | Scanning | Sorting
)  # one kind for each way in which the threads along a loop work together


@dataclass(frozen=True, slots=True)
class Nest:
    """The levels of a part. The axes that no level has are independent."""

    part: Part
    stores: tuple[Store, ...]  # made at each point
    rows: Level | None = None
    groups: Reducing | None = None  # its axes are some of the rows'
    columns: Reducing | None = None  # its axes are none of the rows'

    @property
    def levels(self) -> list[Level]:
        """Outermost first."""
        return [level for level in (self.columns, self.rows, self.groups) if level]

    @property
    def row_axes(self) -> frozenset[Symbol]:
        """The axes that each pass walks."""
        return self.rows.axes if self.rows else frozenset()

    @property
    def ranks(self) -> frozenset[Symbol]:
        """The axes along a sort's result. They have no tiling, since the threads along the row take them afterwards."""
        return self.rows.ranks.axes if isinstance(self.rows, Sorting) else frozenset()

    @property
    def independent(self) -> frozenset[Symbol]:
        return frozenset(self.part.axes).difference(self.ranks, *(level.axes for level in self.levels))

    @property
    def passes(self) -> int:
        """How often a row is walked: once for a sum, twice for an RMSNorm, and three times for a plain softmax."""
        states = (self.rows.sort, *self.rows.states) if isinstance(self.rows, Sorting) else self.part.reductions
        return max([1, *(state.depth for state in states), *(store.depth + 1 for store in self.stores)])

    @property
    def carried(self) -> tuple[Accumulate, ...]:
        """The columns' states, which are carried from row to row, and take in their terms in the last pass."""
        return self.columns.states if self.columns else ()

    def filled_in(self, number: int) -> list[Accumulate]:
        """The states of the row and its groups that a pass fills, counted from one."""
        later = self.rows.ranks.states if isinstance(self.rows, Sorting) else self.carried
        return [state for state in self.part.reductions if state.depth == number and state not in later]


@lru_cache(maxsize=1024)
def nest_of(part: Part, innermost: Symbol | None = None) -> Nest | Refusal:
    """The part's nest, or why it has none.

    Where it reduces along two unrelated sets of axes, the set with `innermost` makes the rows. Without one, either may.
    """
    if part.scanned:
        if part.reductions:
            return Refusal("one kernel cannot both scan and reduce")
        return Nest(part, part.stores, Scanning(part.scanned, tuple(part.find(Prefix))))
    if part.sorts:
        return _with_sort(part)
    match sorted(part.reduced, key=len, reverse=True):
        case []:
            return Nest(part, part.stores)
        case [row]:
            points, results = _split(part.stores, row)
            return Nest(part, points, _reducing(part, row, results))
        case [row, group] if group < row:
            return _with_groups(part, row, group)
        case [first, second] if first.isdisjoint(second):
            orders = [(a, b) for a, b in ((first, second), (second, first)) if innermost in (None, *a)]
            nests = [_with_columns(part, *order) for order in orders]
            neither = Refusal("it would reduce rows and columns, and neither runs along memory")
            return next((nest for nest in nests if isinstance(nest, Nest)), nests[0] if nests else neither)
        case [_, _]:
            return Refusal("the two reduce over sets of axes that overlap only in part")
        case _:
            return Refusal("one kernel reduces over at most two sets of axes")


def levels_of(part: Part) -> list[Level]:
    """The levels of a part that can run, as every part of a plan can. A pointwise part has none."""
    nest = nest_of(part)
    assert isinstance(nest, Nest), nest.reason
    return nest.levels


def _with_sort(part: Part) -> Nest | Refusal:
    """A loop along the row and then one along the ranks, which share only what is the same for the whole row."""
    sort, *others = part.sorts
    if others:
        return Refusal("one kernel does one sort")
    row, ranks = sort.over, frozenset[Symbol]().union(*(ix.symbols(x.index) for x in part.find(Ranked)))
    if not {row, ranks}.issuperset(part.reduced):
        return Refusal("a sort shares its kernel only with reductions along its row, or along its result")
    points, later = _split(part.stores, row)
    states = tuple(state for state in part.reductions if state.over == row and state is not sort)
    if any(isinstance(x, Ranked) or x.axes & ranks for x in reachable([sort, *states, *points])):
        return Refusal("a sort's result would be needed while its row is still being read")
    per_rank, per_row = _split(later, ranks)
    level = _reducing(part, ranks, per_row)
    if any(state.axes & row for state in level.states):
        return Refusal("a sort's row would be needed again for each element of its result")
    assert isinstance(sort.reducer, Order)
    return Nest(part, points, Sorting(row, sort.reducer, sort, states, level, per_rank))


def _with_groups(part: Part, row: frozenset[Symbol], group: frozenset[Symbol]) -> Nest | Refusal:
    inside, per_row = _split(part.stores, row)
    points, per_group = _split(inside, group)
    if _needs(within_pass(per_row), group):
        return Refusal("a value stored once for each row would need the result of one group within it")
    return Nest(part, points, _reducing(part, row, per_row), groups=_reducing(part, group, per_group))


def _with_columns(part: Part, row: frozenset[Symbol], column: frozenset[Symbol]) -> Nest | Refusal:
    """Row and column reductions that share one loop over the rows.

    Column results are complete only after that loop, when row results are gone. That refuses `x - x.sum(0)`.
    """
    inside, per_column = _split(part.stores, column)
    points, per_row = _split(inside, row)
    if _needs(reachable([*inside, *(term for state in part.reductions for term in state.operands)]), column):
        return Refusal("a column's result is needed before all rows are seen")
    if _needs(within_pass(per_column), row):
        return Refusal("a row's result is needed after the last row")
    return Nest(part, points, _reducing(part, row, per_row), columns=_reducing(part, column, per_column))


def _reducing(part: Part, axes: frozenset[Symbol], stores: tuple[Store, ...]) -> Reducing:
    return Reducing(axes, tuple(state for state in part.reductions if state.over == axes), stores)


def _split(stores: tuple[Store, ...], axes: frozenset[Symbol]) -> tuple[tuple[Store, ...], tuple[Store, ...]]:
    """The stores that move along these axes, and those that do not."""
    return tuple(s for s in stores if s.axes & axes), tuple(s for s in stores if not s.axes & axes)


def _needs(scalars: list[Scalar], over: frozenset[Symbol]) -> bool:
    return any(isinstance(scalar, Accumulate) and scalar.over == over for scalar in scalars)
