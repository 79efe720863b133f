"""Finding where values belong, and counting them: binary searches, histograms and membership."""

import math

import torch

from fx_fuser.ir import index as ix
from fx_fuser.ir.dtypes import compute_dtype
from fx_fuser.ir.index import Index
from fx_fuser.ir.reducers import MAX, MIN, SUM
from fx_fuser.ir.tensor import compound
from fx_fuser.ir.tensor.build import require
from fx_fuser.ir.tensor.value import Value, apply, concat, gather, iota, lift, positions, scatter, where
from fx_fuser.passes.convert.operands import Scalar, common_dtype, constant, rounded, static
from fx_fuser.passes.convert.registry import Call, aten, rule
from fx_fuser.passes.convert.rules.indexing import checked

_MOST_HALVINGS = 38  # for a symbolic length. No GPU holds 2^38 elements.
_FEW_BINS = 16  # comparing an element with each costs less than one atomic add
_FEW_COMPARISONS = 1 << 22  # which take about as long as the launch that they save
_FEW_CANDIDATES = 256  # past this, eager's sort beats comparing each element with all of them
# Neighbouring elements add into different copies of a histogram, since atomics on one address take turns.
_MOST_COPIES, _MOST_COUNTERS = 256, 1 << 16


def _bisect(sequence: Value, x: Value, right: bool) -> Value:
    """How many elements of each sorted row come before `x`, and with `right`, how many are not after it.

    In [1, 3, 3, 5], 3 gives 1, or 3 with `right`. It takes eager's steps, so NaNs land where they do in eager.
    """
    length = sequence.shape[-1]
    rows = [positions(x.shape, axis) for axis in range(sequence.rank - 1)]
    dtype = torch.int32 if ix.at_most(length, 2**30) else torch.int64
    low, high = lift(0, dtype).expand(x.shape), lift(length, dtype).expand(x.shape)
    for _ in range(length.bit_length() if isinstance(length, int) else _MOST_HALVINGS):
        middle = apply("bitwise_right_shift", low + high, 1)
        probe = gather(sequence, [*rows, apply("minimum", middle, length - 1)])
        goes_left = (probe > x if right else probe >= x) | (middle >= high)
        low, high = where(goes_left, low, middle + 1), where(goes_left, middle, high)
    return low.to(torch.int64)


def _asserting(x: Value, condition: Value) -> Value:
    """The integer `x`, with a device-side assert of the condition."""
    return x + checked((~condition).to(torch.int64), 1).to(x.dtype)


@rule(aten.searchsorted)
def _searchsorted(
    call: Call, sequence: Value, x: Scalar, narrow: bool, right: bool, side: str | None, sorter: Value | None
) -> Value:
    require(side in (None, "right") or (side == "left" and not right), "eager refuses its side")
    if sorter is not None:
        sequence = gather(sequence, [*(positions(sorter.shape, axis) for axis in range(sorter.rank - 1)), sorter])
    dtype = common_dtype(sequence, x)
    return _bisect(rounded(sequence, dtype), rounded(x, dtype), right or side == "right")


@rule(aten.bucketize)
def _bucketize(call: Call, x: Scalar, boundaries: Value, narrow: bool, right: bool) -> Value:
    return _searchsorted(call, boundaries, x, narrow, right, None, None)


def _runs(lengths: Value, count: Index) -> tuple[Value, Value]:
    """For `count` places filled by runs of these lengths, each place's run, and the end of each run.

    The lengths [2, 0, 1] give the runs [0, 0, 2] and the ends [2, 2, 3].
    """
    ends = compound.scan(SUM, lengths.to(torch.int64), 0)
    return _bisect(ends, positions([count], 0), right=True), ends


@rule(aten.repeat_interleave.Tensor)
def _repeat_interleave(call: Call, repeats: Value, size: Index | None) -> Value:
    """Eager asserts that no count is negative, and that they add up to the size."""
    require(size is not None and 0 not in repeats.shape, "the size of its result is known only once it has run")
    runs, ends = _runs(repeats, call.shape[0])
    return _asserting(runs, ends.select(0, repeats.shape[0] - 1).eq(call.shape[0]) & (repeats.reduce(MIN, [0]) >= 0))


def _triangle_indices(call: Call, first: Value, stop: Value) -> Value:
    """The rows and the columns of the elements that lie from `first` to `stop` in each row."""
    rows, ends = _runs(stop - first, call.shape[1])
    columns = positions(rows.shape, 0) - gather(ends - stop, [rows])
    return concat([rows.place(2, [1]), columns.place(2, [1])], 0)


