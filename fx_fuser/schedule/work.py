"""What a thread has to do for a part, before it is known how many threads there are. `cost.py` multiplies it out."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import pairwise

import torch

from fx_fuser.ir import index as ix
from fx_fuser.ir.dtypes import is_narrow_float
from fx_fuser.ir.facts import Facts
from fx_fuser.ir.index import Binary, Index, Symbol
from fx_fuser.ir.loop import scalars as sc
from fx_fuser.ir.loop.nest import Nest
from fx_fuser.ir.loop.scalars import Access, Accumulate, Scalar
from fx_fuser.ir.reducers import SOFTMAX, WELFORD, Reducer
from fx_fuser.plan.access import strides_of
from fx_fuser.schedule.pairing import HALVES, SHARED_DIVISION_ELEMENTS, fills_a_pack, is_paired, paired_operands
from fx_fuser.schedule.reuse import fetched_for, reused_values, roots_of, stashed_values
from fx_fuser.schedule.schedule import Tiling
from fx_fuser.schedule.tile import Run, Tile, cursors_of

_NEAR = 16  # elements; offsets this close are served by the same sectors
_RANDOM = 1 << 40  # added to a stride, it keeps the alignment and makes neighbours far apart
_DIVISION = 3  # instructions, by a constant
_SHARED_DIVISION = 4  # instructions for each element, where a vector is divided by one number

# For each tiling: 0 if a value is the same all along it, 1 if it changes with the vector, and 2 with each element.
Variation = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Stream:
    """The accesses to one buffer whose addresses differ only by constants, and which so share their sectors."""

    leader: Access
    strides: Mapping[Symbol, float]  # in elements
    span: int  # of the offsets that lie close together
    repeats: tuple[float, int]  # how far apart such spans lie, and how many there are
    runs: Mapping[Run, Variation]
    passes: int  # that use it
    round: int  # how many loads, one after the other, it takes


@dataclass(frozen=True, slots=True)
class Work:
    """A thread's instructions and accesses, each with what it varies with."""

    once: Mapping[Variation, float]  # if values are kept from one pass to the next
    in_each_pass: Mapping[Variation, float]  # if they are not
    kept: Sequence[tuple[Variation, float]]  # the most values that would be kept at once, and the registers for each
    streams: Sequence[Stream]


def work_of(nest: Nest, tilings: Sequence[Tiling], stashes: bool, facts: Facts) -> Work:
    """It depends only on the tilings' axes, vectors and peeling, and on whether there is a stash."""
    tile = Tile(nest.part, cursors_of(tilings, [f"dim{place}" for place in range(len(tilings))]))

    def variation(needs: Set[Symbol]) -> Variation:
        return tuple(2 if c.element in needs else int(c.slot in needs) for c in tile.cursors)

    uses = _uses(nest, stashed_values(nest) if stashes else [])
    once: dict[Variation, float] = defaultdict(float)
    in_each_pass: dict[Variation, float] = defaultdict(float)

    def count(needs: Set[Symbol], instructions: float, passes: int) -> None:
        once[key := variation(needs)] += instructions
        in_each_pass[key] += instructions * passes

    narrow = _narrow_instructions(tile)
    for scalar in nest.part.scalars:
        is_taken_in = isinstance(scalar, Accumulate) and scalar.over
        needs = frozenset[Symbol]().union(*(tile.needs[x] for x in (scalar.operands if is_taken_in else [scalar])))
        instructions = narrow[scalar] if scalar in narrow else _instructions(scalar, tile)
        count(needs, instructions, 1 if is_taken_in or not scalar.axes & nest.row_axes else uses[scalar])
    starts = [tile.place[x][0].start if isinstance(x, Access) else index for x, index in tile.index.items()]
    for division in {atom for index in starts for atom in _divisions(index)}:
        is_shift = isinstance(division.right, int) and division.right.bit_count() == 1
        count(division.expr.symbols, 1 if is_shift else _DIVISION, nest.passes)

    groups: dict[object, list[Access]] = defaultdict(list)
    for access in nest.part.accesses:
        groups[type(access), access.buffer, access.index - ix.constant_term(access.index)].append(access)
    streams = []
    for group in groups.values():
        runs = {run: variation(run.needs) for run, _ in map(tile.place.__getitem__, group)}
        rounds = 1 + any(isinstance(x, sc.Load) for x in sc.reachable(group[0].operands[1:]))
        streams.append(Stream(group[0], _strides(group[0], facts), *_spread(group), runs, uses[group[0]] or 1, rounds))
    most = max(reused_values(nest).values(), key=len, default=[])
    kept = [(variation(tile.needs[x]), 0.5 if fills_a_pack(x, tile, tile.cursors) else 1) for x in most]
    return Work(once, in_each_pass, kept, streams)


