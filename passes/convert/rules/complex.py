"""Ops on complex tensors. `ir/tensor/complex.py` has the formulas, and a linear op is its real rule on each part.

These rules get a `Complex` for each complex tensor, and their `Call` describes a complex result by its parts.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fx_fuser.compat.internals import OpOverload, dynamo_fma
from fx_fuser.ir.dtypes import compute_dtype
from fx_fuser.ir.index import Index
from fx_fuser.ir.reducers import MAX, SUM
from fx_fuser.ir.tensor import complex as cx
from fx_fuser.ir.tensor import compound
from fx_fuser.ir.tensor.build import require
from fx_fuser.ir.tensor.complex import Complex, ComplexTerm, lift_complex
from fx_fuser.ir.tensor.value import Value, apply, lift, where
from fx_fuser.passes.convert.operands import common_dtype, is_host, reduced_axes
from fx_fuser.passes.convert.registry import (
    RULES,
    Call,
    aten,
    complex_rule,
    has_rule,
    overloads,
    prims,
    rule_parameters,
)
from fx_fuser.passes.convert.rules import reductions

# Ops that only move, fill, convert or add up elements.
_LINEAR = """
    alias detach lift_fresh lift_fresh_copy expand _unsafe_view _reshape_alias _reshape_copy squeeze unsqueeze permute
    transpose t slice narrow_copy select split split_with_sizes unsafe_split unsafe_split_with_sizes unbind diagonal
    unfold flip repeat pixel_shuffle pixel_unshuffle channel_shuffle as_strided alias_copy detach_copy expand_copy
    squeeze_copy unsqueeze_copy permute_copy transpose_copy t_copy slice_copy select_copy split_copy unbind_copy
    split_with_sizes_copy diagonal_copy unfold_copy as_strided_copy as_strided_scatter _to_copy clone copy
    zeros zeros_like new_zeros zero empty empty_like new_empty empty_strided empty_permuted new_empty_strided
    full full_like new_full fill scalar_tensor linspace where masked_fill cat stack roll slice_scatter select_scatter
    diagonal_scatter slice_backward select_backward diagonal_backward unfold_backward diag_embed tril triu
    constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward
    replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward im2col col2im
    embedding gather index_select index _unsafe_index take put index_put _unsafe_index_put _index_put_impl index_copy
    index_fill scatter_add masked_scatter masked_scatter_backward sum mean cumsum trace
"""
# In their schemas, the arguments that hold elements. Both parts share the others, such as indices and masks.
_ELEMENTS = "self a tensors other src source values value fill_value s start end weight grad grad_in grad_output"


def _parts(x: Any) -> tuple[Any, Any]:
    if isinstance(x, list):
        pairs = list(map(_parts, x))
        return [real for real, _ in pairs], [imag for _, imag in pairs]
    if isinstance(x, Complex | complex):
        return x.real, x.imag
    return x, lift(0, x.dtype).expand(x.shape) if isinstance(x, Value) else 0


def _by_parts(target: OpOverload, call: Call, *arguments: Any) -> Any:
    """A real result keeps the real part, as a cast does, and a bool tells whether either part is nonzero."""
    holds_elements = (x.name in _ELEMENTS.split() and "int" not in str(x.type) for x in rule_parameters(target))
    split = [_parts(x) if holds else (x, x) for x, holds in zip(arguments, holds_elements, strict=True)]
    real, imag = (RULES[target](call, *(pair[side] for pair in split)) for side in (0, 1))

    def joined(real: Any, imag: Any) -> Any:
        z = Complex(lift(real, call.dtype), lift(imag, call.dtype))
        return z if call.is_complex else z.real | z.imag if call.dtype == torch.bool else z.real

    return list(map(joined, real, imag)) if isinstance(real, list) else joined(real, imag)


_LINEAR_OVERLOADS = (aten.view.default, aten.view_copy.default, aten.copy_.default, prims.convert_element_type.default)
for _target in overloads(*_LINEAR_OVERLOADS, *(getattr(aten, name) for name in _LINEAR.split())):
    if has_rule(_target):
        complex_rule(_target)(partial(_by_parts, _target))
for _target in overloads(aten.ones, aten.ones_like, aten.new_ones, aten.eye):
    if has_rule(_target):
        complex_rule(_target)(RULES[_target])


def _scatter(target: OpOverload, call: Call, *arguments: Any) -> Any:
    require("multiply" not in arguments, "it multiplies complex numbers as it scatters them")
    return _by_parts(target, call, *arguments)


for _target in overloads(aten.scatter):
    complex_rule(_target)(partial(_scatter, _target))


@complex_rule(aten.index_add)
def _index_add(call: Call, x: Complex, dim: int, index: Value, source: Complex, alpha: ComplexTerm) -> Any:
    updates = source if alpha == 1 else _wide(call, source) * alpha
    return _by_parts(aten.index_add.default, call, x, dim, index, updates.map(lambda part: part), 1)


def _wide(call: Call, x: ComplexTerm) -> Complex:
    """An operand as the op computes with it: rounded to the result's dtype, unless it is a number."""
    is_number = not isinstance(x, Complex) and is_host(x)  # type: ignore[arg-type]
    return lift_complex(x if is_number else lift_complex(x, call.dtype), call.opmath)


