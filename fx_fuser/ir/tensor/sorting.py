"""Sorts and top-k as front ends spell them. Ties keep their order, and NaN is greater than every number."""

import math

import torch

from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Index
from fx_fuser.ir.reducers import ARGMAX, MAX_SELECTED, MAX_SORTED, SUM
from fx_fuser.ir.tensor import build
from fx_fuser.ir.tensor.value import Number, Value, gather, lift, positions, scatter, where

_LONGEST_RANKED = 1 << 15
_MAX_RANKED = 1 << 18  # elements of all rows together; at twice this, a radix sort is as fast as `_by_ranking`
_FEW_RANKED = 1 << 16  # so few leave SMs idle, which more and shorter chunks put to work


def is_fused(x: Value, axis: int, count: Index) -> bool:
    """Whether kernels can find the first `count` of each row, and about as fast as the library's radix sort would."""
    length = x.shape[axis]
    if isinstance(count, int) and count <= MAX_SELECTED:
        return True
    if not isinstance(length, int):
        return False
    return length <= MAX_SORTED or (length <= _LONGEST_RANKED and ix.at_most(ix.product(x.shape), _MAX_RANKED))


def first_in_order(x: Value, axis: int, count: Index, descending: bool) -> tuple[Value, Value]:
    """The first `count` elements of each row in sorted order, and their positions."""
    build.require(
        is_fused(x, axis, count), f"rows of {x.shape[axis]} elements may be too long, or too many, for a fused sort"
    )
    wide, length = x.widen(), x.shape[axis]
    if count == 1 and descending:
        values, places = wide.reduce(ARGMAX, [axis]), wide.reduce(ARGMAX, [axis], "position")
    elif isinstance(count, int) and (count <= MAX_SELECTED or ix.at_most(length, MAX_SORTED)):
        values, places = _sort(wide, axis, count, descending)
    else:
        values, places = (whole.narrow(axis, 0, count) for whole in _sort_whole(wide, axis, descending))
    return values.to(x.dtype), places


def ordinals(x: Value) -> Value:
    """Integers that compare as the elements are sorted. The float32s -0.0 and 0.0 both give 0, and NaN 2**31 - 1."""
    if not x.dtype.is_floating_point:
        return x
    dtype = torch.int64 if x.dtype == torch.float64 else torch.int32
    bits, greatest = Value(build.bitcast(x.node, dtype)), torch.iinfo(dtype).max
    return where(x.ne(x), greatest, where(bits < 0, -(bits & greatest), bits))


def in_pieces(x: Value, number: Index, width: int, descending: bool) -> Value:
    """The last axis as `number` pieces of `width`, filled up with elements that sort last."""
    filled = x.pad(x.rank - 1, 0, number * width - x.shape[-1], _last(x.dtype, descending))
    return filled.reindex((*x.shape[:-1], number, width), lambda i: (*i[:-2], i[-2] * width + i[-1]))


def _last(dtype: torch.dtype, descending: bool) -> Number:
    if dtype.is_floating_point:
        return -math.inf if descending else math.nan
    if dtype == torch.bool:
        return not descending
    return torch.iinfo(dtype).min if descending else torch.iinfo(dtype).max


def _sort(x: Value, axis: int, count: int, descending: bool) -> tuple[Value, Value]:
    values, places = (Value(build.sort(x.node, axis, count, descending, member)) for member in ("value", "position"))
    return values, places


def _sort_whole(x: Value, axis: int, descending: bool) -> tuple[Value, Value]:
    length = x.shape[axis]
    assert isinstance(length, int)
    if length <= MAX_SORTED:
        return _sort(x, axis, length, descending)
    others = [other for other in range(x.rank) if other != axis]
    keys = ordinals(x).permute([*others, axis])
    places = _by_ranking(~keys if descending else keys, length).place(x.rank, [*others, axis])
    coordinates = [places if other == axis else positions(x.shape, other) for other in range(x.rank)]
    return gather(x, coordinates), places


def _by_ranking(keys: Value, length: int) -> Value:
    """The positions that sort rows of integers which are too long for a block, so that many SMs share each row.

    Blocks sort chunks. An element's rank is then the sum, over the chunks, of how many of their elements come before
    it. With chunks [1, 4, 7] and [2, 4, 9], the second 4 has 2 before it in the first and 1 in its own, so rank 3.
    """
    *rows, _ = keys.shape
    most_chunks = 32 if ix.at_most(ix.product(keys.shape), _FEW_RANKED) else 16
    width = 1 << ((length - 1) // most_chunks).bit_length()
    number, chunk_axis = ix.ceil_div(length, width), len(rows)
    chunks, places = _sort(in_pieces(keys, number, width, False), chunk_axis + 1, width, False)

    shape = (*chunks.shape, number)  # an element, and the chunk that is searched for it
    *row, own, place, other = (positions(shape, axis) for axis in range(len(shape)))
    key = chunks.place(len(shape), range(chunks.rank))
    before = lift(0, torch.int32).expand(shape)
    for step in (*(width >> shift for shift in range(1, width.bit_length())), 1):
        found = gather(chunks, [*row, other, before + (step - 1)])
        before = where((found < key) | (found.eq(key) & (other < own)), before + step, before)
    counts = where(other.eq(own), place.to(torch.int32), before)
    ranks = Value(build.reduce(SUM, counts.node, [chunks.rank]))

    origins = places + positions(chunks.shape, chunk_axis) * width
    blank = lift(0, torch.int64).expand((*rows, number * width))
    targets = [*(positions(chunks.shape, axis) for axis in range(len(rows))), ranks]
    return scatter(blank, origins, targets).narrow(chunk_axis, 0, length)
