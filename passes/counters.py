"""Integers that change from call to call but size nothing, such as a position in a cache.

A CUDA graph freezes its kernels' arguments, so each value would need a recording of its own. Here the host works out
such integers before the graph runs, and the graph reads them from the device.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols

from fx_fuser.internals import tree_leaves
from fx_fuser.passes.editing import become, traced
from fx_fuser.passes.emit import Boxed, emit

aten = torch.ops.aten

# With these, a number and a tensor of no dimensions are the same second operand.
_OPS = (aten.add, aten.sub, aten.mul, aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)
_DTYPES = (torch.int64, torch.float32, torch.float64)


def move_counters(gm: fx.GraphModule) -> Callable[[Boxed], Boxed]:
    """Rewrite a graph on one device. The result turns a function that runs it into one that runs the original."""
    graph, output = gm.graph, gm.graph.output_node()
    sources = _host_integers(graph)
    pinned = _sizing_symbols(graph, sources)
    moved = [node for node, symbols in sources.items() if symbols - pinned]
    inputs, results = graph.find_nodes(op="placeholder"), list(tree_leaves(output.args))
    counters = [place for place, node in enumerate(inputs) if node in moved]
    if not counters:
        return lambda run: run
    uses = {node: [user for user in node.users if _takes_tensor(user, node)] for node in moved}
    operands = {node: traced(users[0]) for node, users in uses.items() if users}
    returned = [place for place, node in enumerate(results) if node in moved]
    compute = _host_function(gm, sources, list(operands), [results[place] for place in returned])

    for node, result in reversed(operands.items()):
        with graph.inserting_after(inputs[-1]), result.fake_mode:
            on_device = graph.placeholder(f"{node.name}_on_device")
            on_device.meta["val"] = result.new_empty((), dtype=torch.int64)
        for user in uses[node]:
            become(user, user.target.overloadpacket.Tensor, user.args[0], on_device)  # type: ignore[union-attr]
    output.args = (tuple(None if node in moved else node for node in results),)
    for node in reversed(moved):
        if node.op != "placeholder":
            graph.erase_node(node)
    device = next((result.device for result in operands.values()), None)

    def around(run: Boxed) -> Boxed:
        def call(arguments: list[Any]) -> Any:
            numbers, answers = compute(arguments.copy())
            for place in counters:
                arguments[place] = 0
            arguments += [torch.full((), n, dtype=torch.int64, device=device) for n in numbers]
            values = list(run(arguments))
            for place, answer in zip(returned, answers, strict=True):
                values[place] = answer
            return values

        return call

    return around


def _host_integers(graph: fx.Graph) -> dict[fx.Node, set[Any]]:
    """The integers that follow from integer inputs alone, each with the symbols of those inputs."""
    sources: dict[fx.Node, set[Any]] = {}
    for node in graph.nodes:
        if isinstance(node.meta.get("val"), torch.SymInt) and all(x in sources for x in node.all_input_nodes):
            own = free_symbols(traced(node)) if node.op == "placeholder" else ()
            sources[node] = set(own).union(*(sources[x] for x in node.all_input_nodes))
    return sources


def _sizing_symbols(graph: fx.Graph, sources: dict[fx.Node, set[Any]]) -> set[Any]:
    """Those in a layout, or behind an integer that some op needs on the host."""
    values = tree_leaves([node.meta.get("val") for node in graph.nodes])
    pinned = set(free_symbols([value for value in values if isinstance(value, torch.Tensor)]))
    for node, symbols in sources.items():
        if not all(user in sources or user.op == "output" or _takes_tensor(user, node) for user in node.users):
            pinned |= symbols
    return pinned


def _takes_tensor(user: fx.Node, number: fx.Node) -> bool:
    if getattr(user.target, "overloadpacket", None) not in _OPS or user.kwargs or user.args[1:] != (number,):
        return False
    first = user.args[0]
    return isinstance(first, fx.Node) and getattr(traced(first), "dtype", None) in _DTYPES


def _host_function(gm: fx.GraphModule, integers: dict[fx.Node, set[Any]], *wanted: list[fx.Node]) -> Boxed:
    """It takes the graph's inputs, and gives the lists of `wanted` integers."""
    host, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in gm.graph.nodes:
        if node.op == "placeholder" or node in integers:
            copies[node] = host.node_copy(node, copies.__getitem__)
    host.output(fx.map_arg(wanted, copies.__getitem__))
    return emit(host, gm).load()
