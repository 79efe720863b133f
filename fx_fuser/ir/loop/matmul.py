"""What the axes and the loads of a part mean, if its reductions are matmuls."""

from dataclasses import dataclass
from functools import lru_cache

from fx_fuser.ir.index import Symbol
from fx_fuser.ir.loop.part import Part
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


def _axes(scalars: list[Scalar]) -> frozenset[Symbol]:
    return frozenset[Symbol]().union(*(scalar.axes for scalar in scalars))


def _loads(scalars: list[Scalar]) -> tuple[Load, ...]:
    return tuple(scalar for scalar in reachable(scalars) if isinstance(scalar, Load))
