"""Reductions and scans. Narrow floats accumulate in float32."""

import math
from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

import torch

from fx_fuser.ir import index as ix
from fx_fuser.ir.reducers import ARGMAX, ARGMIN, MAX, MIN, PROD, SUM, Reducer
from fx_fuser.ir.tensor import compound
from fx_fuser.ir.tensor.value import Value, apply, positions, where
from fx_fuser.passes.convert.operands import Scalar, at_least_1d, axis_of, constant, reduced_axes, rounded
from fx_fuser.passes.convert.registry import Call, aten, rule

Dims: TypeAlias = int | Sequence[int] | None


def fold(reducer: Reducer, call: Call, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    x = rounded(x, call.dtype)
    return x.reduce(reducer, reduced_axes(dims, x.rank)) if x.rank else x


def _test(reducer: Reducer, call: Call, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    """`any` or `all`. Unlike the other reductions, these reduce nothing when given an empty list."""
    truth = x.to(torch.bool)
    return truth if dims == [] or not x.rank else truth.reduce(reducer, reduced_axes(dims, x.rank))


def _best(reducer: Reducer, call: Call, x: Value, dim: int | None, keepdim: bool) -> tuple[Value, Value]:
    axes = reduced_axes(dim, x.rank)
    return x.widen().reduce(reducer, axes), x.widen().reduce(reducer, axes, "position")


def _position(reducer: Reducer, call: Call, x: Value, dim: int | None, keepdim: bool) -> Value:
    return _best(reducer, call, x, dim, keepdim)[1]


def _scan(reducer: Reducer, call: Call, x: Value, dim: int) -> Value:
    return compound.scan(reducer, at_least_1d(rounded(x, call.dtype)), axis_of(dim, x.rank))


def _running_best(reducer: Reducer, call: Call, x: Value, dim: int) -> tuple[Value, Value]:
    """Of equal elements the last one counts, and so does the last NaN."""
    x, axis = at_least_1d(x.widen()), axis_of(dim, x.rank)
    best = _scan(reducer, call, x, dim)
    records = where(x.eq(best) | x.ne(x), positions(x.shape, axis), 0)
    return best, compound.scan(MAX, records, axis)


rule(aten.sum)(partial(fold, SUM))
rule(aten.prod)(partial(fold, PROD))
rule(aten.amax, aten.max.default)(partial(fold, MAX))
rule(aten.amin, aten.min.default)(partial(fold, MIN))
rule(aten.any, aten._is_any_true)(partial(_test, MAX))
rule(aten.all, aten._is_all_true)(partial(_test, MIN))
rule(aten.max.dim)(partial(_best, ARGMAX))
rule(aten.min.dim)(partial(_best, ARGMIN))
rule(aten.argmax)(partial(_position, ARGMAX))
rule(aten.argmin)(partial(_position, ARGMIN))
rule(aten.cumsum)(partial(_scan, SUM))
rule(aten.cumprod)(partial(_scan, PROD))
rule(aten.cummax)(partial(_running_best, MAX))
rule(aten.cummin)(partial(_running_best, MIN))


@rule(aten.aminmax)
def _aminmax(call: Call, x: Value, dim: int | None, keepdim: bool) -> tuple[Value, Value]:
    return fold(MIN, call, x, dim), fold(MAX, call, x, dim)


@rule(aten.nansum)
def _nansum(call: Call, x: Value, dims: Dims, keepdim: bool) -> Value:
    x = x.widen()
    return fold(SUM, call, where(x.ne(x), 0, x), dims)


@rule(aten.count_nonzero)
def _count_nonzero(call: Call, x: Value, dims: Dims) -> Value:
    return fold(SUM, call, x.to(torch.bool), dims)


@rule(aten.trace)
def _trace(call: Call, x: Value) -> Value:
    return fold(SUM, call, x.reindex([ix.minimum(*x.shape)], lambda index: (index[0], index[0])))


@rule(aten.mean)
def _mean(call: Call, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return compound.mean(rounded(x, call.dtype), reduced_axes(dims, x.rank))


@rule(aten.var_mean)
def _var_mean(call: Call, x: Value, dims: Dims, correction: Scalar | None, keepdim: bool) -> tuple[Value, Value]:
    lost = 1 if correction is None else constant(correction, "correction")
    return compound.var_mean(x.widen(), reduced_axes(dims, x.rank), lost)


@rule(aten.std_mean)
def _std_mean(call: Call, x: Value, dims: Dims, correction: Scalar | None, keepdim: bool) -> tuple[Value, Value]:
    variance, mean = _var_mean(call, x, dims, correction, keepdim)
    return apply("sqrt", variance), mean


@rule(aten.var)
def _var(call: Call, x: Value, dims: Dims, correction: Scalar | None, keepdim: bool) -> Value:
    return _var_mean(call, x, dims, correction, keepdim)[0]


@rule(aten.std)
def _std(call: Call, x: Value, dims: Dims, correction: Scalar | None, keepdim: bool) -> Value:
    return _std_mean(call, x, dims, correction, keepdim)[0]


@rule(aten.logsumexp)
def _logsumexp(call: Call, x: Value, dims: Dims, keepdim: bool) -> Value:
    x, axes = rounded(x, call.dtype), reduced_axes(dims, x.rank)
    peak = x.reduce(MAX, axes)
    result = apply("log", compound.exp(x - peak, call.exact_math).reduce(SUM, axes)) + peak
    return where(apply("isinf", peak), peak, result)


@rule(aten.linalg_vector_norm, aten.norm)
def vector_norm(call: Call, x: Value, order: Scalar | None = 2, dims: Dims = None, keepdim: bool = False) -> Value:
    x, axes = rounded(x, call.dtype), reduced_axes(dims, x.rank)
    p = 2 if order is None else constant(order, "order")
    if p == 2:
        return apply("sqrt", compound.total(x * x, axes))
    magnitude = apply("abs", x)
    if math.isinf(p):
        return magnitude.reduce(MAX if p > 0 else MIN, axes)
    if p in (0, 1):
        return compound.total(magnitude if p else x.ne(0).to(x.dtype), axes)
    return apply("pow", compound.total(apply("pow", magnitude, p), axes), 1 / p)


@rule(aten.dist)
def _dist(call: Call, a: Value, b: Value, order: Scalar) -> Value:
    return vector_norm(call, rounded(a, call.dtype) - rounded(b, call.dtype), order)
