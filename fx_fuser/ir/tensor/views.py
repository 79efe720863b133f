"""PyTorch's views and paddings, as index maps and concats. Axes are not negative, and ranges lie inside the tensor."""

from collections.abc import Iterator, Sequence

from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Index, Shape
from fx_fuser.ir.layout import flatten, unflatten
from fx_fuser.ir.tensor.build import concat, constant, reindex, require
from fx_fuser.ir.tensor.nodes import Node


def permute(x: Node, order: Sequence[int]) -> Node:
    require(sorted(order) == list(range(len(x.shape))), f"{list(order)} does not permute rank {len(x.shape)}")
    return reindex(x, [x.shape[axis] for axis in order], lambda i: [i[order.index(a)] for a in range(len(order))])


def broadcast_in_dim(x: Node, shape: Sequence[Index], places: Sequence[int]) -> Node:
    """Put axis `k` of `x` at `places[k]` of `shape`, and repeat along the others and along axes of one element."""
    fits = len(places) == len(x.shape) and all(
        0 <= place < len(shape) and extent in (1, shape[place]) for extent, place in zip(x.shape, places, strict=True)
    )
    require(fits, f"cannot broadcast shape {list(x.shape)} to {list(shape)}")
    return reindex(x, shape, lambda index: [index[place] for place in places])


def expand(x: Node, shape: Sequence[Index]) -> Node:
    if x.shape == tuple(shape):
        return x
    return broadcast_in_dim(x, shape, range(len(shape) - len(x.shape), len(shape)))


def reshape(x: Node, shape: Sequence[Index]) -> Node:
    """The same elements in row-major order, in another shape. From [3, 4] to [12], the map is (d0 // 4, d0 % 4).

    The caller vouches for symbolic sizes: their products can agree in ways that the algebra cannot see.
    """
    shape = tuple(shape)
    gap = ix.product(shape) - ix.product(x.shape)
    require(gap == 0 or not isinstance(gap, int), f"cannot reshape {list(x.shape)} to {list(shape)}")
    if 0 in shape:
        return constant(0, x.dtype, shape)

    def source_index(index: Shape) -> list[Index]:
        groups = _equal_groups(x.shape, shape)
        return [i for old, new in groups for i in unflatten(flatten(index[new], shape[new]), x.shape[old])]

    return reindex(x, shape, source_index)


def narrow(x: Node, axis: int, start: Index, length: Index, step: Index = 1) -> Node:
    """`length` elements along an axis, from `start` and `step` apart: 1, 3 and 5 for start 1, length 3 and step 2."""
    shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
    return reindex(x, shape, lambda i: (*i[:axis], start + step * i[axis], *i[axis + 1 :]))


def select(x: Node, axis: int, position: Index) -> Node:
    return reindex(x, (*x.shape[:axis], *x.shape[axis + 1 :]), lambda i: (*i[:axis], position, *i[axis:]))


def flip(x: Node, axis: int) -> Node:
    return narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def pad(x: Node, axis: int, before: Index, after: Index, value: bool | int | float) -> Node:
    """Add `value` at both ends of an axis. A negative amount trims instead."""
    trim_before, trim_after = (ix.maximum(-amount, 0) for amount in (before, after))
    kept = narrow(x, axis, trim_before, x.shape[axis] - trim_before - trim_after)
    margins = (before + trim_before, after + trim_after)
    low, high = (constant(value, x.dtype, (*x.shape[:axis], margin, *x.shape[axis + 1 :])) for margin in margins)
    return concat((low, kept, high), axis)


def _equal_groups(old: Shape, new: Shape) -> Iterator[tuple[slice, slice]]:
    """The runs of axes that hold as many elements before a reshape as after it.

    No index crosses from one run to another, which keeps the maps short. From [2, 3, 4] to [6, 2, 2], they are [2, 3]
    with [6], and [4] with [2, 2].
    """
    i = j = 0
    while True:
        ends = (
            (m, n)
            for m in range(i + 1, len(old))
            for n in range(j + 1, len(new))
            if ix.product(old[i:m]) == ix.product(new[j:n])
        )
        m, n = next(ends, (len(old), len(new)))
        yield slice(i, m), slice(j, n)
        if m == len(old):
            return
        i, j = m, n
