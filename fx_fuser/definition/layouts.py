"""Strides: those that the inputs have, and those that the outputs get."""

from collections.abc import Sequence

from fx_fuser.definition.sizes import Sizes
from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Index, Shape
from fx_fuser.ir.tensor.build import require
from fx_fuser.ir.tensor.nodes import Cast, Concat, Elementwise, Input, Node, Reindex, Where, axes_of
from fx_fuser.ir.traversal import postorder

Order = tuple[int, ...]  # axes, outermost in memory first


def order_of(stride_order: Sequence[int], rank: int) -> Order:
    """nvFuser ranks each axis by its stride, with 0 for the innermost."""
    ranks = [place + rank if place < 0 else place for place in stride_order]
    require(sorted(ranks) == list(range(rank)), f"stride_order {list(stride_order)} does not permute {rank} axes")
    return tuple(sorted(range(rank), key=lambda axis: -ranks[axis]))


def describe_layout(shape: Sequence[int], strides: Sequence[int]) -> tuple[list[bool | None], list[int]]:
    """nvFuser's `contiguity`, which lists the axes outermost first, and its `stride_order`.

    An expanded axis keeps its place: shape [2, 5, 3] with strides [1, 0, 2] gives [True, None, True] and [0, 1, 2].
    """
    walked = [axis for axis in range(len(shape)) if shape[axis] != 1 and strides[axis] != 0]
    by_stride = iter(sorted((axis for axis in range(len(shape)) if strides[axis]), key=lambda axis: -strides[axis]))
    order = [next(by_stride) if strides[axis] else axis for axis in range(len(shape))]
    contiguity: list[bool | None] = []
    reach = 1
    for axis in reversed(order):
        contiguity.insert(0, strides[axis] == reach if axis in walked else None)
        reach = strides[axis] * shape[axis] if axis in walked else reach
    return contiguity, [len(shape) - 1 - order.index(axis) for axis in range(len(shape))]


def symbolic_strides(name: str, shape: Shape, actual: Sequence[int], sizes: Sizes) -> Shape:
    """The actual strides in terms of the sizes, so that every tensor with their pattern gets the same answer."""
    strides: list[Index] = [0] * len(shape)
    is_static = all(isinstance(size, int) for size in shape)
    reach: Index = 1
    for axis in sorted(range(len(shape)), key=actual.__getitem__):
        if shape[axis] != 1 and actual[axis] != 0:
            if sizes.value(reach) != actual[axis]:
                reach = actual[axis] if is_static else sizes.unknown(f"{name}_stride{axis}", actual[axis])
            strides[axis] = reach
            reach *= shape[axis]
    return tuple(strides)


def natural_order(value: Node, sizes: Sizes) -> Order:
    """The order in which the value's first source lies in memory, so that neither side of the kernel transposes."""
    orders: dict[Node, Order | None] = {}
    for node in postorder([value], lambda node: node.operands):
        match node:
            case Input(strides=strides) if strides is not None:
                orders[node] = _by_stride(node.shape, [sizes.value(stride) or 0 for stride in strides])
            case Elementwise() | Cast() | Where() | Concat():
                orders[node] = next(filter(None, map(orders.get, node.operands)), None)
            case Reindex(operands=(source,), index=index):
                inner = orders.get(source) or range(len(index))
                weights = [0] * len(node.shape)
                for weight, position in enumerate((index[axis] for axis in reversed(inner)), 1):
                    for axis, symbol in enumerate(axes_of(node.shape)):
                        weights[axis] = weight if symbol in ix.symbols(position) else weights[axis]
                orders[node] = _by_stride(node.shape, weights)
    return orders.get(value) or tuple(range(len(value.shape)))


def _by_stride(shape: Shape, strides: Sequence[int]) -> Order | None:
    """None for a broadcast, which has no say. An axis of one element stays in its place."""
    long = [axis for axis, size in enumerate(shape) if size != 1]
    if not all(strides[axis] for axis in long):
        return None
    by_stride = iter(sorted(long, key=lambda axis: -strides[axis]))
    return tuple(next(by_stride) if axis in long else axis for axis in range(len(shape)))
