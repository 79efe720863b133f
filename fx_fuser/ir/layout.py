"""Strides, and the arithmetic between an element's index and its place in a flat order."""

from collections.abc import Sequence

from fx_fuser.ir.index import Index, Shape, at_most, dot, product, total


def contiguous_strides(shape: Sequence[Index]) -> Shape:
    """The row-major strides of a shape: (12, 4, 1) for [2, 3, 4]."""
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def dense_strides(shape: Sequence[Index], order: Sequence[int]) -> Shape:
    """The strides of a tensor without gaps whose axes lie in `order`, outermost first.

    The shape [2, 3, 4] in the order (0, 2, 1) has the strides (12, 1, 3).
    """
    strides = dict(zip(order, contiguous_strides([shape[axis] for axis in order]), strict=True))
    return tuple(strides[axis] for axis in range(len(shape)))


def flatten(index: Sequence[Index], shape: Sequence[Index]) -> Index:
    """The row-major position of an index: 11 for (2, 3) in the shape [5, 4]."""
    return dot(index, contiguous_strides(shape))


def unflatten(position: Index, shape: Sequence[Index]) -> Shape:
    """The index at a row-major `position`, which must lie inside `shape`: (2, 3) for 11 in [5, 4]."""
    index: list[Index] = []
    for axis in reversed(range(len(shape))):
        outermost = all(extent == 1 for extent in shape[:axis])
        index.append(0 if shape[axis] == 1 else position if outermost else position % shape[axis])
        position //= shape[axis]
    return tuple(reversed(index))


def span(shape: Sequence[Index], strides: Sequence[Index]) -> Index:
    """How many elements of memory a tensor stretches over, gaps included: 13 for [2, 3] with strides (10, 1)."""
    if any(at_most(extent, 0) for extent in shape):
        return 0
    return 1 + total((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))


def overlaps(shape: Shape, strides: Shape) -> bool:
    """Whether two elements provably share an address, as in the shape [2, 3] with strides (2, 1).

    They do where a step along one axis retraces another, or where the span is too short for all of them.
    """
    if 0 in shape:
        return False
    long = [(extent, stride) for extent, stride in zip(shape, strides, strict=True) if at_most(2, extent)]
    for place, (extent, stride) in enumerate(long):
        others = (other for at, (_, other) in enumerate(long) if at != place)
        if stride == 0 or any(other % stride == 0 and at_most(other // stride, extent - 1) for other in others):
            return True
    return at_most(span(shape, strides), product(shape) - 1)
