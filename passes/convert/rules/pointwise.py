"""Elementwise functions, comparisons and selections."""

import math
from functools import partial

import torch

from fx_fuser.compat.internals import OpOverload, OpOverloadPacket
from fx_fuser.ir.dtypes import is_narrow_float
from fx_fuser.ir.ops import OPS
from fx_fuser.ir.tensor import build, compound
from fx_fuser.ir.tensor.build import require
from fx_fuser.ir.tensor.value import Value, apply, lift, where
from fx_fuser.passes.convert.operands import Scalar, common_dtype, constant, rounded, static
from fx_fuser.passes.convert.registry import Call, aten, has_rule, overloads, rule

_CHEAP_INSTRUCTIONS = 32  # which takes in tanh and erf, and leaves out the special functions

# Ops that are a row of the IR's table under another name.
_ROW_OF = {
    **{f"special_{name}": name for name in ("erfcx", "ndtri", "log_ndtr", "i1", "i0e", "i1e", "xlog1py", "zeta")},
    "special_modified_bessel_i0": "i0",
    "special_modified_bessel_i1": "i1",
    "sgn": "sign",
    "clamp_min": "maximum",
    "clamp_max": "minimum",
    "__lshift__": "bitwise_left_shift",
    "__rshift__": "bitwise_right_shift",
}


def _row(name: str, call: Call, *operands: Scalar) -> Value:
    return apply(name, *(rounded(x, call.dtype) for x in operands))


def _register_row(name: str, *targets: OpOverload | OpOverloadPacket) -> None:
    rule(*targets, cheap=OPS[name].cost <= _CHEAP_INSTRUCTIONS)(partial(_row, name))


def register_remaining_rows() -> None:
    """A row that is named after an op with no rule of its own is that op, applied in the dtype of its result."""
    for name in OPS:
        if (
            hasattr(aten, name)
            and (targets := list(overloads(getattr(aten, name))))
            and not any(map(has_rule, targets))
        ):
            _register_row(name, *targets)


def _to_integer(name: str, call: Call, x: Value) -> Value:
    return _row(name, call, x) if x.dtype.is_floating_point else x


def _compare(name: str, reflected: bool, call: Call, a: Scalar, b: Scalar) -> Value:
    dtype = common_dtype(a, b)
    return apply(name, *(rounded(x, dtype) for x in ((b, a) if reflected else (a, b))))


def _logical(name: str, call: Call, *operands: Value) -> Value:
    return apply(name, *(x.to(torch.bool) for x in operands))


def _classify(name: str, call: Call, x: Value) -> Value | bool:
    return apply(name, x.widen()) if x.dtype.is_floating_point else False


for _name, _row_name in _ROW_OF.items():
    _register_row(_row_name, getattr(aten, _name))
for _name in ("floor", "ceil", "trunc", "round"):
    rule(getattr(aten, _name).default, cheap=True)(partial(_to_integer, _name))
for _name, _row_name in {"eq": "eq", "ne": "ne", "lt": "lt", "le": "le", "gt": "lt", "ge": "le"}.items():
    rule(getattr(aten, _name), cheap=True)(partial(_compare, _row_name, _name != _row_name))
for _name in ("and", "or", "xor", "not"):
    rule(getattr(aten, f"logical_{_name}"), cheap=True)(partial(_logical, f"bitwise_{_name}"))
for _name in ("isnan", "isinf"):
    rule(getattr(aten, _name), cheap=True)(partial(_classify, _name))


@rule(aten.exp, cheap=True)
def _exp(call: Call, x: Value) -> Value:
    return compound.exp(rounded(x, call.dtype), exact=call.exact_math or not call.inside_compound)


@rule(aten.where.self, cheap=True)
def _where(call: Call, condition: Value, a: Scalar, b: Scalar) -> Value:
    return where(condition.to(torch.bool), lift(a, call.dtype), lift(b, call.dtype))


@rule(aten.masked_fill, cheap=True)
def _masked_fill(call: Call, x: Value, mask: Value, value: Scalar) -> Value:
    return where(mask, lift(value, call.dtype), x)


@rule(aten.clamp, cheap=True)
def clamp(call: Call, x: Value, low: Scalar | None, high: Scalar | None) -> Value:
    x = rounded(x, call.dtype)
    for name, limit in (("maximum", low), ("minimum", high)):
        if limit is not None:
            x = apply(name, x, rounded(limit, call.dtype))
    return x


@rule(aten.signbit, cheap=True)
def _signbit(call: Call, x: Value) -> Value:
    return apply("signbit", x.widen())


@rule(aten.isposinf, cheap=True)
def _isposinf(call: Call, x: Value) -> Value | bool:
    return x.dtype.is_floating_point and x.widen().eq(math.inf)


@rule(aten.isneginf, cheap=True)
def _isneginf(call: Call, x: Value) -> Value | bool:
    return x.dtype.is_floating_point and x.widen().eq(-math.inf)


