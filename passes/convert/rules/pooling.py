"""Pooling, as a reduction over a small window of each element. The gradients have windows too, and need no atomics."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch

from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Index, Shape
from fx_fuser.ir.layout import flatten
from fx_fuser.ir.reducers import MAX, MIN, SUM
from fx_fuser.ir.tensor.build import require
from fx_fuser.ir.tensor.compound import inverse
from fx_fuser.ir.tensor.value import Value, apply, iota, lift, positions, scatter, where
from fx_fuser.passes.convert.operands import axis_of, clamp, static
from fx_fuser.passes.convert.registry import Call, aten, rule
from fx_fuser.passes.convert.rules.indexing import along, overwrite

Sizes = Sequence[Index]


@dataclass(frozen=True)
class Window:
    """Along one axis, what each of `extent` results looks at: at most `width` elements, `step` apart.

    `ends` gives a result's first and last element. They lie inside the source, unless the window is empty.
    """

    extent: Index
    width: Index
    ends: Callable[[Index], tuple[Index, Index]]
    step: int = 1


@dataclass(frozen=True)
class Windows:
    """Windows on the last axes of a source. Its values have the result's axes, and then one for each window."""

    source: Shape
    windows: Sequence[Window]

    @property
    def shape(self) -> Shape:
        batch = self.source[: -len(self.windows)]
        return (*batch, *(window.extent for window in self.windows), *(window.width for window in self.windows))

    @property
    def axes(self) -> range:
        return range(len(self.source), len(self.shape))

    def places(self, index: Shape) -> list[Index]:
        """Where a tap reads along the windowed axes. Past the end of its window it repeats the last element."""
        return [ix.maximum(ix.minimum(place, last), 0) for place, last in self._taps(index)]

    def read(self, x: Value) -> Value:
        return x.reindex(self.shape, lambda index: (*index[: x.rank - len(self.windows)], *self.places(index)))

    def overshoot(self, index: Shape) -> Index:
        """How far past the end of its window a tap lies, or 0."""
        return ix.maximum(reduce(ix.maximum, (place - last for place, last in self._taps(index))), 0)

    def total(self, taps: Value) -> Value:
        """The sum of each window, without the repeats."""
        return where(iota(self.shape, self.overshoot).eq(0), taps, 0).reduce(SUM, self.axes)

    def _taps(self, index: Shape) -> list[tuple[Index, Index]]:
        count = len(self.windows)
        taps = []
        for window, position, tap in zip(self.windows, index[-2 * count : -count], index[-count:], strict=True):
            first, last = window.ends(position)
            taps.append((first + tap * window.step, last))
        return taps


