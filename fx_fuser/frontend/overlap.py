"""What a graph knows about the launches before and after each of its segments."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fx_fuser.codegen.overlap import Overlap
from fx_fuser.compat.internals import OpOverload, tree_leaves
from fx_fuser.ir.tensor.matmul import FEW_ROWS, rows_side
from fx_fuser.ir.tensor.nodes import MatMul, Node, Reindex
from fx_fuser.passes.convert import Conversion
from fx_fuser.passes.graph.aliases import base_of, is_unpacking, written_by
from fx_fuser.passes.graph.library import is_library_call
from fx_fuser.passes.partition import Segment

Step = fx.Node | Segment

_GIVEN = ("placeholder", "get_attr")


def overlaps(
    graph: fx.Graph, steps: Sequence[Step], conversions: Sequence[Conversion], strides_are_guarded: bool
) -> Iterator[Overlap]:
    """The `Overlap` of each segment among the steps. `conversions` has that of each segment.

    No input is settled unless its strides are guarded, for one with other strides is copied just before the launch.
    """
    written = {base_of(target) for node in graph.nodes for target in written_by(node)}
    settled = {node for node in graph.nodes if node.op in _GIVEN and strides_are_guarded} - written
    places = (place for place, step in enumerate(steps) if isinstance(step, Segment))
    converted = dict(zip(places, conversions, strict=True))
    shielded = _after_launch(list(enumerate(steps)), converted, by_library=False)
    releases = _after_launch(list(enumerate(steps))[::-1], converted, by_library=True)
    for place, conversion in converted.items():
        inputs = frozenset(number for number, x in enumerate(conversion.arguments) if base_of(x) in settled)
        yield Overlap(place in releases, place in shielded, inputs)


def _after_launch(steps: Sequence[tuple[int, Step]], converted: Mapping[int, Conversion], by_library: bool) -> set[int]:
    """The places of the segments that surely follow a launch on their GPU: ours, or with `by_library` the library's.

    Only ATen may come between. Anything else may hold a kernel that we know nothing of, or change the stream.
    """
    found: set[int] = set()
    launched_on: set[torch.device] = set()
    for place, step in steps:
        if isinstance(step, Segment):
            if step.outputs[0].meta["val"].device in launched_on:
                found.add(place)
            for node, output in zip(step.outputs, converted[place].fusion.outputs, strict=False):
                # A write may turn out to change nothing, and so take no launch.
                if output.into is None and (by_library or not _may_be_library(output.value)):
                    launched_on |= _devices_at_work([node])
        elif isinstance(step.target, OpOverload) and step.target.namespace in ("aten", "prims", "fx_fuser"):
            if by_library and is_library_call(step.target):
                launched_on |= _devices_at_work([step, *step.all_input_nodes])
        elif step.op not in (*_GIVEN, "output") and not is_unpacking(step):
            launched_on.clear()
    return found


def _may_be_library(value: Node) -> bool:
    """Whether it is a bare matmul that some variant may leave to the library."""
    while isinstance(value, Reindex):
        (value,) = value.operands
    return isinstance(value, MatMul) and rows_side(value, lambda n: isinstance(n, int) and n <= FEW_ROWS) is None


def _devices_at_work(nodes: Sequence[fx.Node]) -> set[torch.device]:
    """The device of the first node, if the first tensor of each surely has elements, so that it takes a launch."""
    firsts = (next(iter(tree_leaves(node.meta.get("val"))), None) for node in nodes)
    tensors = [x for x in firsts if isinstance(x, torch.Tensor)]
    return {x.device for x in tensors[:1]} if all(statically_known_true(x.numel() > 0) for x in tensors) else set()
