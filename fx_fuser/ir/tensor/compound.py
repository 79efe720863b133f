"""Type promotion, statistics, softmax and scans: what every front end needs, spelled the way the schedulers expect."""

from collections.abc import Sequence
from enum import IntEnum
from functools import reduce

import torch

from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Index
from fx_fuser.ir.ops import Kind
from fx_fuser.ir.reducers import MAX, SUM, WELFORD, Reducer
from fx_fuser.ir.tensor import build
from fx_fuser.ir.tensor.value import Term, Value, apply, lift, positions, where

_SCAN_CHUNK = 2048
_LONG_SCAN = 1 << 15
_SCAN_SHAPE = 1024  # how many times longer than they are many the rows must be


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
    """The variance and the mean, from one Welford reduction, so that a large mean cancels nothing."""
    n = count(x, axes)
    freedom = max(n - correction, 0) if isinstance(n, int) else apply("maximum", lift(n, x.dtype) - correction, 0)
    average = x.reduce(WELFORD, axes, "mean") if n != 0 else mean(x, axes)
    return x.reduce(WELFORD, axes, "m2") * inverse(freedom, x.dtype), average


def exp(x: Value, exact: bool) -> Value:
    """The exponential inside a compound op: the GPU's fast one, unless `exact` or in float64."""
    return apply("exp" if exact or x.dtype == torch.float64 else "fast_exp", x)


def divide(x: Value, norm: Value, exact: bool) -> Value:
    """`x / norm` inside a compound op. Unless `exact` or in float64, a row shares one reciprocal."""
    return x / norm if exact or x.dtype == torch.float64 else x * apply("reciprocal", norm)


def softmax(x: Value, axis: int, exact: bool) -> Value:
    weights = exp(x - x.reduce(MAX, [axis]), exact)
    return divide(weights, weights.reduce(SUM, [axis]), exact)


def log_softmax(x: Value, axis: int, exact: bool) -> Value:
    shifted = x - x.reduce(MAX, [axis])
    return shifted - apply("log", exp(shifted, exact).reduce(SUM, [axis]))


def scan(reducer: Reducer, x: Value, axis: int) -> Value:
    """The reducer's result for every prefix along `axis`.

    A kernel scans a row in one block, so a few long rows would leave most SMs idle. They are cut into chunks: a row of
    65,536 is scanned as 32 rows of 2,048, and each then takes in the total of those before it.
    """
    length, rows = x.shape[axis], ix.product(x.shape[:axis] + x.shape[axis + 1 :])
    if not (isinstance(length, int) and isinstance(rows, int)) or length < max(_LONG_SCAN, _SCAN_SHAPE * rows):
        return Value(build.scan(reducer, x.node, axis))
    count = ix.ceil_div(length, _SCAN_CHUNK)
    padded = x.pad(axis, 0, count * _SCAN_CHUNK - length)
    chunks = padded.reshape((*x.shape[:axis], count, _SCAN_CHUNK, *x.shape[axis + 1 :]))
    within = Value(build.scan(reducer, chunks.node, axis + 1))
    totals = scan(reducer, within.select(axis + 1, _SCAN_CHUNK - 1), axis)
    before = totals.reindex(within.shape, lambda i: (*i[:axis], ix.maximum(i[axis] - 1, 0), *i[axis + 2 :]))
    whole = where(positions(within.shape, axis) > 0, apply(str(reducer.combine), before, within), within)
    return whole.reshape(padded.shape).narrow(axis, 0, length)
