"""The plan: which values reach memory, and which part computes each."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import pairwise
from textwrap import indent

from fx_fuser.ir.facts import Facts
from fx_fuser.ir.loop.matmul import has_matmul
from fx_fuser.ir.loop.nest import Refusal
from fx_fuser.ir.loop.part import Part
from fx_fuser.ir.loop.printer import format_part
from fx_fuser.ir.loop.scalars import Buffer
from fx_fuser.ir.tensor.nodes import Fusion
from fx_fuser.plan.dataflow import Dataflow
from fx_fuser.plan.domain import Axes, simplify
from fx_fuser.plan.inplace import without_idle_stores, write_in_place
from fx_fuser.plan.merge import Objection, merge
from fx_fuser.plan.rewrites.epilogues import absorb_matmuls
from fx_fuser.plan.rewrites.one_hot import sum_one_hot
from fx_fuser.plan.rewrites.prologues import with_prologues
from fx_fuser.plan.rewrites.rotations import with_rolls_in_stores
from fx_fuser.plan.rewrites.scatter_chains import share_buffers
from fx_fuser.plan.rewrites.tiled import Gain, tile_matmuls
from fx_fuser.plan.rewrites.unrolling import refine, unroll_repeats, with_whole_words, without_equal_pieces
from fx_fuser.plan.seed import Seed


@dataclass(frozen=True, slots=True)
class Plan:
    """A fusion as parts. The parts of a wave are independent, and each wave waits for the one before."""

    waves: tuple[tuple[Part, ...], ...]
    cuts: Mapping[Buffer, Refusal]  # why the parts that write and read a buffer were not merged

    def __str__(self) -> str:
        lines = []
        for number, wave in enumerate(self.waves):
            for part in wave:
                lines += [f"part in wave {number}:", indent(format_part(part), "  ")]
                later = {x for after in self.waves[number + 1 :] for other in after for x in other.reads + other.writes}
                lines += [
                    f"  # {x} is a cut: {self.cuts[x].reason}" for x in part.writes if x in later and x in self.cuts
                ]
        return "\n".join(lines)


def plan(
    fusion: Fusion, facts: Facts, objection: Objection, misaligned: Collection[int] = (), gain: Gain | None = None
) -> Plan:
    """`misaligned` names the inputs that cannot take vector accesses. With no `gain`, no matmul is tiled."""
    axes = Axes()
    seed = Seed(fusion, misaligned, axes, facts)
    flow = Dataflow(_prepared(part, axes, facts) for part in seed.parts)
    _space_library_calls(flow)
    write_backs = [simplify(copy, axes) for copy in seed.write_backs]
    kept = {copy.reads[0] for copy in write_backs}
    share_buffers(flow, [(source, target) for source, target in seed.scatter_copies if source not in kept])
    cuts = merge(flow, kept, objection, axes)
    absorb_matmuls(flow, kept, objection, axes, facts)
    write_in_place(flow, write_backs)
    cuts |= tile_matmuls(flow, kept, gain, axes, facts) if gain else {}

    def refined(part: Part) -> list[Part]:
        """The part's pieces. No generic scheduler takes two levels, so a piece that has two must be accepted anew."""
        pieces = [without_idle_stores(piece) for piece in refine(part, axes, facts)]
        return [part] if any(len(piece.reduced) > 1 and objection(piece) for piece in pieces) else pieces

    waves = [[piece for part in wave for piece in refined(part) if piece.stores] for wave in flow.waves()]
    return Plan(tuple(tuple(wave) for wave in with_prologues(waves, objection, axes, facts) if wave), cuts)


def _prepared(part: Part, axes: Axes, facts: Facts) -> Part:
    """A part of the seed in the form that merging works on."""
    if part.library:
        return part
    if has_matmul(part):  # the codes that share a byte become terms of one sum
        part = without_equal_pieces(simplify(part, axes), axes)
        return with_whole_words(part, part.reduced[0], axes, facts) if part.reduced else part
    part = with_rolls_in_stores(simplify(sum_one_hot(part), axes), axes, facts)
    return simplify(unroll_repeats(part), axes)


def _space_library_calls(flow: Dataflow) -> None:
    """Make a library call's operands only after the call before, so that one decoded weight is alive at a time."""
    calls = [slot for slot, part in flow.parts.items() if part.library]
    for earlier, later in pairwise(calls):
        for slot in (*flow.before[later], later) if flow.before[later] else ():
            if slot > earlier:
                flow.order(earlier, slot)
