"""Arithmetic, with eager CUDA's roundings. It keeps host scalars at full precision, and nvcc contracts `a * b + c`."""

import torch

from fx_fuser.compat.internals import dynamo_fma
from fx_fuser.ir.dtypes import is_narrow_float
from fx_fuser.ir.tensor import compound
from fx_fuser.ir.tensor.build import require
from fx_fuser.ir.tensor.compound import inverse
from fx_fuser.ir.tensor.value import Value, apply, fma, lift, where
from fx_fuser.passes.convert.operands import Scalar, is_host, precise, rounded
from fx_fuser.passes.convert.registry import Call, aten, rule


@rule(aten.add, cheap=True)
def add(call: Call, a: Scalar, b: Scalar, alpha: Scalar = 1) -> Value:
    x, y = precise(a, call.dtype), precise(b, call.dtype)
    return x + y if alpha == 1 else fma(lift(alpha, call.opmath), y, x)


@rule(aten.sub, cheap=True)
def sub(call: Call, a: Scalar, b: Scalar, alpha: Scalar = 1) -> Value:
    x, y = precise(a, call.dtype), precise(b, call.dtype)
    return x - y if alpha == 1 else fma(lift(-alpha, call.opmath), y, x)


@rule(aten.rsub, cheap=True)
def rsub(call: Call, a: Scalar, b: Scalar, alpha: Scalar = 1) -> Value:
    return sub(call, b, a, alpha)


@rule(aten.mul, cheap=True)
def mul(call: Call, a: Scalar, b: Scalar) -> Value:
    return precise(a, call.dtype) * precise(b, call.dtype)


@rule(aten.div, aten.true_divide.Tensor, aten.true_divide.Scalar, cheap=True)
def div(call: Call, a: Scalar, b: Scalar, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(call, a, b)
    if rounding_mode and not call.dtype.is_floating_point:
        return apply("trunc_divide", rounded(a, call.dtype), rounded(b, call.dtype))
    if is_host(b):
        # Eager inverts in float64, unless it truncates. For a divisor that float32 holds, the two agree.
        in_double = rounding_mode is None and (not isinstance(b, Value) or b.dtype == torch.float64)
        reciprocal = inverse(b, torch.float64) if in_double else apply("reciprocal", lift(b, call.opmath))
        quotient = precise(a, call.dtype) * reciprocal.to(call.opmath)
    elif call.inside_compound:
        quotient = compound.divide(rounded(a, call.dtype), rounded(b, call.dtype), call.exact_math)
    else:
        quotient = rounded(a, call.dtype) / rounded(b, call.dtype)
    if rounding_mode is None:
        return quotient
    return apply("trunc", quotient if is_host(b) else rounded(quotient, call.dtype))


@rule(aten.floor_divide, cheap=True)
def floor_divide(call: Call, a: Scalar, b: Scalar) -> Value:
    x, y = rounded(a, call.dtype), precise(b, call.dtype)
    result = apply("floor_divide", x, y)
    if is_host(b) or not is_narrow_float(call.dtype):
        return result
    # Eager rounds the floor to the narrow type before it decides whether to step up.
    rest = apply("fmod", x, y)
    nearly = (x - rest) / y - (rest.ne(0) & (rest < 0).ne(y < 0)).to(call.opmath)
    below = rounded(apply("floor", nearly), call.dtype)
    return where(y.eq(0) | nearly.eq(0), result, where(nearly - below > 0.5, below + 1, below))


@rule(aten.addcmul, cheap=True)
def addcmul(call: Call, base: Value, a: Value, b: Value, value: Scalar = 1) -> Value:
    x, y, z = (precise(operand, call.dtype) for operand in (a, b, base))
    return fma(x, y, z) if value == 1 else fma(lift(value, call.opmath), x * y, z)


@rule(aten.addcdiv, cheap=True)
def addcdiv(call: Call, base: Value, a: Value, b: Value, value: Scalar = 1) -> Value:
    x, y, z = (rounded(operand, call.dtype) for operand in (a, b, base))
    return z + x / y if value == 1 else fma(lift(value, call.opmath), x / y, z)


@rule(dynamo_fma(), cheap=True)
def _multiply_add(call: Call, a: Scalar, b: Scalar, c: Scalar) -> Value:
    """What Dynamo makes of `addcmul_`, `addcdiv_` and `add_`, as in an optimizer's step."""
    return fma(*(precise(operand, call.dtype) for operand in (a, b, c)))


@rule(aten.lerp, cheap=True)
def lerp(call: Call, start: Value, end: Value, weight: Scalar) -> Value:
    return apply("lerp", rounded(start, call.dtype), rounded(end, call.dtype), precise(weight, call.dtype))


@rule(aten.pow, cheap=True)
def power(call: Call, base: Scalar, exponent: Scalar) -> Value:
    x = rounded(base, call.dtype)
    match exponent:
        case 0:
            return lift(1, call.dtype)
        case 1:
            return x
        case 2:
            return x * x
        case 3:
            return rounded(x * x, call.dtype) * x
        case -2:
            return apply("reciprocal", rounded(x * x, call.dtype))
        case 0.5 | -0.5 | -1:
            return apply({0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}[exponent], x)
    return apply("pow", x, rounded(exponent, call.dtype))


@rule(aten.ldexp.Tensor, cheap=True)
def ldexp(call: Call, x: Value, exponent: Value) -> Value:
    if exponent.dtype.is_floating_point:
        return rounded(x, call.dtype) * rounded(apply("exp2", exponent.widen()), exponent.dtype).to(call.opmath)
    require(call.dtype != torch.float64, "two to an integer power can overflow float64 where the product does not")
    return x.to(torch.float64) * apply("exp2", apply("minimum", exponent.to(torch.float64), 1000))