def _diagonal_column(rows: Index, columns: Index, offset: Index) -> Value:
    return iota([rows], lambda index: ix.minimum(ix.maximum(index[0] + offset, 0), columns))


@rule(aten.tril_indices)
def _tril_indices(call: Call, rows: Index, columns: Index, offset: Index) -> Value:
    return _triangle_indices(call, lift(0, torch.int64), _diagonal_column(rows, columns, offset + 1))


@rule(aten.triu_indices)
def _triu_indices(call: Call, rows: Index, columns: Index, offset: Index) -> Value:
    return _triangle_indices(call, _diagonal_column(rows, columns, offset), lift(columns, torch.int64))


@rule(aten.isin)
def _isin(call: Call, x: Scalar, candidates: Scalar, are_unique: bool, invert: bool) -> Value:
    dtype = common_dtype(x, candidates)
    x, candidates = rounded(x, dtype), rounded(candidates, dtype)
    count = ix.product(candidates.shape)
    is_small = ix.at_most(count, _FEW_CANDIDATES) or ix.at_most(count * ix.product(x.shape), _FEW_COMPARISONS)
    require(is_small, "it may have so many candidates that sorting them is faster")
    found = x.place(x.rank + 1, range(x.rank)).eq(candidates.reshape([count])).reduce(MAX, [x.rank])
    return ~found if invert else found


def _histogram(bins: Value, weights: Value, count: Index) -> Value:
    """The sum of the weights in each of `count` bins, for a vector of bins. One outside `range(count)` is left out."""
    (length,) = bins.shape
    if ix.at_most(count, _FEW_BINS) or ix.at_most(count * length, _FEW_COMPARISONS):
        return where(positions([count, 1], 0).eq(bins), weights, 0).reduce(SUM, [1]).reshape([count])
    copies = max(1, min(_MOST_COPIES, _MOST_COUNTERS // count)) if isinstance(count, int) else 1
    place = where((bins >= 0) & (bins < count), bins, count)
    copy = iota([length], lambda index: index[0] % copies)
    sums = scatter(lift(0, weights.dtype).expand([copies, count + 1]), weights, [copy, place], SUM)
    return sums.narrow(1, 0, count).reduce(SUM, [0]).reshape([count])


def _one(x: Value) -> Value:
    """A count of one, in a type that holds the number of elements of `x`."""
    return lift(1, torch.int32 if ix.at_most(ix.product(x.shape), 2**31 - 1) else torch.int64)


@rule(aten.histc)
def _histc(call: Call, x: Value, count: Index, least: Scalar, greatest: Scalar) -> Value | int:
    """Equal bounds stand for the range of the data, which eager requires to be finite."""
    bounds = constant(least, "min"), constant(greatest, "max")
    is_valid = static(count, "number of bins") > 0 and all(map(math.isfinite, bounds)) and bounds[0] <= bounds[1]
    require(is_valid and x.dtype != torch.bool, "eager refuses its arguments")
    if 0 in x.shape:
        return 0
    dtype = compute_dtype(x.dtype) if x.dtype.is_floating_point else torch.int64
    x, one = x.reshape([ix.product(x.shape)]).to(dtype), _one(x)
    low, high = (lift(bound, dtype) for bound in bounds)
    if low.node is high.node:
        low, high = x.reduce(MIN, [0]), x.reduce(MAX, [0])
        one = _asserting(one, (low - low).eq(high - high))
        margin = low.eq(high).to(dtype)
        low, high = low - margin, high + margin
    scaled = apply("div" if dtype.is_floating_point else "trunc_divide", (x - low) * count, high - low)
    return _histogram(
        where((x >= low) & (x <= high), apply("minimum", scaled.to(torch.int64), count - 1), -1), one, count
    )


@rule(aten.bincount)
def _bincount(call: Call, x: Value, weights: Value | None, least: Index) -> Value:
    """For a result that the program has said to be `minlength` long, with `torch._check`."""
    require(call.shape == (least,), "the size of its result is known only once it has run")
    require(not x.dtype.is_floating_point and x.dtype != torch.bool and x.rank == 1, "eager refuses its arguments")
    require(weights is None, "its weights were not decomposed")
    return _histogram(checked(x, least), _one(x), least)
