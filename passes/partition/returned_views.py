"""Taking each result that is a view of an input from that input itself.

AOTAutograd makes such a result again on the caller's tensor. Where a view has symbolic sizes, it does so from the
strides and the storage offset of what the graph returned. For `x.add_(1); return x.view(n, -1)` the traced graph
returns a view of the sum, which starts at 0, and so an `x` that starts at 3 would be read three elements too early.
"""

from collections.abc import Sequence

import torch
from torch import fx

from fx_fuser.compat.aot_autograd import ReturnedView
from fx_fuser.passes.graph.aliases import COPY, is_alias

aten = torch.ops.aten

RETURNED = "fx_fuser_returned"  # in the meta of a view that only leads from an input to the graph's output


def take_views_from_inputs(graph: fx.Graph, views: Sequence[ReturnedView]) -> None:
    """Give each of these results a chain of views of its own, from its input, at the graph's end."""
    if not views:
        return
    output = graph.output_node()
    results: list[fx.Node] = list(output.args[0])  # type: ignore[arg-type]
    inputs = {node.name: node for node in graph.find_nodes(op="placeholder")}
    replaced: set[fx.Node] = set()
    for view in views:
        tensor = inputs[view.input]
        versions = _versions(tensor, [] if view.new_value is None else [results[view.new_value]])
        chain, node = list[fx.Node](), results[view.result]
        while node not in versions and is_alias(node):
            chain.append(node)
            node = node.all_input_nodes[0]
        if node not in versions:
            continue
        with graph.inserting_before(output):
            for step in reversed(chain):
                source, tensor = tensor, graph.node_copy(step)
                tensor.update_arg(0, source)
                tensor.meta[RETURNED] = True
            if any(step.target is aten.view.dtype for step in chain):  # AOTAutograd drops a `_base`'s dtype
                tensor = _detached(tensor)
        results[view.result] = tensor
        replaced.update(chain)
    output.args = (tuple(results),)
    for node in reversed(graph.nodes):
        if not node.users and node in replaced:
            graph.erase_node(node)


def _detached(view: fx.Node) -> fx.Node:
    node = view.graph.call_function(aten.detach.default, (view,))
    node.meta = dict(view.meta)
    return node


def _versions(tensor: fx.Node, new_values: list[fx.Node]) -> set[fx.Node]:
    """The nodes that stand for the whole of an input, before or after a write to it."""
    found = {tensor, *new_values}
    for copy in tensor.graph.find_nodes(op="call_function", target=COPY):
        if copy.args[0] in found:
            found |= {copy, *copy.all_input_nodes}
    return found
