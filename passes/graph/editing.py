"""Adding to a traced graph, whose every node must carry an example of its value."""

from typing import Any

from torch import fx

from fx_fuser.compat.internals import OpOverload, tree_leaves

_DESCRIBES_VALUE = ("val", "tensor_meta", "original_aten", "unbacked_bindings")


def traced(node: Any) -> Any:
    """The example of a node's value that tracing left, such as a fake tensor."""
    return node.meta["val"]


def insert(before: fx.Node, op: OpOverload, *args: Any, **kwargs: Any) -> fx.Node:
    """A new call just before a node, with its example value worked out.

    It takes that node's other metadata, so it belongs to the same line of the user's and the same checkpointed region.
    """
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, args, kwargs)
    node.meta = {key: item for key, item in before.meta.items() if key not in _DESCRIBES_VALUE}
    with tree_leaves(traced(before))[0].fake_mode:
        node.meta["val"] = op(*fx.map_arg(args, traced), **fx.map_arg(kwargs, traced))
    return node


def become(node: fx.Node, op: OpOverload, *args: Any, **kwargs: Any) -> None:
    """Make the node compute the same value in another way."""
    node.target, node.args, node.kwargs = op, args, kwargs
    node.meta.pop("original_aten", None)


def set_argument(node: fx.Node, place: int, name: str, value: Any) -> None:
    """Change one argument of a call, whether the node passes it by position or by name."""
    if place < len(node.args):
        node.update_arg(place, value)
    else:
        node.update_kwarg(name, value)
