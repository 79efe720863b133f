"""Giving a body's inputs the strides that it was traced with.

A loop hands a body its own results, or one row after another, and a backward hands it gradients in any layout. The
body's views hold only for the traced strides.
"""

from torch import fx

from fx_fuser.passes.convert.sizes import expression
from fx_fuser.passes.graph.aliases import written_by
from fx_fuser.passes.graph.regions import is_plain
from fx_fuser.passes.graph.symints import SizeSpeller
from fx_fuser.runtime.layouts import with_strides


def lay_out_inputs(graph: fx.Graph) -> None:
    """Copy each input that has other strides, before the first ATen op that takes it. Kernels see to their own."""
    sizes, laid_out = SizeSpeller(graph), dict[fx.Node, fx.Node]()
    written = {target for node in graph.nodes for target in written_by(node)}
    inputs = {node for node in graph.find_nodes(op="placeholder") if is_plain(node)} - written
    for node in list(graph.nodes):
        is_on_aten = node.op == "call_function" and not hasattr(node.target, "segment")
        for operand in [x for x in node.all_input_nodes if x in inputs and is_on_aten]:
            strides = tuple(map(expression, operand.meta["val"].stride()))
            if operand not in laid_out and all(map(sizes.can_spell, strides)):
                with graph.inserting_before(node):
                    laid_out[operand] = graph.call_function(with_strides, (operand, sizes.spell_all(strides)))
                laid_out[operand].meta["val"] = operand.meta["val"]
            node.replace_input_with(operand, laid_out.get(operand, operand))
        sizes.notice(node)
