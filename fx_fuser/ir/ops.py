"""The elementwise ops. One row is all that an op needs to be typed, evaluated, costed and written as CUDA.

What only a few ops have is listed by name in the stage that uses it: shorter forms for narrow floats in
codegen/narrow.py, the reducers' atomics in codegen/stores.py, and nvFuser's spellings in script/reproducer.py.

An op takes operands of one compute type: bool, an integer, float32 or float64. The narrow floats are storage
formats, reached only through `Cast`, so every rounding is written out in the IR.

Each op gives the answer of eager on CUDA, except the relaxed ones, whose bounds are in docs/numerics.md. Functions
that CUDA's libm lacks are in codegen/device/math.cuh and special.cuh.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Flag, auto
from functools import partial

import torch
from torch import Tensor, special

from fx_fuser.ir.philox import philox


class Kind(Flag):
    """A set of families of dtypes, to say which operands an op or a reducer takes."""

    BOOL = auto()
    INT = auto()
    FLOAT = auto()
    NUMBER = INT | FLOAT
    BITS = BOOL | INT
    ANY = BOOL | INT | FLOAT

    @staticmethod
    def of(dtype: torch.dtype) -> "Kind":
        return Kind.BOOL if dtype == torch.bool else Kind.FLOAT if dtype.is_floating_point else Kind.INT


@dataclass(frozen=True, slots=True, eq=False)
class Op:
    """A row of the table: an op's types, its CUDA, the ATen function that it must equal, and its cost."""

    name: str
    arity: int
    accepts: Kind
    cuda: str  # an expression; its operands {0}, {1}... are names or literals, and its value is cast to the result type
    reference: Callable[..., Tensor]  # what the evaluator runs
    cost: int = 1  # instructions, roughly, in float32
    result: torch.dtype | None = None  # where that is not the operands' type
    wrapping: str | None = None  # replaces `cuda` where that could overflow, which C++ leaves undefined

    def template(self, dtype: torch.dtype) -> str:
        """The CUDA for this op on operands of `dtype`. Narrower integers are promoted, and cannot overflow."""
        return self.wrapping if self.wrapping and dtype in (torch.int32, torch.int64) else self.cuda

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Callable[[str], "Op"], tuple[str]]:
        return op_named, (self.name,)


def _all_ones(a: Tensor) -> Tensor:
    """What a GPU's division by zero leaves. It divides an int64 in 32 bits if it can."""
    ones = ~torch.zeros_like(a)
    return torch.where(a >> 32 == 0, 2**32 - 1, ones) if a.dtype == torch.int64 else ones


def _division(divide: Callable[..., Tensor], by_zero: Callable[[Tensor], Tensor] = _all_ones) -> Callable[..., Tensor]:
    """`divide` with a GPU's answers where a CPU traps: for a divisor of 0, and for the least integer over -1."""

    def reference(a: Tensor, b: Tensor) -> Tensor:
        if a.is_floating_point():
            return divide(a, b)
        overflows = (a == torch.iinfo(a.dtype).min) & (b.long() == -1)
        return torch.where(b == 0, by_zero(a), divide(a, b.masked_fill((b == 0) | overflows, 1)))

    return reference


_trunc_divide = _division(partial(torch.div, rounding_mode="trunc"))
_fmod = _division(torch.fmod)


def _gcd(a: Tensor, b: Tensor) -> Tensor:
    """Euclid's steps as ATen takes them. Its own loop can trap on a CPU, as the least integer stays negative."""
    a, b = a.abs(), b.abs()
    while (going := a != 0).any():
        a, b = torch.where(going, _fmod(b, a), a), torch.where(going, a, b)
    return b


def _lcm(a: Tensor, b: Tensor) -> Tensor:
    common = _gcd(a, b)
    wide = torch.promote_types(a.dtype, torch.int32)
    multiple = _trunc_divide(a.to(wide), common.to(wide)) * b.to(wide)
    return torch.where(common == 0, 0, multiple.abs()).to(a.dtype)


