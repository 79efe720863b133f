"""Giving attention back the fast kernels that tracing costs it.

Model libraries drop a mask that hides nothing, or only the future, after looking at its values. They cannot look
while they are traced, so the compiled graph builds the mask in full. Attention then does twice the work, or falls
back to plain matmuls that keep every score for backward.
"""

import math
from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch import fx

from fx_fuser.compat.internals import OpOverload, unset_fake_temporarily
from fx_fuser.ir.traversal import postorder
from fx_fuser.passes.graph.aliases import is_unpacking
from fx_fuser.passes.graph.editing import set_argument
from fx_fuser.passes.graph.schemas import named_arguments

aten = torch.ops.aten

_MASKS = ("attn_bias", "attn_mask")
# What ATen does to a mask: it turns bools into a bias, aligns that, and repeats it for each head.
_CONVERSIONS = (
    aten.where.self,
    aten.scalar_tensor.default,
    aten.constant_pad_nd.default,
    aten.slice.Tensor,
    aten.expand.default,
)
# A bias up to this hides its key. For cuDNN, ATen itself writes a false as -65504.
_HIDDEN, _HIDDEN_IN_16_BITS = -1e9, -6e4


def densify_masks(graph: fx.Graph) -> None:
    """On Dynamo's graph: lay out in full a mask that repeats along the keys, which no fused attention takes."""
    for node in graph.find_nodes(op="call_function", target=torch.nn.functional.scaled_dot_product_attention):
        mask = node.args[3] if len(node.args) > 3 else node.kwargs.get("attn_mask")
        if isinstance(mask, fx.Node) and _repeats_along_keys(mask.meta.get("example_value")):
            with graph.inserting_before(node):
                set_argument(node, 3, "attn_mask", graph.call_method("contiguous", (mask,)))
            # What follows was traced with the contiguous result of plain matmuls.
            with graph.inserting_after(node):
                result = graph.call_method("contiguous", (node,))
            result.meta = dict(node.meta)
            node.replace_all_uses_with(result)
            result.args = (node,)


def _repeats_along_keys(mask: torch.Tensor | None) -> bool:
    if mask is None or not mask.is_cuda or mask.dim() == 0 or mask.requires_grad:
        return False
    return isinstance(mask.stride(-1), int) and mask.stride(-1) == 0


def fold_constant_masks(graph: fx.Graph) -> None:
    """On an ATen graph: work out each mask that depends on no input, and pass `is_causal`, or nothing, in its place."""
    patterns: dict[fx.Node, str | None] = {}
    for node, name, mask in _masked_calls(graph):
        if (given := named_arguments(node))["is_causal"]:
            continue
        if mask not in patterns:
            lengths = [given[side].meta["val"].shape[-2] for side in ("query", "key")]
            patterns[mask] = _pattern(mask, *lengths)
        if patterns[mask] == "open" or (patterns[mask] and _is_positive(given["scale"])):
            set_argument(node, list(given).index(name), name, None)
            set_argument(node, list(given).index("is_causal"), "is_causal", patterns[mask] == "causal")


def share_masks(graph: fx.Graph) -> None:
    """On an ATen graph: make one bias for all layers, where each call of attention has made its own from one mask."""
    first: dict[str, fx.Node] = {}
    for node, _, mask in _masked_calls(graph):
        node.replace_input_with(mask, first.setdefault(_recipe(mask), mask))


def _masked_calls(graph: fx.Graph) -> Iterator[tuple[fx.Node, str, fx.Node]]:
    """Each call of attention that has a mask, with the argument's name and the mask."""
    for node in graph.nodes:
        if _qualified_name(node).startswith("aten::_scaled_dot_product_"):
            given = named_arguments(node)
            yield from ((node, name, given[name]) for name in _MASKS if isinstance(given.get(name), fx.Node))


def _recipe(node: fx.Node, depth: int = len(_CONVERSIONS)) -> str:
    """A text that is equal for nodes that convert the same tensor in the same way."""
    if not depth or node.target not in _CONVERSIONS:
        return node.name
    operands = fx.map_arg((node.args, node.kwargs), lambda operand: _recipe(operand, depth - 1))
    return f"{node.target}{operands}"


def _is_positive(scale: Any) -> bool:
    """A causal kernel writes -inf into the scores and scales them afterwards, so another scale makes NaN of them."""
    return scale is None or (isinstance(scale, int | float) and torch.finfo(torch.float32).tiny <= scale < math.inf)


def _pattern(mask: fx.Node, queries: int, keys: int) -> Literal["open", "causal"] | None:
    steps = postorder([mask], lambda node: node.all_input_nodes)
    if not all(isinstance(length, int) for length in (queries, keys)) or not all(map(_is_constant_op, steps)):
        return None
    values: dict[fx.Node, Any] = {}
    with unset_fake_temporarily(), torch.no_grad():
        for node in steps:
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        bias = values[mask]
        if not bias.is_floating_point():
            return None
        bias = bias[tuple(slice(1 if stride == 0 else None) for stride in bias.stride())]  # each element once
        if not bias.any():
            return "open"
        visible = torch.ones(queries, keys, dtype=torch.bool, device=bias.device).tril()
        hidden = bias <= (_HIDDEN_IN_16_BITS if bias.itemsize == 2 else _HIDDEN)
        return "causal" if queries == keys and torch.where(visible, bias == 0, hidden).all() else None


def _qualified_name(node: fx.Node) -> str:
    return node.target.name() if isinstance(node.target, OpOverload) else ""


def _is_constant_op(node: fx.Node) -> bool:
    if node.op != "call_function" or is_unpacking(node):
        return node.op == "call_function"
    name = _qualified_name(node)
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return name.startswith(("aten::", "prims::")) and "empty" not in name and not is_random
