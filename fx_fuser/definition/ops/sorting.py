"""Sorts and top-k. Those that do not fit on chip run in PyTorch's library, between kernels."""

from __future__ import annotations

from typing import cast

import torch

from fx_fuser.definition.ops.operands import Tensor, axis_of
from fx_fuser.definition.ops.registry import operation
from fx_fuser.definition.trace import Trace
from fx_fuser.ir.index import Index
from fx_fuser.ir.tensor.build import require
from fx_fuser.ir.tensor.sorting import first_in_order, is_fused
from fx_fuser.ir.tensor.value import Value, lift, resized


@operation("ops.argsort")
def _argsort(trace: Trace, arg: Tensor, dim: int | None = -1, descending: bool = False, stable: bool = False) -> Value:
    axis = axis_of(-1 if dim is None else dim, max(arg.rank, 1))
    if arg.rank == 0:
        return lift(0, torch.int64)
    if 0 not in arg.shape and is_fused(arg, axis, arg.shape[axis]):
        return first_in_order(arg, axis, arg.shape[axis], bool(descending))[1]

    def run(device: torch.device, x: torch.Tensor) -> list[torch.Tensor]:
        return [x.argsort(dim=axis, descending=bool(descending), stable=bool(stable))]

    return trace.call(run, [arg], [(arg.shape, torch.int64)])[0]


@operation("ops.topk")
def _topk(
    trace: Trace, arg: Tensor, k: Index, dim: int = -1, largest: bool = True, sorted: bool = False
) -> tuple[Value, ...]:
    """The values and their positions."""
    axis, k = axis_of(dim, arg.rank), trace.sizes.fixed(k)
    fits = not trace.sizes.below(k, 0) and not trace.sizes.below(arg.shape[axis], k)
    require(fits, f"cannot take {k} elements along axis {axis} of shape {list(arg.shape)}")
    shape = resized(arg.shape, axis, k)
    if 0 not in shape and is_fused(arg, axis, k):
        return first_in_order(arg, axis, k, bool(largest))

    def run(device: torch.device, x: torch.Tensor) -> list[torch.Tensor]:
        return list(x.topk(cast(int, k), axis, bool(largest), bool(sorted)))

    return tuple(trace.call(run, [arg], [(shape, arg.dtype), (shape, torch.int64)]))
