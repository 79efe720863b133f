"""Graphs that use streams or events, which are cut into stretches that each stay on one stream.

Within a graph we reorder work freely, and tracing moves each write to its end. So a stretch ends wherever the stream
changes, and at each wait or record. Each is compiled as a graph of its own, and autograd then runs its backward on its
stream.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
from torch import fx

from fx_fuser.compat.internals import tree_leaves
from fx_fuser.compat.streams import forget_stream, mended, numbered_stream, numbers_kept, stream_number

Backend = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]

_VALUES = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


def uses_streams(gm: fx.GraphModule) -> bool:
    graphs = (module.graph for module in gm.modules() if isinstance(module, fx.GraphModule))
    return any(stream_number(node) is not None or _orders_work(node) for graph in graphs for node in graph.nodes)


def on_streams(gm: fx.GraphModule, backend: Backend | None) -> Callable[..., Any]:
    """A function that runs `gm` in its order and on its streams. `backend` compiles each stretch when it first runs."""
    in_order = list(gm.graph.nodes)  # FX's iterator starts again after its end, and `groupby` would follow it
    for node in in_order:
        for body in _bodies(node, gm):
            _forget_enclosing(body, stream_number(node))

    runs = groupby(in_order, lambda node: (stream_number(node), _may_be_compiled(node, gm)))
    steps = [_Stretch(gm, list(nodes), number, backend if is_work else None) for (number, is_work), nodes in runs]
    inputs, output = gm.graph.find_nodes(op="placeholder"), gm.graph.output_node()

    def run(*arguments: Any) -> Any:
        # Nothing is freed before the end. Eager's variables live as long, and another stream may still be reading them.
        values = dict(zip(inputs, arguments, strict=True))
        for step in steps:
            step.run(values)
        return fx.map_arg(output.args[0], values.__getitem__)

    return run


class _Stretch:
    """Neighbouring nodes on one stream. Without a backend they run as they are."""

    def __init__(self, gm: fx.GraphModule, nodes: list[fx.Node], stream: int | None, backend: Backend | None) -> None:
        calls = dict.fromkeys(node for node in nodes if node.op not in ("placeholder", "get_attr", "output"))
        operands = dict.fromkeys(x for node in calls for x in node.all_input_nodes if x not in calls)
        self._inputs = [x for x in operands if x.op != "get_attr"]
        self._outputs = [node for node in calls if any(user not in calls for user in node.users)]
        self._stream = stream

        graph = fx.Graph()
        copies = {x: graph.placeholder(x.name) for x in self._inputs}
        for node in (*(x for x in operands if x.op == "get_attr"), *calls):
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].target = mended(node.target)
            forget_stream(copies[node])  # Dynamo would hand the mark on to the stretch's own graph
        graph.output(tuple(copies[node] for node in self._outputs))
        module = fx.GraphModule(gm, graph)
        for name, body in list(module.named_children()):
            if isinstance(body, fx.GraphModule) and uses_streams(body):
                setattr(module, name, _calling(on_streams(body, None), body))
        self._module, self._backend = module, backend

    @cached_property
    def _function(self) -> Callable[..., Any]:
        self._module.recompile()  # Dynamo skips the code that FX generates during a compilation
        return torch.compile(self._module.forward, backend=self._backend) if self._backend else self._module.forward

    def run(self, values: dict[fx.Node, Any]) -> None:
        arguments = [values[x] for x in self._inputs]
        with numbers_kept(), nullcontext() if self._stream is None else numbered_stream(self._stream):
            values.update(zip(self._outputs, self._function(*arguments), strict=True))


def _calling(function: Callable[..., Any], body: fx.GraphModule) -> fx.GraphModule:
    """A module with the inputs of `body` that only calls `function`, for a higher-order op that insists on a graph."""
    graph = fx.Graph()
    inputs = [graph.placeholder(node.name) for node in body.graph.find_nodes(op="placeholder")]
    graph.output(graph.call_function(function, tuple(inputs)))
    return fx.GraphModule(torch.nn.Module(), graph)


def _may_be_compiled(node: fx.Node, gm: fx.GraphModule) -> bool:
    """False for what orders work or changes a mode, such as autocast, and for an op whose body uses streams."""
    if node.op in ("placeholder", "output") or _is_stream_or_event(node) or _orders_work(node):
        return False
    if any(map(uses_streams, _bodies(node, gm))):
        return False
    values = tree_leaves([x.meta.get("example_value") for x in (node, *node.all_input_nodes)])
    return node.op == "get_attr" or any(isinstance(value, _VALUES) for value in values)


def _bodies(node: fx.Node, gm: fx.GraphModule) -> list[fx.GraphModule]:
    attributes = (getattr(gm, str(x.target), None) for x in node.all_input_nodes if x.op == "get_attr")
    return [body for body in attributes if isinstance(body, fx.GraphModule)]


def _forget_enclosing(body: fx.GraphModule, stream: int | None) -> None:
    """The nodes of a body are marked with the stream of the op that calls it, which is no change of stream."""
    for module in body.modules():
        for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            if stream_number(node) == stream:
                forget_stream(node)


def _orders_work(node: fx.Node) -> bool:
    is_stream_op = str(node.target).startswith("streams.")
    return node.op != "output" and (is_stream_op or any(map(_is_stream_or_event, node.all_input_nodes)))


def _is_stream_or_event(node: fx.Node) -> bool:
    return isinstance(node.meta.get("example_value"), torch.Stream | torch.Event)