@dataclass(frozen=True)
class Sliding:
    """A kernel that slides along an axis of `extent` elements and gives `results` results."""

    extent: Index
    results: Index
    kernel: Index
    stride: Index
    padding: Index
    dilation: int

    def forward(self) -> Window:
        def ends(position: Index) -> tuple[Index, Index]:
            start = position * self.stride - self.padding
            skipped = ix.maximum(ix.ceil_div(-start, self.dilation), 0)
            final = ix.minimum((self.extent - 1 - start) // self.dilation, self.kernel - 1)
            return start + skipped * self.dilation, start + final * self.dilation

        return Window(self.results, self.kernel, ends, self.dilation)

    def backward(self) -> Window:
        """The results whose kernel passes over an element."""
        reach = (self.kernel - 1) * self.dilation

        def ends(position: Index) -> tuple[Index, Index]:
            first = ix.ceil_div(position + self.padding - reach, self.stride)
            return ix.maximum(first, 0), ix.minimum((position + self.padding) // self.stride, self.results - 1)

        return Window(self.extent, ix.ceil_div(reach + 1, self.stride), ends)

    def divisor(self, position: Index, counts_padding: bool) -> Index:
        start, margin = position * self.stride - self.padding, self.padding if counts_padding else 0
        return ix.minimum(start + self.kernel, self.extent + margin) - ix.maximum(start, -margin)


def _adaptive(source: Index, results: Index) -> Window:
    """Even shares of an axis, widened to whole elements. With the sizes swapped, these are the gradient's windows."""

    def ends(position: Index) -> tuple[Index, Index]:
        return position * source // results, ix.ceil_div((position + 1) * source, results) - 1

    is_even = source % results == 0 or results % source == 0
    return Window(results, ix.ceil_div(source, results) + (not is_even), ends)


def _slidings(
    count: int, x: Shape, y: Shape, kernel: Sizes, stride: Sizes, padding: Sizes, gaps: Sizes
) -> list[Sliding]:
    """ATen lets one number stand for all axes, and no stride for that of the kernel."""
    options = (list(option) * (count // len(option)) for option in (kernel, stride or kernel, padding, gaps))
    slidings = [
        Sliding(extent, results, width, step, margin, static(gap, "dilation"))
        for extent, results, width, step, margin, gap in zip(x[-count:], y[-count:], *options, strict=True)
    ]
    hits = all(s.dilation == 1 or s.padding == 0 or ix.at_most(s.dilation, s.extent) for s in slidings)
    require(hits, "a window may step over the whole input")
    return slidings


def _adaptives(count: int, source: Shape, results: Shape) -> Windows:
    return Windows(source, [_adaptive(*pair) for pair in zip(source[-count:], results[-count:], strict=True)])


def _greatest(x: Value, windows: Windows) -> tuple[Value, Value]:
    """The maxima, and their places in their planes: the first of equal elements, but the last of NaNs."""
    taps, plane = windows.read(x.widen()), x.shape[-len(windows.windows) :]
    best = taps.reduce(MAX, windows.axes)
    size = ix.product(plane)
    dtype = torch.int32 if ix.at_most(size, 2**31 - 1) else torch.int64
    place = iota(windows.shape, lambda index: flatten(windows.places(index), plane)).to(dtype)
    key = where(taps.ne(taps), ~place, where(taps.eq(best), place, size)).reduce(MIN, windows.axes)
    return best, where(key < 0, ~key, key)


def _route(grad: Value, places: Value, windows: Windows) -> Value:
    """Give each element the gradients of the results that chose it."""
    rank, count = grad.rank, len(windows.windows)
    plane = windows.shape[rank - count : rank]

    def own(index: Shape) -> Index:
        """The element's place in its plane. For a repeated tap it is outside, where no result has chosen."""
        return flatten(index[rank - count : rank], plane) + ix.minimum(windows.overshoot(index), 1) * ix.product(plane)

    is_chosen = windows.read(places).eq(iota(windows.shape, own))
    return where(is_chosen, windows.read(grad.widen()), 0).reduce(SUM, windows.axes)


def _sliding_shares(y: Value, slidings: Sequence[Sliding], counts_padding: bool, divisor: Index | None) -> Value:
    def size(index: Shape) -> Index:
        return ix.product(sliding.divisor(i, counts_padding) for sliding, i in zip(slidings, index, strict=True))

    sizes = iota(y.shape[-len(slidings) :], size) if divisor is None else lift(divisor, torch.int64)
    return y * inverse(sizes, y.dtype) if y.dtype.is_floating_point else apply("trunc_divide", y, sizes.to(y.dtype))


def _adaptive_shares(y: Value, forward: Windows) -> Value:
    def size(index: Shape) -> Index:
        ends = (window.ends(i) for window, i in zip(forward.windows, index, strict=True))
        return ix.product(last + 1 - first for first, last in ends)

    return y * inverse(iota(y.shape[-len(forward.windows) :], size), y.dtype)


def _max_pool(
    count: int, call: Call, x: Value, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> tuple[Value, Value]:
    slidings = _slidings(count, x.shape, call.shape, kernel, stride, padding, dilation)
    return _greatest(x, Windows(x.shape, [sliding.forward() for sliding in slidings]))


def _max_pool_backward(count: int, call: Call, grad: Value, x: Value, *options: Any) -> Value:
    *geometry, _ceil_mode, places = options
    slidings = _slidings(count, x.shape, grad.shape, *geometry)
    return _route(grad, places, Windows(grad.shape, [sliding.backward() for sliding in slidings]))


def _average_pool(
    count: int, call: Call, x: Value, kernel: Sizes, stride: Sizes, padding: Sizes, *options: Any
) -> Value:
    slidings = _slidings(count, x.shape, call.shape, kernel, stride, padding, [1])
    windows = Windows(x.shape, [sliding.forward() for sliding in slidings])
    return _sliding_shares(windows.total(windows.read(x.widen())).reshape(call.shape), slidings, *options[1:])


def _average_pool_backward(
    count: int, call: Call, grad: Value, x: Value, kernel: Sizes, stride: Sizes, padding: Sizes, *options: Any
) -> Value:
    slidings = _slidings(count, x.shape, grad.shape, kernel, stride, padding, [1])
    windows = Windows(grad.shape, [sliding.backward() for sliding in slidings])
    return windows.total(windows.read(_sliding_shares(grad.widen(), slidings, *options[1:])))


def _adaptive_max_pool(count: int, call: Call, x: Value, size: Sizes) -> tuple[Value, Value]:
    return _greatest(x, _adaptives(count, x.shape, call.shape))


def _adaptive_max_pool_backward(count: int, call: Call, grad: Value, x: Value, places: Value) -> Value:
    return _route(grad, places, _adaptives(count, grad.shape, x.shape))


def _adaptive_average_pool(count: int, call: Call, x: Value, size: Sizes) -> Value:
    windows = _adaptives(count, x.shape, call.shape)
    return _adaptive_shares(windows.total(windows.read(x.widen())).reshape(call.shape), windows)


def _adaptive_average_pool_backward(count: int, call: Call, grad: Value, x: Value) -> Value:
    if 0 in grad.shape:
        return lift(0, call.dtype)
    windows = _adaptives(count, grad.shape, x.shape)
    return windows.total(windows.read(_adaptive_shares(grad.widen(), _adaptives(count, x.shape, grad.shape))))


for _count in (2, 3):
    for _name, _forward, _backward in (
        (f"max_pool{_count}d_with_indices", _max_pool, _max_pool_backward),
        (f"avg_pool{_count}d", _average_pool, _average_pool_backward),
        (f"adaptive_max_pool{_count}d", _adaptive_max_pool, _adaptive_max_pool_backward),
        (f"_adaptive_avg_pool{_count}d", _adaptive_average_pool, _adaptive_average_pool_backward),
    ):
        rule(getattr(aten, _name))(partial(_forward, _count))
        rule(getattr(aten, f"{_name}_backward"))(partial(_backward, _count))


@rule(aten.max_unpool2d, aten.max_unpool3d)
def _max_unpool(call: Call, x: Value, places: Value, size: Sizes, *geometry: Sizes) -> Value | int:
    if 0 in x.shape:
        return 0
    batch = x.shape[: -len(size)]
    rows = (ix.product(batch), ix.product(x.shape[len(batch) :]))
    planes = lift(0, x.dtype).expand([rows[0], ix.product(size)])
    return overwrite(call, planes, x.reshape(rows), along(1, places.reshape(rows), rows), [0, 1]).reshape(call.shape)


@rule(aten.unfold_backward)
def _unfold_backward(call: Call, grad: Value, shape: Sizes, dim: int, size: Index, step: Index) -> Value:
    if not shape or size == 0:
        return grad.widen().reduce(SUM, range(grad.rank))
    axis = axis_of(dim, len(shape))
    order = [*(other for other in range(len(shape)) if other != axis), axis]
    patches = grad.widen().permute([*order, len(shape)])
    windows = Windows(patches.shape[:-1], [Sliding(shape[axis], grad.shape[axis], size, step, 0, 1).backward()])

    def source(index: Shape) -> Shape:
        (patch,) = windows.places(index)
        return (*index[:-2], patch, clamp(index[-2] - patch * step, 0, size - 1))

    summed = windows.total(patches.reindex(windows.shape, source)).reshape(windows.shape[:-1])
    return summed.permute([order.index(other) for other in range(len(shape))])


@rule(aten.im2col)
def _im2col(call: Call, x: Value, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Value:
    for axis, margin in zip((x.rank - 2, x.rank - 1), padding, strict=True):
        x = x.pad(axis, margin, margin)
    shape, source = _patches(x.shape, kernel, dilation, stride)
    return x.reindex(shape, source).reshape(call.shape)


@rule(aten.col2im)
def _col2im(
    call: Call, columns: Value, size: Sizes, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes
) -> Value:
    padded = (*call.shape[:-2], *(extent + 2 * margin for extent, margin in zip(size, padding, strict=True)))
    shape, source = _patches(padded, kernel, dilation, stride)
    coordinates = [positions(padded, axis).reindex(shape, source) for axis in range(len(padded))]
    image = scatter(lift(0, call.opmath).expand(padded), columns.widen().reshape(shape), coordinates, SUM)
    return image.narrow(image.rank - 2, padding[0], size[0]).narrow(image.rank - 1, padding[1], size[1])


def _patches(image: Shape, kernel: Sizes, dilation: Sizes, stride: Sizes) -> tuple[Shape, Callable[[Shape], Shape]]:
    """The shape of all patches of an image, with the kernel's axes before the grid's, and where each element is."""
    grid = [(image[k - 2] - 1 - dilation[k] * (kernel[k] - 1)) // stride[k] + 1 for k in (0, 1)]

    def source(index: Shape) -> Shape:
        return (*index[:-4], *(index[k - 4] * dilation[k] + index[k - 2] * stride[k] for k in (0, 1)))

    return (*image[:-2], *kernel, *grid), source
