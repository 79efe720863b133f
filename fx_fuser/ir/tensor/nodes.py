"""The values of a fusion. Each is a tensor with a shape and a dtype; only inputs and outputs have a layout.

Build them with `fx_fuser.ir.tensor.build`, which checks types and shapes. Equal nodes are one object.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TypeAlias

import torch

from fx_fuser.ir.index import Index, Shape, Symbol, axis_symbol
from fx_fuser.ir.interned import Interned
from fx_fuser.ir.ops import Op
from fx_fuser.ir.reducers import Order, Reducer
from fx_fuser.ir.traversal import postorder


@lru_cache(maxsize=1 << 12)
def axes_of(shape: Shape) -> tuple[Symbol, ...]:
    """The symbols in which a node of this shape writes its index maps: d0 < 3 and d1 < 4 for the shape [3, 4]."""
    return tuple(axis_symbol(f"d{axis}", extent) for axis, extent in enumerate(shape))


@dataclass(frozen=True, eq=False, repr=False)
class _Node(Interned):
    """What every kind of node has. `Node` is the closed union of the kinds, so that mypy finds a missing case."""

    shape: Shape
    dtype: torch.dtype
    operands: tuple[Node, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Input(_Node):
    """Argument `position`. With no strides it is a host scalar: a Python number or a 0-d CPU tensor."""

    position: int
    strides: Shape | None


@dataclass(frozen=True, eq=False, repr=False)
class Constant(_Node):
    """A tensor that holds one number everywhere."""

    value: bool | int | float  # exactly representable in the dtype


@dataclass(frozen=True, eq=False, repr=False)
class Iota(_Node):
    """An integer that is a function of the element's index and of sizes. `arange(5, 11, 2)` is `2*d0 + 5`."""

    value: Index


@dataclass(frozen=True, eq=False, repr=False)
class Elementwise(_Node):
    """A row of the op table, applied to operands of one shape and one compute type."""

    op: Op


@dataclass(frozen=True, eq=False, repr=False)
class Cast(_Node):
    """A conversion as `Tensor.to` does it, or with `bitwise`, the same bits as another type of that size."""

    bitwise: bool


@dataclass(frozen=True, eq=False, repr=False)
class Where(_Node):
    """The second operand where the first is true, and the third elsewhere."""


@dataclass(frozen=True, eq=False, repr=False)
class Reindex(_Node):
    """A view of any kind: each element is the operand's element at `index`.

    A transpose has the index (d1, d0), and `x[1::2]` has (2*d0 + 1,). A broadcast is an axis that `index` ignores: [8]
    expanded to [3, 8] has (d1,). Maps compose, so a chain of views is one node.
    """

    index: Shape


@dataclass(frozen=True, eq=False, repr=False)
class Concat(_Node):
    """The operands, end to end. Padding is a concat with constants."""

    axis: int


@dataclass(frozen=True, eq=False, repr=False)
class Gather(_Node):
    """The first operand at the coordinates that the others hold, one operand for each of its axes.

    A coordinate outside `range(extent)` is an error.
    """


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(_Node):
    """One of a reducer's results, with `axes` gone from the shape."""

    reducer: Reducer
    axes: tuple[int, ...]
    member: str


@dataclass(frozen=True, eq=False, repr=False)
class MatMul(_Node):
    """`alpha * left @ right + beta * addend`, summed in float32 and rounded once. The addend may be missing.

    It is a node of its own, and no product and sum, because each variant may still hand it to the library.
    """

    alpha: float
    beta: float


@dataclass(frozen=True, eq=False, repr=False)
class Scan(_Node):
    """A reducer's result for every prefix along `axis`."""

    reducer: Reducer
    axis: int
    member: str


@dataclass(frozen=True, eq=False, repr=False)
class Sort(_Node):
    """The first elements along `axis` in sorted order, or their positions. With fewer than all, it is a top-k."""

    order: Order
    axis: int
    member: str


@dataclass(frozen=True, eq=False, repr=False)
class Scatter(_Node):
    """A copy of the first operand, with each element of the second put at the coordinates that the others hold."""

    reducer: Reducer | None  # how an element meets what is there; None replaces it


Computed: TypeAlias = (
    Constant | Iota | Elementwise | Cast | Where | Reindex | Concat | Gather | Reduce | MatMul | Scan | Sort | Scatter
)
Node: TypeAlias = Input | Computed


@dataclass(frozen=True, slots=True)
class Output:
    """A new tensor with these strides, or with `into`, the new contents of that input."""

    value: Node
    strides: Shape
    into: Input | None = None


@dataclass(frozen=True)
class Fusion:
    """A function from inputs to outputs. Every read sees the inputs as they were on entry.

    Each size symbol must stand alone as a size or stride of an input, or be named in `sizes`.
    """

    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    sizes: tuple[tuple[Symbol, int], ...] = ()  # a symbol, and the position of the integer argument that gives it

    @cached_property
    def nodes(self) -> list[Node]:
        """The nodes that the outputs need, operands first."""
        return postorder((output.value for output in self.outputs), lambda node: node.operands)
