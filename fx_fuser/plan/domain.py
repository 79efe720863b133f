"""Reshaping a part's iteration domain, so that addresses are affine and branches disappear."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import count, permutations

from fx_fuser.ir import index as ix
from fx_fuser.ir.facts import Facts
from fx_fuser.ir.index import Binary, Index, Shape, Symbol
from fx_fuser.ir.loop.part import Part, extent
from fx_fuser.ir.loop.scalars import Accumulate, Indexed, Load, Rewriter, Test
from fx_fuser.plan.access import memory_order, steps
from fx_fuser.plan.storage import SMALL_REDUCTION
from fx_fuser.target import VECTOR_BYTES

_MAX_REPEATS = 8
_MAX_UNROLLED_PIECES = 4
_SHORT_RUN = 4  # an innermost axis up to this long belongs inside a thread
_SHARED_LOADS = 1.5  # two neighbours go together if they need less than this many times the loads of one
_MAX_UNROLLED_SCALARS = 1200
_MAX_CUTS = 12
_CUT_ALIGNMENT = 8  # elements; narrower pieces of a row would share memory sectors and lose their vectors
_SHORTEST_CUT_ROW = 256  # elements; parts run one after the other, and short pieces waste what DRAM fetches with them


class Axes:
    """A source of new axes, so that no two parts of a plan share one by accident."""

    def __init__(self) -> None:
        self._numbers = count()

    def new(self, length: Index) -> Symbol:
        return ix.axis_symbol(f"a{next(self._numbers)}", length)

    def over(self, shape: Sequence[Index]) -> tuple[tuple[Symbol, ...], Shape]:
        """Axes that span `shape`, and the index that they form. An extent of one needs no axis."""
        made = [None if length == 1 else self.new(length) for length in shape]
        return tuple(axis for axis in made if axis), tuple(axis.expr if axis else 0 for axis in made)


def replace_axis(part: Part, axis: Symbol, new: Sequence[Symbol], index: Index) -> Part:
    place = part.axes.index(axis)
    return part.rewrite((*part.axes[:place], *new, *part.axes[place + 1 :]), {axis: index})


def split(part: Part, axis: Symbol, factor: Index, axes: Axes) -> tuple[Part, Symbol, Symbol]:
    outer, inner = axes.new(extent([axis]) // factor), axes.new(factor)
    return replace_axis(part, axis, (outer, inner), outer.expr * factor + inner.expr), outer, inner


def unroll(part: Part, axis: Symbol) -> Part:
    """Give each point of a short axis its own copy of the body. What the copies have in common is computed once."""
    assert isinstance(axis.stop, int)
    copies = [Rewriter({axis: place}) for place in range(axis.stop)]
    for state in part.reductions:
        if axis in state.over:
            terms = tuple(copy(operand) for copy in copies for operand in state.operands)
            whole = Accumulate(state.dtype, terms, state.reducer, state.over - {axis}, state.merges)
            for copy in copies:
                copy.done[state] = whole
    stores = dict.fromkeys(copy(store) for store in part.stores for copy in copies)
    return replace(part, axes=tuple(other for other in part.axes if other is not axis), stores=tuple(stores))


def simplify(part: Part, axes: Axes) -> Part:
    """Split axes where the indices divide them, and join those that every index walks as one."""
    while found := next(_factors(part), None):
        part, _, _ = split(part, *found, axes)
    inside = dict(_joinable(part))
    if not inside:
        return part
    # Every index has the form `stride * (outer * length + inner)`, so a chain's innermost axis can carry the whole.
    joined: dict[Symbol, Symbol] = {}
    indices: dict[Symbol, Index] = dict.fromkeys(inside, 0)
    for outermost in (axis for axis in inside if axis not in inside.values()):
        chain = [outermost]
        while chain[-1] in inside:
            chain.append(inside[chain[-1]])
        joined[chain[-1]] = axes.new(extent(chain))
        indices[chain[-1]] = joined[chain[-1]].expr
    return part.rewrite([joined.get(axis, axis) for axis in part.axes if axis not in inside], indices)


def _indices(part: Part) -> list[ix.Expr]:
    return list(dict.fromkeys(s.index for s in part.find(Indexed) if isinstance(s.index, ix.Expr)))


def _factors(part: Part) -> Iterator[tuple[Symbol, Index]]:
    pending = [atom for index in _indices(part) for atom in index.atoms]
    for atom in pending:
        if not isinstance(atom, Binary) or not isinstance(atom.left, ix.Expr):
            continue
        pending += atom.left.atoms
        if atom.op not in ("//", "%") or not ix.is_size(atom.right):
            continue
        for axis in part.axes:
            stride, length = ix.stride_of(atom.left, axis), extent([axis])
            if stride and ix.at_most(1, stride) and atom.right % stride == 0 and axis is not part.scanned:
                factor = atom.right // stride
                if factor not in (1, length) and length % factor == 0:
                    yield axis, factor


def _joinable(part: Part) -> Iterator[tuple[Symbol, Symbol]]:
    """Pairs of an axis and the next one inside it, which link up into separate chains."""
    indices = _indices(part)
    strides = {axis: [ix.stride_of(index, axis) for index in indices] for axis in part.axes if axis is not part.scanned}
    chains = {axis: [axis] for axis in strides}
    for outer, inner in permutations(strides, 2):
        if chains[outer][-1] is not outer or chains[inner][0] is not inner or chains[outer] is chains[inner]:
            continue
        alike = all((outer in over) == (inner in over) for over in part.reduced)
        pairs = zip(strides[outer], strides[inner], strict=True)
        if alike and all(far is not None and near is not None and far == near * extent([inner]) for far, near in pairs):
            chain = chains[outer] + chains[inner]
            chains |= dict.fromkeys(chain, chain)
            yield outer, inner


def unroll_repeats(part: Part) -> Part:
    """Where an output repeats its source, walk the source and store several times."""
    if part.scatters or part.scanned or part.reductions or not part.reads:
        return part
    for axis in part.axes:
        repeats = all(axis not in store.value.axes for store in part.stores)
        if repeats and isinstance(axis.stop, int) and len(part.stores) * axis.stop <= _MAX_REPEATS:
            part = unroll(part, axis)
    return part


def refine(part: Part, axes: Axes, facts: Facts) -> list[Part]:
    """Remove the branches of concats and the axes that are too short to share among threads."""
    if part.scanned or part.scatters:
        return [part]
    if len(part.reduced) == 1 and _suits_one_thread(part, part.reduced[0], facts):
        for axis in [axis for axis in part.axes if axis in part.reduced[0]]:
            part = unroll(part, axis)
    finished: list[Part] = []
    pending = [part]
    while pending:
        part = pending.pop(0)
        if unrolled := _unroll_equal_pieces(part, axes) or _unroll_short_run(part, facts) or _unroll_overlap(part):
            pending.insert(0, simplify(unrolled, axes))
        elif len(finished) + len(pending) < _MAX_CUTS and (pieces := _cut(part, axes, facts)):
            pending[:0] = [simplify(piece, axes) for piece in pieces]
        else:
            finished.append(part)
    return finished


def _can_unroll(part: Part, axes: Collection[Symbol], copies: Index, most: int) -> bool:
    if not isinstance(copies, int) or copies > most:
        return False
    return copies * sum(not scalar.axes.isdisjoint(axes) for scalar in part.scalars) <= _MAX_UNROLLED_SCALARS


def _suits_one_thread(part: Part, row: frozenset[Symbol], facts: Facts) -> bool:
    """A thread that stored several vectors of its row would fill only part of a sector with each."""
    if not _can_unroll(part, row, extent(row), SMALL_REDUCTION):
        return False
    along = (s for s in part.stores if part.covers(s) and any(steps(s, facts)[axis] == 1 for axis in row))
    sizes = (facts.hint(extent(row)) * store.dtype.itemsize for store in along)
    return not any(size > VECTOR_BYTES and size % VECTOR_BYTES == 0 for size in sizes)


def _edges(part: Part, axis: Symbol) -> list[Index]:
    """The places along an axis where a branch changes."""
    edges: list[Index] = []
    for test in part.find(Test):
        stride = ix.stride_of(test.index, axis)
        if stride in (1, -1) and ix.is_size(rest := test.index - stride * axis.expr):  # type: ignore[operator]
            edges.append(-rest if stride == 1 else rest + 1)
    return [edge for edge in dict.fromkeys(edges) if ix.at_most(1, edge) and ix.at_most(edge + 1, extent([axis]))]


def _unroll_equal_pieces(part: Part, axes: Axes) -> Part | None:
    """One thread takes the same place in each piece, as in both halves of a rotary embedding."""
    for axis in part.axes:
        edges = [edge for edge in _edges(part, axis) if isinstance(edge, int)]
        if edges and isinstance(axis.stop, int):
            width = math.gcd(axis.stop, *edges)
            if _can_unroll(part, [axis], axis.stop // width, _MAX_UNROLLED_PIECES):
                return unroll(part, axis) if width == 1 else unroll(*split(part, axis, width, axes)[:2])
    return None


def _unroll_short_run(part: Part, facts: Facts) -> Part | None:
    """Interleaved channels become neighbouring accesses of one thread, which vectors can then span."""
    for axis in part.axes if len(part.axes) > 1 else ():
        short = _can_unroll(part, [axis], extent([axis]), _SHORT_RUN)
        if short and any(part.covers(access) and steps(access, facts)[axis] == 1 for access in part.accesses):
            return unroll(part, axis)
    return None


def _unroll_overlap(part: Part) -> Part | None:
    """Neighbours that read mostly the same elements go to one thread, as those of a strided pool's gradient do."""
    pairs = [axis for axis in part.axes if _can_unroll(part, [axis], extent([axis]), 2)]
    long = frozenset(part.axes).difference(pairs)
    if part.reductions or not long:
        return None

    def large_loads(of: Part) -> int:
        return sum(load.axes >= long for load in of.find(Load))

    unrolled = (unroll(part, axis) for axis in pairs)
    return next((both for both in unrolled if large_loads(both) < _SHARED_LOADS * large_loads(part)), None)


def _cut(part: Part, axes: Axes, facts: Facts) -> list[Part]:
    if part.reductions or not part.find(Load):
        return []
    order = memory_order(part.axes, part.accesses, facts)
    for axis in order:
        is_long = facts.hint(extent([axis])) >= _SHORTEST_CUT_ROW
        for edge in _edges(part, axis):
            if axis is not order[-1] or (is_long and ix.divides(_CUT_ALIGNMENT, edge)):
                spans = ((0, edge), (edge, extent([axis]) - edge))
                pieces = [(start, *axes.over([length])) for start, length in spans]
                return [replace_axis(part, axis, new, start + place) for start, new, (place,) in pieces]
    return []
