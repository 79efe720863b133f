"""Nodes with operators, so that a formula reads as a formula. Shapes broadcast; dtypes are never promoted."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch

from fx_fuser.ir.dtypes import compute_dtype
from fx_fuser.ir.index import Expr, Index, Shape
from fx_fuser.ir.reducers import Reducer
from fx_fuser.ir.tensor import build, views
from fx_fuser.ir.tensor.build import IllFormed, IndexMap, require
from fx_fuser.ir.tensor.nodes import Node

Number: TypeAlias = bool | int | float
Term: TypeAlias = "Value | Number | Expr"  # a number or a size takes the dtype of the value that it meets


def _operator(name: str, reflected: bool = False) -> Callable[[Value, Term], Value]:
    return lambda a, b: apply(name, b, a) if reflected else apply(name, a, b)


@dataclass(frozen=True, eq=False)
class Value:
    """A node with Python's operators and PyTorch's views, in which conversion rules write their formulas."""

    node: Node

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", reflected=True)
    __le__, __ge__ = _operator("le"), _operator("le", reflected=True)
    __and__, __or__ = _operator("bitwise_and"), _operator("bitwise_or")
    eq, ne = _operator("eq"), _operator("ne")

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __invert__(self) -> Value:
        return apply("bitwise_not", self)

    def __bool__(self) -> bool:
        raise IllFormed("an argument that must be a constant is known only at run time")

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.node.dtype

    @property
    def rank(self) -> int:
        return len(self.node.shape)

    def to(self, dtype: torch.dtype) -> Value:
        return Value(build.cast(self.node, dtype))

    def widen(self) -> Value:
        """This value in the type in which arithmetic on it is done."""
        return self.to(compute_dtype(self.dtype))

    def reindex(self, shape: Sequence[Index], index_map: IndexMap) -> Value:
        return Value(build.reindex(self.node, shape, index_map))

    def expand(self, shape: Sequence[Index]) -> Value:
        """This value broadcast to `shape`.

        The caller vouches for symbolic sizes, which can agree in ways that the algebra cannot see.
        """
        if self.shape == tuple(shape):
            return self
        added = len(shape) - self.rank
        fits = added >= 0 and all(old == 1 or _may_agree(old, shape[added + a]) for a, old in enumerate(self.shape))
        require(fits, f"cannot broadcast shape {list(self.shape)} to {list(shape)}")
        return self.reindex(shape, lambda index: index[added:])

    def place(self, rank: int, axes: Sequence[int]) -> Value:
        """This value with its axes at the given `axes` of a higher rank: `place(3, [1])` makes [8] into [1, 8, 1]."""
        extents = dict(zip(axes, self.shape, strict=True))
        return self.reindex([extents.get(axis, 1) for axis in range(rank)], lambda index: [index[a] for a in axes])

    def reshape(self, shape: Sequence[Index]) -> Value:
        return self if self.shape == tuple(shape) else Value(views.reshape(self.node, shape))

    def permute(self, order: Sequence[int]) -> Value:
        return Value(views.permute(self.node, order))

    def narrow(self, axis: int, start: Index, length: Index, step: Index = 1) -> Value:
        return Value(views.narrow(self.node, axis, start, length, step))

    def select(self, axis: int, position: Index) -> Value:
        return Value(views.select(self.node, axis, position))

    def flip(self, axis: int) -> Value:
        return Value(views.flip(self.node, axis))

    def pad(self, axis: int, before: Index, after: Index, value: Number = 0) -> Value:
        return Value(views.pad(self.node, axis, before, after, value))

    def reduce(self, reducer: Reducer, axes: Sequence[int], member: str = "value") -> Value:
        """A reducer's result over `axes`, each left with one element so that it broadcasts against this value."""
        kept = [axis for axis in range(self.rank) if axis not in axes]
        if axes:
            return Value(build.reduce(reducer, self.node, axes, member)).place(self.rank, kept)
        alone = self.place(self.rank + 1, kept)
        return Value(build.reduce(reducer, alone.node, [self.rank], member))


def lift(x: Term, dtype: torch.dtype) -> Value:
    """A number, a size or a value, as a `Value` of this dtype."""
    if isinstance(x, Value):
        return x.to(dtype)
    return iota((), lambda _: x).to(dtype) if isinstance(x, Expr) else Value(build.constant(x, dtype))


def iota(shape: Sequence[Index], value: Callable[[Shape], Index]) -> Value:
    return Value(build.iota(shape, value))


def positions(shape: Sequence[Index], axis: int) -> Value:
    """Each element's own position along `axis`: [[0, 1, 2], [0, 1, 2]] for the shape [2, 3] and axis 1."""
    return iota(shape, lambda index: index[axis])


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    """The shape that these broadcast to: [4, 3] for [4, 1] and [3]. A constant size is preferred to a symbolic one."""
    rank = max(map(len, shapes))
    result: list[Index] = [1] * rank
    for shape in shapes:
        for axis, extent in enumerate(shape, rank - len(shape)):
            if result[axis] == 1 or (extent != 1 and isinstance(extent, int)):
                result[axis] = extent
    return tuple(result)


def apply(name: str, *terms: Term) -> Value:
    return Value(build.apply(name, *_broadcast(_typed(terms))))


def fma(a: Term, b: Term, c: Term) -> Value:
    """`a * b + c`, rounded once."""
    x, y, z = _typed((a, b, c))
    return apply("fma", x, y, z) if x.dtype.is_floating_point else x * y + z


def where(condition: Value, a: Term, b: Term) -> Value:
    return Value(build.where(*_broadcast([condition, *_typed((a, b))])))


def concat(pieces: Sequence[Value], axis: int) -> Value:
    first = pieces[0].shape
    fitted = [piece.expand(resized(first, axis, piece.shape[axis])).node for piece in pieces]
    return Value(build.concat(fitted, axis))


def gather(x: Value, coordinates: Sequence[Value]) -> Value:
    return Value(build.gather(x.node, _broadcast(coordinates)))


def scatter(base: Value, updates: Value, coordinates: Sequence[Value], reducer: Reducer | None = None) -> Value:
    spread, *where_to = _broadcast([updates, *coordinates])
    return Value(build.scatter(base.node, spread, where_to, reducer))


def resized(shape: Sequence[Index], axis: int, extent: Index) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def _may_agree(a: Index, b: Index) -> bool:
    return a == b or not (isinstance(a, int) and isinstance(b, int))


def _typed(terms: Sequence[Term]) -> list[Value]:
    dtype = next(term.dtype for term in terms if isinstance(term, Value))
    return [term if isinstance(term, Value) else lift(term, dtype) for term in terms]


def _broadcast(values: Sequence[Value]) -> list[Node]:
    shape = broadcast_shape([value.shape for value in values])
    return [value.expand(shape).node for value in values]
