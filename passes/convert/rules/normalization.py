"""Softmax, and the gradients of the norms. The norms' forward passes are in `passes/decompose.py`.

Whatever is the same for a whole row or channel is computed on that small shape, so that each element costs little.
"""

import math
from collections.abc import Sequence

from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Index
from fx_fuser.ir.reducers import MAX
from fx_fuser.ir.tensor import compound
from fx_fuser.ir.tensor.build import require
from fx_fuser.ir.tensor.compound import count, inverse, total
from fx_fuser.ir.tensor.value import Value, apply, fma, lift, where
from fx_fuser.passes.convert.operands import Scalar, at_least_1d, axis_of, rounded
from fx_fuser.passes.convert.registry import Call, aten, rule

Gradients = tuple[Value, Value, Value]  # of the input, the weight and the bias


@rule(aten._softmax)
def _softmax(call: Call, x: Value, dim: int, half_to_float: bool) -> Value:
    return compound.softmax(at_least_1d(x.widen()), axis_of(dim, x.rank), call.exact_math)


@rule(aten._safe_softmax)
def _safe_softmax(call: Call, x: Value, dim: int, dtype: object) -> Value:
    x, axis = at_least_1d(rounded(x, call.dtype)), axis_of(dim, x.rank)
    return where(x.reduce(MAX, [axis]).eq(-math.inf), 0, compound.softmax(x, axis, call.exact_math))


@rule(aten._log_softmax)
def _log_softmax(call: Call, x: Value, dim: int, half_to_float: bool) -> Value:
    return compound.log_softmax(at_least_1d(x.widen()), axis_of(dim, x.rank), call.exact_math)


@rule(aten._softmax_backward_data)
def _softmax_backward(call: Call, grad: Value, y: Value, dim: int, dtype: object) -> Value:
    grad, y = at_least_1d(grad.widen()), y.widen()
    return y * (grad - total(grad * y, [axis_of(dim, y.rank)]))


@rule(aten._log_softmax_backward_data)
def _log_softmax_backward(call: Call, grad: Value, y: Value, dim: int, dtype: object) -> Value:
    grad = at_least_1d(grad.widen())
    return fma(compound.exp(y.widen(), call.exact_math), -total(grad, [axis_of(dim, y.rank)]), grad)


@rule(aten.native_layer_norm_backward)
def _layer_norm_backward(
    call: Call,
    grad: Value,
    x: Value,
    row_shape: Sequence[Index],
    mean: Value,
    rstd: Value,
    weight: Value | None,
    bias: Value | None,
    wanted: Sequence[bool],
) -> Gradients:
    return _row_norm_backward(grad, x, len(row_shape), mean, rstd, weight)


@rule(aten._fused_rms_norm_backward)
def _rms_norm_backward(
    call: Call, grad: Value, x: Value, row_shape: Sequence[Index], rstd: Value, weight: Value | None, wanted: object
) -> tuple[Value, Value]:
    return _row_norm_backward(grad, x, len(row_shape), None, rstd, weight)[:2]


def _row_norm_backward(
    grad: Value, x: Value, row_rank: int, mean: Value | None, rstd: Value, weight: Value | None
) -> Gradients:
    grad, x = grad.widen(), x.widen()
    outer, inner = range(x.rank - row_rank), range(x.rank - row_rank, x.rank)
    per_row = (*x.shape[: len(outer)], *[1] * row_rank)
    rstd = rstd.to(x.dtype).reshape(per_row)
    normal = (x if mean is None else x - mean.to(x.dtype).reshape(per_row)) * rstd
    scaled = grad if weight is None else grad * weight.to(x.dtype)
    # The terms cancel before rstd scales them, or a flat row's large rstd would magnify a rounding.
    centred = scaled if mean is None else scaled - compound.mean(scaled, inner)
    slope = fma(normal, -compound.mean(scaled * normal, inner), centred)
    return slope * rstd, total(grad * normal, outer), total(grad, outer)


