"""Checking what a custom op returns before anything relies on it.

The graph was traced with the op's fake, which is the user's code and can be wrong. A kernel takes a raw pointer, so it
would read past the end of a result that is shorter than its fake said.
"""

from typing import Any

import torch
from torch import fx

from fx_fuser.passes.convert.sizes import expression
from fx_fuser.passes.graph.aliases import is_unpacking, written_by
from fx_fuser.passes.graph.foreign import called_op, is_foreign
from fx_fuser.passes.graph.symints import SizeSpeller
from fx_fuser.runtime.checks import checked_result
from fx_fuser.runtime.layouts import is_lazy

aten = torch.ops.aten


def check_foreign_results(graph: fx.Graph) -> None:
    """Put a `checked_result` between each foreign tensor and the first op that computes with it."""
    makers = _foreign_results(graph)
    if not makers:
        return
    sizes, checked = SizeSpeller(graph), dict[fx.Node, fx.Node]()
    _measure_inputs(graph)
    written = {target for node in graph.nodes for target in written_by(node)}  # all must see the same tensor
    for node in list(graph.nodes):
        for result in [operand for operand in node.all_input_nodes if operand in makers]:
            if _relies_on_operands(node) or result in written:
                if result not in checked:
                    with graph.inserting_before(node):
                        checked[result] = _check(result, makers[result], sizes)
                node.replace_input_with(result, checked[result])
        sizes.notice(node)


def _foreign_results(graph: fx.Graph) -> dict[fx.Node, str]:
    """Each strided tensor that comes straight from foreign code, with the name of the op."""
    makers: dict[fx.Node, str] = {}
    for node in graph.nodes:
        if is_foreign(node):
            makers[node] = str(called_op(node))
        elif is_unpacking(node) and node.args[0] in makers:
            makers[node] = makers[node.args[0]]
    return {node: name for node, name in makers.items() if _is_strided(node.meta.get("val"))}


def _relies_on_operands(node: fx.Node) -> bool:
    """Whether a node trusts its operands to be as traced.

    The graph's output and another custom op do not: they get a result as the op gave it, as in eager.
    """
    return node.op == "call_function" and not is_foreign(node) and node.target is not aten.sym_size.int


def _measure_inputs(graph: fx.Graph) -> None:
    """Give a node to each symbolic size that only an input tensor shows, as in a backward graph."""
    inputs = graph.find_nodes(op="placeholder")
    known = {expression(size) for node in inputs if isinstance(size := node.meta.get("val"), torch.SymInt)}
    for node in inputs:
        for axis, size in enumerate(value.shape if _is_strided(value := node.meta.get("val")) else ()):
            if not isinstance(expression(size), int) and expression(size) not in known:
                known.add(expression(size))
                with graph.inserting_after(inputs[-1]):
                    graph.call_function(aten.sym_size.int, (node, axis)).meta["val"] = size


def _check(result: fx.Node, op: str, sizes: SizeSpeller) -> fx.Node:
    def spelled(values: Any) -> tuple[Any, ...]:
        return tuple(sizes.spell(size) if sizes.can_spell(size) else None for size in map(expression, values))

    fake = result.meta["val"]
    expected = fake.dtype, fake.device, spelled(fake.shape), spelled(fake.stride()), is_lazy(fake)
    check = result.graph.call_function(checked_result, (result, op, *expected))
    check.meta["val"] = fake
    return check


def _is_strided(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested
