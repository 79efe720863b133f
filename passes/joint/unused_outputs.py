"""A second backward, for a caller that differentiates only a graph's small outputs.

A model that returns its logits beside its loss cannot know that only the loss will be used. Autograd would make a
gradient of zeros for the logits, and the backward would read it. Here those zeros are constants, which no kernel
reads, and the work that only they feed is gone.
"""

import torch
from torch import fx

from fx_fuser.compat.aot_autograd import tangent_inputs
from fx_fuser.compat.internals import OpOverload, schema_of
from fx_fuser.passes.convert.sizes import expression, hint
from fx_fuser.passes.graph.aliases import COPY, is_alias, is_unpacking, readers
from fx_fuser.passes.graph.editing import traced
from fx_fuser.passes.graph.symints import SizeSpeller

aten = torch.ops.aten

_LEAST_BYTES = 256 << 10  # fewer zeros cost no more than a launch
_RATIO = 64  # of elements, between an output that may be unused and the smallest one
_KEEP_ZERO = {aten._to_copy, aten.clone, aten.neg, aten.sum, aten.div}  # in their first operand
_PRODUCTS = {aten.mul, aten.mm, aten.bmm}


def likely_unused(backward: fx.Graph, device_type: str) -> list[int]:
    """The places of the gradients that are far larger than the smallest, as that of the logits is beside the loss's."""
    tangents = {place: node.meta.get("val") for place, node in tangent_inputs(backward).items()}
    if not tangents or not all(_is_plain_float(x, device_type) for x in tangents.values()):
        return []
    counts = {place: hint(x.numel()) for place, x in tangents.items()}  # type: ignore[union-attr]
    large = [place for place, count in counts.items() if count >= _RATIO * max(1, min(counts.values()))]
    return large if sum(counts[place] * tangents[place].itemsize for place in large) >= _LEAST_BYTES else []  # type: ignore[union-attr]


def take_as_zero(backward: fx.Graph, places: list[int], device_type: str) -> bool:
    """Edit a backward so that it ignores these inputs. Returns False if it needs one of them for its size."""
    inputs = backward.find_nodes(op="placeholder")
    absent, sizes, zeros = {inputs[place] for place in places}, SizeSpeller(backward), set[fx.Node]()
    for node in inputs:
        sizes.notice_symbol(node)
    start = inputs[-1].next
    for node in list(backward.nodes):
        sizes.notice_symbol(node)
        if node in absent or _is_zero(node, zeros):
            zeros.add(node)
            has_memory = _is_plain_float(node.meta.get("val"), device_type) and not is_alias(node)
            if has_memory and (made := _zeros_for(node, start if node in absent else node, sizes)):
                zeros.add(made)
                node.replace_all_uses_with(made)
        elif node.target is aten.add.Tensor and not zeros.isdisjoint(node.all_input_nodes):
            _skip_addition(node, zeros)
    backward.eliminate_dead_code()
    return not any(node.users for node in absent)


def _is_plain_float(x: object, device_type: str) -> bool:
    is_strided = isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.is_nested
    return is_strided and x.is_floating_point() and x.device.type == device_type  # type: ignore[attr-defined]


def _is_zero(node: fx.Node, zeros: set[fx.Node]) -> bool:
    """Whether it is linear in a zero. Eager would not run it at all, so an infinite factor makes no NaN either."""
    flags = [isinstance(x, fx.Node) and x in zeros for x in node.args]
    if not any(flags):
        return False
    packet = getattr(node.target, "overloadpacket", None)
    if packet is aten.add:
        return all(flags)
    keeps = packet in _KEEP_ZERO or is_alias(node) or is_unpacking(node) or _has_one_gradient(node.target)
    return packet in _PRODUCTS or (keeps and flags[0])


def _has_one_gradient(op: object) -> bool:
    """Whether it is the backward of one of ATen's ops, and its first argument is its only gradient."""
    if not (isinstance(op, OpOverload) and op.namespace == "aten" and op.overloadpacket.__name__.endswith("_backward")):
        return False
    first, *others = (
        argument.name.startswith("grad") and argument.name != "grad_input_mask" for argument in schema_of(op).arguments
    )
    return first and not any(others)


def _zeros_for(node: fx.Node, before: fx.Node, sizes: SizeSpeller) -> fx.Node | None:
    """A new tensor of zeros that is laid out like the node's, or None if the graph cannot spell its sizes."""
    like = traced(node)
    shape, strides = ([expression(x) for x in xs] for xs in (like.shape, like.stride()))
    if not all(map(sizes.can_spell, (*shape, *strides))):
        return None
    with node.graph.inserting_before(before):
        layout = sizes.spell_all(shape), sizes.spell_all(strides)
        empty = node.graph.call_function(
            aten.empty_strided.default, layout, {"dtype": like.dtype, "device": like.device}
        )
        made = node.graph.call_function(aten.zeros_like.default, (empty,))
    with like.fake_mode:
        empty.meta["val"], made.meta["val"] = (like.new_empty_strided(like.shape, like.stride()) for _ in range(2))
    return made


def _skip_addition(node: fx.Node, zeros: set[fx.Node]) -> None:
    """Use `x` for `x + 0`, where they are alike and no result would then be another's memory."""

    def layout(x: fx.Node) -> list[object]:
        value = traced(x)
        return [value.dtype, value.dim(), *map(expression, (*value.shape, *value.stride(), value.storage_offset()))]

    others = [x for x in node.all_input_nodes if x not in zeros]
    if len(others) != 1 or node.kwargs or not isinstance(traced(others[0]), torch.Tensor):
        return
    if layout(others[0]) == layout(node) and not any(x.op == "output" or x.target is COPY for x in readers(node)):
        node.replace_all_uses_with(others[0])
