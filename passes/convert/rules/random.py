"""Random tensors as pure functions of a seed and a counter. `joint/random.py` puts these ops in place of ATen's.

Eager gives each of its threads one Philox stream, and the threads take the elements in turns. A rule works out which
thread would have met an element, and at which word of its stream, so the values are eager's under any schedule.
A small tensor gets fewer threads in eager, but then no thread has a second turn, and their number does not matter.
"""

import bisect
import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fx_fuser.compat.internals import OpOverload
from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Index, Shape
from fx_fuser.ir.layout import flatten
from fx_fuser.ir.tensor.build import represent
from fx_fuser.ir.tensor.value import Value, apply, fma, gather, iota, lift, positions, where
from fx_fuser.passes.convert.registry import Call, rule

_WORD = 0xFFFFFFFF
_EPSILON = torch.finfo(torch.float32).eps
_library = torch.library.Library("fx_fuser", "FRAGMENT")

# `order` lists the axes as they lie in memory, outermost first. `width` is eager's widest vector.
# With no limit on `threads`, which is written 0, each takes four neighbours in one turn.
_SOURCE = "Tensor? seed, Tensor? counter, Tensor shift, SymInt[] size, int[] order, int threads, int width"


def _define(name: str, parameters: str) -> OpOverload:
    _library.define(f"{name}({_SOURCE}, {parameters}, *, ScalarType dtype) -> Tensor", tags=(torch.Tag.pointwise,))
    return getattr(torch.ops.fx_fuser, name).default


UNIFORM = _define("uniform", "float low, float high")
NORMAL = _define("normal", "float mean, float std")
BERNOULLI = _define("bernoulli", "float p")
BERNOULLI_EACH = _define("bernoulli_each", "Tensor p")
EXPONENTIAL = _define("exponential", "float rate")
CAUCHY = _define("cauchy", "float median, float sigma")
GEOMETRIC = _define("geometric", "float p")
LOG_NORMAL = _define("log_normal", "float mean, float std")
INTEGER = _define("integer", "SymInt low, SymInt high")
WIDE_INTEGER = _define("wide_integer", "SymInt low, SymInt high")


@dataclass(frozen=True, slots=True)
class _Place:
    """Where eager meets an element."""

    thread: Index
    used: Index  # the words that the thread took in its earlier turns
    in_vector: Index  # its place in the vector of this turn


@dataclass(frozen=True, slots=True)
class _Draw:
    """Two neighbouring words of each element's stream, and which of them is the element's own."""

    first: Value
    second: Value
    owns_first: Value

    @property
    def word(self) -> Value:
        return where(self.owns_first, self.first, self.second)


def _distribution(op: OpOverload, words: int = 1) -> Callable[[Callable[..., Value]], object]:
    """Registers a function of the `Call`, a `_Draw` and the op's own parameters. An element takes `words` words."""

    def register(function: Callable[..., Value]) -> object:
        sources = _SOURCE.count(",") + 1

        @rule(op, cheap=True)
        def convert(call: Call, *arguments: Any) -> Value:
            return function(call, _draw(words, *arguments[:sources]), *arguments[sources:])

        return convert

    return register


@_distribution(UNIFORM)
def _uniform(call: Call, draw: _Draw, low: float, high: float) -> Value:
    """The fraction includes 1 and not 0, so eager moves the upper bound to the lower."""
    low, high = represent(low, call.dtype), represent(high, call.dtype)
    value = fma(_fraction(draw.word), represent(high - low, call.dtype), low).to(call.dtype).widen()
    return where(value.eq(high), low, value)


@_distribution(NORMAL)
def _normal(call: Call, draw: _Draw, mean: float, std: float) -> Value:
    return _box_muller(draw, mean, std)


def _box_muller(draw: _Draw, mean: float, std: float) -> Value:
    """Box and Muller's transform makes two numbers from a pair."""
    radius = apply("sqrt", -2.0 * apply("log", _fraction(draw.first)))
    angle = _fraction(draw.second, whole=2 * math.pi)
    return fma(radius * where(draw.owns_first, apply("fast_sin", angle), apply("fast_cos", angle)), std, mean)


@_distribution(BERNOULLI)
def _bernoulli(call: Call, draw: _Draw, p: float) -> Value:
    """The fraction never falls as the word grows, so `fraction < p` is a comparison of integers."""
    threshold = bisect.bisect_left(range(2**32), p, key=lambda word: _single((_single(word) + 0.5) * 2.0**-32))
    return draw.word < threshold


