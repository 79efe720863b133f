"""`put_region`, the one op that stands for a write through any chain of views, and its rule.

It converts to scatters straight into the base, which the plan can make in place.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Index, Shape
from fx_fuser.ir.tensor.nodes import Constant, Iota, Node, Scatter, axes_of
from fx_fuser.ir.tensor.value import Value, gather, iota, scatter
from fx_fuser.passes.convert.registry import Call, rule


def _put_region_on_aten(
    base: Tensor, old: Tensor | None, new: Tensor, layout: list[int], order: list[int], strides: list[int], offset: int
) -> Tensor:
    """A copy of `base` with the strides `layout`, in which `new` lies at `offset` with `strides`.

    `order` has the base's axes, outermost first. `old`, if given, is what that region holds in `base`.
    """
    result = base.new_empty_strided(base.shape, layout).copy_(base)
    result.as_strided(new.shape, strides, offset).copy_(new)
    return result


_library = torch.library.Library("fx_fuser", "FRAGMENT")
_library.define(
    "put_region(Tensor base, Tensor? old, Tensor new, SymInt[] layout, int[] order, SymInt[] strides, SymInt offset)"
    " -> Tensor"
)
_library.impl("put_region", _put_region_on_aten, "CompositeExplicitAutograd")
PUT_REGION = torch.ops.fx_fuser.put_region.default


@rule(PUT_REGION)
def _put_region(
    call: Call,
    base: Value,
    old: Value | None,
    new: Value,
    layout: Shape,
    order: list[int],
    strides: Shape,
    start: Index,
) -> Value:
    def place(index: Shape) -> list[Index]:
        """The base's index for one of the region: (2, j) for element j of row 2, whose address is 16 + j of 4 x 8."""
        rest, found = start + ix.dot(index, strides), dict[int, Index]()
        for axis in order:
            found[axis], rest = rest // layout[axis], rest % layout[axis]
        return [found.get(axis, 0) for axis in range(base.rank)]

    if 0 in new.shape:
        return base
    places = [iota(new.shape, _component(place, axis)) for axis in range(base.rank)]
    writes = _scatters_between(old.node, new.node) if old is not None else []
    for write in writes:
        _, updates, *coordinates = map(Value, write.operands)
        base = scatter(base, updates, _looked_up(places, coordinates), write.reducer)
    return base if writes else scatter(base, new.to(base.dtype), places)


def _component(place: Callable[[Shape], list[Index]], axis: int) -> Callable[[Shape], Index]:
    return lambda index: place(index)[axis]


def _scatters_between(old: Node, new: Node) -> list[Scatter]:
    """The scatters that turn `old` into `new`, in order, or none if more than scatters do."""
    writes: list[Scatter] = []
    while new is not old and isinstance(new, Scatter):
        writes.insert(0, new)
        new = new.operands[0]
    return writes if new is old else []


def _looked_up(places: Sequence[Value], coordinates: Sequence[Value]) -> list[Value]:
    """Each of `places` at the coordinates, which are checked against the region.

    A place that depends on no data stays a formula, so that the elements of a row are still known to be neighbours.
    """
    shape, axes = coordinates[0].shape, axes_of(places[0].shape)
    formulas: dict[ix.Symbol, Index] = {}
    for axis, extent, coordinate in zip(axes, places[0].shape, coordinates, strict=True):
        formula = coordinate.node.value if isinstance(coordinate.node, Iota | Constant) else -1
        if isinstance(formula, Index) and ix.at_most(0, formula) and ix.at_most(formula, extent - 1):
            formulas[axis] = formula
    from_data = set(axes).difference(formulas)

    def needs_data(place: Value) -> bool:
        return isinstance(place.node, Iota) and not from_data.isdisjoint(ix.symbols(place.node.value))

    def substituted(place: Value) -> Value:
        node = place.node
        assert isinstance(node, Iota | Constant)
        return iota(shape, lambda _: ix.substitute(node.value, formulas) if isinstance(node, Iota) else int(node.value))

    gathered = [needs_data(place) for place in places]
    gathered[0] |= bool(from_data) and not any(gathered)  # an index into an axis of one element is checked too
    return [gather(x, coordinates) if looks else substituted(x) for x, looks in zip(places, gathered, strict=True)]
