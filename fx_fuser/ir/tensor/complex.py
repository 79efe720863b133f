"""Complex numbers as pairs of real values, so that no later stage needs a complex dtype.

In memory a complex tensor is a real one with a last axis of two, as `torch.view_as_real` shows it: `from_pairs` and
`Complex.pairs` go between the two. A view, a sum or any other linear op is that op on each part (`Complex.map`).

The formulas take parts of float32 or float64, and give what eager on CUDA gives at zeros, infinities and NaNs. Eager
makes a real operand complex first, so `(inf + 1j) * 2` is `inf + nanj` there and here.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch

from fx_fuser.ir.index import Index, Shape
from fx_fuser.ir.tensor.value import Term, Value, apply, broadcast_shape, concat, fma, lift, where

ComplexTerm: TypeAlias = "Complex | complex | Term"


@dataclass(frozen=True, eq=False)
class Complex:
    """A complex tensor. Its parts have one dtype, and shapes that broadcast against each other."""

    real: Value
    imag: Value

    @property
    def shape(self) -> Shape:
        return broadcast_shape([self.real.shape, self.imag.shape])

    @property
    def part_dtype(self) -> torch.dtype:
        return self.real.dtype

    def map(self, function: Callable[[Value], Value]) -> Complex:
        """The function of each part, which gets the whole shape."""
        return Complex(function(self.real.expand(self.shape)), function(self.imag.expand(self.shape)))

    def pairs(self) -> Value:
        """The parts side by side along a new last axis: shape [3, 5] gives [3, 5, 2]."""
        rank = len(self.shape)
        columns = self.map(lambda part: part.place(rank + 1, range(rank)))
        return concat([columns.real, columns.imag], rank)

    def conj(self) -> Complex:
        return Complex(self.real, -self.imag)

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imag)

    def __add__(self, other: ComplexTerm) -> Complex:
        w = lift_complex(other, self.part_dtype)
        return Complex(self.real + w.real, self.imag + w.imag)

    def __sub__(self, other: ComplexTerm) -> Complex:
        w = lift_complex(other, self.part_dtype)
        return Complex(self.real - w.real, self.imag - w.imag)

    def __mul__(self, other: ComplexTerm) -> Complex:
        w = lift_complex(other, self.part_dtype)
        return Complex(fma(self.real, w.real, -(self.imag * w.imag)), fma(self.imag, w.real, self.real * w.imag))

    def __truediv__(self, other: ComplexTerm) -> Complex:
        """Smith's division, which scales by the divisor's larger part so that no square overflows."""
        w = lift_complex(other, self.part_dtype)
        is_wide = _abs(w.real) >= _abs(w.imag)
        z, w = (choose(is_wide, x, Complex(x.imag, -x.real)) for x in (self, w))
        ratio = w.imag / w.real
        scale = apply("reciprocal", fma(w.imag, ratio, w.real))
        quotient = Complex(fma(z.imag, ratio, z.real) * scale, fma(-z.real, ratio, z.imag) * scale)
        return choose(is_nonzero(w), quotient, self.map(lambda part: part * math.inf))


def lift_complex(x: ComplexTerm, part_dtype: torch.dtype) -> Complex:
    """A number or a value of either kind as a complex one, with parts of this dtype."""
    real, imag = (x.real, x.imag) if isinstance(x, Complex | complex) else (x, 0)
    return Complex(lift(real, part_dtype), lift(imag, part_dtype))


def from_pairs(pairs: Value) -> Complex:
    """The inverse of `Complex.pairs`."""
    return Complex(pairs.select(pairs.rank - 1, 0), pairs.select(pairs.rank - 1, 1))


def pair_strides(strides: Sequence[Index]) -> Shape:
    """The strides of a complex tensor's pairs: (5, 1) gives (10, 2, 1)."""
    return (*(2 * stride for stride in strides), 1)


def choose(condition: Value, a: Complex, b: Complex) -> Complex:
    return Complex(where(condition, a.real, b.real), where(condition, a.imag, b.imag))


def add(a: Complex, b: Complex, alpha: ComplexTerm = 1) -> Complex:
    """`torch.add`, which multiplies even by an `alpha` of 1, so that an infinite `b` gives a NaN in the other part."""
    return a + lift_complex(alpha, a.part_dtype) * b


def equal(a: Complex, b: Complex) -> Value:
    return a.real.eq(b.real) & a.imag.eq(b.imag)


def is_nonzero(z: Complex) -> Value:
    return z.real.ne(0) | z.imag.ne(0)


def is_nan(z: Complex) -> Value:
    return apply("isnan", z.real) | apply("isnan", z.imag)


def is_inf(z: Complex) -> Value:
    return apply("isinf", z.real) | apply("isinf", z.imag)


def absolute(z: Complex) -> Value:
    return apply("hypot", z.real, z.imag)


def angle(z: Complex) -> Value:
    return apply("atan2", z.imag, z.real)


