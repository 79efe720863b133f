"""Patches: what a block touches of one tensor, laid out in shared memory so that it can move in the tensor's own order.

The block copies a patch in or out in aligned 16-byte pieces, whichever way its threads walk the part. So an operand may
run along another axis than the rows do, its rows may have any length, and a stencil's neighbours are loaded once.

    in global memory      ....[=========]...........[=========]....        two stretches of 11 elements
    in shared memory      |....[===|======].|      |..[=====|====]...|     each starts as far into a piece as it did
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise, product
from math import gcd, prod
from typing import NamedTuple

from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Index, Symbol
from fx_fuser.ir.loop.nest import Nest
from fx_fuser.ir.loop.part import Part, extent
from fx_fuser.ir.loop.scalars import Access, Checked, Load, Store, reachable
from fx_fuser.schedule.schedule import Residence, Schedule, Tiling
from fx_fuser.target import LINE_BYTES, VECTOR_BYTES, WARP

_SKEWS = (0, 1, 2, 4)  # in pieces


class Along(NamedTuple):
    """A tiling that runs within a stretch, by its place in the schedule."""

    place: int
    stride: int


class Across(NamedTuple):
    """A tiling that goes from stretch to stretch: by `pitch` elements, and `skew` more after each vector."""

    place: int
    pitch: int
    skew: int


@dataclass(frozen=True, slots=True)
class Patch:
    """Stretches of `length` neighbouring elements, which serve accesses whose addresses differ only by constants."""

    accesses: tuple[Access, ...]  # by rising address
    sides: tuple[int, ...]  # how many positions it spans along each tiling
    along: tuple[Along, ...]  # innermost first
    across: tuple[Across, ...]
    length: int
    pieces: int  # that a stretch can touch
    size: int  # in elements, with the gaps that keep a warp's lanes in different banks

    @property
    def is_stored(self) -> bool:
        return isinstance(self.accesses[0], Store)

    @property
    def piece(self) -> int:
        """The elements in a piece."""
        return VECTOR_BYTES // self.accesses[0].dtype.itemsize

    @property
    def bytes(self) -> int:
        return self.size * self.accesses[0].dtype.itemsize

    @property
    def stretches(self) -> int:
        return prod(self.sides[step.place] for step in self.across)

    def within_stretch(self, access: Access, at: Sequence[Index]) -> Index:
        """How far into its stretch an access lies, for these positions from the patch's corner."""
        lead = sum(-stride * (self.sides[place] - 1) for place, stride in self.along if stride < 0)
        offset = ix.constant_term(access.index) - ix.constant_term(self.accesses[0].index)
        return ix.total([lead + offset, *(stride * at[place] for place, stride in self.along)])

    def stretch_at(self, at: Sequence[Index], tilings: Sequence[Tiling]) -> Index:
        """Where a stretch's first piece lies in shared memory."""
        return ix.total(at[x] * pitch + at[x] // tilings[x].vector * skew for x, pitch, skew in self.across)


def patches_of(nest: Nest, schedule: Schedule) -> list[Patch]:
    """The patches of the buffers that the schedule wants in them. An access that cannot have one goes direct."""
    wanted = {buffer for buffer, residence in schedule.residences if residence is Residence.PATCH}
    if not wanted:
        return []
    sides = tuple(_side(nest, schedule, tiling) for tiling in schedule.tilings)
    groups = (group for group in patchable(nest.part) if group[0].buffer in wanted)
    shapes = tuple(
        Tiling(t.axes, t.vector, n) for t, n in zip(schedule.tilings, lanes_of(schedule.tilings), strict=True)
    )
    return [patch for group in groups for patch in _cached_patches(group, sides, shapes)]


def serve_all_passes(nest: Nest, schedule: Schedule) -> bool:
    """Whether patches are copied once for several passes over a row. Otherwise each step of a pass has its own."""
    return nest.passes > 1 and not schedule.stashes


def holds_whole_row(nest: Nest, schedule: Schedule, tiling: Tiling) -> bool:
    """Whether patches span all of this tiling's steps."""
    return serve_all_passes(nest, schedule) and tiling.loops and tiling.within(nest.row_axes)


@lru_cache(maxsize=256)
def patchable(part: Part) -> list[tuple[Access, ...]]:
    """The accesses that could go through patches, with those together whose addresses differ only by constants.

    Idle threads find anything in a patch, so no index may come from one. Pieces reach past a stretch's ends, so a
    temporary must have no gaps, which nothing has written.
    """
    indices = set(reachable(part.find(Checked)))
    groups: dict[object, list[Access]] = defaultdict(list)
    for access in part.accesses:
        if isinstance(access, Load):
            is_plain = access.depth == 0 and access not in indices and access.buffer not in part.writes
        else:
            is_plain = not part.scatters and len(access.operands) == 1 and not access.combine
        if is_plain and part.covers(access) and access.buffer.aligned and access.buffer.role != "shared":
            groups[type(access), access.buffer, access.index - ix.constant_term(access.index)].append(access)

    def may_have_gaps(group: list[Access]) -> bool:
        buffer, is_load = group[0].buffer, isinstance(group[0], Load)
        return is_load and buffer.role != "in" and not ix.at_most(buffer.span, extent(part.axes) * len(group))

    whole = (group for group in groups.values() if not may_have_gaps(group))
    return [tuple(sorted(group, key=lambda x: ix.constant_term(x.index))) for group in whole]


def has_edges(patch: Patch, tilings: Sequence[Tiling]) -> bool:
    """Whether a stretch may start or end within a piece, also where the end of the part cuts it short."""
    place, stride = patch.along[-1]
    return patch.pieces * patch.piece != patch.length or not ix.divides(patch.piece, stride * tilings[place].extent)


def bank_conflicts(patch: Patch, tilings: Sequence[Tiling], width: int) -> int:
    """How many turns the banks take to serve a warp whose lanes each access `width` elements of a patch."""
    steps = {place: stride * tilings[place].vector for place, stride in patch.along}
    steps |= {place: pitch * tilings[place].vector + skew for place, pitch, skew in patch.across}
    size = patch.accesses[0].dtype.itemsize
    lanes = tuple((count, steps.get(place, 0) * size) for place, count in enumerate(lanes_of(tilings)) if count > 1)
    return _turns(lanes, width * size)


def lanes_of(tilings: Sequence[Tiling]) -> list[int]:
    """How many of a warp's lanes lie along each tiling."""
    counts, room = [], WARP
    for tiling in reversed(tilings):
        counts.append(min(room, tiling.threads))
        room = max(1, round(room / tiling.threads))
    return counts[::-1]


@lru_cache(maxsize=4096)
def _turns(lanes: tuple[tuple[int, int], ...], size: int) -> int:
    """`lanes` has each digit's count and step in bytes. Wide accesses are served a half or a quarter warp at a time."""
    offsets = [sum(digits) for digits in product(*([n * step for n in range(count)] for count, step in lanes))]
    unit = max(4, size)
    together = LINE_BYTES // unit
    words = {offset // unit for offset in offsets[:together]}
    return max(Counter(word % together for word in words).values()) * WARP // together


def _side(nest: Nest, schedule: Schedule, tiling: Tiling) -> int:
    count = tiling.tile * tiling.vector * ((tiling.steps or 1) if holds_whole_row(nest, schedule, tiling) else 1)
    return min(count, tiling.extent) if isinstance(tiling.extent, int) else count


@lru_cache(maxsize=4096)
def _stride(access: Access, axes: tuple[Symbol, ...]) -> int | None:
    """How far the address moves from one position of these merged axes to the next, if that is a constant."""
    if not axes or any(not lookup.axes.isdisjoint(axes) for lookup in access.operands[1:]):
        return None
    inner = ix.stride_of(access.index, axes[-1])
    if not isinstance(inner, int) or not inner:
        return None
    is_even = all(ix.stride_of(access.index, axis) == inner * extent(axes[n + 1 :]) for n, axis in enumerate(axes))
    return inner if is_even else None


@lru_cache(maxsize=1024)
def _cached_patches(group: tuple[Access, ...], sides: tuple[int, ...], tilings: tuple[Tiling, ...]) -> list[Patch]:
    return list(_patches(group, sides, tilings))


def _patches(group: Sequence[Access], sides: tuple[int, ...], tilings: Sequence[Tiling]) -> Iterator[Patch]:
    """Grow the stretch by one tiling after another, for as long as that leaves no gap in it."""
    leader = group[0]
    looked_up = frozenset[Symbol]().union(*(lookup.axes for lookup in leader.operands[1:]))
    if any(tiling.vector > 1 and not looked_up.isdisjoint(tiling.axes) for tiling in tilings):
        return
    strides = {place: _stride(leader, tiling.axes) for place, tiling in enumerate(tilings) if sides[place] > 1}
    offsets = {access: ix.constant_term(access.index) for access in group}
    along: list[Along] = []
    length = 1
    for place, stride in sorted(((p, s) for p, s in strides.items() if s), key=lambda pair: abs(pair[1])):
        clusters = _clusters(offsets, length)
        reach = min(offsets[cluster[-1]] - offsets[cluster[0]] + length for cluster in clusters)
        # Rows of whole pieces are better apart, where a skew can come between them.
        is_whole_pieces = len(group) == 1 and length * leader.dtype.itemsize % VECTOR_BYTES == 0
        if abs(stride) > reach or is_whole_pieces:
            break
        along.append(Along(place, stride))
        length += (sides[place] - 1) * abs(stride)
        if sides[place] != tilings[place].extent:
            break
    inside = [step.place for step in along]
    outside = [place for place, side in enumerate(sides) if side > 1 and place not in inside]
    outside.sort(key=lambda place: abs(strides[place] or 1 << 62))
    for cluster in _clusters(offsets, length) if along else ():
        whole = offsets[cluster[-1]] - offsets[cluster[0]] + length
        # A store must fill its stretch, and only the stretch's end may be cut off by the tensor's.
        is_filled = whole == len(cluster) * prod(sides[place] for place in inside)
        if isinstance(leader, Load) or (is_filled and whole == abs(along[-1].stride) * sides[inside[-1]]):
            patch = Patch(tuple(cluster), sides, tuple(along), (), whole, 0, 0)
            yield _laid_out(replace(patch, pieces=_pieces(patch, tilings)), outside, tilings)


def _clusters(offsets: Mapping[Access, int], length: int) -> list[list[Access]]:
    """The accesses, with those together whose stretches of this length touch or overlap."""
    clusters = [[next(iter(offsets))]]
    for before, access in pairwise(offsets):
        if offsets[access] - offsets[before] > length:
            clusters.append([])
        clusters[-1].append(access)
    return clusters


def _pieces(patch: Patch, tilings: Sequence[Tiling]) -> int:
    """How many pieces a stretch can touch: 2 for 16 elements that start on a piece of 8, and otherwise 3."""
    leader, last = patch.accesses[0], patch.along[-1]
    inside = {axis for place, _ in patch.along for axis in tilings[place].axes}
    moves = [factor for atoms, factor in ix.terms(leader.index) if atoms and inside.isdisjoint(atoms)]
    if patch.sides[last.place] != tilings[last.place].extent:
        moves.append(last.stride * patch.sides[last.place])
    period = gcd(patch.piece, *moves)
    start = ix.constant_term(leader.index - patch.within_stretch(leader, [0] * len(tilings)))
    return -(-(patch.piece - period + start % period + patch.length) // patch.piece)


def _laid_out(patch: Patch, outside: Sequence[int], tilings: Sequence[Tiling]) -> Patch:
    """The patch with its stretches one after another, and the least skew that gives a warp the fewest conflicts."""
    lanes, inner = lanes_of(tilings), patch.along[0]
    width = gcd(patch.piece, tilings[inner.place].vector) if abs(inner.stride) == 1 else 1
    patch = replace(patch, size=patch.pieces * patch.piece)
    for place in outside:
        side, vector = patch.sides[place], tilings[place].vector
        options = (
            replace(
                patch,
                across=(*patch.across, Across(place, patch.size, skew * patch.piece)),
                size=side * patch.size + (side - 1) // vector * skew * patch.piece,
            )
            for skew in (_SKEWS if lanes[place] > 1 else _SKEWS[:1])
        )
        patch = min(options, key=lambda option: bank_conflicts(option, tilings, width))
    return patch