@rule(aten.nan_to_num, cheap=True)
def _nan_to_num(call: Call, x: Value, nan: Scalar | None, high: Scalar | None, low: Scalar | None) -> Value:
    if not x.dtype.is_floating_point:
        return x
    wide, limits = x.widen(), torch.finfo(x.dtype)
    for found, given, default in (
        (wide.ne(wide), nan, 0.0),
        (wide.eq(math.inf), high, limits.max),
        (wide.eq(-math.inf), low, limits.min),
    ):
        x = where(found, lift(default if given is None else given, x.dtype), x)
    return x


@rule(aten.nextafter, cheap=True)
def _nextafter(call: Call, a: Value, b: Value) -> Value:
    if not is_narrow_float(call.dtype):
        return _row("nextafter", call, a, b)
    x, y = rounded(a, call.dtype), rounded(b, call.dtype)
    bits = Value(build.bitcast(a.to(call.dtype).node, torch.int16))
    from_zero = where(y < 0, lift(1 - 2**15, torch.int16), 1)
    stepped = where(x.eq(0), from_zero, where((x < y).eq(x > 0), bits + 1, bits - 1))
    result = Value(build.bitcast(stepped.node, call.dtype)).widen()
    return where(x.eq(y), y, where((x < y) | (x > y), result, math.nan))


@rule(aten.round.decimals, cheap=True)
def _round_decimals(call: Call, x: Value, decimals: int) -> Value:
    require(x.dtype.is_floating_point, "it rounds integers to decimals")
    scale = rounded(10.0 ** abs(static(decimals, "decimals")), call.dtype)
    there, back = ("div", "mul") if decimals < 0 else ("mul", "div")
    return apply(back, apply("round", rounded(apply(there, x.widen(), scale), call.dtype)), scale)


@rule(aten.heaviside, cheap=True)
def _heaviside(call: Call, x: Value, at_zero: Value) -> Value:
    return where(x.widen().eq(0), at_zero.to(call.dtype), (x.widen() > 0).to(call.dtype))


@rule(aten.angle, cheap=True)
def _angle(call: Call, x: Value) -> Value:
    x = rounded(x, call.dtype)
    return where(x.ne(x), x, where(x < 0, lift(math.pi, x.dtype), 0))


@rule(aten.deg2rad, cheap=True)
def _deg2rad(call: Call, x: Value) -> Value:
    return rounded(x, call.dtype) * (math.pi / 180)


@rule(aten.rad2deg, cheap=True)
def _rad2deg(call: Call, x: Value) -> Value:
    return rounded(x, call.dtype) * (180 / math.pi)


@rule(aten.special_entr, cheap=True)
def _entropy(call: Call, x: Value) -> Value:
    x = rounded(x, call.dtype)
    return where(x < 0, -math.inf, where(x.eq(0), 0, -x * apply("log", x)))


@rule(aten.special_spherical_bessel_j0, cheap=True)
def _spherical_bessel_j0(call: Call, x: Value) -> Value:
    x = rounded(x, call.dtype)
    return where(apply("isinf", x), 0, where(x.eq(0), 1, apply("sin", x) / x))


@rule(aten.polygamma)
def _polygamma(call: Call, order: int, x: Value) -> Value:
    n = static(order, "order")
    require(n >= 0, "eager refuses a negative order")
    if n < 2:
        return _row(("digamma", "trigamma")[n], call, x)
    factorial = apply("exp", apply("lgamma", lift(n + 1, call.opmath)))
    return (factorial if n % 2 else -factorial) * apply("zeta", n + 1, rounded(x, call.dtype))


@rule(aten.frexp.Tensor, cheap=True)
def _frexp(call: Call, x: Value) -> tuple[Value, Value]:
    return apply("mantissa", x.widen()), apply("exponent", x.widen())


@rule(aten.logit, cheap=True)
def _logit(call: Call, x: Value, eps: Scalar | None) -> Value:
    x = rounded(x, call.dtype)
    if eps is not None and constant(eps, "eps") >= 0:
        low = lift(eps, x.dtype)
        x = where(x < low, low, where(x > 1 - low, 1 - low, x))
    return apply("log", x / (1 - x))


@rule(aten.logit_backward, cheap=True)
def _logit_backward(call: Call, grad: Value, x: Value, eps: Scalar | None) -> Value:
    x = rounded(x, call.dtype)
    clamped = eps is not None and constant(eps, "eps") >= 0
    low = lift(eps if clamped and eps is not None else 0, x.dtype)
    return where((x < low) | (x > 1 - low), 0 if clamped else math.nan, rounded(grad, call.dtype) / (x * (1 - x)))


@rule(aten.native_dropout_backward, aten._masked_scale, cheap=True)
def _dropout_backward(call: Call, grad: Value, mask: Value, scale: Scalar) -> Value:
    return mask.to(call.opmath) * grad.to(call.opmath) * lift(scale, call.opmath)
