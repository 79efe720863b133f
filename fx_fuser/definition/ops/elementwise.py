"""Unary, binary and ternary ops. As in nvFuser, arithmetic on a 16-bit or 8-bit float gives `Float`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from fx_fuser.definition.layouts import order_of
from fx_fuser.definition.ops.operands import Moved, Operand, Tensor, common_dtype, common_shape, is_declared_unsigned
from fx_fuser.definition.ops.registry import operation
from fx_fuser.definition.trace import Host, Ordered, Trace, Unsigned
from fx_fuser.ir.dtypes import compute_dtype, dtype_name
from fx_fuser.ir.ops import Kind
from fx_fuser.ir.tensor import value as values
from fx_fuser.ir.tensor.build import IllFormed, require
from fx_fuser.ir.tensor.complex import Complex
from fx_fuser.ir.tensor.nodes import Constant
from fx_fuser.ir.tensor.value import Value, apply, lift

Formula = Callable[..., Value]


@dataclass(frozen=True, slots=True)
class Typing:
    """Which operands an elementwise op takes, and how their types give its result's."""

    accepts: Kind = Kind.ANY
    floats: bool = False  # integers become `Float`
    narrows: bool = False  # the result is rounded back to the operands' type
    logical: bool = False  # the operands are read as truth values


_USUAL, _FLOATS, _KEEPS = Typing(), Typing(floats=True), Typing(narrows=True)
_BITS, _INTEGERS, _LOGICAL = Typing(Kind.BITS), Typing(Kind.INT), Typing(logical=True)


def _compute(trace: Trace, formula: Formula, typing: Typing, *operands: Value) -> Value:
    for x in operands:
        takes = "integers" if typing.accepts == Kind.INT else "integers or bools"
        require(Kind.of(x.dtype) in typing.accepts, f"it takes {takes}, not {dtype_name(x.dtype)}")
    dtype = torch.bool if typing.logical else common_dtype(operands)
    if typing.floats and not dtype.is_floating_point:
        dtype = torch.float32
    shape = common_shape(trace, [x.shape for x in operands])
    result = formula(*(x.to(compute_dtype(dtype)).expand(shape) for x in operands))
    return like(operands, result.to(dtype) if typing.narrows else result)


def like(operands: Sequence[Value], result: Value) -> Value:
    """An op on scalars gives a scalar."""
    return (Host if all(isinstance(x, Host) for x in operands) else Value)(result.node)


def _unary(name: str, typing: Typing, formula: Formula | None = None) -> None:
    @operation(f"ops.{name}")
    def unary(trace: Trace, arg: Operand) -> Value:
        return _compute(trace, formula or partial(apply, name), typing, arg)


def _binary(name: str, typing: Typing, formula: Formula | None = None) -> None:
    @operation(f"ops.{name}")
    def binary(trace: Trace, lhs: Operand, rhs: Operand) -> Value:
        return _compute(trace, formula or partial(apply, name), typing, lhs, rhs)


def _ternary(name: str, typing: Typing, formula: Formula) -> None:
    @operation(f"ops.{name}")
    def ternary(trace: Trace, arg1: Operand, arg2: Operand, arg3: Operand) -> Value:
        return _compute(trace, formula, typing, arg1, arg2, arg3)


def _on_floats(name: str, otherwise: Formula, x: Value) -> Value:
    return apply(name, x) if x.dtype.is_floating_point else otherwise(x)


def _everywhere(truth: bool, x: Value) -> Value:
    return lift(truth, torch.bool).expand(x.shape)


def _is_infinity(sign: int, x: Value) -> Value:
    return x.eq(sign * math.inf) if x.dtype.is_floating_point else _everywhere(False, x)


def _power(base: Value, exponent: Value) -> Value:
    is_square = isinstance(exponent.node, Constant) and exponent.node.value == 2
    return base * base if is_square else apply("pow", base, exponent)


def _logical_right_shift(x: Value, count: Value) -> Value:
    """Shift in one zero by hand. After that the number is not negative, and the arithmetic shift does the rest."""
    halved = apply("bitwise_right_shift", x, 1) & torch.iinfo(x.dtype).max
    return values.where(count.eq(0), x, apply("bitwise_right_shift", halved, count - 1))


