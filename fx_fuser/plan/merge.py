"""Merging parts, so that a value passes in registers and a tensor is read once."""

from collections.abc import Collection, Iterable
from heapq import nlargest
from typing import Protocol

from fx_fuser.ir import index as ix
from fx_fuser.ir.loop.nest import Nest, Refusal, Scanning, levels_of, nest_of
from fx_fuser.ir.loop.part import Part, address_axes, extent
from fx_fuser.ir.loop.scalars import Buffer, Checked, Load
from fx_fuser.plan.dataflow import Dataflow
from fx_fuser.plan.domain import Axes, simplify
from fx_fuser.plan.unify import unify
from fx_fuser.target import PANEL

_MAX_SCALARS = 300
_MAX_BUFFERS = 64
_MAX_SIBLINGS = 8  # how many of a tensor's other readers are tried
_TOO_LARGE = Refusal("the two would be too large for one kernel")


class Objection(Protocol):
    """The schedulers' reason not to run a merged part, if they have one. `halves` would run in its place."""

    def __call__(self, part: Part, /, *halves: Part) -> Refusal | None: ...


def merge(flow: Dataflow, kept: Collection[Buffer], objection: Objection, axes: Axes) -> dict[Buffer, Refusal]:
    """Merge the flow's parts, and return why each buffer that still passes from one part to another does.

    It is greedy: first consumers into producers, which saves a write and a read, then readers of one tensor.
    Temporaries that are not `kept` may vanish.
    """
    refused: set[tuple[Part, Part]] = set()
    cuts: dict[Buffer, Refusal] = {}

    def producers(slot: int) -> Iterable[int]:
        return sorted(flow.before[slot], reverse=True)

    def relatives(slot: int) -> Iterable[int]:
        large = _large_loads(flow.parts[slot])
        earlier = {other for load in large for other in flow.readers[load.buffer] if other < slot}
        nearest = nlargest(_MAX_SIBLINGS, earlier - flow.before[slot])
        siblings = (s for s in nearest if any(_may_meet(a, b) for a in large for b in _large_loads(flow.parts[s])))
        return [*producers(slot), *siblings]

    def attempt(first: int, second: int) -> Part | Refusal:
        if not _adjacent(flow, first, second):
            return Refusal("another kernel has to run between the two")
        if isinstance(merged := merge_pair(flow.parts[first], flow.parts[second], axes), Refusal):
            return merged
        wanted = {b for b in merged.writes if b.role != "tmp" or b in kept or flow.readers[b] - {first, second}}
        merged = simplify(merged.keeping(store for store in merged.stores if store.buffer in wanted), axes)
        halves = () if _may_be_epilogue(flow, merged) else (flow.parts[first], flow.parts[second])
        return objection(merged, *halves) or merged

    def try_pair(first: int, second: int) -> bool:
        if second in flow.before[first]:
            first, second = second, first
        producer, consumer = pair = flow.parts[first], flow.parts[second]
        if pair in refused:
            return False
        if isinstance(merged := attempt(first, second), Refusal):
            refused.add(pair)
            cuts.update(dict.fromkeys(set(producer.writes) & {*consumer.reads, *consumer.writes}, merged))
            return False
        flow.absorb(max(first, second), min(first, second), merged)
        return True

    for candidates in (producers, relatives):
        for slot in list(flow.parts):
            while slot in flow.parts and any(try_pair(other, slot) for other in candidates(slot)):
                pass
    return cuts


def merge_pair(first: Part, second: Part, axes: Axes) -> Part | Refusal:
    """One part with the stores of both, where `second` may read what `first` writes."""
    if first.library or second.library:
        return Refusal("the matmul is a call to the library")
    if first.scatters or (second.scatters and not _feeds_scatter(first, second)):
        return Refusal("a scatter can write anywhere, so it runs after its tensor is filled and before that is read")
    if _scans(second) or (_scans(first) and not _finishes(second, first)):
        return Refusal("a scan shares its kernel only with pointwise work on its result")
    if len(first.scalars) + len(second.scalars) > 1.3 * _MAX_SCALARS:  # they may share some, but hardly more
        return _TOO_LARGE
    if isinstance(merged := unify(first, second, axes), Refusal):
        return merged
    if len(merged.scalars) > _MAX_SCALARS or len(merged.reads + merged.writes) > _MAX_BUFFERS:
        return _TOO_LARGE
    if isinstance(nest := nest_of(merged), Refusal):
        return nest
    return Refusal("in one kernel, a value would be computed again and again") if _repeats_work(nest) else merged


def _may_be_epilogue(flow: Dataflow, part: Part) -> bool:
    """Whether a part reduces short rows of a large matmul. It may run in that one's tiles, so its own time is moot."""
    follows_call = any(flow.parts[slot].library for buffer in part.reads for slot in flow.writers[buffer])
    return follows_call and any(ix.at_most(extent(over), 2 * PANEL) for over in part.reduced)


def _large_loads(part: Part) -> list[Load]:
    """The loads that read a new element at each point, which are those worth sharing with another part.

    A concat's piece counts too: its address ignores the axis that picks the piece, but then its mask does not.
    """
    loads = part.find(Load) if part.axes else []
    return [load for load in loads if (address_axes(load) | load.mask.axes).issuperset(part.axes)]


def _may_meet(a: Load, b: Load) -> bool:
    """Whether two loads may read one element. Those from separate stretches of a buffer gain nothing from a merge."""
    if a.buffer is not b.buffer:
        return False
    first, second = ix.bounds(a.index), ix.bounds(b.index)
    return not (first and second and (ix.at_most(first[1] + 1, second[0]) or ix.at_most(second[1] + 1, first[0])))


def _adjacent(flow: Dataflow, first: int, second: int) -> bool:
    """Whether no third part has to run between the two."""
    return first not in flow.ancestors(flow.before[second] - {first}) and second not in flow.ancestors([first])


def _feeds_scatter(part: Part, scatter: Part) -> bool:
    """Whether a part reduces rows that a plain scatter then stores, as a norm does before a write into a cache.

    It may not touch what the scatter writes, since one block could overwrite what another has yet to read.
    """
    is_fed = not set(part.writes).isdisjoint(scatter.reads) and set(scatter.writes).isdisjoint(part.reads + part.writes)
    return is_fed and len(part.reduced) == 1 and not any(store.combine for store in scatter.stores)


def _scans(part: Part) -> bool:
    return any(isinstance(level, Scanning) for level in levels_of(part))


def _finishes(part: Part, scan: Part) -> bool:
    """Whether a part is pointwise work on a scan's result, such as rounding it.

    It may not look anything up: a tile's loads come before its scan, and idle threads scan past the end.
    """
    is_fed = not set(scan.writes).isdisjoint(part.reads)
    return is_fed and not levels_of(part) and not part.find(Checked) and extent(part.axes) == extent(scan.axes)


def _repeats_work(nest: Nest) -> bool:
    """Whether some store ignores an axis that no level reduces, so that its value is computed at each point of it.

    The producer's stores count, though they are about to be dropped. That keeps a sum over `j` for each `i` out of a
    part over `(i, j, k)`.
    """
    everything = frozenset(nest.part.axes)
    once = {everything, *(everything - over for over in nest.part.reduced)}
    if nest.ranks:  # the loop over them is beside the loop along the row, and not within it
        once = {nest.independent | axes for axes in (nest.row_axes, nest.ranks, frozenset())}
    return not all(store.axes in once and store.axes == address_axes(store) for store in nest.part.stores)