def polar(radius: Value, turn: Value) -> Complex:
    return Complex(radius * apply("cos", turn), radius * apply("sin", turn))


def sign(z: Complex) -> Complex:
    """The point of the unit circle in the direction of `z`, or zero."""
    return choose(is_nonzero(z), z.map(lambda part: part / absolute(z)), _like(0, z))


def reciprocal(z: Complex) -> Complex:
    """Zero where just one part is infinite and the other is a number."""
    is_undefined = is_nan(z) | (apply("isinf", z.real) & apply("isinf", z.imag))
    return choose(is_undefined, _like(complex(math.nan, math.nan), z), choose(is_inf(z), _like(0, z), _like(1, z) / z))


def exp(z: Complex) -> Complex:
    has_no_direction = apply("isinf", z.real) & ~apply("isfinite", z.imag)
    radius = apply("exp", z.real)
    turned = polar(radius, z.imag)
    lost = Complex(radius, where(z.real < 0, radius, math.nan))
    return choose(z.imag.eq(0), Complex(radius, z.imag), choose(has_no_direction, lost, turned))


def expm1(z: Complex) -> Complex:
    """`cos(y) - 1` is written `-2 sin(y / 2)^2`, which does not cancel."""
    half = apply("sin", z.imag * 0.5)
    real = apply("expm1", z.real) * apply("cos", z.imag) - 2 * half * half
    return Complex(real, apply("exp", z.real) * apply("sin", z.imag))


def exp2(z: Complex) -> Complex:
    return exp(z.map(lambda part: part * math.log(2)))


def log(z: Complex) -> Complex:
    return Complex(apply("log", absolute(z)), angle(z))


def log2(z: Complex) -> Complex:
    return log(z).map(lambda part: part / math.log(2))


def log10(z: Complex) -> Complex:
    return log(z).map(lambda part: part / math.log(10))


def log1p(z: Complex) -> Complex:
    """Near zero it takes `log1p` of `|1 + z|^2 - 1`, expanded so that the ones cancel exactly."""
    far = log(Complex(z.real + 1, z.imag))
    excess = z.real * (2 + z.real) + z.imag * z.imag
    near = where(excess.eq(0), z.real, 0.5 * apply("log1p", excess))
    return Complex(where(absolute(z) < 0.5, near, far.real), far.imag)


def power(base: Complex, exponent: Complex) -> Complex:
    return exp(exponent * log(base))


def sqrt(z: Complex) -> Complex:
    """Half the angle, as eager takes it. So `sqrt(-1)` has a real part of about -4e-8."""
    x, y = z.real, z.imag
    finite = polar(apply("sqrt", absolute(z)), angle(z) * 0.5)
    rest = where(apply("isnan", y), y, 0)
    on_axis = choose(x > 0, Complex(x, _copysign(rest, y)), Complex(rest, _copysign(x, y)))
    return choose(apply("isinf", y), Complex(_abs(y), y), choose(apply("isinf", x), on_axis, finite))


def rsqrt(z: Complex) -> Complex:
    return _inverse(sqrt(z))


def sigmoid(z: Complex) -> Complex:
    return _inverse(exp(-z) + 1)


def sinh(z: Complex) -> Complex:
    x, y = z.real, z.imag
    keeps_real = ~apply("isfinite", y) & (x.eq(0) | apply("isinf", x))
    real = where(keeps_real, x, apply("sinh", x) * apply("cos", y))
    return Complex(real, where(y.eq(0) & ~apply("isfinite", x), y, apply("cosh", x) * apply("sin", y)))


def cosh(z: Complex) -> Complex:
    x, y = z.real, z.imag
    real = where(apply("isinf", x) & ~apply("isfinite", y), _abs(x), apply("cosh", x) * apply("cos", y))
    imag = where(y.eq(0) & ~apply("isfinite", x), y, apply("sinh", x) * apply("sin", y))
    return Complex(real, where(x.eq(0) & ~apply("isfinite", y), x, imag))


def tanh(z: Complex) -> Complex:
    """The divisor `cosh(2x) + cos(2y)` is written as a sum of squares, which does not cancel near a pole."""
    x, y = z.real, z.imag
    bounded = apply("maximum", apply("minimum", x, 40), -40)  # past that the result is 1, and the squares overflow
    rise, cosine = apply("sinh", bounded), apply("cos", y)
    divisor = fma(rise, rise, cosine * cosine)
    real, imag = rise * apply("cosh", bounded) / divisor, apply("sin", y) * cosine / divisor
    imag = where(_abs(x) > 40, imag * apply("exp", 80 - 2 * _abs(x)), imag)
    limit = Complex(_copysign(lift(1, x.dtype), x), lift(0, x.dtype))
    return choose(apply("isinf", x), limit, Complex(real, where(y.eq(0), y, imag)))


def sin(z: Complex) -> Complex:
    return _swapped(sinh(_swapped(z)))