@_distribution(BERNOULLI_EACH)
def _bernoulli_each(call: Call, draw: _Draw, p: Value) -> Value:
    """Eager asserts that `p` is a probability. Here any other `p` picks an outcome that does not exist."""
    p = p.to(torch.float32)
    outcome = where((p >= 0) & (p <= 1), (_fraction(draw.word) <= p).to(torch.int64), 2)
    return gather(positions((2,), 0), [outcome])


@_distribution(EXPONENTIAL)
def _exponential(call: Call, draw: _Draw, rate: float) -> Value:
    """Eager keeps the logarithm away from zero, which is not a value of the distribution."""
    fraction = _fraction(draw.word)
    logarithm = where(fraction >= 1 - _EPSILON / 2, -_EPSILON / 2, apply("fast_log", fraction))
    return -1 / lift(rate, torch.float32) * logarithm


@_distribution(CAUCHY)
def _cauchy(call: Call, draw: _Draw, median: float, sigma: float) -> Value:
    fraction = apply("fmax", apply("fmin", _fraction(draw.word), 1 - _EPSILON), _EPSILON)
    return fma(apply("fast_tan", (fraction - 0.5) * math.pi), sigma, median)


@_distribution(GEOMETRIC)
def _geometric(call: Call, draw: _Draw, p: float) -> Value:
    return apply("ceil", apply("fast_log", _fraction(draw.word)) / apply("fast_log", 1 - lift(p, torch.float32)))


@_distribution(LOG_NORMAL)
def _log_normal(call: Call, draw: _Draw, mean: float, std: float) -> Value:
    return apply("fast_exp", _box_muller(draw, mean, std))


@_distribution(INTEGER)
def _integer(call: Call, draw: _Draw, low: Index, high: Index) -> Value:
    return apply("fmod", draw.word, high - low) + low


@_distribution(WIDE_INTEGER, words=2)
def _wide_integer(call: Call, draw: _Draw, low: Index, high: Index) -> Value:
    """The remainder of an unsigned 64-bit number, from that of its upper 63 bits, which an int64 holds."""
    count = lift(high - low, torch.int64)
    upper = apply("bitwise_left_shift", draw.first, 31) | apply("bitwise_right_shift", draw.second, 1)
    half = apply("fmod", upper, count)
    excess = half + (draw.second & 1) - (count - half)
    return where(excess < 0, excess + count, excess) + low


def _draw(
    words: int,
    seed: Value | None,
    counter: Value | None,
    shift: Value,
    size: Shape,
    order: Sequence[int],
    threads: int,
    width: int,
) -> _Draw:
    def tabulated(position: Callable[[_Place], Index]) -> Value:
        return iota(size, lambda index: position(_locate(index, size, order, threads, width)))

    # Neighbours differ only in their place in the vector. Keeping it apart lets nvcc see that they share a counter.
    in_vector = tabulated(lambda place: place.in_vector)
    start = shift if counter is None else shift + counter
    block = start + tabulated(lambda place: words * place.used // 4) + apply("bitwise_right_shift", in_vector, 2)
    word = tabulated(lambda place: words * place.used % 4) + in_vector
    arguments = lift(0, torch.int64) if seed is None else seed, tabulated(lambda place: place.thread), block
    pair = where((word & 2).eq(0), apply("philox_low", *arguments), apply("philox_high", *arguments))
    return _Draw(pair & _WORD, apply("bitwise_right_shift", pair, 32) & _WORD, (word & 1).eq(0))


def _locate(index: Shape, size: Shape, order: Sequence[int], threads: int, widest: int) -> _Place:
    """Eager halves its vector until it divides the count. Here that is arithmetic, which known sizes fold away."""
    if not threads:
        return _Place(flatten(index, size) // 4, 0, flatten(index, size) % 4)
    count = ix.product(size)
    fits = {width: 1 - ix.minimum(count % width, 1) for width in (2, 4, 8) if width <= widest}
    vector = 1 + ix.total(width // 2 * fit for width, fit in fits.items())
    words_per_turn = 1 + 3 * fits.get(2, 0) + 4 * fits.get(8, 0)  # a vector of 2 wastes two words
    element = flatten([index[axis] for axis in order], [size[axis] for axis in order])
    if widest > 1:  # when it has to give up its vectors, dropout also gives up the order of memory
        element = element + (1 - fits[2]) * (flatten(index, size) - element)
    return _Place(element // vector % threads, element // vector // threads * words_per_turn, element % vector)


def _fraction(word: Value, whole: float = 1.0) -> Value:
    """A word as a float in (0, whole]."""
    step = _single(whole) * 2.0**-32
    return fma(word.to(torch.float32), step, step / 2)


def _single(x: float) -> float:
    return struct.unpack("f", struct.pack("f", x))[0]
