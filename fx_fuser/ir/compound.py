"""Type promotion, statistics and softmax: what every front end needs, spelled the way the schedulers expect."""

from collections.abc import Sequence
from enum import IntEnum
from functools import reduce

import torch

from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Index
from fx_fuser.ir.ops import Kind
from fx_fuser.ir.reducers import MAX, SUM, WELFORD
from fx_fuser.ir.value import Term, Value, apply, lift


class Standing(IntEnum):
    """How much say an operand has in promotion. A lower one counts only if it is of a higher kind."""

    NUMBER = 0
    ZERO_DIM = 1
    TENSOR = 2


def promote(operands: Sequence[tuple[torch.dtype, Standing]]) -> torch.dtype:
    """PyTorch's common dtype. Give a Python float as the default dtype."""
    standings = sorted({standing for _, standing in operands}, reverse=True)
    tiers = [reduce(torch.promote_types, [dtype for dtype, s in operands if s == tier]) for tier in standings]
    return max(tiers, key=lambda dtype: Kind.of(dtype).value)


def count(x: Value, axes: Sequence[int]) -> Index:
    return ix.product(x.shape[axis] for axis in axes)


def inverse(n: Term, dtype: torch.dtype) -> Value:
    """`1 / n`, to multiply by, since a division costs as much as eight multiplications."""
    if isinstance(n, int | float) and n != 0:
        return lift(1 / n, dtype)
    return apply("reciprocal", lift(n, dtype))


def total(x: Value, axes: Sequence[int]) -> Value:
    return x.reduce(SUM, axes) if axes else x


def mean(x: Value, axes: Sequence[int]) -> Value:
    return total(x, axes) * inverse(count(x, axes), x.dtype)


def var_mean(x: Value, axes: Sequence[int], correction: int | float) -> tuple[Value, Value]:
    n = count(x, axes)
    freedom = max(n - correction, 0) if isinstance(n, int) else apply("maximum", lift(n, x.dtype) - correction, 0)
    average = x.reduce(WELFORD, axes, "mean") if n != 0 else mean(x, axes)
    return x.reduce(WELFORD, axes, "m2") * inverse(freedom, x.dtype), average


def exp(x: Value, exact: bool) -> Value:
    """The exponential inside a compound op."""
    return apply("exp" if exact or x.dtype == torch.float64 else "fast_exp", x)


def softmax(x: Value, axis: int, exact: bool) -> Value:
    weights = exp(x - x.reduce(MAX, [axis]), exact)
    norm = weights.reduce(SUM, [axis])
    return weights / norm if exact or x.dtype == torch.float64 else weights * apply("reciprocal", norm)


def log_softmax(x: Value, axis: int, exact: bool) -> Value:
    shifted = x - x.reduce(MAX, [axis])
    return shifted - apply("log", exp(shifted, exact).reduce(SUM, [axis]))