def merge_instructions(reducer: Reducer) -> int:
    """What it takes to make one state of two."""
    return 9 if reducer in (SOFTMAX, WELFORD) else 6 if reducer.finds_position else 1


def _uses(nest: Nest, stashed: Sequence[Scalar]) -> Counter[Scalar]:
    """In how many passes each scalar is loaded or computed."""
    uses = Counter(sc.within_pass(roots_of(nest, 1)))
    for number in range(2, nest.passes + 1):
        uses.update(fetched_for(roots_of(nest, number), stashed))
    return uses


def _narrow_instructions(tile: Tile) -> dict[Scalar, float]:
    """`_instructions` for 16-bit floats and the ops on them. A pair shares one, and widening takes another."""
    halves = [x for x in tile.part.scalars if x.dtype in HALVES and isinstance(x, sc.Load | sc.Convert)]
    paired = {x for x in halves if is_paired(x, tile, tile.cursors)}
    ops = {x.operands[0] for x in halves if x in paired or (x.dtype == torch.bfloat16 and paired_operands(x))}
    on_packs = {x.operands[0] for x in paired}
    operands = (x for user in tile.part.scalars if user not in on_packs for x in user.operands)
    widened = {x.operands[0] for x in operands if isinstance(x, sc.Convert)}
    share = 0.5 if any(cursor.element for cursor in tile.cursors) else 1

    def count(x: Scalar) -> float:
        if isinstance(x, sc.Load) or x in paired:
            return share * (x in paired) + (x in widened)
        return share if x not in widened else 1 + (x.dtype == torch.float16)

    return dict.fromkeys(ops, 0.0) | {x: count(x) for x in halves}


def _instructions(scalar: Scalar, tile: Tile) -> float:
    """For one element, apart from the instruction that moves a run."""
    last = tile.cursors[-1]
    match scalar:
        case sc.Apply(op=op, operands=(_, divisor)) if op.name == "div":
            vectors = [c for c in tile.cursors if c.element]
            is_shared = len(vectors) == 1 and vectors[0].tiling.vector >= SHARED_DIVISION_ELEMENTS
            return _SHARED_DIVISION if is_shared and vectors[0].element not in tile.needs[divisor] else op.cost
        case sc.Apply(op=op):
            return 1 if op.name in ("maximum", "minimum") else op.cost
        case sc.Convert() | sc.Load():
            return is_narrow_float(scalar.dtype)
        case sc.Choose() | sc.Test() | sc.Position():
            return 1
        case sc.Checked():
            return 5
        case sc.Prefix():
            return 2
        case Accumulate(reducer=reducer, over=over):
            is_batch = reducer.batches and last.tiling.vector >= 4 and last.tiling.within(over)
            share = 0.6 if is_batch else 0.8 if reducer.batches else 1
            return len(scalar.terms) * merge_instructions(reducer) * share
    return 0


def _divisions(index: Index) -> list[Binary]:
    atoms = [x for x in index.atoms if isinstance(x, Binary)] if isinstance(index, ix.Expr) else []
    return [y for x in atoms if not ix.is_size(x.expr) for y in (x, *_divisions(x.left), *_divisions(x.right))]


def _strides(access: Access, facts: Facts) -> dict[Symbol, float]:
    """Along an axis that an index from data follows, rows are taken to lie anywhere."""
    strides = strides_of(access, facts)
    looked_up = {axis for lookup in access.operands[1:] for axis in lookup.axes} - ix.symbols(access.index)
    return {x: int(min(stride, _RANDOM)) + _RANDOM if x in looked_up else stride for x, stride in strides.items()}


def _spread(group: Sequence[Access]) -> tuple[int, tuple[float, int]]:
    """For the offsets -50, -1, 0, 1 and 50: spans of 3, which lie 50 apart, and there are 3 of them."""
    offsets = sorted(ix.constant_term(access.index) for access in group)
    starts = [offsets[0], *(b for a, b in pairwise(offsets) if b - a > _NEAR)]
    ends = [*(a for a, b in pairwise(offsets) if b - a > _NEAR), offsets[-1]]
    span = 1 + max(end - start for start, end in zip(starts, ends, strict=True))
    return span, ((starts[-1] - starts[0]) / max(1, len(starts) - 1), len(starts))
