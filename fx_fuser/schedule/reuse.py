"""The computed values that one pass over a row can leave on chip for a later one."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import lru_cache

import torch

from fx_fuser.ir.dtypes import compute_dtype
from fx_fuser.ir.loop import scalars as sc
from fx_fuser.ir.loop.nest import Nest
from fx_fuser.ir.loop.scalars import Accumulate, Scalar
from fx_fuser.ir.traversal import postorder
from fx_fuser.schedule.pairing import fills_a_pack, narrow_op
from fx_fuser.schedule.tile import Run, Tile

_STASHED = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def kept_values(nest: Nest, tile: Tile, recompute: bool) -> dict[int, list[Scalar]]:
    """For each pass over a row in registers, the values that it leaves there for a later one.

    With `recompute` those are only packs that take the place of loads, as `x + y` does of `x` and `y`.
    """
    if not recompute:
        return reused_values(nest)
    computed = replacing_loads(nest)
    return {1: computed} if all(fills_a_pack(value, tile, tile.cursors) for value in computed) else {}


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
        values = postorder(roots_of(nest, number), needed)
        for value in filter(is_reused, values):
            reused[first_pass[value]][value] = None
        first_pass = dict.fromkeys(values, number) | first_pass
    return {number: list(values) for number, values in reused.items()}


@lru_cache(maxsize=256)
def stashed_values(nest: Nest) -> list[Scalar]:
    """The floats that the first pass has at every point, and from which the later ones compute all they need of it.

    Those are the last values that the passes share, or else the loads, if these are smaller.
    """
    first = set(sc.within_pass(roots_of(nest, 1)))
    everywhere = {x for x in first if x.dtype in _STASHED and x.axes.issuperset(nest.part.axes)}
    loads = {x for x in everywhere if isinstance(x, sc.Load)}
    skipped = set(map(narrow_op, nest.part.scalars))  # what rounds one of these would still read its operands
    computed = loads | set(filter(_takes_work, everywhere - skipped))
    choices = ([x for x in needed_after(_later_roots(nest), ends) if x in ends] for ends in (computed, loads))
    return min(choices, key=lambda values: sum(value.dtype.itemsize for value in values))


def replacing_loads(nest: Nest) -> list[Scalar]:
    """The stashed values that are computed, and so can take the place of the loads that they are made from."""
    return [value for value in stashed_values(nest) if not isinstance(value, sc.Load)]


def runs_read_later(nest: Nest, tile: Tile, known: Collection[Scalar]) -> set[Run]:
    """The runs that the passes after the first still read, where some values are known."""
    return {tile.place[x][0] for x in needed_after(_later_roots(nest), known) if isinstance(x, sc.Load)}


def roots_of(nest: Nest, number: int) -> list[Scalar]:
    """The terms and the stores of a pass, counted from one."""
    roots = [x for state in nest.filled_in(number) for x in state.operands]
    if number == nest.passes:
        roots += [*nest.stores, *(x for state in nest.carried for x in state.operands)]
    return roots


def _later_roots(nest: Nest) -> list[Scalar]:
    """Those of all the passes but the first."""
    return [root for number in range(2, nest.passes + 1) for root in roots_of(nest, number)]


def fetched_for(roots: Iterable[Scalar], stashed: Collection[Scalar]) -> list[Scalar]:
    """All that is loaded or computed for `roots` within their pass."""
    return [scalar for scalar in needed_after(roots, stashed) if scalar not in stashed]


def needed_after(roots: Iterable[Scalar], known: Collection[Scalar]) -> list[Scalar]:
    """What `roots` need within their pass, where some values are known."""
    return postorder(roots, lambda x: () if x in known or (isinstance(x, Accumulate) and x.over) else x.operands)


def _takes_work(value: Scalar) -> bool:
    if isinstance(value, sc.Convert):
        return value.bitwise or compute_dtype(value.operands[0].dtype) != value.dtype
    return isinstance(value, sc.Apply | sc.Choose)
