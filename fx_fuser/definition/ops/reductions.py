"""Reductions and scans. Narrow floats are accumulated in `Float` and rounded once."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fx_fuser.definition.ops.interface import write_into
from fx_fuser.definition.ops.operands import Dims, Tensor, axes_among, axis_of, expanded
from fx_fuser.definition.ops.registry import operation
from fx_fuser.definition.trace import Host, Trace
from fx_fuser.ir.dtypes import dtype_name
from fx_fuser.ir.reducers import MAX, MIN, PROD, SUM, WELFORD, Reducer
from fx_fuser.ir.tensor import compound
from fx_fuser.ir.tensor.build import require
from fx_fuser.ir.tensor.nodes import Cast
from fx_fuser.ir.tensor.value import Value, apply, lift
from fx_fuser.plan.storage import SMALL_REDUCTION


def _axes(trace: Trace, x: Value, dims: Sequence[int] | None) -> list[int]:
    """To name no axis is to name all. A short reduction's length becomes a constant, for then it needs no loop."""
    axes = axes_among(dims, x.rank) if dims else list(range(x.rank))
    length = trace.sizes.value(count := compound.count(x, axes))
    if length is not None and length <= SMALL_REDUCTION:
        trace.sizes.equate(count, length)
    return axes


def _finish(x: Value, axes: Sequence[int], keepdim: bool) -> Value:
    if not keepdim:
        for axis in sorted(axes, reverse=True):
            x = x.select(axis, 0)
    return x


def _accumulated(x: Value) -> torch.dtype:
    return x.dtype if x.dtype.is_floating_point else torch.int64


def _reduction(reducer: Reducer) -> None:
    @operation(f"ops.{reducer.name}")
    def reduce(
        trace: Trace, arg: Tensor, dims: Dims | None = None, keepdim: bool = False, dtype: torch.dtype | None = None
    ) -> Value:
        axes, picks = _axes(trace, arg, dims), reducer in (MAX, MIN)
        require(not picks or compound.count(arg, axes) != 0, f"there is no element to pick in shape {list(arg.shape)}")
        dtype = dtype or (arg.dtype if picks else _accumulated(arg))
        return _finish(arg.to(dtype).widen().reduce(reducer, axes), axes, keepdim).to(dtype)

    @operation(f"ops.{reducer.name}")
    def reduce_all(trace: Trace, arg: Tensor, dtype: torch.dtype | None) -> Value:
        return reduce(trace, arg, dtype=dtype)


for _reducer in (SUM, PROD, MAX, MIN):
    _reduction(_reducer)


def _floats(x: Value) -> Value:
    require(x.dtype.is_floating_point, f"it takes floats, not {dtype_name(x.dtype)}")
    return x.widen()


@operation("ops.var_mean")
def _var_mean(trace: Trace, arg: Tensor, dims: Dims, correction: int = 1, keepdim: bool = False) -> tuple[Value, ...]:
    axes = _axes(trace, arg, dims)
    return tuple(_finish(x, axes, keepdim).to(arg.dtype) for x in compound.var_mean(_floats(arg), axes, correction))


@operation("ops.var")
def _var(trace: Trace, arg: Tensor, dims: Dims, correction: int = 1, keepdim: bool = False) -> Value:
    return _var_mean(trace, arg, dims, correction, keepdim)[0]


@operation("ops.welford")
def _welford(trace: Trace, arg: Tensor, dims: Dims) -> tuple[Value, ...]:
    """The mean, the sum of squared distances from it, and the count."""
    axes = _axes(trace, arg, dims)
    mean, m2 = (_finish(_floats(arg).reduce(WELFORD, axes, member), axes, False) for member in ("mean", "m2"))
    return mean.to(arg.dtype), m2.to(arg.dtype), lift(compound.count(arg, axes), torch.int64).expand(mean.shape)


@operation("ops.batch_norm")
def _batch_norm(
    trace: Trace,
    arg: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: Host,
    eps: Host,
    training: bool,
    channels_last: bool = False,
) -> tuple[Value, ...]:
    """The output, and each channel's mean and inverse deviation. Training updates the running statistics in place."""
    require(arg.rank >= 2, f"it needs a batch and channels, not shape {list(arg.shape)}")
    require((running_mean is None) == (running_var is None), "running_mean and running_var must be given together")
    x, channel = _floats(arg), arg.rank - 1 if channels_last else 1
    axes = _axes(trace, x, [axis for axis in range(x.rank) if axis != channel])
    running = [statistic for statistic in (running_mean, running_var) if statistic is not None]

    def per_channel(vector: Value) -> Value:
        return expanded(trace, vector, [x.shape[channel]]).to(x.dtype).place(x.rank, [channel])

    variance, mean = compound.var_mean(x, axes, 0) if training or not running else map(per_channel, running[::-1])
    if training:
        share = momentum.to(x.dtype)
        for old, new in zip(running, (mean, compound.var_mean(x, axes, 1)[0]), strict=False):
            updated = _finish(new * share + per_channel(old) * (1 - share), axes, False)
            write_into(trace, updated, Value(old.node.operands[0]) if isinstance(old.node, Cast) else old)
    inverse = apply("rsqrt", variance + eps.to(x.dtype))
    y = (x - mean) * inverse
    y = y if weight is None else y * per_channel(weight)
    y = y if bias is None else y + per_channel(bias)
    return y, _finish(mean, axes, False), _finish(inverse, axes, False)


def _scan(reducer: Reducer) -> None:
    @operation(f"ops.cum{reducer.name}")
    def scan(trace: Trace, arg: Tensor, dim: int, init: Host | None = None) -> Value:
        dtype = arg.dtype if reducer in (MAX, MIN) else _accumulated(arg)
        running = compound.scan(reducer, arg.to(dtype).widen(), axis_of(dim, arg.rank))
        return (running if init is None else apply(str(reducer.combine), init.to(running.dtype), running)).to(dtype)


for _reducer in (SUM, PROD, MAX, MIN):
    _scan(_reducer)