def cos(z: Complex) -> Complex:
    return cosh(Complex(-z.imag, z.real))


def tan(z: Complex) -> Complex:
    return _swapped(tanh(_swapped(z)))


def asin(z: Complex) -> Complex:
    """Kahan's formula, from the roots of `1 - z` and `1 + z`. It keeps the side of each branch cut."""
    below, above = _roots(z)
    near = apply("atan2", z.real, below.real * above.real - below.imag * above.imag)
    real = where(_is_huge(z), apply("atan2", z.real, _abs(z.imag)), near)
    return Complex(where(z.real.eq(0), z.real, real), where(_is_endless(z), z.real, _height(z)))


def acos(z: Complex) -> Complex:
    below, above = _roots(z)
    real = where(_is_huge(z), apply("atan2", _abs(z.imag), z.real), 2 * apply("atan2", below.real, above.real))
    return Complex(where(z.real.eq(0), math.pi / 2, real), -_height(z))


def atan(z: Complex) -> Complex:
    return _swapped(atanh(_swapped(z)))


def asinh(z: Complex) -> Complex:
    return _swapped(asin(_swapped(z)))


def acosh(z: Complex) -> Complex:
    turn = acos(z)
    return Complex(_abs(turn.imag), where(is_nan(z), math.nan, _copysign(turn.real, z.imag)))


def atanh(z: Complex) -> Complex:
    """Half the logarithm of `(1 + z) / (1 - z)`. Far from zero it is `1 / z` and a quarter turn."""
    x, y = _abs(z.real), z.imag
    near = 0.25 * apply("log1p", 4 * x / fma(1 - x, 1 - x, y * y))
    at_one = 0.5 * (apply("log", apply("hypot", y, 2)) - apply("log", _abs(y)))
    far = where(is_inf(z), 0, x / absolute(z) / absolute(z))
    real = where(_is_huge(z), far, where(x.eq(0), x, where(x.eq(1) & (_abs(y) < 1), at_one, near)))
    turn = 0.5 * apply("atan2", 2 * y, (1 - x) * (1 + x) - y * y)
    quarter = where(is_nan(z) & ~apply("isinf", y), math.nan, _copysign(lift(math.pi / 2, x.dtype), y))
    return Complex(_copysign(real, z.real), where(_is_huge(z), quarter, turn))


# By the name of the torch function.
FUNCTIONS: dict[str, Callable[[Complex], Complex]] = {
    "neg": Complex.__neg__,
    "sgn": sign,
    **{f.__name__: f for f in (reciprocal, exp, expm1, exp2, log, log2, log10, log1p, sqrt, rsqrt, sigmoid)},
    **{f.__name__: f for f in (sin, cos, tan, sinh, cosh, tanh, asin, acos, atan, asinh, acosh, atanh)},
}


def _inverse(z: Complex) -> Complex:
    """`1 / z` as C defines it: zero for every infinity, and an infinity of the real part's sign for zero."""
    finite = choose(is_nonzero(z), _like(1, z) / z, lift_complex(complex(0, math.nan), z.part_dtype) + 1 / z.real)
    return choose(is_inf(z), _like(0, z), finite)


def _roots(z: Complex) -> tuple[Complex, Complex]:
    """The square roots of `1 - z` and `1 + z`, with each part accurate, for a `z` that is not huge."""

    def root(x: Value, y: Value) -> Complex:
        larger = apply("sqrt", 0.5 * (_abs(x) + apply("hypot", x, y)))
        smaller = where(larger.eq(0), 0, _abs(y) / (2 * larger))
        return Complex(where(x < 0, smaller, larger), _copysign(where(x < 0, larger, smaller), y))

    return root(1 - z.real, -z.imag), root(1 + z.real, z.imag)


def _height(z: Complex) -> Value:
    """The imaginary part of `asin(z)`."""
    below, above = _roots(z)
    near = apply("asinh", below.real * above.imag - below.imag * above.real)
    far = apply("log", absolute(z.map(lambda part: part * 0.5))) + math.log(4)
    return _copysign(where(_is_huge(z), far, near), z.imag)


def _is_endless(z: Complex) -> Value:
    """Whether `z` is infinitely far along the real axis, on no known side of it."""
    return apply("isinf", z.real) & apply("isnan", z.imag)


def _is_huge(z: Complex) -> Value:
    """Whether 1 is nothing beside `z`."""
    return apply("fmax", _abs(z.real), _abs(z.imag)) > 1 / torch.finfo(z.part_dtype).eps


def _swapped(z: Complex) -> Complex:
    """`i * conj(z)`, which turns an odd hyperbolic function into its circular twin, and back."""
    return Complex(z.imag, z.real)


def _like(number: complex, z: Complex) -> Complex:
    return lift_complex(number, z.part_dtype)


def _abs(x: Value) -> Value:
    return apply("abs", x)


def _copysign(magnitude: Value, sign: Value) -> Value:
    return apply("copysign", magnitude, sign)
