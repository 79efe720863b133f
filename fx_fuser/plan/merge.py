"""Merging parts, so that a value passes in registers and a tensor is read once."""

from collections.abc import Callable, Collection, Iterable
from heapq import nlargest

from fx_fuser.ir import index as ix
from fx_fuser.ir.loop.part import Part, address_axes, extent
from fx_fuser.ir.loop.scalars import Accumulate, Buffer, Checked, Load, within_pass
from fx_fuser.plan.dataflow import Dataflow
from fx_fuser.plan.domain import Axes, simplify
from fx_fuser.plan.unify import unify

_MAX_SCALARS = 300
_MAX_BUFFERS = 64
_MAX_SIBLINGS = 8  # how many of a tensor's other readers are tried

Accepts = Callable[[Part], bool]


def merge(flow: Dataflow, kept: Collection[Buffer], accepts: Accepts, axes: Axes) -> None:
    """Merge greedily: first consumers into producers, which saves a write and a read, then readers of one tensor.

    `accepts` says whether a scheduler can run a merged part well. Temporaries that are not `kept` may vanish.
    """

    def producers(slot: int) -> Iterable[int]:
        return sorted(flow.before[slot], reverse=True)

    def relatives(slot: int) -> Iterable[int]:
        large = _large_loads(flow.parts[slot])
        earlier = {other for load in large for other in flow.readers[load.buffer] if other < slot}
        nearest = nlargest(_MAX_SIBLINGS, earlier - flow.before[slot])
        siblings = (s for s in nearest if any(_may_meet(a, b) for a in large for b in _large_loads(flow.parts[s])))
        return [*producers(slot), *siblings]

    refused: set[tuple[Part, Part]] = set()

    def try_pair(first: int, second: int) -> bool:
        if second in flow.before[first]:
            first, second = second, first
        pair = flow.parts[first], flow.parts[second]
        if pair in refused:
            return False
        merged = _merged(*pair, axes) if _adjacent(flow, first, second) else None
        if merged is not None:
            wanted = {b for b in merged.writes if b.role != "tmp" or b in kept or flow.readers[b] - {first, second}}
            merged = simplify(merged.keeping(store for store in merged.stores if store.buffer in wanted), axes)
        if merged is None or not accepts(merged):
            refused.add(pair)
            return False
        flow.absorb(max(first, second), min(first, second), merged)
        return True

    for candidates in (producers, relatives):
        for slot in list(flow.parts):
            while slot in flow.parts and any(try_pair(other, slot) for other in candidates(slot)):
                pass


def _large_loads(part: Part) -> list[Load]:
    """The piece of a concat counts if its address moves along every axis that its mask ignores."""
    loads = part.find(Load) if part.axes else []
    return [load for load in loads if (address_axes(load) | load.mask.axes).issuperset(part.axes)]


def _may_meet(a: Load, b: Load) -> bool:
    """False for loads from separate stretches of a buffer, which gain nothing from being in one part."""
    if a.buffer is not b.buffer:
        return False
    first, second = ix.bounds(a.index), ix.bounds(b.index)
    return not (first and second and (ix.at_most(first[1] + 1, second[0]) or ix.at_most(second[1] + 1, first[0])))


def _adjacent(flow: Dataflow, first: int, second: int) -> bool:
    """Whether no third part has to run between the two."""
    return first not in flow.ancestors(flow.before[second] - {first}) and second not in flow.ancestors([first])


def _merged(first: Part, second: Part, axes: Axes) -> Part | None:
    if first.scatters or second.scatters or second.scanned or (first.scanned and not _finishes(second, first)):
        return None
    if len(first.scalars) + len(second.scalars) > 1.3 * _MAX_SCALARS:  # they may share some, but hardly more
        return None
    merged = unify(first, second, axes)
    if merged is None or len(merged.scalars) > _MAX_SCALARS or len(merged.reads + merged.writes) > _MAX_BUFFERS:
        return None
    return merged if _has_schedule(merged) else None


def _finishes(part: Part, scan: Part) -> bool:
    """Whether a part is pointwise work on a scan's result, such as rounding it.

    It may not look anything up: a tile's loads come before its scan, and idle threads scan past the end.
    """
    is_fed = not set(scan.writes).isdisjoint(part.reads)
    return is_fed and not part.reductions and not part.find(Checked) and extent(part.axes) == extent(scan.axes)


def _has_schedule(part: Part) -> bool:
    """Whether one domain can serve: it reduces rows, and perhaps columns or groups, and stores each result once."""
    everything = frozenset(part.axes)
    if len(part.reduced) > 2 or (len(part.reduced) == 2 and part.reduced[0] & part.reduced[1] and not part.group):
        return False
    # A row's result is stored outside the loop over its groups, so it cannot be that of one group.
    outside = (store for store in part.stores if part.group and all(not store.axes & over for over in part.reduced))
    if any(isinstance(scalar, Accumulate) and scalar.over == part.group for scalar in within_pass(outside)):
        return False
    levels = {everything, *(everything - over for over in part.reduced)}
    return all(store.axes in levels and store.axes == address_axes(store) for store in part.stores)
