"""Giving `bincount(x, minlength=n)[:n]` a known length, so that it can be fused and the host need not wait for it.

The length of a bincount depends on the largest element. Where only its first bins are read, the larger elements can
all go to one more bin, which nobody reads.
"""

import operator

import torch
from torch import fx

from fx_fuser.ir.traversal import postorder
from fx_fuser.passes.graph.editing import insert, traced
from fx_fuser.passes.graph.schemas import named_arguments

aten = torch.ops.aten


def bound_bincounts(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.bincount.default):
        x, weights, least = named_arguments(node).values()
        if not isinstance(least, int) or traced(x).is_floating_point() or traced(x).dtype == torch.bool:
            continue
        queries = [user for user in node.users if user.target is aten.sym_size.int]
        checks = postorder(queries, lambda check: list(check.users))
        slices = [user for user in node.users if user not in queries]
        if not (all(_takes_first(user, least) for user in slices) and all(_always_holds(c, least) for c in checks)):
            continue
        for check in checks:
            graph.erase_node(check)
        wide = insert(node, aten._to_copy.default, x, dtype=torch.int64)
        node.args, node.kwargs = (insert(node, aten.clamp_max.default, wide, least), weights, least + 1), {}
        node.meta.pop("unbacked_bindings", None)
        with traced(x).fake_mode:
            node.meta["val"] = traced(node).new_empty(least + 1)


def _takes_first(node: fx.Node, count: int) -> bool:
    if node.target is not aten.slice.Tensor:
        return False
    start, end = (named_arguments(node)[name] for name in ("start", "end"))
    return all(isinstance(bound, int) and 0 <= bound <= count for bound in (start or 0, end))


def _always_holds(node: fx.Node, least: int) -> bool:
    """Whether the node is a step of tracing's own assertion that there are at least `least` bins."""
    if node.target is operator.ge:
        return isinstance(node.args[1], int) and node.args[1] <= least
    return node.target in (aten.sym_size.int, aten._assert_scalar.default, aten.sym_constrain_range_for_size.default)