@rule(aten.native_batch_norm_backward, aten.batch_norm_backward)
def _batch_norm_backward(
    call: Call,
    grad: Value,
    x: Value,
    weight: Value | None,
    running_mean: Value,
    running_var: Value,
    mean: Value,
    rstd: Value,
    training: bool,
    eps: Scalar,
    *unused: object,
) -> Gradients:
    grad, x = grad.widen(), x.widen()
    if not training:
        mean, rstd = running_mean, apply("rsqrt", running_var.to(x.dtype) + lift(eps, x.dtype))
    mean, rstd = (statistic.to(x.dtype).place(x.rank, [1]) for statistic in (mean, rstd))
    scale = rstd if weight is None else rstd * weight.to(x.dtype).place(x.rank, [1])
    axes = [axis for axis in range(x.rank) if axis != 1]
    plain, moment = total(grad, axes), total(grad * (x - mean), axes)
    if not training:
        return grad * scale, moment * rstd, plain
    share = -inverse(count(x, axes), x.dtype)
    # The terms cancel before they are scaled, as in eager, or an infinite weight would make NaN of them.
    return (grad + _line(call, x, mean, moment * rstd * rstd * share, plain * share)) * scale, moment * rstd, plain


@rule(aten.cudnn_batch_norm_backward)
def _cudnn_batch_norm_backward(
    call: Call,
    x: Value,
    grad: Value,
    weight: Value,
    running_mean: Value,
    running_var: Value,
    mean: Value,
    rstd: Value,
    eps: Scalar,
    reserve: Value,
) -> Gradients:
    return _batch_norm_backward(call, grad, x, weight, running_mean, running_var, mean, rstd, True, eps)


@rule(aten.native_group_norm_backward)
def _group_norm_backward(
    call: Call, grad: Value, x: Value, mean: Value, rstd: Value, weight: Value | None, *sizes: object
) -> Gradients:
    grad, x = grad.widen(), x.widen()
    (batch, channels, *space), groups = x.shape, mean.shape[1]
    per_channel = (batch, channels, *[1] * len(space))
    grouped = (batch, groups, channels // groups)

    def to_channels(per_group: Value) -> Value:
        return per_group.to(x.dtype).reshape((batch, groups, 1)).expand(grouped).reshape(per_channel)

    def group_total(per_channel: Value) -> Value:
        return to_channels(total((per_channel * gain).reshape(grouped), [2]))

    gain = lift(1, x.dtype) if weight is None else weight.to(x.dtype).place(x.rank, [1])
    mean, rstd = to_channels(mean), to_channels(rstd)
    plain, moment = total(grad, range(2, x.rank)), total(grad * (x - mean), range(2, x.rank))
    share = -rstd * inverse(grouped[2] * ix.product(space), x.dtype)
    correction = _line(call, x, mean, group_total(moment) * rstd * rstd * share, group_total(plain) * share)
    return fma(grad, rstd * gain, correction), total(moment * rstd, [0]), total(plain, [0])


@rule(aten.native_group_norm)
def _group_norm_of_nothing(call: Call, x: Value, *options: object) -> tuple[int, int, int]:
    """Any other has been decomposed."""
    require(0 in x.shape, "it was not decomposed")
    return 0, 0, 0


@rule(aten._weight_norm_interface_backward)
def _weight_norm_backward(
    call: Call, grad: Value, direction: Value, length: Value, norm: Value, dim: int
) -> tuple[Value, Value]:
    """The gradients of `direction` and `length` in `direction * length / norm`, which has a norm for each `dim`."""
    grad, direction, kept = grad.widen(), direction.widen(), axis_of(dim, direction.rank)
    along = total(grad * direction, [axis for axis in range(direction.rank) if axis != kept])
    length, norm = (x.to(grad.dtype).reshape(along.shape) for x in (length, norm))
    share = apply("reciprocal", norm)
    return fma(direction, -(share * share * along), grad) * (length * share), along * share


def _line(call: Call, x: Value, mean: Value, slope: Value, intercept: Value) -> Value:
    """`(x - mean) * slope + intercept`. A narrow result hides the cancellation that a single fma brings."""
    if call.may_approximate:
        return fma(x, slope, fma(-mean, slope, intercept))
    return fma(x - mean, slope, intercept)
