"""Walking a rolled tensor in the order of its source, so that a norm and the roll after it have the same loops."""

from collections.abc import Iterator, Sequence

from fx_fuser.ir import index as ix
from fx_fuser.ir.facts import Facts
from fx_fuser.ir.index import Binary, Index, Symbol
from fx_fuser.ir.layout import unflatten
from fx_fuser.ir.loop.nest import levels_of
from fx_fuser.ir.loop.part import Part, extent
from fx_fuser.ir.loop.scalars import Access, Load
from fx_fuser.plan.access import strides_of
from fx_fuser.plan.domain import Axes, simplify


def with_rolls_in_stores(part: Part, axes: Axes, facts: Facts) -> Part:
    """The part with `out[i] = t[(i + 5) % 8]` as `out[(j + 3) % 8] = t[j]`, where that serves.

    It does if another part makes `t`, so that the two can merge, or if the roll breaks up only the loads' runs.
    """
    if part.scatters or levels_of(part):
        return part
    loads = part.find(Load)
    for load in loads:
        for roll, digits in _rolls(load.index, part):
            own = axes.new(roll.right)
            before = (own.expr - ix.constant_term(roll.left)) % roll.right
            places = unflatten(before, [extent([axis]) for axis in digits])
            kept = [own if axis is digits[-1] else axis for axis in part.axes if axis not in digits[:-1]]
            turned = part.rewrite(kept, {roll: own.expr, **dict(zip(digits, places, strict=True))})  # type: ignore[dict-item]
            is_plain = all(ix.stride_of(x.index, own) is not None for x in turned.find(Load))
            breaks_loads = _runs_along(turned.find(Load), own, facts) and not _runs_along(
                part.stores, digits[-1], facts
            )
            if is_plain and (load.buffer.role != "in" or breaks_loads):
                return with_rolls_in_stores(simplify(turned, axes), axes, facts)
    return part


def _rolls(index: Index, part: Part) -> Iterator[tuple[Binary, list[Symbol]]]:
    """Each `(position + shift) % length` in an index, with the axes that are the position's digits, highest first."""
    for atom in index.atoms if isinstance(index, ix.Expr) else ():
        if isinstance(atom, Binary) and atom.op == "%" and isinstance(atom.right, int) and ix.constant_term(atom.left):
            strides = {axis: s for axis in part.axes if isinstance(s := ix.stride_of(atom.left, axis), int) and s}
            digits = sorted(strides, key=strides.__getitem__, reverse=True)
            position = ix.total(axis.expr * extent(digits[n + 1 :]) for n, axis in enumerate(digits))
            if extent(digits) == atom.right and isinstance(atom.left - position, int):
                yield atom, digits


def _runs_along(accesses: Sequence[Access], axis: Symbol, facts: Facts) -> bool:
    return any(strides_of(access, facts).get(axis) == 1 for access in accesses)
