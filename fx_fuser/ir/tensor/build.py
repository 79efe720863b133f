"""Typed constructors of nodes. Nothing is promoted or broadcast here, and what is ill-formed is refused."""

import math
from collections.abc import Callable, Sequence

import torch

from fx_fuser.compat.modes import untraced
from fx_fuser.errors import FuserError
from fx_fuser.ir import index as ix
from fx_fuser.ir.dtypes import C_NAMES, compute_dtype, dtype_name, is_narrow_float
from fx_fuser.ir.index import Index, Shape
from fx_fuser.ir.ops import OPS, Kind
from fx_fuser.ir.reducers import MAX_SELECTED, MAX_SORTED, Reducer, order
from fx_fuser.ir.tensor.nodes import (
    Cast,
    Concat,
    Constant,
    Elementwise,
    Gather,
    Input,
    Iota,
    Node,
    Reduce,
    Reindex,
    Scan,
    Scatter,
    Sort,
    Where,
    axes_of,
)

IndexMap = Callable[[Shape], Sequence[Index]]

MAX_REPETITION = 16  # reshapes and transposes in turn can double a map's length at every step


class IllFormed(FuserError):
    """An op was given dtypes or shapes that it does not take."""


def require(condition: bool, message: str) -> None:
    """Raise `IllFormed` with this message unless the condition holds."""
    if not condition:
        raise IllFormed(message)


def tensor_input(position: int, shape: Sequence[Index], strides: Sequence[Index], dtype: torch.dtype) -> Input:
    require(len(shape) == len(strides), f"input {position} has {len(shape)} sizes but {len(strides)} strides")
    return Input(tuple(shape), _supported(dtype), (), position, normal_strides(shape, strides))


def scalar_input(position: int, dtype: torch.dtype) -> Input:
    return Input((), _supported(dtype), (), position, None)


def normal_strides(shape: Sequence[Index], strides: Sequence[Index]) -> Shape:
    """The strides with 0 for each axis of one element, so that equal layouts compare equal.

    No address depends on such a stride. The shape [3, 1, 4] with strides (4, 4, 1) gives (4, 0, 1).
    """
    return tuple(0 if extent == 1 else stride for extent, stride in zip(shape, strides, strict=True))


def constant(value: bool | int | float, dtype: torch.dtype, shape: Sequence[Index] = ()) -> Node:
    return Constant(tuple(shape), _supported(dtype), (), represent(value, dtype))


def iota(shape: Sequence[Index], value: Callable[[Shape], Index]) -> Node:
    """The int64 tensor that holds `value(index)` at each index."""
    position = value(_own_index(shape))
    if isinstance(position, int):
        return constant(position, torch.int64, shape)
    return Iota(tuple(shape), torch.int64, (), position)


def apply(name: str, *operands: Node) -> Node:
    """The op of this name in `ops.OPS`, on operands of one shape and one dtype."""
    op, first = OPS[name], operands[0]
    require(len(operands) == op.arity, f"{name} takes {op.arity} operands, not {len(operands)}")
    _require_alike(name, operands)
    _require_kind(name, first.dtype, op.accepts)
    return Elementwise(first.shape, op.result or first.dtype, operands, op)


def cast(x: Node, dtype: torch.dtype) -> Node:
    """`x` converted to `dtype`. A cast of a constant, or of a value that was only widened, is folded."""
    if x.dtype == dtype:
        return x
    if isinstance(x, Constant) and (dtype.is_floating_point or not x.dtype.is_floating_point):
        return constant(x.value, dtype, x.shape)
    source = x.operands[0] if isinstance(x, Cast) and not x.bitwise else None
    if source is not None and x.dtype == compute_dtype(source.dtype):
        return cast(source, dtype)  # widening lost nothing
    return Cast(x.shape, _supported(dtype), (x,), False)


def bitcast(x: Node, dtype: torch.dtype) -> Node:
    same_size = x.dtype.itemsize == dtype.itemsize and torch.bool not in (x.dtype, dtype)
    require(same_size, f"cannot view the bits of {dtype_name(x.dtype)} as {dtype_name(dtype)}")
    return x if x.dtype == dtype else Cast(x.shape, _supported(dtype), (x,), True)


