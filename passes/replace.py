"""Building the graph that runs: a call in each segment's place, and the other nodes as they were."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from fx_fuser.ir.traversal import postorder
from fx_fuser.passes.graph.aliases import COPY
from fx_fuser.runtime.pairs import as_complex, as_pairs

ALLOCATED = "fx_fuser_allocated"  # in the meta of a segment's output: whether it is a new tensor


@dataclass(frozen=True, slots=True)
class FunctionStep:
    """`function(*arguments)` gives a tuple that starts with the values of `outputs`."""

    function: Callable[..., Any]
    arguments: tuple[fx.Node, ...]
    outputs: tuple[fx.Node, ...]
    in_pairs: bool = False  # whether it takes and gives complex tensors as real ones, as a kernel does


def replace(steps: Sequence[fx.Node | FunctionStep]) -> fx.Graph:
    """A node that is in no step, such as a view, is copied in just before the first step that needs it."""
    graph = fx.Graph()
    new: dict[fx.Node, fx.Node] = {}

    def provide(nodes: Sequence[fx.Node]) -> None:
        for node in postorder(nodes, lambda node: () if node in new else node.all_input_nodes):
            if node not in new:
                new[node] = graph.node_copy(node, new.__getitem__)

    def passed(step: FunctionStep, argument: fx.Node) -> fx.Node:
        if not _is_paired(step, argument):
            return new[argument]
        return graph.call_function(as_pairs, (new[argument], argument.meta["val"].is_conj()))

    for step in steps:
        if isinstance(step, fx.Node):
            provide([step])
            continue
        provide(step.arguments)
        call = graph.call_function(step.function, tuple(passed(step, argument) for argument in step.arguments))
        call.meta["val"] = tuple(output.meta["val"] for output in step.outputs)
        for place, output in enumerate(step.outputs):
            new[output] = graph.create_node("call_function", operator.getitem, (call, place), name=output.name)
            if _is_paired(step, output):
                new[output] = graph.call_function(as_complex, (new[output],))
            new[output].meta = {**output.meta, ALLOCATED: output.target is not COPY}
    return graph


def _is_paired(step: FunctionStep, node: fx.Node) -> bool:
    return step.in_pairs and isinstance(value := node.meta.get("val"), Tensor) and value.is_complex()
