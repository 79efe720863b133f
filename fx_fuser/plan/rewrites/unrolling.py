"""Giving a thread all of a short axis, and cutting a part into pieces, to remove branches and repeated loads."""

import math
from collections.abc import Collection, Iterable

from fx_fuser.ir import index as ix
from fx_fuser.ir.facts import Facts
from fx_fuser.ir.index import Index, Symbol
from fx_fuser.ir.loop.matmul import roles_of
from fx_fuser.ir.loop.nest import Reducing, levels_of
from fx_fuser.ir.loop.part import Part, address_axes, extent
from fx_fuser.ir.loop.scalars import Load, Test
from fx_fuser.plan.access import memory_order, strides_of, traffic
from fx_fuser.plan.domain import Axes, replace_axis, simplify, split, unroll
from fx_fuser.plan.storage import SMALL_REDUCTION
from fx_fuser.target import VECTOR_BYTES

_MAX_REPEATS = 8
_MAX_UNROLLED_PIECES = 4
_SHORT_RUN = 4  # an innermost axis up to this long belongs inside a thread
_SHARED_LOADS = 1.5  # two neighbours go together if they need less than this many times the loads of one
_MAX_UNROLLED_SCALARS = 1200
_LARGE_BYTES = 4 << 20  # of a tensor for which longer code pays
_STENCIL_LOADS = 0.8  # of what its points would load apart, which is the most that a thread may
_STENCIL_POINTS = 16  # the most that a thread takes. On an H200 a light stencil is 18% slower with 28 than with 4.
_MAX_CODES = 16  # in one element of a quantized weight
_MAX_CUTS = 12
_THIN = 256  # bytes for each step along an axis
_CUT_ALIGNMENT = 8  # elements; narrower pieces of a row would share memory sectors and lose their vectors
_SHORTEST_CUT_ROW = 256  # elements; parts run one after the other, and short pieces waste what DRAM fetches with them


def unroll_repeats(part: Part) -> Part:
    """The part without the short axes along which only addresses change, as in `x.repeat(4, 1)`.

    A thread then loads an element once and stores it four times.
    """
    if part.scatters or not part.reads or levels_of(part):
        return part
    for axis in part.axes:
        repeats = all(axis not in store.value.axes for store in part.stores)
        if repeats and isinstance(axis.stop, int) and len(part.stores) * axis.stop <= _MAX_REPEATS:
            part = unroll(part, axis)
    return part


def refine(part: Part, axes: Axes, facts: Facts) -> list[Part]:
    """The part as pieces without the branches of concats, and without axes that are too short to share."""
    if part.scatters or part.library or part.products or not _only_reduces(part):
        return [part]
    match levels_of(part):
        case [rows] if _suits_one_thread(part, rows.axes, facts):
            for axis in [axis for axis in part.axes if axis in rows.axes]:
                part = unroll(part, axis)
    finished: list[Part] = []
    pending = [with_whole_words(part, part.axes, axes, facts)]
    while pending:
        part = pending.pop(0)
        if unrolled := _unroll_equal_pieces(part, axes) or _unroll_short_run(part, facts) or _unroll_overlap(part):
            pending.insert(0, simplify(unrolled, axes))
        elif len(finished) + len(pending) < _MAX_CUTS and (pieces := _cut(part, axes, facts)):
            pending[:0] = [simplify(piece, axes) for piece in pieces]
        else:
            finished.append(_unroll_neighbours(part, axes, facts))
    return finished


def without_equal_pieces(part: Part, axes: Axes) -> Part:
    """The part with every concat of a few equal pieces unrolled, which is all of `refine` that keeps it one part."""
    if not _only_reduces(part):
        return part
    while unrolled := _unroll_equal_pieces(part, axes):
        part = simplify(unrolled, axes)
    return part