def where(condition: Node, a: Node, b: Node) -> Node:
    require(condition.dtype == torch.bool, f"where takes a bool condition, not {dtype_name(condition.dtype)}")
    require(condition.shape == a.shape, f"where got shapes {list(condition.shape)} and {list(a.shape)}")
    _require_alike("where", (a, b))
    if isinstance(condition, Constant):
        return a if condition.value else b
    return Where(a.shape, a.dtype, (condition, a, b))


def reindex(x: Node, shape: Sequence[Index], index_map: IndexMap) -> Node:
    """The tensor that holds `x[index_map(index)]` at each index. The map must stay inside `x`.

    A [2, 3] tensor is transposed by `reindex(x, [3, 2], lambda i: (i[1], i[0]))`. The map of a view is composed with
    this one, so doing that twice gives `x` itself.
    """
    shape = tuple(shape)
    index = tuple(index_map(_own_index(shape)))
    require(len(index) == len(x.shape), f"an index of rank {len(index)} into a tensor of rank {len(x.shape)}")
    if isinstance(x, Constant) or 0 in shape:
        return constant(x.value if isinstance(x, Constant) else 0, x.dtype, shape)
    index = tuple(0 if extent == 1 else i for i, extent in zip(index, x.shape, strict=True))
    at = dict(zip(axes_of(x.shape), index, strict=True))
    composes = repetition(x) <= MAX_REPETITION
    if isinstance(x, Iota) and composes:
        return iota(shape, lambda _: ix.substitute(x.value, at))
    source: Node = x
    if isinstance(x, Reindex) and composes:
        source, index = x.operands[0], tuple(ix.substitute(i, at) for i in x.index)
    if shape == source.shape and index == _own_index(shape):
        return source
    return Reindex(shape, x.dtype, (source,), index)


def repetition(x: Node) -> float:
    """How many times a node's formulas name each axis that they use, on average: 2 for (d0 // 4, d0 % 4).

    Composing two maps multiplies their repetitions, so this bounds how long an index can grow.
    """
    formulas = x.index if isinstance(x, Reindex) else (x.value,) if isinstance(x, Iota) else ()
    axes = {symbol for formula in formulas for symbol in ix.symbols(formula) if not ix.is_size(symbol.expr)}
    return sum(map(ix.mentions, formulas)) / len(axes) if axes else 1


def concat(pieces: Sequence[Node], axis: int) -> Node:
    """The pieces end to end along `axis`, without the empty ones."""
    first = pieces[0]
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for piece in pieces:
        fits = len(piece.shape) > axis >= 0 and (piece.shape[:axis], piece.shape[axis + 1 :]) == (before, after)
        require(fits, f"cat along axis {axis} got shapes {list(first.shape)} and {list(piece.shape)}")
        require(piece.dtype == first.dtype, f"cat got {dtype_name(first.dtype)} and {dtype_name(piece.dtype)}")
    filled = tuple(piece for piece in pieces if piece.shape[axis] != 0) or (first,)
    if len(filled) == 1:
        return filled[0]
    return Concat((*before, ix.total(piece.shape[axis] for piece in filled), *after), first.dtype, filled, axis)


def gather(x: Node, coordinates: Sequence[Node]) -> Node:
    """`x[coordinates]`, with one integer tensor for each axis of `x`. An `iota` walks an axis at no cost."""
    _require_coordinates("gather", x, coordinates, coordinates[0].shape)
    return Gather(coordinates[0].shape, x.dtype, (x, *coordinates))


def scatter(base: Node, updates: Node, coordinates: Sequence[Node], reducer: Reducer | None = None) -> Node:
    """A copy of `base` with `updates` put at `coordinates`, or with a reducer, combined with what is there."""
    _require_coordinates("scatter", base, coordinates, updates.shape)
    require(base.dtype == updates.dtype, f"scatter got {dtype_name(base.dtype)} and {dtype_name(updates.dtype)}")
    require(reducer is None or reducer.combine is not None, f"scatter cannot combine by {reducer}")
    return base if 0 in updates.shape else Scatter(base.shape, base.dtype, (base, updates, *coordinates), reducer)


