"""Upsampling. Along each axis a result is a weighted sum of one, two or four taps, placed as eager CUDA places them."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial

import torch

from fx_fuser.ir import index as ix
from fx_fuser.ir.build import require
from fx_fuser.ir.index import Index, Shape
from fx_fuser.ir.reducers import SUM
from fx_fuser.ir.value import Value, apply, concat, fma, gather, lift, positions, scatter
from fx_fuser.passes.convert.operands import Scalar
from fx_fuser.passes.convert.registry import Call, aten, rule

Tap = tuple[Value, Value]  # for each result along an axis, a position in the source and its weight
_CUBIC = -0.75


def _ratio(source: Index, results: Index, scale: Scalar | None, dtype: torch.dtype) -> Value:
    if scale is None or (not isinstance(scale, Value) and scale <= 0):
        return lift(source, dtype) / results
    return lift(1.0 / scale, dtype)


def _inside(position: Value, extent: Index) -> Value:
    return apply("minimum", apply("maximum", position, 0), extent - 1)


def _repeats(source: Index, results: Index, scale: Scalar | None) -> int | None:
    """How often nearest upsampling repeats each element, if it is a power of two: float32 then makes no error."""
    factor = results // source
    is_whole = isinstance(factor, int) and factor > 0 and factor * source == results and scale in (None, factor)
    return factor if is_whole and isinstance(factor, int) and factor & (factor - 1) == 0 else None


def _nearest_position(source: Index, results: Index, scale: Scalar | None, offset: float) -> Value:
    place = (positions([results], 0).to(torch.float32) + offset) * _ratio(source, results, scale, torch.float32)
    return _inside(place.to(torch.int64), source)


def _coordinates(shape: Shape, places: Sequence[Value]) -> list[Value]:
    spread = (place.place(len(shape), [axis]) for axis, place in enumerate(places, 2))
    return [positions(shape, 0), positions(shape, 1), *spread]


def _nearest(offset: float, call: Call, x: Value, size: Shape, *scales: Scalar | None) -> Value:
    axes = list(zip(x.shape[2:], call.shape[2:], scales, strict=True))
    factors = [factor for factor in itertools.starmap(_repeats, axes) if factor]
    if len(factors) == len(axes):
        return x.reindex(call.shape, lambda i: (*i[:2], *(j // f for j, f in zip(i[2:], factors, strict=True))))
    if x.shape == call.shape:
        return x
    return gather(x, _coordinates(call.shape, [_nearest_position(*axis, offset) for axis in axes]))


def _nearest_backward(
    offset: float, call: Call, grad: Value, size: Shape, shape: Shape, *scales: Scalar | None
) -> Value:
    grad, axes = grad.widen(), list(zip(call.shape[2:], grad.shape[2:], scales, strict=True))
    factors = [factor for factor in itertools.starmap(_repeats, axes) if factor]
    if len(factors) == len(axes):
        blocks = itertools.chain(*zip(call.shape[2:], factors, strict=True))
        return grad.reshape((*call.shape[:2], *blocks)).reduce(SUM, range(3, 2 * grad.rank - 2, 2))
    if grad.shape == call.shape:
        return grad
    coordinates = _coordinates(grad.shape, [_nearest_position(*axis, offset) for axis in axes])
    return scatter(lift(0, grad.dtype).expand(call.shape), grad, coordinates, SUM)


def _place(source: Index, results: Index, scale: Scalar | None, align_corners: bool, dtype: torch.dtype) -> Value:
    """Where each result lies among the source's elements."""
    own = positions([results], 0).to(dtype)
    if align_corners:
        return own * (lift(source - 1, dtype) / ix.maximum(results - 1, 1))
    return fma(_ratio(source, results, scale, dtype), own + 0.5, -0.5)


def _linear_taps(place: Value, source: Index) -> list[Tap]:
    place = apply("maximum", place, 0)
    low = place.to(torch.int64)
    part = place - low.to(place.dtype)
    return [(_inside(low, source), 1 - part), (_inside(low + 1, source), part)]


def _cubic_taps(place: Value, source: Index) -> list[Tap]:
    def near(d: Value) -> Value:
        return fma(fma(d, _CUBIC + 2, -(_CUBIC + 3)) * d, d, 1)

    def far(d: Value) -> Value:
        return fma(fma(fma(d, _CUBIC, -5 * _CUBIC), d, 8 * _CUBIC), d, -4 * _CUBIC)

    low = apply("floor", place)
    part = place - low
    weights = (far(part + 1), near(part), near(1 - part), far(2 - part))
    return [(_inside(low.to(torch.int64) + step, source), weight) for step, weight in enumerate(weights, -1)]


Kernel = Callable[[Value, Index], list[Tap]]


def _taps(
    kernel: Kernel, call: Call, source: Shape, results: Shape, align_corners: bool, scales: Sequence[Scalar | None]
) -> tuple[list[Value], Value]:
    """Coordinates and weights, with the result's axes and then one more for the taps of each resampled axis."""
    require(call.dtype.is_floating_point, "it interpolates integers")
    rank = 2 * len(source) - 2
    places, weights = [], []
    for axis, scale in enumerate(scales, 2):
        taps = kernel(_place(source[axis], results[axis], scale, align_corners, call.opmath), source[axis])
        for found, parts in zip((places, weights), zip(*taps, strict=True), strict=True):
            found.append(concat([part.place(2, [0]) for part in parts], 1).place(rank, [axis, axis + len(scales)]))
    batch = [positions([source[axis]], 0).place(rank, [axis]) for axis in (0, 1)]
    return [*batch, *places], math.prod(weights[1:], start=weights[0])  # type: ignore[call-overload]


def _interpolate(
    kernel: Kernel, call: Call, x: Value, size: Shape, align_corners: bool, *scales: Scalar | None
) -> Value:
    if x.shape == call.shape:
        return x
    coordinates, weight = _taps(kernel, call, x.shape, call.shape, align_corners, scales)
    return (gather(x, coordinates).widen() * weight).reduce(SUM, range(x.rank, weight.rank))


def _interpolate_backward(
    kernel: Kernel, call: Call, grad: Value, size: Shape, shape: Shape, align_corners: bool, *scales: Scalar | None
) -> Value:
    if grad.shape == call.shape:
        return grad
    coordinates, weight = _taps(kernel, call, call.shape, grad.shape, align_corners, scales)
    shares = grad.widen().place(weight.rank, range(grad.rank)) * weight
    return scatter(lift(0, call.opmath).expand(call.shape), shares, coordinates, SUM)


for _count in (1, 2, 3):
    for _name, _offset in ((f"upsample_nearest{_count}d", 0.0), (f"_upsample_nearest_exact{_count}d", 0.5)):
        rule(getattr(aten, _name).default)(partial(_nearest, _offset))
        rule(getattr(aten, f"{_name}_backward").default)(partial(_nearest_backward, _offset))
for _name in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d"):
    _kernel = _cubic_taps if _name == "bicubic2d" else _linear_taps
    rule(getattr(aten, f"upsample_{_name}").default)(partial(_interpolate, _kernel))
    rule(getattr(aten, f"upsample_{_name}_backward").default)(partial(_interpolate_backward, _kernel))
