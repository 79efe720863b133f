"""The foreach ops, each of which maps the rule of a plain op over its lists."""

from dataclasses import replace
from functools import partial
from typing import Any

from fx_fuser.compat.internals import OpOverload
from fx_fuser.ir.tensor.value import Value
from fx_fuser.passes.convert.operands import Scalar, precise
from fx_fuser.passes.convert.registry import RULES, Call, Rule, aten, overloads, rule
from fx_fuser.passes.convert.rules import arithmetic, reductions

_NAMESAKES = """
    abs acos asin atan ceil cos cosh erf erfc exp expm1 floor frac lgamma log log10 log1p log2 neg reciprocal round
    rsqrt sigmoid sign sin sinh sqrt tan tanh trunc zero max copy add sub mul pow lerp maximum minimum
    clamp_min clamp_max
"""


def _map(single: Rule, call: Call, *arguments: Any) -> list[Any]:
    return [
        single(replace(call, results=(result,)), *(x[place] if isinstance(x, list) else x for x in arguments))
        for place, result in enumerate(call.results)
    ]


def _apply_rule(plain: OpOverload, *arguments: Any) -> Any:
    return RULES[plain](*arguments)


def _divide(call: Call, a: Value, b: Scalar) -> Value:
    """With a list of divisors, eager does not multiply by their reciprocals."""
    return precise(a, call.dtype) / precise(b, call.dtype)


def _norm(call: Call, x: Value, order: Scalar, dtype: object) -> Value:
    return reductions.vector_norm(call, x, order)


for _name in _NAMESAKES.split():
    _packet = getattr(aten, _name)
    _plain = _packet.default if _name in ("max", "round") else overloads(_packet)[0]
    rule(getattr(aten, f"_foreach_{_name}"))(partial(_map, partial(_apply_rule, _plain)))

rule(aten._foreach_div.List, aten._foreach_div.Scalar, aten._foreach_div.Tensor)(partial(_map, arithmetic.div))
rule(aten._foreach_div.ScalarList)(partial(_map, _divide))
rule(aten._foreach_addcmul.Scalar, aten._foreach_addcmul.ScalarList)(partial(_map, arithmetic.addcmul))
rule(aten._foreach_addcdiv.Scalar, aten._foreach_addcdiv.ScalarList)(partial(_map, arithmetic.addcdiv))
rule(aten._foreach_norm)(partial(_map, _norm))