def reduce(reducer: Reducer, x: Node, axes: Sequence[int], member: str = "value") -> Node:
    _require_reduction(reducer, x, axes, member)
    shape = tuple(extent for axis, extent in enumerate(x.shape) if axis not in axes)
    return Reduce(shape, reducer.member_dtype(member, x.dtype), (x,), reducer, tuple(sorted(axes)), member)


def scan(reducer: Reducer, x: Node, axis: int, member: str = "value") -> Node:
    _require_reduction(reducer, x, [axis], member)
    require(reducer.combine is not None, f"scan cannot combine by {reducer}")
    return Scan(x.shape, x.dtype, (x,), reducer, axis, member)


def sort(x: Node, axis: int, count: int, descending: bool, member: str = "value") -> Node:
    """The first `count` elements of each row in order. A symbolic length must be at least `count`."""
    by = order(count, descending)
    _require_reduction(by, x, [axis], member)
    length = x.shape[axis]
    require(count >= 1 and not ix.at_most(length, count - 1), f"cannot take the first {count} of {length} elements")
    fits = count <= MAX_SELECTED or ix.at_most(length, MAX_SORTED)
    require(fits, f"a sort keeps at most {MAX_SELECTED} elements of a row that may be longer than {MAX_SORTED}")
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    return Sort(shape, by.member_dtype(member, x.dtype), (x,), by, axis, member)


def _own_index(shape: Sequence[Index]) -> Shape:
    """The index map that changes nothing: (d0, 0, d2) for the shape [3, 1, 4]."""
    return tuple(0 if axis.stop == 1 else axis.expr for axis in axes_of(tuple(shape)))


def represent(value: bool | int | float, dtype: torch.dtype) -> bool | int | float:
    """The nearest value of a float type, or the wrapped value of an integer type."""
    if dtype == torch.bool:
        return bool(value)
    if dtype.is_floating_point:
        with untraced():
            wide = torch.int64 if isinstance(value, int) and abs(value) < 2**63 else torch.float64
            return torch.tensor(value, dtype=wide, device="cpu").to(dtype).item()
    require(math.isfinite(value), f"{value} is not a value of {dtype_name(dtype)}")
    least = torch.iinfo(dtype).min
    return (int(value) - least) % 256**dtype.itemsize + least


def _supported(dtype: torch.dtype) -> torch.dtype:
    require(dtype in C_NAMES, f"{dtype_name(dtype)} is not a supported dtype")
    return dtype


def _require_kind(name: str, dtype: torch.dtype, accepts: Kind) -> None:
    require(Kind.of(dtype) in accepts and not is_narrow_float(dtype), f"{name} does not take {dtype_name(dtype)}")


def _require_alike(name: str, operands: Sequence[Node]) -> None:
    first = operands[0]
    for other in operands:
        if other.dtype != first.dtype:
            raise IllFormed(f"{name} got {dtype_name(first.dtype)} and {dtype_name(other.dtype)}")
        if other.shape != first.shape:
            raise IllFormed(f"{name} got shapes {list(first.shape)} and {list(other.shape)}")


def _require_reduction(reducer: Reducer, x: Node, axes: Sequence[int], member: str) -> None:
    _require_kind(reducer.name, x.dtype, reducer.accepts)
    valid = len(set(axes)) == len(axes) and all(0 <= axis < len(x.shape) for axis in axes)
    require(valid, f"{reducer} over axes {list(axes)} of shape {list(x.shape)}")
    require(member in reducer.results, f"{reducer} has no result named {member}")


def _require_coordinates(name: str, x: Node, coordinates: Sequence[Node], shape: Shape) -> None:
    require(len(coordinates) == len(x.shape), f"{name} got {len(coordinates)} coordinates for rank {len(x.shape)}")
    for coordinate in coordinates:
        require(Kind.of(coordinate.dtype) == Kind.INT, f"{name} got an index of {dtype_name(coordinate.dtype)}")
        require(coordinate.shape == shape, f"{name} got shapes {list(shape)} and {list(coordinate.shape)}")
