"""The higher-order ops whose bodies we run ourselves, and the mark that a node gets once that is arranged."""

import operator
from collections.abc import Callable
from typing import Any

from torch import fx

from fx_fuser.compat.internals import HigherOrderOperator
from fx_fuser.runtime import control_flow

RUNS_AS = "fx_fuser_runs_as"  # in the meta of a higher-order op: the function that takes its place

CONTROL_FLOW: dict[str, Callable[..., Any]] = {
    "invoke_subgraph": control_flow.invoke,
    "cond": control_flow.cond,
    "while_loop": control_flow.while_loop,
    "while_loop_stack_output": control_flow.while_loop_stacked,
    "scan": control_flow.scan,
    "map_impl": control_flow.map_rows,
}
FLEX_ATTENTION = ("flex_attention", "flex_attention_backward")


def higher_order_name(node: fx.Node) -> str | None:
    return node.target.name() if isinstance(node.target, HigherOrderOperator) else None


def bodies_of(node: fx.Node, owner: Any) -> dict[fx.Node, fx.GraphModule]:
    """The operands of a node that name a graph of `owner`, each with that graph."""
    named = {x: operator.attrgetter(str(x.target))(owner) for x in node.all_input_nodes if x.op == "get_attr"}
    return {operand: body for operand, body in named.items() if isinstance(body, fx.GraphModule)}


def standing_alone(body: fx.GraphModule) -> fx.GraphModule:
    """A copy that passes may edit, and which returns a tuple."""
    graph = fx.Graph()
    results = graph.graph_copy(body.graph, {})
    graph.output(tuple(results) if isinstance(results, list | tuple) else (results,))
    copy = fx.GraphModule(body, graph)
    graph.eliminate_dead_code()
    return copy


def attach(value: object, owner: Any, user: fx.Node) -> fx.Node:
    """A node that names `value`, which becomes an attribute of `owner`."""
    name = f"fx_fuser_{id(value)}"
    setattr(owner, name, value)
    with user.graph.inserting_before(user):
        return user.graph.create_node("get_attr", name, name="body")


def call_directly(graph: fx.Graph) -> None:
    """Put each marked op's function in its place. The passes before this one still have to see a higher-order op."""
    for node in [node for node in graph.nodes if RUNS_AS in node.meta]:
        with graph.inserting_before(node):
            call = graph.call_function(node.meta[RUNS_AS], node.args, node.kwargs)
        node.replace_all_uses_with(call, propagate_meta=True)
        graph.erase_node(node)
    for node in graph.find_nodes(op="get_attr"):
        if not node.users:
            graph.erase_node(node)