for _name in (
    *("acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "sin", "sinh", "tan", "tanh"),
    *("erf", "erfc", "erfinv", "lgamma", "exp", "exp2", "expm1", "log", "log10", "log1p", "log2"),
    *("reciprocal", "rsqrt", "sqrt", "sigmoid"),
):
    _unary(_name, _FLOATS)
_unary("erfcinv", _FLOATS, lambda x: apply("ndtri", x * 0.5) * -math.sqrt(0.5))
_unary("silu", Typing(floats=True, narrows=True))
_unary("neg", _USUAL)
_unary("abs", _KEEPS)
_unary("sign", _KEEPS)
_unary("relu", _KEEPS, lambda x: apply("maximum", x, 0))
_unary("frac", _KEEPS, partial(_on_floats, "frac", lambda x: x * 0))
for _name in ("ceil", "floor", "round", "trunc"):
    _unary(_name, _KEEPS, partial(_on_floats, _name, lambda x: x))
for _name, _of_integers in (("isfinite", True), ("isinf", False), ("isnan", False)):
    _unary(_name, _USUAL, partial(_on_floats, _name, partial(_everywhere, _of_integers)))
_unary("isposinf", _USUAL, partial(_is_infinity, 1))
_unary("isneginf", _USUAL, partial(_is_infinity, -1))
_unary("isreal", _USUAL, partial(_everywhere, True))
_unary("signbit", _USUAL)
_unary("bitwise_not", _BITS)
_unary("logical_not", _LOGICAL, lambda x: ~x)

for _name in ("add", "sub", "mul", "fmod", "remainder", "minimum", "maximum", "eq", "ne", "lt", "le"):
    _binary(_name, _USUAL)
_binary("gt", _USUAL, lambda a, b: b < a)
_binary("ge", _USUAL, lambda a, b: b <= a)
_binary("div", _USUAL, lambda a, b: apply("div" if a.dtype.is_floating_point else "trunc_divide", a, b))
_binary("truediv", _FLOATS, lambda a, b: a / b)
_binary("mod", _INTEGERS, partial(apply, "fmod"))
_binary("pow", _USUAL, _power)
_binary("atan2", _FLOATS)
_binary("nextafter", _FLOATS)
for _name in ("and", "or", "xor"):
    _binary(f"bitwise_{_name}", _BITS)
for _name in ("and", "or"):
    _binary(f"logical_{_name}", _LOGICAL, partial(apply, f"bitwise_{_name}"))
for _name in ("bitwise_left_shift", "bitwise_right_shift", "gcd"):
    _binary(_name, _INTEGERS)
_binary("logical_right_shift", _INTEGERS, _logical_right_shift)

_ternary("add_alpha", _USUAL, lambda a, b, alpha: a + b * alpha)
_ternary("sub_alpha", _USUAL, lambda a, b, alpha: a - b * alpha)
_ternary("lerp", _FLOATS, partial(apply, "lerp"))
_ternary("threshold", _KEEPS, lambda x, threshold, value: values.where(x <= threshold, value, x))


@operation("ops.addcmul")
def _addcmul(trace: Trace, arg1: Operand, arg2: Operand, arg3: Operand, arg4: Host) -> Value:
    return _compute(trace, lambda base, a, b, scale: base + a * (b * scale), _USUAL, arg1, arg2, arg3, arg4)


@operation("ops.clamp")
def _clamp(trace: Trace, arg: Operand, min_val: Host | None = None, max_val: Host | None = None) -> Value:
    for name, limit in (("maximum", min_val), ("minimum", max_val)):
        if limit is not None:
            arg = _compute(trace, partial(apply, name), _KEEPS, arg, limit)
    return arg


@operation("ops.where")
def _where(trace: Trace, condition: Operand, arg1: Operand, arg2: Operand) -> Value:
    operands, dtype = (condition, arg1, arg2), common_dtype((arg1, arg2))
    shape = common_shape(trace, [x.shape for x in operands])
    return like(operands, values.where(condition.expand(shape), arg1.to(dtype), arg2.to(dtype)))


@operation("ops.cast")
def _cast(trace: Trace, arg: Moved, dtype: torch.dtype) -> Value:
    keeps_bits = Kind.of(dtype) == Kind.INT
    require(keeps_bits or not is_declared_unsigned(trace, arg), "UInt64 can be cast only to another integer")
    return like([arg], trace.current(arg).to(dtype))


@operation("ops.set", "ops.real")
def _set(trace: Trace, arg: Moved) -> Value:
    return arg if isinstance(arg, Unsigned) else like([arg], trace.current(arg))


@operation("ops.imag")
def _imag(trace: Trace, arg: Operand) -> Value:
    raise IllFormed(f"it takes complex numbers, not {dtype_name(arg.dtype)}")


@operation("ops.complex")
def _complex(trace: Trace, lhs: Operand, rhs: Operand) -> Complex:
    real, imag = (_compute(trace, pick, _FLOATS, lhs, rhs) for pick in (lambda a, _: a, lambda _, b: b))
    return Complex(real, imag)


@operation("ops.segment_set")
def _segment_set(trace: Trace, arg: Operand) -> Value:
    return arg if isinstance(arg, Host) else trace.store([arg])[0]


@operation("ops.stride_order")
def _stride_order(trace: Trace, arg: Tensor, stride_order: Sequence[int]) -> Value:
    return Ordered(arg.node, order_of(stride_order, arg.rank))
