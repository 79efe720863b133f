"""Moving to the device the integers that change from call to call but are in no shape, such as a place in a cache.

A CUDA graph freezes its kernels' arguments, so each value would need a recording of its own. Here the host works out
such integers before the graph runs, and the graph reads them from the device.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols

from fx_fuser.compat.internals import tree_leaves
from fx_fuser.passes.graph.editing import become, traced
from fx_fuser.passes.host.emit import Body, Boxed, emit

aten = torch.ops.aten

# With these, a number and a tensor of no dimensions are the same second operand.
_OPS = (aten.add, aten.sub, aten.mul, aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)
_DTYPES = (torch.int64, torch.float32, torch.float64)


@dataclass(frozen=True, slots=True)
class Counters:
    """A wrapper that calls a rewritten graph as the original was called, by putting its integers on the device."""

    inputs: list[int]  # the places of the integers that it no longer reads
    outputs: list[int]  # and of those that it no longer returns
    compute: Body  # from the inputs, its new operands and those outputs
    device: torch.device | None

    def __call__(self, run: Boxed, arguments: list[Any]) -> list[Any]:
        operands, answers = self.compute(*arguments)
        for place in self.inputs:
            arguments[place] = 0  # recordings are filed under a call's integers
        arguments += [torch.full((), n, dtype=torch.int64, device=self.device) for n in operands]
        results = list(run(arguments))
        for place, answer in zip(self.outputs, answers, strict=True):
            results[place] = answer
        return results


def move_counters(gm: fx.GraphModule) -> Counters | None:
    """Make a graph on one device read such integers from tensors. Returns its wrapper, or None if it has none."""
    values = tree_leaves([node.meta.get("val") for node in gm.graph.nodes])
    if len({x.device for x in values if isinstance(x, torch.Tensor) and x.dim()}) != 1:
        return None
    sources = _host_integers(gm.graph)
    pinned = _sizing_symbols(gm.graph, sources)
    moved = [node for node, symbols in sources.items() if symbols - pinned]
    if not moved:
        return None
    inputs, results = gm.graph.find_nodes(op="placeholder"), list(tree_leaves(gm.graph.output_node().args))
    uses = {node: users for node in moved if (users := [user for user in node.users if _takes_tensor(user, node)])}
    counters = Counters(
        [place for place, node in enumerate(inputs) if node in moved],
        [place for place, node in enumerate(results) if node in moved],
        _host_function(gm, sources, list(uses), [node for node in results if node in moved]),
        next((traced(users[0]).device for users in uses.values()), None),
    )
    for node, users in uses.items():
        _read_from_device(node, users)
    gm.graph.output_node().args = (tuple(None if node in moved else node for node in results),)
    for node in reversed(moved):
        if node not in inputs:
            gm.graph.erase_node(node)
    return counters


def _read_from_device(number: fx.Node, users: list[fx.Node]) -> None:
    graph, example = number.graph, traced(users[0])
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]), example.fake_mode:
        on_device = graph.placeholder(f"{number.name}_on_device")
        on_device.meta["val"] = example.new_empty((), dtype=torch.int64)
    for user in users:
        become(user, user.target.overloadpacket.Tensor, user.args[0], on_device)  # type: ignore[union-attr]


def _host_integers(graph: fx.Graph) -> dict[fx.Node, set[Any]]:
    """The integers that follow from integer inputs alone, each with the symbols of those inputs."""
    sources: dict[fx.Node, set[Any]] = {}
    for node in graph.nodes:
        if isinstance(node.meta.get("val"), torch.SymInt) and all(x in sources for x in node.all_input_nodes):
            own = free_symbols(traced(node)) if node.op == "placeholder" else ()
            sources[node] = set(own).union(*(sources[x] for x in node.all_input_nodes))
    return sources


def _sizing_symbols(graph: fx.Graph, sources: dict[fx.Node, set[Any]]) -> set[Any]:
    """The symbols that must stay on the host: those in a layout, or behind an integer that some op needs there."""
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
    if not isinstance(first, fx.Node) or getattr(traced(first), "dtype", None) not in _DTYPES:
        return False
    return traced(first).dim() > 0 or traced(first).is_cuda


def _host_function(gm: fx.GraphModule, integers: dict[fx.Node, set[Any]], *wanted: list[fx.Node]) -> Body:
    """A function from the graph's inputs to the lists of `wanted` integers."""
    host, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in gm.graph.nodes:
        if node.op == "placeholder" or node in integers:
            copies[node] = host.node_copy(node, copies.__getitem__)
    host.output(fx.map_arg(wanted, copies.__getitem__))
    return Body(emit(host, gm))
