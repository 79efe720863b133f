"""The negative log likelihood and its gradient, which pick one class from each row."""

import torch

from fx_fuser.ir.index import Index
from fx_fuser.ir.tensor import compound
from fx_fuser.ir.tensor.value import Value, gather, lift, positions, resized, where
from fx_fuser.passes.convert.registry import Call, aten, rule
from fx_fuser.passes.convert.rules.indexing import along
from fx_fuser.passes.convert.rules.losses import MEAN, NONE, weighted


def _classes(x: Value, target: Value, ignored: Index) -> tuple[int, Value, Value]:
    """The axis of the classes, whether each target counts, and the targets with 0 for the ignored ones."""
    axis = min(1, x.rank - 1)
    target = target.to(torch.int64).reshape(resized(x.shape, axis, 1))
    counts = target.ne(ignored)
    return axis, counts, where(counts, target, 0)


@rule(aten.nll_loss_forward, aten.nll_loss2d_forward)
def _nll(
    call: Call, x: Value, target: Value, weight: Value | None, reduction: int, ignored: Index
) -> tuple[Value, Value | int]:
    axis, counts, target = _classes(x, target, ignored)
    weights = None if weight is None else gather(weight, [target])
    losses = where(counts, weighted(-gather(x, along(axis, target, target.shape)).widen(), weights), 0)
    if reduction == NONE and x.rank > 1:
        return losses, 0
    whole = compound.total(where(counts, weighted(lift(1, losses.dtype), weights), 0), range(x.rank))
    loss = compound.total(losses, range(x.rank))
    return loss / whole if reduction == MEAN else loss, whole


@rule(aten.nll_loss_backward, aten.nll_loss2d_backward)
def _nll_backward(
    call: Call, grad: Value, x: Value, target: Value, weight: Value | None, reduction: int, ignored: Index, whole: Value
) -> Value:
    """One element of each row is not zero. The forward pass has checked the targets."""
    axis, counts, target = _classes(x, target, ignored)
    grad = -grad.widen().reshape(target.shape if reduction == NONE else ())
    if reduction == MEAN:
        grad = grad / whole.to(grad.dtype)
    per_row = where(counts, weighted(grad, None if weight is None else gather(weight, [target])), 0)
    return where(positions(x.shape, axis).eq(target), per_row.to(call.dtype), 0)
