"""What the axes and the loads of a part mean, if its reductions are matmuls or it is a call to the library."""

from dataclasses import dataclass
from functools import lru_cache

import torch

from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Index, Symbol
from fx_fuser.ir.layout import flatten
from fx_fuser.ir.loop.nest import Refusal
from fx_fuser.ir.loop.part import Part, extent
from fx_fuser.ir.loop.product import Matrices, Product
from fx_fuser.ir.loop.scalars import Accumulate, Load, Scalar, reachable
from fx_fuser.ir.reducers import DOT


@dataclass(frozen=True, slots=True)
class Roles:
    """The axes of `out[batch, m, n] = sum over k of rows[batch, m, k] * weight[batch, n, k]`.

    Each role is a set, because an index can split an axis: weights in groups of 64 have a k of [K / 64, 64].
    """

    batch: frozenset[Symbol]
    m: frozenset[Symbol]
    n: frozenset[Symbol]
    k: frozenset[Symbol]
    row_loads: tuple[Load, ...]
    weight_loads: tuple[Load, ...]  # all that the weights are made from: codes, scales, tables and indices


def is_product(state: Accumulate) -> bool:
    """Whether a state multiplies. One that only adds up partial results does not."""
    return state.reducer is DOT and not state.merges


def has_matmul(part: Part) -> bool:
    return any(map(is_product, part.reductions))


@lru_cache(maxsize=256)
def roles_of(part: Part) -> Roles | None:
    """The roles, or None unless every reduction of the part is a matmul over the same axes, and none needs another."""
    if len(part.reduced) != 1 or not all(is_product(state) and state.depth == 1 for state in part.reductions):
        return None
    rows, weights = ([term[side] for state in part.reductions for term in state.terms] for side in (0, 1))
    (k,) = part.reduced
    kept = frozenset(part.axes) - k
    in_rows, in_weights = _axes(rows) & kept, _axes(weights) & kept
    return Roles(in_rows & in_weights, kept - in_weights, in_weights - in_rows, k, _loads(rows), _loads(weights))


def product_of(call: Part) -> Product | Refusal:
    """A call to the library as a product that our tiles could multiply, or why they could not."""
    (store,), scalar, (*batch, m, n, k) = call.stores, call.library, call.axes
    assert scalar is not None
    if store.dtype not in (torch.bfloat16, torch.float16):
        return Refusal("large matmuls are generated only in bfloat16 and float16")
    loads = [load for load in scalar.operands if isinstance(load, Load)]
    left, right = _matrices(loads[0], batch, m, k), _matrices(loads[1], batch, n, k)
    kept, origin = (*batch, m, n), dict.fromkeys(call.axes, 0)
    is_dense = store.index == flatten(
        [axis.expr if axis.stop != 1 else 0 for axis in kept], [extent([x]) for x in kept]
    )
    if not (left and right and is_dense):
        return Refusal("one of its matrices has no axis along memory")
    biases = [(load.buffer, ix.substitute(load.index, origin)) for load in loads[2:]]
    if biases and (loads[2].index != biases[0][1] + n.expr or (scalar.alpha, scalar.beta) != (1, 1)):
        return Refusal("the library scales it, or adds a whole matrix to it, at no cost")
    return Product(
        store.buffer, left, right, next(iter(biases), None), extent(batch), *(extent([x]) for x in (m, n, k))
    )


def _matrices(load: Load, batch: list[Symbol], across: Symbol, k: Symbol) -> Matrices | None:
    def stride(axis: Symbol) -> Index:
        return ix.stride_of(load.index, axis) or 0

    lines, elements = (across, k) if stride(k) == 1 else (k, across)
    if stride(elements) != 1 or not ix.at_most(extent([elements]), stride(lines)):
        return None
    varying = [axis for axis in batch if stride(axis) != 0]
    offset, sizes = ix.substitute(load.index, dict.fromkeys((*batch, across, k), 0)), (varying, [lines], [elements])
    return Matrices(load.buffer, offset, *map(extent, sizes), stride((*varying, lines)[0]), stride(lines), lines is k)  # type: ignore[arg-type,call-arg]


def _axes(scalars: list[Scalar]) -> frozenset[Symbol]:
    return frozenset[Symbol]().union(*(scalar.axes for scalar in scalars))


def _loads(scalars: list[Scalar]) -> tuple[Load, ...]:
    return tuple(scalar for scalar in reachable(scalars) if isinstance(scalar, Load))
