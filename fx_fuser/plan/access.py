"""How a part's accesses move through memory: their bytes, their strides, and the order of axes that suits them."""

from collections.abc import Iterable, Mapping, Sequence

from fx_fuser.ir import index as ix
from fx_fuser.ir.facts import Facts
from fx_fuser.ir.index import Index, Symbol
from fx_fuser.ir.loop.part import address_axes, extent
from fx_fuser.ir.loop.scalars import Access, Load, Lookup, Store

_FAR = float("inf")
_IRREGULAR = 0.5  # indices from data move an address by a step or more, and never make a vector


def traffic(access: Access, facts: Facts) -> int:
    """The bytes that an access touches over the whole domain. Lookups in a small table touch only the table."""
    count = facts.hint(extent(address_axes(access)))
    is_lookup = isinstance(access, Load) and len(access.operands) > 1
    return (min(count, facts.hint(access.buffer.span)) if is_lookup else count) * access.dtype.itemsize


def strides_of(access: Access, facts: Facts) -> dict[Symbol, float]:
    """The mean distance in elements between neighbours, along each axis that moves the address.

    For `x[64 * i + j // 2]` that is 64 along `i` and 0.5 along `j`.
    """
    origin = {symbol: facts.hints.get(symbol, 0) for symbol in ix.symbols(access.index)}
    distances = dict.fromkeys(address_axes(access), _FAR)
    for lookup in (symbol for symbol in origin if isinstance(symbol, Lookup)):
        reach = max(1, facts.hint(lookup.source.extent) - 1)
        near, far = (ix.evaluate(access.index, {**origin, lookup: place}) for place in (0, reach))
        distances |= {axis: min(distances[axis], abs(far - near) / reach + _IRREGULAR) for axis in lookup.source.axes}
    for axis in distances.keys() & origin.keys():
        reach = max(1, facts.hint(extent([axis])) // 2 - 1)
        near, far = (ix.evaluate(access.index, {**origin, axis: place}) for place in (0, reach))
        distances[axis] = abs(far - near) / reach or 0.5  # a short repeat, or a clamp
    return distances


def memory_order(axes: Sequence[Symbol], accesses: Iterable[Access], facts: Facts) -> tuple[Symbol, ...]:
    """The axes from outermost to innermost, by a vote of the accesses. A byte written counts for more than one read."""
    voters = [(strides_of(a, facts), traffic(a, facts) * (1.1 if isinstance(a, Store) else 1)) for a in accesses]

    def outside(a: Symbol, b: Symbol) -> float:
        return sum(weight * ((at[a] > at[b]) - (at[a] < at[b])) for at, weight in voters if a in at and b in at)

    order: list[Symbol] = []
    for axis in axes:
        inner = (place for place, other in enumerate(order) if outside(axis, other) > 0)
        order.insert(next(inner, len(order)), axis)
    return tuple(order)


def dense_digits(index: Index, axes: Sequence[Symbol], facts: Facts) -> Mapping[Symbol, Index] | None:
    """Each axis's stride, if the index numbers the points without gaps, as `8 * i + j` does for `j < 8`."""
    strides = {axis: ix.stride_of(index, axis) or 0 for axis in axes}
    expected: Index = 1
    for axis in sorted(
        axes, key=lambda axis: (facts.hint(strides[axis]), strides[axis] != 1, facts.hint(extent([axis])))
    ):
        if strides[axis] != expected:
            return None
        expected *= extent([axis])
    return strides if index == ix.total(axis.expr * stride for axis, stride in strides.items()) else None
