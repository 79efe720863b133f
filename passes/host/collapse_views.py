"""Making the final graph cheap for the host, by leaving out its views.

Most of the calls between two kernels are views on the way to a matmul, and each is a trip through the dispatcher.
"""

from typing import Any

import torch
from torch import fx

from fx_fuser.compat.internals import OpOverload, is_mutating, reinterpret_tensor
from fx_fuser.passes.convert.sizes import expression
from fx_fuser.passes.graph.aliases import base_of, is_alias, is_unpacking
from fx_fuser.passes.graph.symints import SIZE_OPS, SizeSpeller
from fx_fuser.passes.replace import ALLOCATED
from fx_fuser.runtime.layouts import with_strides

aten = torch.ops.aten

# The views whose result is a fixed function of the operand's layout, wherever in its storage the operand starts.
_PLAIN_VIEWS = {
    *(aten.view, aten._unsafe_view, aten.t, aten.transpose, aten.permute, aten.expand, aten.squeeze, aten.unsqueeze),
    *(aten.slice, aten.select, aten.split, aten.split_with_sizes, aten.unbind, aten.alias, aten.detach),
}
_MATMULS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)  # their results are contiguous
_QUERIES = (aten.sym_size.int, aten.sym_stride.int)


def collapse_views(graph: fx.Graph, visible_outputs: int | None, inputs_are_guarded: bool) -> None:
    """Replace each chain of views that an ATen op reads by one new tensor header on the base's memory.

    For x of [2, 3, 4], `x.view(6, 4).t()` becomes one header with shape [4, 6] and strides (1, 4). Such a tensor has no
    `_base`, and has a version counter of its own, so a view stays a real one where the caller gets it, and where
    autograd saves memory that the caller could write to.
    """
    _compute_sizes_of_views(graph)
    real = _real_views(graph, visible_outputs)
    sizes = SizeSpeller(graph)
    collapsed: dict[fx.Node, fx.Node | None] = {}
    for node in list(graph.nodes):
        if _only_reads(node) or node.op == "output":
            with graph.inserting_before(node):
                for view in filter(_is_plain_view, node.all_input_nodes):
                    if view not in collapsed and view not in real:
                        collapsed[view] = _collapse(view, sizes, inputs_are_guarded)
                    node.replace_input_with(view, collapsed.get(view) or view)
        sizes.notice(node)
    for node in reversed(graph.nodes):
        if not node.users and (_is_plain_view(node) or node.target in SIZE_OPS.values()):
            graph.erase_node(node)


def _compute_sizes_of_views(graph: fx.Graph) -> None:
    """Replace each query of a view's size by arithmetic, so that no view is made only to be measured."""
    sizes = SizeSpeller(graph)
    for node in list(graph.nodes):
        if node.target in _QUERIES and _is_plain_view(node.all_input_nodes[0]):
            size = expression(node.meta["val"])
            if not isinstance(size, int) and sizes.can_spell(size):
                with graph.inserting_before(node):
                    computed = sizes.spell(size)
                computed.meta["val"] = node.meta["val"]
                node.replace_all_uses_with(computed)
                graph.erase_node(node)
                continue
        sizes.notice(node)


def _real_views(graph: fx.Graph, visible_outputs: int | None) -> set[fx.Node]:
    """The nodes that must not be collapsed, because something may write through them or look at their base."""
    outputs: Any = graph.output_node()
    visible: list[fx.Node] = []
    fx.map_arg(outputs.args[0][:visible_outputs], visible.append)
    exposed = set(map(base_of, visible))
    real = {x for x in outputs.all_input_nodes if base_of(x) in exposed or not _is_fresh(base_of(x))}
    for node in reversed(graph.nodes):
        if node in real if _is_plain_view(node) else not (_only_reads(node) or node is outputs):
            real.update(node.all_input_nodes)
    return real


def _only_reads(node: fx.Node) -> bool:
    op = node.target
    if not isinstance(op, OpOverload) or op.namespace != "aten" or is_alias(node):
        return False
    return not is_mutating(op) and not isinstance(node.meta.get("val"), int | torch.SymInt)


def _is_plain_view(node: fx.Node) -> bool:
    if is_unpacking(node):
        return _is_plain_view(node.all_input_nodes[0])
    return getattr(node.target, "overloadpacket", None) in _PLAIN_VIEWS and node.target is not aten.view.dtype


def _collapse(view: fx.Node, sizes: SizeSpeller, inputs_are_guarded: bool) -> fx.Node | None:
    """A node with the view's layout on its base's memory, or None if that layout cannot be written here."""
    base = view
    while _is_plain_view(base):
        base = base.all_input_nodes[0]
    new, old = view.meta.get("val"), base.meta.get("val")
    if not (isinstance(new, torch.Tensor) and isinstance(old, torch.Tensor)):
        return None
    if old.layout != torch.strided or old.is_nested or old.is_quantized or old.is_complex() or old.is_neg():
        return None
    offset = expression(new.storage_offset()) - expression(old.storage_offset())
    shape, strides, old_strides = (tuple(map(expression, x)) for x in (new.shape, new.stride(), old.stride()))
    if not all(map(sizes.can_spell, (*shape, *strides, *old_strides, offset))):
        return None
    source = base
    if not _has_traced_layout(base, inputs_are_guarded):
        source = view.graph.call_function(with_strides, (base, sizes.spell_all(old_strides)))
        source.meta["val"] = old
    if (shape, strides, offset) == (tuple(map(expression, old.shape)), old_strides, 0):
        return source
    arguments = (source, sizes.spell_all(shape), sizes.spell_all(strides), sizes.spell(offset))
    header = view.graph.call_function(reinterpret_tensor, arguments)
    header.meta = dict(view.meta)
    return header


def _has_traced_layout(node: fx.Node, inputs_are_guarded: bool) -> bool:
    if node.op == "placeholder":
        return inputs_are_guarded
    return node.op == "get_attr" or _is_fresh(node)


def _is_fresh(node: fx.Node) -> bool:
    """Whether the graph allocates this tensor, and with the traced strides."""
    return node.target in _MATMULS or node.meta.get(ALLOCATED, False)