def with_whole_words(part: Part, among: Collection[Symbol], axes: Axes, facts: Facts) -> Part:
    """A matmul in which one thread takes all the codes that are packed in an element of the weight, along these axes.

    For `words[k // 8] >> 4 * (k % 8)`, a step along k then takes one word and makes eight terms.
    """
    roles = roles_of(part)
    if not roles or not roles.weight_loads:
        return part
    codes = max(roles.weight_loads, key=lambda load: traffic(load, facts))
    for axis in (axis for axis in part.axes if axis in among and axis in roles.n | roles.k):
        is_last = {axis} in (roles.n, roles.k)
        if axis not in address_axes(codes) and not is_last and _can_unroll(part, [axis], extent([axis]), _MAX_CODES):
            return simplify(unroll(part, axis), axes)
    return part


def _only_reduces(part: Part) -> bool:
    """Whether every level is a reduction. Any other kind needs its row whole and in order, so it is not unrolled."""
    return all(isinstance(level, Reducing) for level in levels_of(part))


def _can_unroll(part: Part, axes: Collection[Symbol], copies: Index, most: int) -> bool:
    if not isinstance(copies, int) or copies > most:
        return False
    return copies * sum(not scalar.axes.isdisjoint(axes) for scalar in part.scalars) <= _MAX_UNROLLED_SCALARS


def _suits_one_thread(part: Part, row: frozenset[Symbol], facts: Facts) -> bool:
    """Whether a reduced row is short enough for one thread to take all of it.

    Not if it is stored as several vectors, since each would fill only part of a memory sector.
    """
    if not _can_unroll(part, row, extent(row), SMALL_REDUCTION):
        return False
    along = (s for s in part.stores if part.covers(s) and any(strides_of(s, facts)[axis] == 1 for axis in row))
    sizes = (facts.hint(extent(row)) * store.dtype.itemsize for store in along)
    return not any(size > VECTOR_BYTES and size % VECTOR_BYTES == 0 for size in sizes)


def _edges(part: Part, axis: Symbol) -> list[Index]:
    """The places along an axis where a branch changes: 64, for the two halves of a row of 128."""
    edges: list[Index] = []
    for test in part.find(Test):
        stride = ix.stride_of(test.index, axis)
        if stride in (1, -1) and ix.is_size(rest := test.index - stride * axis.expr):  # type: ignore[operator]
            edges.append(-rest if stride == 1 else rest + 1)
    return [edge for edge in dict.fromkeys(edges) if ix.at_most(1, edge) and ix.at_most(edge + 1, extent([axis]))]


