"""Putting two parts on one iteration domain."""

from collections.abc import Iterable, Iterator, Sequence

from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Index, Symbol
from fx_fuser.ir.layout import flatten
from fx_fuser.ir.loop.nest import Refusal
from fx_fuser.ir.loop.part import Part, extent
from fx_fuser.ir.loop.scalars import Access, Buffer, Load, Scalar
from fx_fuser.plan.domain import Axes


def unify(first: Part, second: Part, axes: Axes) -> Part | Refusal:
    """One part that does the work of both, where `second` may read what `first` writes.

    Any pairing of axes is sound as long as each such read meets its write at the same point of the domain.
    The one tried here pairs the axes that walk a shared buffer alike. If `first` writes `t[i]` over `i < 8` and
    `second` reads `t[a]` over `a < 8, b < 4`, then `i` is `a`, the domain is `(a, b)`, and the read becomes the value.
    """
    pairing = _Pairing(
        first.axes, second.axes, axes, may_flip=not (second.reductions or second.scanned or second.scatters)
    )
    for a, b in _shared_accesses(first, second):
        pairing.match(a, b)
    feeds = not set(first.writes).isdisjoint(second.reads)
    if feeds or (pairing.paired and extent(pairing.free[0]) == extent(pairing.free[1])):
        pairing.match(*(flatten([a.expr for a in free], [extent([a]) for a in free]) for free in pairing.free))
    if all(pairing.free) or (any(pairing.free) and not feeds):
        return Refusal("their loops cannot be lined up")
    if first.scanned and len(ix.symbols(pairing.indices.get(first.scanned, first.scanned.expr))) > 1:
        return Refusal("a scan walks one axis, which the other would split")

    domain = (*pairing.paired, *pairing.free[0], *pairing.free[1])
    first, second = (part.rewrite(domain, pairing.indices) for part in (first, second))
    written = {(store.buffer, store.index): store.value for store in first.stores}
    forwarded: dict[Scalar, Scalar] = {}
    for load in second.find(Load):
        if load.buffer in first.writes:
            if (load.buffer, load.index) not in written:
                return Refusal("a later kernel reads its result at other indices than it is computed at")
            forwarded[load] = written[load.buffer, load.index]
    origins = tuple(dict.fromkeys(first.origins + second.origins))
    return Part(domain, first.stores + second.replacing(forwarded).stores, origins, second.scatters)


def _shared_accesses(first: Part, second: Part) -> Iterator[tuple[Index, Index]]:
    """The addresses of the dependencies, which must line up, and then of the common reads, largest first."""

    def walks(accesses: Iterable[Access]) -> list[tuple[Buffer, Index]]:
        return list(dict.fromkeys((a.buffer, a.index - ix.constant_term(a.index)) for a in accesses))

    wanted = walks(sorted(second.find(Load), key=lambda load: not second.covers(load)))
    for offered in (walks(first.stores), walks(first.find(Load))):
        yield from ((a, b) for buffer, b in wanted for other, a in offered if other is buffer)


class _Pairing:
    """A growing correspondence between two parts' axes.

    `indices` gives each axis that is gone in terms of those that are `paired` or still `free`.
    """

    def __init__(self, first: Sequence[Symbol], second: Sequence[Symbol], axes: Axes, may_flip: bool) -> None:
        self.free = (list(first), list(second))
        self.paired: list[Symbol] = []
        self.indices: dict[Symbol, Index] = {}
        self._axes, self._may_flip = axes, may_flip

    def match(self, first: Index, second: Index) -> None:
        """Pair the free axes that have equal strides in two addresses, one from each part."""
        while all(self.free) and self._match_one(
            ix.substitute(first, self.indices), ix.substitute(second, self.indices)
        ):
            pass

    def _match_one(self, first: Index, second: Index) -> bool:
        by_stride = {ix.stride_of(first, axis): axis for axis in self.free[0]}
        for b in self.free[1]:
            stride = ix.stride_of(second, b)
            mirror = by_stride.get(-stride) if self._may_flip and stride and stride not in by_stride else None
            if stride and mirror and mirror.stop == b.stop:
                self._replace(b, extent([b]) - 1 - b.expr)  # it reads a flipped tensor, and so walks the other way
                stride = -stride
            if stride and (a := by_stride.get(stride)):
                m, n = extent([a]), extent([b])
                if m % n == 0 or n % m == 0:
                    shared = self._axes.new(n if m % n == 0 else m)
                    self._take(self.free[0], a, shared)
                    self._take(self.free[1], b, shared)
                    self.paired.append(shared)
                    return True
        return False

    def _take(self, free: list[Symbol], axis: Symbol, shared: Symbol) -> None:
        """Make `shared` the inner factor of `axis`, and leave the rest of it free."""
        rest, (outer,) = self._axes.over([extent([axis]) // extent([shared])])
        free[free.index(axis) : free.index(axis) + 1] = rest
        self._replace(axis, outer * extent([shared]) + shared.expr)

    def _replace(self, axis: Symbol, index: Index) -> None:
        self.indices = {axis: index} | {old: ix.substitute(x, {axis: index}) for old, x in self.indices.items()}
