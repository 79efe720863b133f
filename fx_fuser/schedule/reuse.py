"""The computed values that one pass over a row can leave in registers for a later one."""

from collections import defaultdict

from fx_fuser.ir.dtypes import compute_dtype
from fx_fuser.ir.loop import scalars as sc
from fx_fuser.ir.loop.nest import Nest
from fx_fuser.ir.loop.scalars import Accumulate, Scalar
from fx_fuser.ir.traversal import postorder


def reused_values(nest: Nest) -> dict[int, list[Scalar]]:
    """For each pass, counted from one, the values of each element that it computes and a later pass needs.

    In a softmax the second pass computes `exp(x - max)` for the sum, and the third divides it.
    """
    row = nest.row_axes
    first_pass: dict[Scalar, int] = {}
    reused: dict[int, dict[Scalar, None]] = defaultdict(dict)

    def is_reused(value: Scalar) -> bool:
        return value in first_pass and not value.axes.isdisjoint(row) and _takes_work(value)

    def needed(value: Scalar) -> tuple[Scalar, ...]:
        is_finished = value.axes.isdisjoint(row) or (isinstance(value, Accumulate) and value.over)
        return () if is_finished or is_reused(value) else value.operands

    for number in range(1, nest.passes + 1):
        roots = [x for state in nest.filled_in(number) for x in state.operands]
        if number == nest.passes:
            roots += [*nest.stores, *(x for state in nest.carried for x in state.operands)]
        values = postorder(roots, needed)
        for value in filter(is_reused, values):
            reused[first_pass[value]][value] = None
        first_pass = dict.fromkeys(values, number) | first_pass
    return {number: list(values) for number, values in reused.items()}


def _takes_work(value: Scalar) -> bool:
    if isinstance(value, sc.Convert):
        return value.bitwise or compute_dtype(value.operands[0].dtype) != value.dtype
    return isinstance(value, sc.Apply | sc.Choose)
