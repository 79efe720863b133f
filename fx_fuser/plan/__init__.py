"""The plan: which values reach memory, and which part computes each."""

from collections.abc import Collection

from fx_fuser.ir.facts import Facts
from fx_fuser.ir.loop.part import Part
from fx_fuser.ir.tensor.nodes import Fusion
from fx_fuser.plan.dataflow import Dataflow
from fx_fuser.plan.domain import Axes, refine, simplify, unroll_repeats
from fx_fuser.plan.inplace import without_idle_stores, write_in_place
from fx_fuser.plan.merge import Accepts, merge
from fx_fuser.plan.rewrites.one_hot import sum_one_hot
from fx_fuser.plan.seed import Nests


def plan(fusion: Fusion, facts: Facts, accepts: Accepts, misaligned: Collection[int] = ()) -> list[list[Part]]:
    """The fusion as waves of independent parts. `misaligned` names the inputs that cannot take vector accesses."""
    axes = Axes()
    nests = Nests(fusion, misaligned, axes, facts)
    flow = Dataflow(simplify(unroll_repeats(simplify(sum_one_hot(part), axes)), axes) for part in nests.parts)
    write_backs = [simplify(copy, axes) for copy in nests.write_backs]
    merge(flow, {copy.reads[0] for copy in write_backs}, accepts, axes)
    write_in_place(flow, write_backs)

    def refined(part: Part) -> list[Part]:
        """No generic scheduler takes two sets of reductions, so such a part may only become one that is accepted."""
        pieces = [without_idle_stores(piece) for piece in refine(part, axes, facts)]
        return pieces if all(len(piece.reduced) < 2 or accepts(piece) for piece in pieces) else [part]

    waves = [[piece for part in wave for piece in refined(part)] for wave in flow.waves()]
    return [busy for wave in waves if (busy := [part for part in wave if part.stores])]
