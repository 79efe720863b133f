"""Losses that compare element with element, and their gradients."""

import torch

from fx_fuser.ir import index as ix
from fx_fuser.ir.tensor import compound
from fx_fuser.ir.tensor.value import Value, apply, fma, lift, where
from fx_fuser.passes.convert.operands import Scalar, rounded
from fx_fuser.passes.convert.registry import Call, aten, rule
from fx_fuser.passes.convert.rules.indexing import checked

NONE, MEAN = 0, 1  # ATen's reductions; the third is the sum


def _reduced(losses: Value, reduction: int) -> Value:
    if reduction == NONE:
        return losses
    return (compound.mean if reduction == MEAN else compound.total)(losses, range(losses.rank))


def _per_element(call: Call, grad: Value, reduction: int) -> Value:
    """The gradient that reaches each element's loss."""
    grad = rounded(grad, call.dtype)
    return grad * compound.inverse(ix.product(call.shape), grad.dtype) if reduction == MEAN else grad


def _error(call: Call, x: Value, target: Value) -> Value:
    return rounded(x, call.dtype) - rounded(target, call.dtype)


def weighted(x: Value, weight: Value | None) -> Value:
    return x if weight is None else x * weight.to(x.dtype)


@rule(aten.mse_loss, cheap=True)
def _mse(call: Call, x: Value, target: Value, reduction: int) -> Value:
    error = _error(call, x, target)
    return _reduced(error * error, reduction)


@rule(aten.mse_loss_backward, cheap=True)
def _mse_backward(call: Call, grad: Value, x: Value, target: Value, reduction: int) -> Value:
    return _error(call, x, target) * (_per_element(call, grad, reduction) * 2)


@rule(aten.huber_loss, cheap=True)
def _huber(call: Call, x: Value, target: Value, reduction: int, delta: Scalar) -> Value:
    distance, knee = apply("abs", _error(call, x, target)), lift(delta, call.opmath)
    return _reduced(where(distance < knee, 0.5 * distance * distance, knee * (distance - 0.5 * knee)), reduction)


@rule(aten.huber_loss_backward, cheap=True)
def _huber_backward(call: Call, grad: Value, x: Value, target: Value, reduction: int, delta: Scalar) -> Value:
    knee = lift(delta, call.opmath)
    return apply("minimum", apply("maximum", _error(call, x, target), -knee), knee) * _per_element(
        call, grad, reduction
    )


@rule(aten.smooth_l1_loss, cheap=True)
def _smooth_l1(call: Call, x: Value, target: Value, reduction: int, beta: Scalar) -> Value:
    distance, knee = apply("abs", _error(call, x, target)), lift(beta, call.opmath)
    return _reduced(where(distance < knee, distance * distance * (0.5 / knee), distance - 0.5 * knee), reduction)


@rule(aten.smooth_l1_loss_backward, cheap=True)
def _smooth_l1_backward(call: Call, grad: Value, x: Value, target: Value, reduction: int, beta: Scalar) -> Value:
    error, knee = _error(call, x, target), lift(beta, call.opmath)
    slope = where(error < -knee, -1, where(error > knee, 1, error / knee))
    return slope * _per_element(call, grad, reduction)


@rule(aten.soft_margin_loss, cheap=True)
def _soft_margin(call: Call, x: Value, target: Value, reduction: int) -> Value:
    return _reduced(apply("log1p", apply("exp", -x.widen() * rounded(target, call.dtype))), reduction)


@rule(aten.soft_margin_loss_backward, cheap=True)
def _soft_margin_backward(call: Call, grad: Value, x: Value, target: Value, reduction: int) -> Value:
    against = -rounded(target, call.dtype)
    return against * apply("sigmoid", x.widen() * against) * _per_element(call, grad, reduction)


@rule(aten.binary_cross_entropy, cheap=True)
def _binary_cross_entropy(call: Call, x: Value, target: Value, weight: Value | None, reduction: int) -> Value:
    p, t = x.widen(), rounded(target, call.dtype).reshape(x.shape)
    log_p, log_q = (apply("maximum", log, -100) for log in (apply("log", p), apply("log1p", -p)))
    # Eager asserts that both are probabilities. Indexing a tensor of one element does that here.
    invalid = ~((p >= 0) & (p <= 1) & (t >= 0) & (t <= 1))
    zero = checked(invalid.to(torch.int64), 1).to(p.dtype)
    return _reduced(weighted(fma(t - 1, log_q, zero - t * log_p), weight), reduction)


@rule(aten.binary_cross_entropy_backward, cheap=True)
def _binary_cross_entropy_backward(
    call: Call, grad: Value, x: Value, target: Value, weight: Value | None, reduction: int
) -> Value:
    p = x.widen()
    slope = _error(call, x, target.reshape(x.shape)) / apply("maximum", (1 - p) * p, 1e-12)
    return weighted(slope * _per_element(call, grad, reduction), weight)


@rule(aten.binary_cross_entropy_with_logits, cheap=True)
def _binary_cross_entropy_with_logits(
    call: Call, x: Value, target: Value, weight: Value | None, positive_weight: Value | None, reduction: int
) -> Value:
    x, t = x.to(call.opmath), target.to(call.opmath)
    log_p = apply("log_sigmoid" if call.exact_math else "fast_log_sigmoid", x)
    if positive_weight is not None:
        log_p *= fma(positive_weight.to(x.dtype) - 1, t, 1)
    return _reduced(weighted(fma(1 - t, x, -log_p), weight), reduction)