def _own(z: ComplexTerm) -> Complex:
    """An operand of an op whose result is not of its dtype."""
    assert isinstance(z, Complex | Value)
    return lift_complex(z, compute_dtype(z.part_dtype if isinstance(z, Complex) else z.dtype))


def _formula(*targets: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a function of the op's arguments, each as a `Complex` of the type in which the op computes."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        complex_rule(*targets)(lambda call, *arguments: function(*(_wide(call, x) for x in arguments)))
        return function

    return register


for _name, _function in cx.FUNCTIONS.items():
    _formula(getattr(aten, _name))(_function)
_formula(aten._conj, aten._conj_physical)(Complex.conj)
_formula(aten._neg_view)(operator.neg)
_formula(aten.add)(cx.add)
_formula(aten.mul)(operator.mul)
_formula(aten.abs)(cx.absolute)
_formula(aten.angle)(cx.angle)
_formula(aten.view_as_real, aten.view_as_real_copy)(Complex.pairs)


@complex_rule(aten.view_as_complex, aten.view_as_complex_copy)
def _view_as_complex(call: Call, pairs: Value) -> Complex:
    return cx.from_pairs(pairs)


@complex_rule(aten.complex)
def _complex(call: Call, real: Value, imag: Value) -> Complex:
    return Complex(real, imag)


@complex_rule(aten.polar)
def _polar(call: Call, radius: Value, turn: Value) -> Complex:
    return cx.polar(radius.widen(), turn.widen())


@complex_rule(aten.sub)
def _sub(call: Call, a: ComplexTerm, b: ComplexTerm, alpha: Any) -> Complex:
    return cx.add(_wide(call, a), _wide(call, b), -alpha)


@complex_rule(aten.rsub)
def _rsub(call: Call, a: ComplexTerm, b: ComplexTerm, alpha: Any) -> Complex:
    return _sub(call, b, a, alpha)


@complex_rule(aten.div.Tensor, aten.div.Scalar, aten.true_divide.Tensor, aten.true_divide.Scalar)
def _div(call: Call, a: ComplexTerm, b: Any) -> Complex:
    """Eager multiplies by the reciprocal of a number."""
    if isinstance(b, Complex) or not is_host(b):
        return _wide(call, a) / _wide(call, b)
    return _wide(call, a) * (_wide(call, 1) / b)


@complex_rule(aten.pow)
def _power(call: Call, base: ComplexTerm, exponent: ComplexTerm) -> ComplexTerm:
    z = _wide(call, base)
    match exponent:
        case 0:
            return 1
        case 1:
            return z
        case 2:
            return z * z
        case 0.5:
            return cx.sqrt(z)
        case -0.5:
            return cx.rsqrt(z)
        case -1:
            return cx.reciprocal(z)
    return 1 if base == 1 else cx.power(z, _wide(call, exponent))


@complex_rule(aten.logspace)
def _logspace(call: Call, start: ComplexTerm, end: ComplexTerm, steps: Index, base: ComplexTerm) -> Complex:
    require(call.is_complex, "eager refuses its arguments")
    return cx.power(_wide(call, base), _by_parts(aten.linspace.default, call, start, end, steps))


@complex_rule(aten.ldexp.Tensor)
def _ldexp(call: Call, x: ComplexTerm, exponent: ComplexTerm) -> Complex:
    return _wide(call, x) * cx.exp2(_wide(call, exponent))


@_formula(aten.addcmul)
def _addcmul(base: Complex, a: Complex, b: Complex, value: Complex) -> Complex:
    return base + value * a * b


@_formula(aten.addcdiv)
def _addcdiv(base: Complex, a: Complex, b: Complex, value: Complex) -> Complex:
    return base + value * (a / b)


@_formula(dynamo_fma())
def _multiply_add(a: Complex, b: Complex, c: Complex) -> Complex:
    return a * b + c


@_formula(aten.lerp)
def _lerp(start: Complex, end: Complex, weight: Complex) -> Complex:
    gap = end - start
    return cx.choose(cx.absolute(weight) < 0.5, start + weight * gap, end + gap * (weight - 1))


@_formula(aten.sinc)
def _sinc(z: Complex) -> Complex:
    return cx.choose(cx.is_nonzero(z), cx.sin(z * math.pi) / (z * math.pi), lift_complex(1, z.part_dtype))


@_formula(aten.silu)
def _silu(z: Complex) -> Complex:
    return z / (cx.exp(-z) + 1)


@_formula(aten.sigmoid_backward)
def _sigmoid_backward(grad: Complex, y: Complex) -> Complex:
    return grad * ((-y + 1) * y).conj()


@_formula(aten.tanh_backward)
def _tanh_backward(grad: Complex, y: Complex) -> Complex:
    return grad * (-(y * y) + 1).conj()


@_formula(aten.logaddexp)
def _logaddexp(a: Complex, b: Complex) -> Complex:
    """The smaller is taken relative to the larger, and two of one infinite size are added as they are."""
    low, high = cx.choose(a.real < b.real, a, b), cx.choose(a.real < b.real, b, a)
    infinite = cx.choose(low.real < 0, low, cx.log(cx.exp(low) + cx.exp(high)))
    return cx.choose(apply("isinf", low.real) & low.real.eq(high.real), infinite, cx.log1p(cx.exp(low - high)) + high)


@complex_rule(aten.eq)
def _equal(call: Call, a: ComplexTerm, b: ComplexTerm) -> Value:
    dtype = common_dtype(*(_parts(x)[0] for x in (a, b)))
    dtype = compute_dtype(dtype if dtype.is_floating_point else torch.get_default_dtype())
    return cx.equal(lift_complex(a, dtype), lift_complex(b, dtype))


@complex_rule(aten.ne)
def _unequal(call: Call, a: ComplexTerm, b: ComplexTerm) -> Value:
    return ~_equal(call, a, b)


@complex_rule(aten.isnan)
def _isnan(call: Call, z: Complex) -> Value:
    return cx.is_nan(_own(z))


@complex_rule(aten.isinf)
def _isinf(call: Call, z: Complex) -> Value:
    return cx.is_inf(_own(z))


@complex_rule(aten.nan_to_num)
def _nan_to_num(call: Call, z: Complex, *replacements: Any) -> Complex:
    return z.map(lambda part: RULES[aten.nan_to_num.default](call, part, *replacements))


def _of_real(measure: Callable[[Complex], Value], target: OpOverload, call: Call, *arguments: Any) -> Any:
    """The op's real rule, on a real measure of each complex tensor."""
    return RULES[target](call, *(measure(_own(x)) if isinstance(x, Complex) else x for x in arguments))


_OF_TRUTH = (aten.logical_and, aten.logical_or, aten.logical_xor, aten.logical_not, aten.any, aten.all)
for _target in overloads(*_OF_TRUTH, aten.count_nonzero):
    complex_rule(_target)(partial(_of_real, cx.is_nonzero, _target))
for _target in overloads(aten.linalg_vector_norm, aten.norm):
    complex_rule(_target)(partial(_of_real, cx.absolute, _target))


@complex_rule(aten.dist)
def _dist(call: Call, a: ComplexTerm, b: ComplexTerm, order: Any) -> Value:
    return reductions.vector_norm(call, cx.absolute(_wide(call, a) - _wide(call, b)), order)


@complex_rule(aten.nansum)
def _nansum(call: Call, x: ComplexTerm, dims: reductions.Dims, keepdim: bool) -> Complex:
    z = _wide(call, x)
    return z.map(lambda part: reductions.fold(SUM, call, where(cx.is_nan(z), 0, part), dims))


@complex_rule(aten.logsumexp)
def _logsumexp(call: Call, x: Complex, dims: reductions.Dims, keepdim: bool) -> Complex:
    z, axes = _wide(call, x), reduced_axes(dims, len(x.shape))
    peak = z.real.reduce(MAX, axes)
    peak = where(apply("isinf", peak), 0, peak)
    return cx.log(cx.exp(z - peak).map(lambda part: compound.total(part, axes))) + peak


def _moments(takes_root: bool, call: Call, z: Complex, *options: Any) -> Any:
    """The variance is the sum of the parts' variances. An op with a second result gives the mean too."""
    real, imag = (RULES[aten.var_mean.correction](call, part, *options) for part in (z.real, z.imag))
    spread = apply("sqrt", real[0] + imag[0]) if takes_root else real[0] + imag[0]
    return spread if len(call.results) == 1 else (spread, Complex(real[1], imag[1]))


complex_rule(aten.var, aten.var_mean)(partial(_moments, False))
complex_rule(aten.std, aten.std_mean)(partial(_moments, True))