def _unroll_equal_pieces(part: Part, axes: Axes) -> Part | None:
    """The part in which one thread takes the same place in each piece of a concat, if the pieces are equal.

    For a rotary embedding of 128 those are elements `j` and `j + 64`, which need the same two loads.
    """
    for axis in part.axes:
        edges = [edge for edge in _edges(part, axis) if isinstance(edge, int)]
        if edges and isinstance(axis.stop, int):
            width = math.gcd(axis.stop, *edges)
            if _can_unroll(part, [axis], axis.stop // width, _MAX_UNROLLED_PIECES):
                return unroll(part, axis) if width == 1 else unroll(*split(part, axis, width, axes)[:2])
    return None


def _unroll_short_run(part: Part, facts: Facts) -> Part | None:
    """The part without a very short innermost axis, such as RGB. Vectors can then span several pixels."""
    for axis in part.axes if len(part.axes) > 1 else ():
        short = _can_unroll(part, [axis], extent([axis]), _SHORT_RUN)
        if short and any(part.covers(access) and strides_of(access, facts)[axis] == 1 for access in part.accesses):
            return unroll(part, axis)
    return None


def _unroll_overlap(part: Part) -> Part | None:
    """The part in which one thread takes two neighbours that read mostly the same, as in a strided pool's gradient."""
    pairs = [axis for axis in part.axes if _can_unroll(part, [axis], extent([axis]), 2)]
    long = frozenset(part.axes).difference(pairs)
    if part.reductions or not long:
        return None

    def large_loads(of: Part) -> int:
        return sum(load.axes >= long for load in of.find(Load))

    unrolled = (unroll(part, axis) for axis in pairs)
    return next((both for both in unrolled if large_loads(both) < _SHARED_LOADS * large_loads(part)), None)


def _unroll_neighbours(part: Part, axes: Axes, facts: Facts) -> Part:
    """The part in which one thread takes a vector of a stencil's row, and of a few rows if it can.

    Its points then share their neighbours' loads, and what is computed from those. Only the vector's ends keep a mask.
    """
    large = [access for access in part.accesses if part.covers(access)]
    is_large = bool(part.axes) and any(traffic(access, facts) >= _LARGE_BYTES for access in large)
    if not is_large or len(part.reduced) > 1 or len(part.stores) > len(part.writes):
        return part
    *others, inner = memory_order(part.axes, part.accesses, facts)
    if any(ix.stride_of(access.index, inner) != 1 for access in large):
        return part
    widest = VECTOR_BYTES // max(access.dtype.itemsize for access in large)
    vector = _first_divisor(inner, (n for n in (widest, 4, 2) if n <= widest))
    heights = [n for n in (2, 3, 5, 7) if n * vector <= _STENCIL_POINTS and not part.reductions]
    factors = {inner: vector} | {axis: _first_divisor(axis, heights) for axis in others[-1:]}
    for axis, factor in [(x, n) for x, n in factors.items() if n > 1 and _reads_neighbours(part, x)]:
        if _can_unroll(part, [axis], factor, _STENCIL_POINTS):
            whole = unroll(part, axis) if axis.stop == factor else unroll(*split(part, axis, factor, axes)[::2])
            part = whole if len(whole.find(Load)) < _STENCIL_LOADS * factor * len(part.find(Load)) else part
    return part


def _first_divisor(axis: Symbol, candidates: Iterable[int]) -> int:
    """The first of these that divides the axis's length, or else 1."""
    return next((n for n in candidates if ix.divides(n, extent([axis]))), 1)


def _reads_neighbours(part: Part, axis: Symbol) -> bool:
    """Whether some load reads what another does at the next point along the axis."""
    loads = [load for load in part.find(Load) if axis in ix.symbols(load.index)]
    places = {(load.buffer, load.index) for load in loads}
    return any((load.buffer, ix.substitute(load.index, {axis: axis.expr + 1})) in places for load in loads)


def _cut(part: Part, axes: Axes, facts: Facts) -> list[Part]:
    """The two parts on either side of an edge, or none if no edge is worth a cut.

    A stencil's is not, as it would read its neighbours from memory again. Nor is padding of a few short rows.
    """
    if part.reductions or not part.find(Load):
        return []
    order = memory_order(part.axes, part.accesses, facts)
    strides = [strides_of(access, facts) for access in part.accesses if part.covers(access)]
    for axis in order:
        if not (edges := _edges(part, axis)) or _is_stencil(part, axis):
            continue
        is_row = axis is order[-1] or any(own[axis] == 1 for own in strides)
        is_long = facts.hint(extent([axis])) >= _SHORTEST_CUT_ROW
        is_thin = not is_row and any(strides_of(x, facts).get(axis, 0) * x.dtype.itemsize < _THIN for x in part.stores)
        for edge in edges:
            if not is_row or (is_long and ix.divides(_CUT_ALIGNMENT, edge)):
                spans = ((0, edge), (edge, extent([axis]) - edge))
                pieces = [(start, *axes.over([length])) for start, length in spans]
                halves = [replace_axis(part, axis, new, start + place) for start, new, (place,) in pieces]
                if not is_thin or all(half.find(Load) for half in halves):
                    return halves
    return []


def _is_stencil(part: Part, axis: Symbol) -> bool:
    """Whether points read their neighbours along the axis, with no store in place that a cut could drop."""
    return _reads_neighbours(part, axis) and set(part.reads).isdisjoint(part.writes)
