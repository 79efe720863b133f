"""Sampling an image or a volume at coordinates that a grid holds, as a weighted sum of a few taps.

Values here have the axes [batch, channel, *grid, *taps], with an axis of taps for each axis of the image.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import torch

from fx_fuser.ir.index import Index
from fx_fuser.ir.reducers import SUM
from fx_fuser.ir.tensor.build import require
from fx_fuser.ir.tensor.value import Value, apply, concat, fma, gather, lift, positions, where
from fx_fuser.passes.convert.registry import Call, aten, rule
from fx_fuser.passes.convert.rules.indexing import accumulate

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_KEYS = -0.75  # the free parameter of the cubic convolution kernel


@dataclass(frozen=True)
class _Taps:
    """Along one axis of the image, the elements that a sample mixes."""

    place: Value  # 0 for a tap that lies outside
    is_inside: Value
    weight: Value
    slope: Value  # of the weight, by the grid's coordinate


def _padded(x: Value, extent: Index, padding: int, at_corners: bool) -> tuple[Value, Value]:
    """The coordinate as the padding moves it into the image, and the derivative of that.

    Reflecting about the corners' centres in an image of 4 takes -1 to 1, and 3.5 to 2.5.
    """
    slope, last = lift(1, x.dtype), lift(extent - 1, x.dtype)
    if padding == _ZEROS:
        return x, slope
    if padding == _REFLECTION:
        edge, span = (0, last) if at_corners else (-0.5, lift(extent, x.dtype))
        distance = apply("abs", x - edge)
        rest, is_back = apply("fmod", distance, span), apply("fmod", apply("floor", distance / span), 2).eq(1)
        slope = where((x < edge).eq(is_back), slope, -1)
        x = where(span.eq(0), 0, where(is_back, span - rest, rest) + edge)
    return apply("fmin", apply("fmax", x, 0), last), where((x <= 0) | (x >= last), 0, slope)


def _cubic(offset: Value, is_near: Value) -> tuple[Value, Value]:
    """Keys's kernel at this distance, and its derivative."""
    a, d = _KEYS, offset
    weight = where(is_near, ((a + 2) * d - (a + 3)) * d * d + 1, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a)
    return weight, where(is_near, (3 * (a + 2) * d - 2 * (a + 3)) * d, (3 * a * d - 10 * a) * d + 8 * a)


def _taps(coordinate: Value, extent: Index, axis: int, mode: int, padding: int, at_corners: bool) -> _Taps:
    """The taps lie along `axis` of the result. The coordinate -1 is one end of the image, and 1 the other."""
    scale = lift(extent - 1 if at_corners else extent, coordinate.dtype)
    x = (coordinate + 1) * 0.5 * scale if at_corners else fma(coordinate + 1, scale, -1) * 0.5
    slope = scale * 0.5
    if mode != _CUBIC:
        x, moved = _padded(x, extent, padding, at_corners)
        x, slope = where(apply("abs", x) < 2**31, x, -100), slope * moved  # eager's stand-in for what no int holds
    if mode == _NEAREST:
        place, weight, slope = apply("round", x), lift(1, x.dtype), lift(0, x.dtype)
    else:
        count = 2 if mode == _LINEAR else 4
        step = (positions([count], 0) - (count // 2 - 1)).to(x.dtype).place(x.rank, [axis])
        place, fraction = apply("floor", x) + step, x - apply("floor", x)
        if mode == _LINEAR:
            weight, slope = where(step > 0, fraction, place + 1 - x), where(step > 0, slope, -slope)
        else:
            weight, rise = _cubic(apply("abs", step - fraction), (step >= 0) & (step <= 1))
            place, slope = _padded(place, extent, padding, at_corners)[0], where(step > 0, -rise, rise) * slope
    is_inside = (place >= 0) & (place < extent)
    return _Taps(where(is_inside, place, 0).to(torch.int64), is_inside, weight, slope)


class _Sampling:
    """The taps that each point of a grid takes along each axis of the image."""

    def __init__(self, image: Value, grid: Value, mode: int, padding: int, at_corners: bool) -> None:
        count = image.rank - 2
        require(mode in range(5 - count) and padding in range(3), "eager refuses its arguments")
        require(image.dtype == grid.dtype and image.dtype.is_floating_point, "eager refuses its arguments")
        self.rank, self.tap_axes = image.rank + count, range(image.rank, image.rank + count)
        self.taps: list[_Taps] = []
        for axis, extent in enumerate(image.shape[2:]):  # the grid names the innermost axis first
            coordinate = (
                grid.widen().select(grid.rank - 1, count - 1 - axis).place(self.rank, [0, *range(2, image.rank)])
            )
            self.taps.append(_taps(coordinate, extent, self.tap_axes[axis], mode, padding, at_corners))
        planes = (positions([image.shape[axis]], 0).place(self.rank, [axis]) for axis in (0, 1))
        self.coordinates = [*planes, *(taps.place for taps in self.taps)]
        self.is_inside = reduce(operator.and_, (taps.is_inside for taps in self.taps))
        self.elements = where(self.is_inside, gather(image.widen(), self.coordinates), 0)

    def weights(self, differentiated: _Taps | None = None) -> Value:
        return reduce(operator.mul, (taps.slope if taps is differentiated else taps.weight for taps in self.taps))


@rule(aten.grid_sampler_2d, aten.grid_sampler_3d, aten.cudnn_grid_sampler)
def _sample(
    call: Call, image: Value, grid: Value, mode: int = _LINEAR, padding: int = _ZEROS, at_corners: bool = True
) -> Value:
    sampling = _Sampling(image, grid, mode, padding, at_corners)
    return (sampling.elements * sampling.weights()).reduce(SUM, sampling.tap_axes)


@rule(aten.grid_sampler_2d_backward, aten.grid_sampler_3d_backward)
def _sample_backward(
    call: Call,
    grad: Value,
    image: Value,
    grid: Value,
    mode: int,
    padding: int,
    at_corners: bool,
    wanted: Sequence[bool],
) -> tuple[Value, Value]:
    sampling = _Sampling(image, grid, mode, padding, at_corners)
    grad = grad.widen().place(sampling.rank, range(grad.rank))
    shares = where(sampling.is_inside, grad * sampling.weights(), 0)
    of_image = accumulate(lift(0, grad.dtype).expand(image.shape), shares, sampling.coordinates)
    if mode == _NEAREST:
        return of_image, lift(0, grad.dtype)
    rises = (grad * sampling.elements * sampling.weights(taps) for taps in reversed(sampling.taps))
    columns = [rise.reduce(SUM, sampling.tap_axes).reduce(SUM, [1]).reshape((*grid.shape[:-1], 1)) for rise in rises]
    return of_image, concat(columns, grid.rank - 1)


@rule(aten.cudnn_grid_sampler_backward)
def _cudnn_sample_backward(call: Call, image: Value, grid: Value, grad: Value) -> tuple[Value, Value]:
    return _sample_backward(call, grad, image, grid, _LINEAR, _ZEROS, True, [True, True])
