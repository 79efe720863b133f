"""Activations and their gradients. Each is computed wide and rounded once."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from fx_fuser.ir.tensor.build import require
from fx_fuser.ir.tensor.value import Value, apply, concat, fma, where
from fx_fuser.passes.convert.operands import axis_of, precise, rounded
from fx_fuser.passes.convert.registry import Call, Rule, aten, rule


def formula(*targets: Any) -> Callable[[Rule], Rule]:
    """Register a rule that is given its tensors and numbers as values of the type in which it computes."""

    def register(function: Rule) -> Rule:
        @rule(*targets, cheap=True)
        @wraps(function)
        def widened(call: Call, *arguments: Any) -> Any:
            return function(call, *(x if isinstance(x, bool | str) else precise(x, call.dtype) for x in arguments))

        return function

    return register


def _relaxed(call: Call, name: str, *operands: Value) -> Value:
    return apply(f"fast_{name}" if call.may_approximate else name, *operands)


def _gelu_row(approximate: str) -> str:
    require(approximate in ("none", "tanh"), f"there is no {approximate!r} approximation of GELU")
    return "gelu_tanh" if approximate == "tanh" else "gelu"


@formula(aten.gelu)
def _gelu(call: Call, x: Value, approximate: str) -> Value:
    return _relaxed(call, _gelu_row(approximate), x)


@formula(aten.gelu_backward)
def _gelu_backward(call: Call, grad: Value, x: Value, approximate: str) -> Value:
    return _relaxed(call, f"{_gelu_row(approximate)}_backward", grad, x)


@formula(aten.silu)
def _silu(call: Call, x: Value) -> Value:
    return _relaxed(call, "silu", x)


@formula(aten.silu_backward.default)
def _silu_backward(call: Call, grad: Value, x: Value) -> Value:
    return _relaxed(call, "silu_backward", grad, x)


@formula(aten.sigmoid_backward)
def _sigmoid_backward(call: Call, grad: Value, y: Value) -> Value:
    return grad * (1 - y) * y


@formula(aten.tanh_backward)
def _tanh_backward(call: Call, grad: Value, y: Value) -> Value:
    return grad * fma(-y, y, 1)


@formula(aten.relu)
def _relu(call: Call, x: Value) -> Value:
    return apply("maximum", x, 0)


@formula(aten.threshold)
def _threshold(call: Call, x: Value, threshold: Value, value: Value) -> Value:
    return where(x <= rounded(threshold, call.dtype), value, x)


@formula(aten.threshold_backward)
def _threshold_backward(call: Call, grad: Value, x: Value, threshold: Value) -> Value:
    """Selecting among narrow values spares a rounding that would change nothing."""
    return where(x <= rounded(threshold, call.dtype), 0, grad.to(call.dtype))


@formula(aten.leaky_relu, aten._prelu_kernel)
def _leaky_relu(call: Call, x: Value, slope: Value) -> Value:
    return where(x > 0, x, x * slope)


@formula(aten.leaky_relu_backward)
def _leaky_relu_backward(call: Call, grad: Value, x: Value, slope: Value, is_result: bool) -> Value:
    return where(x > 0, grad, grad * slope)


@formula(aten._prelu_kernel_backward)
def _prelu_backward(call: Call, grad: Value, x: Value, slope: Value) -> tuple[Value, Value]:
    return where(x > 0, grad, grad * slope), where(x > 0, 0, x * grad)


@formula(aten.elu)
def _elu(call: Call, x: Value, alpha: Value, scale: Value, input_scale: Value) -> Value:
    return where(x > 0, x * scale, _relaxed(call, "expm1", x * input_scale) * (alpha * scale))


@formula(aten.celu)
def _celu(call: Call, x: Value, alpha: Value) -> Value:
    return where(x > 0, x, _relaxed(call, "expm1", x * (1 / alpha)) * alpha)


@formula(aten.elu_backward)
def _elu_backward(
    call: Call, grad: Value, alpha: Value, scale: Value, input_scale: Value, is_result: bool, x: Value
) -> Value:
    slope = x + alpha * scale if is_result else alpha * scale * apply("exp", x * input_scale)
    return where(x <= 0, grad * input_scale * slope, grad * scale)


@formula(aten.hardtanh)
def _hardtanh(call: Call, x: Value, low: Value | float, high: Value | float) -> Value:
    return apply("minimum", apply("maximum", x, low), high)


@formula(aten.hardtanh_backward)
def _hardtanh_backward(call: Call, grad: Value, x: Value, low: Value, high: Value) -> Value:
    return where((x <= low) | (x >= high), 0, grad)


@formula(aten.hardsigmoid)
def _hardsigmoid(call: Call, x: Value) -> Value:
    return _hardtanh(call, x + 3, 0, 6) * (1 / 6)


@formula(aten.hardsigmoid_backward)
def _hardsigmoid_backward(call: Call, grad: Value, x: Value) -> Value:
    return where((x > -3) & (x < 3), grad * (1 / 6), 0)


@formula(aten.hardswish)
def _hardswish(call: Call, x: Value) -> Value:
    return x * _hardtanh(call, x + 3, 0, 6) * (1 / 6)


@formula(aten.hardswish_backward)
def _hardswish_backward(call: Call, grad: Value, x: Value) -> Value:
    return where(x <= -3, 0, where(x < 3, grad * fma(x, 1 / 3, 0.5), grad))


@formula(aten.hardshrink)
def _hardshrink(call: Call, x: Value, limit: Value) -> Value:
    return _shrink_backward(call, x, x, limit)


@formula(aten.softshrink)
def _softshrink(call: Call, x: Value, limit: Value) -> Value:
    return _shrink_backward(call, x - apply("copysign", rounded(limit, call.dtype), x), x, limit)


@formula(aten.hardshrink_backward, aten.softshrink_backward)
def _shrink_backward(call: Call, grad: Value, x: Value, limit: Value) -> Value:
    return where(apply("abs", x) <= rounded(limit, call.dtype), 0, grad)


@formula(aten.softplus)
def _softplus(call: Call, x: Value, beta: Value, threshold: Value) -> Value:
    scaled = x * beta
    smooth = 0 - apply("fast_log_sigmoid", -scaled) if call.may_approximate else apply("log1p", apply("exp", scaled))
    return where(scaled > threshold, x, smooth / beta)


@formula(aten.softplus_backward)
def _softplus_backward(call: Call, grad: Value, x: Value, beta: Value, threshold: Value) -> Value:
    return where(x * beta > threshold, grad, grad * _relaxed(call, "sigmoid", x * beta))


@formula(aten.mish)
def _mish(call: Call, x: Value) -> Value:
    return x * apply("tanh", apply("log1p", apply("exp", x)))


@formula(aten.mish_backward.default)
def _mish_backward(call: Call, grad: Value, x: Value) -> Value:
    gate = apply("tanh", apply("log1p", apply("exp", x)))
    return grad * fma(x * _relaxed(call, "sigmoid", x), fma(-gate, gate, 1), gate)


@formula(aten.log_sigmoid_forward)
def _log_sigmoid(call: Call, x: Value) -> tuple[Value, Value]:
    return _relaxed(call, "log_sigmoid", x), apply("exp", -apply("abs", x))  # on CUDA the second result is empty


@formula(aten.log_sigmoid_backward)
def _log_sigmoid_backward(call: Call, grad: Value, x: Value, buffer: Value) -> Value:
    return grad * _relaxed(call, "sigmoid", -x)


@rule(aten.glu, cheap=True)
def _glu(call: Call, x: Value, dim: int) -> Value:
    value, gate = _halves(x, axis_of(dim, x.rank))
    return value * _relaxed(call, "sigmoid", gate)


@rule(aten.glu_backward, cheap=True)
def _glu_backward(call: Call, grad: Value, x: Value, dim: int) -> Value:
    axis = axis_of(dim, x.rank)
    value, gate = _halves(x, axis)
    share = _relaxed(call, "sigmoid", gate)
    through = grad.widen() * share
    return concat([through, through * (1 - share) * value], axis)


def _halves(x: Value, axis: int) -> tuple[Value, Value]:
    half = x.shape[axis] // 2
    return x.narrow(axis, 0, half).widen(), x.narrow(axis, half, half).widen()
