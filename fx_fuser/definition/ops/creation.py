"""Tensors made from nothing but scalars."""

from __future__ import annotations

import math

import torch

from fx_fuser.definition.ops.operands import Tensor, checked_shape, number
from fx_fuser.definition.ops.registry import operation
from fx_fuser.definition.trace import Host, Trace
from fx_fuser.ir.dtypes import compute_dtype, dtype_name
from fx_fuser.ir.index import Index, Shape
from fx_fuser.ir.layout import flatten
from fx_fuser.ir.tensor.build import require
from fx_fuser.ir.tensor.value import Value, apply, fma, iota, positions, where
from fx_fuser.runtime.random import reserve_random

_WORDS = 4  # in one block of a Philox stream, which is what one step of the offset is worth


@operation("ops.full")
def _full(trace: Trace, shape: Shape, fill_value: Host, dtype: torch.dtype) -> Value:
    return Value(fill_value.to(dtype).expand(checked_shape(trace, shape)).node)


@operation("ops.iota")
def _iota(
    trace: Trace, length: Index, start: Host | None = None, step: Host | None = None, dtype: torch.dtype = torch.int64
) -> Value:
    wide = compute_dtype(dtype) if dtype.is_floating_point else torch.int64
    x = positions(checked_shape(trace, [length]), 0).to(wide)
    x = x if step is None else x * step.to(wide)
    return (x if start is None else x + start.to(wide)).to(dtype)


def _draw(
    trace: Trace, shape: Shape, dtype: torch.dtype, seed: Value | None, offset: Value | None
) -> tuple[Value, Value, Value]:
    """Two fractions in (0, 1] that each element shares with one neighbour, and whether it is the first of the two.

    As in nvFuser, every four floats or two doubles have a stream of their own, and read its block at `offset`.
    """
    require(dtype.is_floating_point, f"it makes floats, not {dtype_name(dtype)}")
    require((seed is None) == (offset is None), "rng_seed and rng_offset must be given together")
    if seed is None or offset is None:
        results = [(None, torch.int64), (None, torch.int64), ((), torch.int64)]
        seed, counter, shift = trace.call(reserve_random, (_WORDS, 0), results)
        offset = counter + shift
    sharing = 2 if dtype == torch.float64 else 4
    stream = iota(checked_shape(trace, shape), lambda index: flatten(index, shape) // sharing)
    place = iota(shape, lambda index: flatten(index, shape) % sharing)
    halves = [apply(f"philox_{half}", seed.to(torch.int64), stream, offset.to(torch.int64)) for half in ("low", "high")]
    if dtype == torch.float64:
        first, second = (_fraction(half, 11, 53, dtype) for half in halves)
    else:
        pair = where(place < 2, *halves)
        first, second = (_fraction(pair, start, 32, torch.float32) for start in (0, 32))
    return first, second, (place & 1).eq(0)


def _fraction(bits: Value, start: int, count: int, dtype: torch.dtype) -> Value:
    taken = apply("bitwise_right_shift", bits, start) & (2**count - 1)
    return fma(taken.to(dtype), 2.0**-count, 2.0 ** -(count + 1))


@operation("ops.uniform")
def _uniform(
    trace: Trace,
    minval: Host,
    maxval: Host,
    shape: Shape,
    *,
    rng_seed: Host | None = None,
    rng_offset: Host | None = None,
    dtype: torch.dtype = torch.float32,
) -> Value:
    first, second, is_first = _draw(trace, shape, dtype, rng_seed, rng_offset)
    fraction, wide = where(is_first, first, second), first.dtype
    low, high = (bound.to(dtype).to(wide) for bound in (minval, maxval))
    rounded = fma(fraction, high - low, low).to(dtype).to(wide)
    return where(rounded.eq(high), low, rounded).to(dtype)  # the range leaves out its upper end


@operation("ops.normal")
def _normal(
    trace: Trace,
    mean: Host,
    std: Host,
    shape: Shape,
    *,
    rng_seed: Host | None = None,
    rng_offset: Host | None = None,
    dtype: torch.dtype = torch.float32,
) -> Value:
    """Box and Muller's transform makes two neighbours from two fractions."""
    first, second, is_first = _draw(trace, shape, dtype, rng_seed, rng_offset)
    radius, angle = apply("sqrt", -2.0 * apply("log", first)), second * (2 * math.pi)
    standard = radius * where(is_first, apply("fast_sin", angle), apply("fast_cos", angle))
    return fma(standard, std.to(first.dtype), mean.to(first.dtype)).to(dtype)


@operation("ops.rand_like")
def _rand_like(trace: Trace, arg: Tensor, *, rng_seed: Host | None = None, rng_offset: Host | None = None) -> Value:
    return _uniform(trace, number(0), number(1), arg.shape, rng_seed=rng_seed, rng_offset=rng_offset, dtype=arg.dtype)


@operation("ops.randn_like")
def _randn_like(trace: Trace, arg: Tensor, *, rng_seed: Host | None = None, rng_offset: Host | None = None) -> Value:
    return _normal(trace, number(0), number(1), arg.shape, rng_seed=rng_seed, rng_offset=rng_offset, dtype=arg.dtype)
