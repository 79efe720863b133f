"""Sums that need no loop."""

import torch

from fx_fuser.ir.loop import scalars as sc
from fx_fuser.ir.loop.part import Part, extent
from fx_fuser.ir.loop.scalars import Scalar
from fx_fuser.ir.reducers import SUM


def sum_one_hot(part: Part) -> Part:
    """A row that varies only through `position == k` holds two values, so its sum is known at once.

    The backward of a classification loss sums such a row, as wide as the vocabulary.
    """
    match part.reductions:
        case [sc.Accumulate(operands=(term,), over=over) as state] if state.reducer is SUM and len(over) == 1:
            (axis,) = over
        case _:
            return part
    place = sc.position(axis.expr)
    hits = [s for s in part.find(sc.Apply) if s.op.name == "eq" and place in s.operands]
    if len(hits) != 1 or not term.dtype.is_floating_point:
        return part
    (hit,) = hits
    chosen = hit.operands[hit.operands[0] is place]
    on, off = (sc.Rewriter(replace={hit: outcome})(term) for outcome in (sc.TRUE, sc.FALSE))
    if axis in on.axes | off.axes | chosen.axes:
        return part

    length = sc.position(extent([axis]))
    inside = sc.apply("bitwise_and", sc.apply("le", sc.const(0, torch.int64), chosen), sc.apply("lt", chosen, length))
    others: Scalar = sc.apply("mul", off, sc.convert(sc.position(extent([axis]) - 1), term.dtype))
    total = sc.apply("add", sc.choose(inside, on, off), others)
    closed = part.replacing({sc.member(state, "value"): total})
    return closed.rewrite([other for other in part.axes if other is not axis], {})
