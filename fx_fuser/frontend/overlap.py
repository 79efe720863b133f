"""What a graph knows about the launches before and after each of its segments."""

from collections.abc import Iterator, Sequence

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fx_fuser.codegen.overlap import Overlap
from fx_fuser.compat.internals import OpOverload, tree_leaves
from fx_fuser.passes.convert.matmuls import MATMULS
from fx_fuser.passes.graph.aliases import COPY, base_of, is_unpacking, written_by
from fx_fuser.passes.joint.library import is_library_call
from fx_fuser.passes.partition import Segment

Step = fx.Node | Segment


def overlaps(graph: fx.Graph, steps: Sequence[Step], arguments: Sequence[Sequence[fx.Node]]) -> Iterator[Overlap]:
    """The `Overlap` of each segment among the steps. `arguments` has those of each segment."""
    written = {base_of(target) for node in graph.nodes for target in written_by(node)}
    shielded = _after_launch(steps, by_library=False)
    releases = _after_launch(steps[::-1], by_library=True)[::-1]
    for given, is_shielded, may_release in zip(arguments, shielded, releases, strict=True):
        bases = enumerate(map(base_of, given))
        settled = frozenset(place for place, base in bases if base.op != "call_function" and base not in written)
        yield Overlap(may_release, is_shielded, settled)


def _after_launch(steps: Sequence[Step], by_library: bool) -> list[bool]:
    """For each segment, whether a launch of ours, or with `by_library` the library's, surely comes before it.

    Only ATen may come between. Anything else may hold a kernel that we know nothing of, or change the stream.
    """
    found, is_sure = [], False
    for step in steps:
        if isinstance(step, Segment):
            found.append(is_sure)
            # A write may turn out to change nothing, and a bare matmul to be the library's.
            made = (x for x in step.outputs if x.target is not COPY and (by_library or not _may_be_library(x)))
            is_sure |= any(_has_elements([x]) for x in made)
        elif isinstance(step.target, OpOverload) and step.target.namespace in ("aten", "prims", "fx_fuser"):
            is_sure |= by_library and is_library_call(step.target) and _has_elements([step, *step.all_input_nodes])
        elif step.op == "call_function" and not is_unpacking(step):
            is_sure = False
    return found


def _may_be_library(node: fx.Node) -> bool:
    return node.target in MATMULS and not all(isinstance(size, int) for size in node.meta["val"].shape)


def _has_elements(nodes: Sequence[fx.Node]) -> bool:
    """Whether the first tensor of each node surely has elements, so that making it takes a launch."""
    firsts = (next(iter(tree_leaves(node.meta.get("val"))), None) for node in nodes)
    return all(statically_known_true(x.numel() > 0) for x in firsts if isinstance(x, torch.Tensor))
