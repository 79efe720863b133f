"""Who shares storage with whom, in a graph that is functional but for its writes to inputs."""

import operator

import torch
from torch import fx

from fx_fuser.compat.internals import OpOverload, is_mutating, schema_of
from fx_fuser.ir.traversal import postorder
from fx_fuser.passes.convert import is_view
from fx_fuser.passes.graph.schemas import named_arguments

COPY = torch.ops.aten.copy_.default
WRITES = "fx_fuser_writes"  # in the meta of a Triton kernel's launch, which has no schema: the arguments that it writes


def is_alias(node: fx.Node) -> bool:
    """Whether a node is a view of another. Autograd also conjugates plain numbers, which makes a view of none."""
    return node.op == "call_function" and is_view(node) and bool(node.all_input_nodes)


def aliases(node: fx.Node) -> list[fx.Node]:
    """The node and its views."""
    return postorder([node], lambda base: [user for user in base.users if is_alias(user) and user.args[0] is base])


def readers(node: fx.Node) -> list[fx.Node]:
    """The nodes that use this one's elements, through any views."""
    return list(dict.fromkeys(user for alias in aliases(node) for user in alias.users if not is_alias(user)))


def base_of(node: fx.Node) -> fx.Node:
    while is_alias(node):
        node = node.all_input_nodes[0]
    return node


def written_by(node: fx.Node) -> list[fx.Node]:
    """The tensors that a node changes in place."""
    if WRITES in node.meta:
        return [base_of(node.kwargs["kwargs"][name]) for name in node.meta[WRITES]]  # type: ignore[arg-type,call-overload,index]
    if not isinstance(node.target, OpOverload) or not is_mutating(node.target):
        return []
    given = named_arguments(node)
    written: list[fx.Node] = []
    for argument in schema_of(node.target).arguments:
        if argument.alias_info is not None and argument.alias_info.is_write:
            fx.map_arg(given[argument.name], lambda operand: written.append(base_of(operand)))
    return written


def written_places(graph: fx.Graph) -> set[int]:
    """The positions of the inputs that a graph changes in place."""
    written = {target for node in graph.nodes for target in written_by(node)}
    return {place for place, node in enumerate(graph.find_nodes(op="placeholder")) if node in written}


def is_unpacking(node: fx.Node) -> bool:
    return node.target is operator.getitem
