"""Reshaping a part's iteration domain: splitting, joining and unrolling its axes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count, permutations

from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Binary, Index, Shape, Symbol
from fx_fuser.ir.loop.part import Part, extent
from fx_fuser.ir.loop.scalars import Accumulate, Rewriter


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
    """The part with the `new` axes in the place of one, whose position is `index` in terms of them."""
    place = part.axes.index(axis)
    return part.rewrite((*part.axes[:place], *new, *part.axes[place + 1 :]), {axis: index})


def split(part: Part, axis: Symbol, factor: Index, axes: Axes) -> tuple[Part, Symbol, Symbol]:
    """The part with an axis in two, and those two. By 4, `i < 12` becomes `4 * outer + inner` with `outer < 3`."""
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
    """The part with affine addresses, and as few axes as that allows.

    An axis is split where an index divides it: `x[i // 4]` over `i < 12` becomes `x[a]` over `a < 3, b < 4`. Axes that
    every index walks as one are joined: `x[4 * a + b]` becomes `x[i]`.
    """
    part = split_for(part, _indices, axes)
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


def split_for(part: Part, indices: Callable[[Part], Iterable[Index]], axes: Axes) -> Part:
    """The part with its axes split until these indices of it need no division, as far as that can be."""
    while found := next(_factors(part, indices(part)), None):
        part, _, _ = split(part, *found, axes)
    return part


def _indices(part: Part) -> list[ix.Expr]:
    return [index for index in part.indices if isinstance(index, ix.Expr)]


def _factors(part: Part, indices: Iterable[Index]) -> Iterator[tuple[Symbol, Index]]:
    """The splits that would remove a division: for `(2 * i) // 8` over `i < 12`, the axis `i` and the factor 4."""
    pending = [atom for index in indices if isinstance(index, ix.Expr) for atom in index.atoms]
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