def _fma(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return torch.addcmul(c.double(), a.double(), b.double()).to(a.dtype)


def _silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    return torch.ops.aten.silu_backward(grad, x)


def _gelu_backward(grad: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    return torch.ops.aten.gelu_backward(grad, x, approximate=approximate)


def _call(name: str, arity: int, accepts: Kind, reference: Callable[..., Tensor], cost: int = 1) -> Op:
    """An op that is the device function of the same name."""
    operands = ", ".join(f"{{{place}}}" for place in range(arity))
    return Op(name, arity, accepts, f"{name}({operands})", reference, cost)


_gelu_tanh = partial(torch.nn.functional.gelu, approximate="tanh")
_gelu_tanh_backward = partial(_gelu_backward, approximate="tanh")

_ROWS = (
    # Arithmetic.
    Op("add", 2, Kind.ANY, "{0} + {1}", torch.add, wrapping="wrapping_add({0}, {1})"),
    Op("sub", 2, Kind.NUMBER, "{0} - {1}", torch.sub, wrapping="wrapping_sub({0}, {1})"),
    Op("mul", 2, Kind.ANY, "{0} * {1}", torch.mul, wrapping="wrapping_mul({0}, {1})"),
    Op("neg", 1, Kind.NUMBER, "-{0}", torch.neg, wrapping="wrapping_neg({0})"),
    Op("div", 2, Kind.FLOAT, "{0} / {1}", torch.div, 8),
    Op("reciprocal", 1, Kind.FLOAT, "1 / {0}", torch.reciprocal, 8),
    Op("abs", 1, Kind.NUMBER, "absolute({0})", torch.abs),
    Op("pow", 2, Kind.NUMBER, "power({0}, {1})", torch.pow, 60),
    _call("fma", 3, Kind.FLOAT, _fma),
    Op("lerp", 3, Kind.FLOAT, "interpolate({0}, {1}, {2})", torch.lerp, 4),
    _call("floor_divide", 2, Kind.NUMBER, _division(torch.floor_divide, by_zero=torch.zeros_like), 40),
    _call("trunc_divide", 2, Kind.NUMBER, _trunc_divide, 20),
    Op("remainder", 2, Kind.NUMBER, "floor_remainder({0}, {1})", _division(torch.remainder), 30),
    Op("fmod", 2, Kind.NUMBER, "trunc_remainder({0}, {1})", _fmod, 30),
    _call("gcd", 2, Kind.INT, _gcd, 200),
    _call("lcm", 2, Kind.INT, _lcm, 220),
    # Order.
    Op("eq", 2, Kind.ANY, "{0} == {1}", torch.eq, result=torch.bool),
    Op("ne", 2, Kind.ANY, "{0} != {1}", torch.ne, result=torch.bool),
    Op("lt", 2, Kind.ANY, "{0} < {1}", torch.lt, result=torch.bool),
    Op("le", 2, Kind.ANY, "{0} <= {1}", torch.le, result=torch.bool),
    _call("maximum", 2, Kind.ANY, torch.maximum, 3),
    _call("minimum", 2, Kind.ANY, torch.minimum, 3),
    Op("fmax", 2, Kind.ANY, "larger({0}, {1})", torch.fmax),
    Op("fmin", 2, Kind.ANY, "smaller({0}, {1})", torch.fmin),
    # Bits. On bool these are the logical ops.
    Op("bitwise_and", 2, Kind.BITS, "{0} & {1}", torch.bitwise_and),
    Op("bitwise_or", 2, Kind.BITS, "{0} | {1}", torch.bitwise_or),
    Op("bitwise_xor", 2, Kind.BITS, "{0} ^ {1}", torch.bitwise_xor),
    _call("bitwise_not", 1, Kind.BITS, torch.bitwise_not),
    Op("bitwise_left_shift", 2, Kind.INT, "shift_left({0}, {1})", torch.bitwise_left_shift),
    Op("bitwise_right_shift", 2, Kind.INT, "shift_right({0}, {1})", torch.bitwise_right_shift),
    # The parts of a number.
    _call("floor", 1, Kind.FLOAT, torch.floor),
    _call("ceil", 1, Kind.FLOAT, torch.ceil),
    _call("trunc", 1, Kind.FLOAT, torch.trunc),
    Op("round", 1, Kind.FLOAT, "rint({0})", torch.round),
    Op("frac", 1, Kind.FLOAT, "{0} - trunc({0})", torch.frac, 2),
    _call("sign", 1, Kind.ANY, torch.sign, 3),
    Op("signbit", 1, Kind.ANY, "sign_bit({0})", torch.signbit, result=torch.bool),
    _call("copysign", 2, Kind.FLOAT, torch.copysign),
    _call("nextafter", 2, Kind.FLOAT, torch.nextafter, 12),
    _call("mantissa", 1, Kind.FLOAT, lambda x: torch.frexp(x).mantissa, 6),
    Op("exponent", 1, Kind.FLOAT, "binary_exponent({0})", lambda x: torch.frexp(x).exponent, 6, result=torch.int32),
    Op("isnan", 1, Kind.FLOAT, "isnan({0})", torch.isnan, result=torch.bool),
    Op("isinf", 1, Kind.FLOAT, "isinf({0})", torch.isinf, result=torch.bool),
    Op("isfinite", 1, Kind.FLOAT, "isfinite({0})", torch.isfinite, result=torch.bool),
    # Roots, powers and logarithms.
    _call("sqrt", 1, Kind.FLOAT, torch.sqrt, 8),
    _call("rsqrt", 1, Kind.FLOAT, torch.rsqrt, 4),
    _call("hypot", 2, Kind.FLOAT, torch.hypot, 24),
    _call("exp", 1, Kind.FLOAT, torch.exp, 8),
    _call("exp2", 1, Kind.FLOAT, torch.exp2, 4),
    _call("expm1", 1, Kind.FLOAT, torch.expm1, 24),
    _call("log", 1, Kind.FLOAT, torch.log, 24),
    _call("log2", 1, Kind.FLOAT, torch.log2, 28),
    _call("log10", 1, Kind.FLOAT, torch.log10, 25),
    _call("log1p", 1, Kind.FLOAT, torch.log1p, 28),
    _call("logaddexp", 2, Kind.FLOAT, torch.logaddexp, 42),
    _call("logaddexp2", 2, Kind.FLOAT, torch.logaddexp2, 38),
    _call("xlogy", 2, Kind.FLOAT, torch.xlogy, 28),
    _call("xlog1py", 2, Kind.FLOAT, special.xlog1py, 32),
    # Circular and hyperbolic functions.
    _call("sin", 1, Kind.FLOAT, torch.sin, 28),
    _call("cos", 1, Kind.FLOAT, torch.cos, 28),
    _call("tan", 1, Kind.FLOAT, torch.tan, 28),
    _call("asin", 1, Kind.FLOAT, torch.asin, 26),
    _call("acos", 1, Kind.FLOAT, torch.acos, 28),
    _call("atan", 1, Kind.FLOAT, torch.atan, 20),
    _call("atan2", 2, Kind.FLOAT, torch.atan2, 44),
    _call("sinh", 1, Kind.FLOAT, torch.sinh, 26),
    _call("cosh", 1, Kind.FLOAT, torch.cosh, 18),
    _call("tanh", 1, Kind.FLOAT, torch.tanh, 16),
    _call("asinh", 1, Kind.FLOAT, torch.asinh, 46),
    _call("acosh", 1, Kind.FLOAT, torch.acosh, 46),
    _call("atanh", 1, Kind.FLOAT, torch.atanh, 38),
    _call("sinc", 1, Kind.FLOAT, torch.sinc, 38),
    # Special functions.
    _call("erf", 1, Kind.FLOAT, torch.erf, 24),
    _call("erfc", 1, Kind.FLOAT, torch.erfc, 44),
    _call("erfcx", 1, Kind.FLOAT, special.erfcx, 44),
    _call("erfinv", 1, Kind.FLOAT, torch.erfinv, 24),
    Op("ndtri", 1, Kind.FLOAT, "normcdfinv({0})", special.ndtri, 36),
    _call("log_ndtr", 1, Kind.FLOAT, special.log_ndtr, 80),
    _call("lgamma", 1, Kind.FLOAT, torch.lgamma, 80),
    _call("digamma", 1, Kind.FLOAT, torch.digamma, 120),
    _call("trigamma", 1, Kind.FLOAT, partial(torch.polygamma, 1), 120),
    _call("zeta", 2, Kind.FLOAT, special.zeta, 800),
    Op("i0", 1, Kind.FLOAT, "bessel_i0({0})", torch.i0, 40),
    Op("i1", 1, Kind.FLOAT, "bessel_i1({0})", special.i1, 40),
    Op("i0e", 1, Kind.FLOAT, "scaled_bessel_i<0>({0})", special.i0e, 90),
    Op("i1e", 1, Kind.FLOAT, "scaled_bessel_i<1>({0})", special.i1e, 90),
    # Activations, by eager's formulas. A backward takes the gradient and then the forward's input.
    _call("sigmoid", 1, Kind.FLOAT, torch.sigmoid, 17),
    _call("log_sigmoid", 1, Kind.FLOAT, torch.nn.functional.logsigmoid, 38),
    _call("silu", 1, Kind.FLOAT, torch.nn.functional.silu, 17),
    _call("gelu", 1, Kind.FLOAT, torch.nn.functional.gelu, 28),
    _call("gelu_tanh", 1, Kind.FLOAT, _gelu_tanh, 23),
    _call("silu_backward", 2, Kind.FLOAT, _silu_backward, 21),
    _call("gelu_backward", 2, Kind.FLOAT, _gelu_backward, 40),
    _call("gelu_tanh_backward", 2, Kind.FLOAT, _gelu_tanh_backward, 30),
    # Random bits, from a seed, a stream and a counter. Neighbouring elements usually share the rounds.
    Op("philox_low", 3, Kind.INT, "philox<0>({0}, {1}, {2})", partial(philox, half=0), 6, result=torch.int64),
    Op("philox_high", 3, Kind.INT, "philox<1>({0}, {1}, {2})", partial(philox, half=1), 6, result=torch.int64),
    # The intrinsics with which eager shapes random bits.
    _call("fast_sin", 1, Kind.FLOAT, torch.sin, 2),
    _call("fast_cos", 1, Kind.FLOAT, torch.cos, 2),
    _call("fast_tan", 1, Kind.FLOAT, torch.tan, 5),
    _call("fast_log", 1, Kind.FLOAT, torch.log, 2),
    # Relaxed ops, for the inside of a compound op. In float64 they are the exact ones.
    _call("fast_exp", 1, Kind.FLOAT, torch.exp, 2),
    _call("fast_reciprocal", 1, Kind.FLOAT, torch.reciprocal),
    _call("fast_sigmoid", 1, Kind.FLOAT, torch.sigmoid, 5),
    _call("fast_log_sigmoid", 1, Kind.FLOAT, torch.nn.functional.logsigmoid, 13),
    # These are only good enough for a result of 16 bits or fewer.
    _call("fast_expm1", 1, Kind.FLOAT, torch.expm1, 7),
    _call("fast_silu", 1, Kind.FLOAT, torch.nn.functional.silu, 6),
    _call("fast_gelu", 1, Kind.FLOAT, torch.nn.functional.gelu, 9),
    _call("fast_gelu_tanh", 1, Kind.FLOAT, _gelu_tanh, 7),
    _call("fast_silu_backward", 2, Kind.FLOAT, _silu_backward, 9),
    _call("fast_gelu_backward", 2, Kind.FLOAT, _gelu_backward, 14),
    _call("fast_gelu_tanh_backward", 2, Kind.FLOAT, _gelu_tanh_backward, 11),
)

OPS = {op.name: op for op in _ROWS}


def op_named(name: str) -> Op:
    return OPS[name]
