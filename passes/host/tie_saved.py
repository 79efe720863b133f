"""Making autograd notice a write to a result whose memory the backward reads.

Autograd counts writes for a tensor and its views together. `unsafe_split` and `_unsafe_view` give views that count
apart, which eager allows itself only where it saves neither side. The partitioner may save one side all the same.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import fx

from fx_fuser.passes.graph.aliases import base_of, is_alias
from fx_fuser.runtime.layouts import as_view_of

aten = torch.ops.aten


def tie_saved_tensors(graph: fx.Graph, visible_outputs: int | None) -> None:
    """Make each saved tensor that shares a result's memory share its version counter too, or else save a copy."""
    if visible_outputs is None:
        return
    output: Any = graph.output_node()
    results = list(output.args[0])
    exposed = defaultdict[fx.Node, dict[fx.Node, fx.Node]](dict)  # by base, a result for each count of writes
    for result in filter(_is_tensor, results[:visible_outputs]):
        exposed[base_of(result)][_counted_with(result)] = result
    for place, saved in enumerate(results[visible_outputs:], visible_outputs):
        counts = exposed[base_of(saved)] if _is_tensor(saved) else {}
        if not counts or set(counts) == {_counted_with(saved)}:
            continue
        (count, result), *others = counts.items()
        is_whole = not others and count.target is aten._unsafe_view.default
        with graph.inserting_before(output):
            if is_whole and result.meta["val"].dtype == saved.meta["val"].dtype:
                results[place] = graph.call_function(as_view_of, (saved, result))
            else:
                results[place] = graph.call_function(aten.clone.default, (saved,))
        results[place].meta["val"] = saved.meta["val"]
    output.args = (tuple(results),)


def _counted_with(node: fx.Node) -> fx.Node:
    """The first tensor in the chain of views whose count of writes this one shares."""
    while is_alias(node):
        view = node if hasattr(node.target, "is_view") else node.all_input_nodes[0]  # the split, for one of its pieces
        if not view.target.is_view:  # type: ignore[union-attr]
            break
        node = view.all_input_nodes[0]
    return node


def _is_tensor(result: object) -> bool:
    return isinstance(result, fx.Node) and isinstance(result.meta.get("val"), torch.Tensor)
