"""Reductions and scans. Narrow floats are accumulated in `Float` and rounded once."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fx_fuser.definition.ops.operands import Dims, Tensor, axes_among, axis_of
from fx_fuser.definition.ops.registry import operation
from fx_fuser.definition.trace import Trace
from fx_fuser.ir.dtypes import dtype_name
from fx_fuser.ir.reducers import MAX, MIN, PROD, SUM, WELFORD, Reducer
from fx_fuser.ir.tensor import compound
from fx_fuser.ir.tensor.build import require
from fx_fuser.ir.tensor.value import Value, lift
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


def _scan(reducer: Reducer) -> None:
    @operation(f"ops.cum{reducer.name}")
    def scan(trace: Trace, arg: Tensor, dim: int) -> Value:
        dtype = _accumulated(arg)
        return compound.scan(reducer, arg.to(dtype).widen(), axis_of(dim, arg.rank)).to(dtype)


for _reducer in (SUM, PROD):
    _scan(_reducer)
