"""Attention without a copy of the keys and values for each head that shares them.

Model libraries repeat each KV head for its group of query heads, which in decoding copies the whole cache several
times over for each token. The flash and cuDNN kernels take the heads as they are. The memory-efficient kernel does not,
but where there is one query position, it can take a group's queries as the positions of one head:

    query [2, 32, 1, 128], key [2, 8, 1024, 128]   becomes   query [2, 8, 4, 128], with the same key
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fx_fuser.ir.traversal import postorder
from fx_fuser.passes.convert.sizes import expression
from fx_fuser.passes.graph.editing import insert, set_argument, traced
from fx_fuser.passes.graph.schemas import named_arguments
from fx_fuser.passes.graph.symints import SizeSpeller
from fx_fuser.runtime.layouts import aligned
from fx_fuser.target import VECTOR_BYTES

aten = torch.ops.aten

_EFFICIENT = aten._scaled_dot_product_efficient_attention.default
_FORWARDS = (
    aten._scaled_dot_product_cudnn_attention.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
)
_BACKWARDS = (
    aten._scaled_dot_product_cudnn_attention_backward.default,
    aten._scaled_dot_product_flash_attention_backward.default,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
)
_CALLS = (*_FORWARDS, _EFFICIENT, *_BACKWARDS)
_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_COPIES = (aten.clone.default, aten._to_copy.default, aten.alias.default, aten.detach.default)
_LEFTOVERS = (*_RESHAPES, *_COPIES, aten.expand.default, aten.permute.default, aten.transpose.int)
_UNREPEATED = "fx_fuser_unrepeated"  # in the meta of a call that was folded
_HEADS = 1  # the axis, in attention's operands


@dataclass(frozen=True, slots=True)
class _Repeat:
    """How an operand of attention is made from a tensor with fewer heads."""

    source: fx.Node  # with an axis of one element after its heads
    axis: int  # of its heads
    group: Any  # how many times each is repeated
    steps: Sequence[fx.Node]  # the casts and transposes on the way, in order

    @property
    def heads(self) -> Any:
        return traced(self.source).shape[self.axis]


@dataclass(frozen=True, slots=True)
class _GroupSum:
    """How the gradient of a repeated operand is summed over each group."""

    total: fx.Node
    axis: int  # of the heads, at the sum
    steps: Sequence[fx.Node]


def fold_repeated_heads(graph: fx.Graph) -> None:
    """On an ATen graph. A backward is folded apart from its forward, since what they share does not change."""
    sizes, folded = SizeSpeller(graph), []
    for node in graph.find_nodes(op="placeholder"):
        sizes.notice(node)
    for node in [node for node in graph.nodes if node.target in _CALLS]:
        given = named_arguments(node)
        key, value = _repeat_behind(given["key"]), _repeat_behind(given["value"])
        if not (key and value and statically_known_true(key.heads == value.heads)):
            continue
        if node.target in _BACKWARDS:
            _fold_backward(node, key, value)
        elif node.target in _FORWARDS:  # cuDNN has a kernel for one grouped position: 7 us against 26 on an H200
            _pass_unrepeated(node, key, value)
        elif _has_one_position(node, sizes, key):
            _fold_into_positions(node, key, value, sizes)
        folded += [given["key"], given["value"]]
    _erase_unused(graph, folded)


def _repeat_behind(node: fx.Node) -> _Repeat | None:
    """Matches `x.unsqueeze(axis + 1).expand(...).flatten(axis, axis + 1)`, with any casts and transposes after it."""
    axis, steps = _HEADS, list[fx.Node]()
    while (order := _axis_order(node)) is not None:
        axis, steps, node = order[axis], [node, *steps], node.all_input_nodes[0]
    if node.target not in _RESHAPES or not _splits(node, node.all_input_nodes[0], axis):
        return None
    node = node.all_input_nodes[0]
    while _is_copy(node):
        steps, node = [node, *steps], node.all_input_nodes[0]
    if node.target is not aten.expand.default:
        return None
    source, shape = node.all_input_nodes[0], traced(node).shape
    is_repeat = _same(traced(source).shape, (*shape[: axis + 1], 1, *shape[axis + 2 :]))
    return _Repeat(source, axis, shape[axis + 1], steps) if is_repeat else None


def _sum_after(node: fx.Node, heads: Any) -> _GroupSum | None:
    """Matches the backward of a repeat. Nothing else may read the gradient on the way."""
    axis, steps = _HEADS, list[fx.Node]()
    while len(node.users) == 1 and (order := _axis_order(user := next(iter(node.users)))) is not None:
        axis, steps, node = order.index(axis), [*steps, user], user
    if len(node.users) != 1 or (split := next(iter(node.users))).target not in _RESHAPES:
        return None
    if not (_splits(node, split, axis) and statically_known_true(traced(split).shape[axis] == heads)):
        return None
    node = split
    while len(node.users) == 1 and _is_copy(user := next(iter(node.users))):
        steps, node = [*steps, user], user
    total = next(iter(node.users), node)
    is_sum = len(node.users) == 1 and total.target is aten.sum.dim_IntList and total.args[1] == [axis + 1]
    return _GroupSum(total, axis, steps) if is_sum else None


def _is_copy(node: fx.Node) -> bool:
    """Whether the node copies or casts its operand, on the same device."""
    if node.target not in _COPIES or node.kwargs.get("memory_format") not in (None, torch.contiguous_format):
        return False
    return traced(node).device == traced(node.args[0]).device


def _axis_order(node: fx.Node) -> list[int] | None:
    """For a copy or a transpose of four axes, which axis of the operand each is."""
    if node.target is aten.permute.default:
        return [dim % 4 for dim in named_arguments(node)["dims"]]
    if node.target is aten.transpose.int:
        a, b = (named_arguments(node)[name] % 4 for name in ("dim0", "dim1"))
        return [{a: b, b: a}.get(axis, axis) for axis in range(4)]
    return list(range(4)) if _is_copy(node) else None


def _splits(whole: fx.Node, split: fx.Node, axis: int) -> bool:
    """Whether two shapes differ only in that `split` has two axes for `axis`."""
    a, b = traced(whole).shape, traced(split).shape
    return len(b) == 5 and _same((*a[:axis], *a[axis + 1 :]), (*b[:axis], *b[axis + 2 :]))


def _same(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(statically_known_true(x == y) for x, y in zip(a, b, strict=True))


def _replay(steps: Sequence[fx.Node], x: fx.Node, before: fx.Node) -> fx.Node:
    """The casts and transposes among `steps`, applied to `x`."""
    for step in steps:
        if step.target not in _COPIES:
            x = insert(before, aten.permute.default, x, _axis_order(step))
        elif traced(step).dtype != traced(x).dtype:
            x = insert(before, aten._to_copy.default, x, dtype=traced(step).dtype)
    return x


def _unrepeated(repeat: _Repeat, before: fx.Node) -> fx.Node:
    """The repeat's copy also gave attention the aligned rows that it needs. Where they may lack that, copy once."""
    x = _replay(repeat.steps, insert(before, aten.squeeze.dim, repeat.source, repeat.axis + 1), before)
    *strides, innermost = traced(x).stride()
    steps = (*strides, traced(x).storage_offset())
    is_aligned = all(statically_known_true(step * traced(x).itemsize % VECTOR_BYTES == 0) for step in steps)
    if is_aligned and statically_known_true(innermost == 1) and all(statically_known_true(s > 0) for s in strides):
        return x
    return insert(before, aten.clone.default, x, memory_format=torch.contiguous_format)


def _pass_unrepeated(node: fx.Node, key: _Repeat, value: _Repeat) -> None:
    names = list(named_arguments(node))
    node.update_arg(names.index("key"), _unrepeated(key, node))
    node.update_arg(names.index("value"), _unrepeated(value, node))
    node.meta[_UNREPEATED] = True


def _fold_backward(node: fx.Node, key: _Repeat, value: _Repeat) -> None:
    """The kernel then sums each group's gradients itself. The old sum stays, over one element, to keep its layout."""
    gradients = [user for user in node.users if user.args[1] in (1, 2) and user.users]
    sums = [found for gradient in gradients if (found := _sum_after(gradient, key.heads))]
    if len(sums) != len(gradients):
        return
    _pass_unrepeated(node, key, value)
    _trace_again(node)
    for gradient, found in zip(gradients, sums, strict=True):
        old = found.total.all_input_nodes[0]
        summed = insert(
            found.total, aten.unsqueeze.default, _replay(found.steps, gradient, found.total), found.axis + 1
        )
        found.total.update_arg(0, summed)
        _erase_unused(node.graph, [old])


def _has_one_position(node: fx.Node, sizes: SizeSpeller, key: _Repeat) -> bool:
    """Whether a group's queries can be taken as positions: nothing tells positions apart, and no backward follows."""
    given, result = named_arguments(node), traced(node)[0]
    if not statically_known_true(result.shape[2] == 1) or given["is_causal"] or given["dropout_p"] != 0:
        return False
    if not statically_known_true(result.shape[_HEADS] == key.heads * key.group):  # the call itself may group further
        return False
    is_dense = _same(result.stride()[1::2], (result.shape[3], 1))
    is_spelled = all(sizes.can_spell(expression(size)) for size in (*result.shape, key.heads, key.group))
    return is_dense and is_spelled and all(user.args[1] == 0 or not user.users for user in node.users)


def _fold_into_positions(node: fx.Node, key: _Repeat, value: _Repeat, sizes: SizeSpeller) -> None:
    given, graph = named_arguments(node), node.graph
    with graph.inserting_before(node):
        shape = list(sizes.spell_all(map(expression, traced(node)[0].shape)))
        heads = sizes.spell(expression(key.heads))
        group = sizes.spell(expression(key.group))

    def grouped(x: fx.Node) -> fx.Node:
        batch = shape[0] if _same(traced(x).shape[:1], traced(node)[0].shape[:1]) else 1
        return insert(node, aten.view.default, x, [batch, heads, group, -1])

    for place, (name, operand) in enumerate(given.items()):
        is_mask = name in ("attn_bias", "attn_mask") and operand is not None
        if name == "query" or (is_mask and traced(operand).dim() == 4 and not _same(traced(operand).shape[1:2], [1])):
            set_argument(node, place, name, grouped(operand))
    _pass_unrepeated(node, key, value)
    results = {user: traced(user) for user in node.users if user.args[1] == 0}
    _trace_again(node)
    for user, layout in results.items():
        readers, after = list(user.users), user.next
        with graph.inserting_before(after):
            ungrouped = graph.call_function(aten.view.default, (user, shape))
        ungrouped.meta = {**user.meta, "val": layout}
        if not traced(user).is_contiguous():
            ungrouped.update_arg(0, insert(ungrouped, aten.clone.default, user, memory_format=torch.contiguous_format))
        for reader in readers:
            reader.replace_input_with(user, ungrouped)


def _trace_again(node: fx.Node) -> None:
    """Give a call whose operands have changed shape, and the nodes that unpack it, their new example values."""
    args, kwargs = fx.map_arg((node.args, node.kwargs), traced)
    with traced(node.args[0]).fake_mode:
        node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]
    for user in node.users:
        user.meta["val"] = traced(node)[user.args[1]]


def _erase_unused(graph: fx.Graph, nodes: Sequence[fx.Node]) -> None:
    """Remove what is left of a repeat or of its backward."""
    for node in reversed(postorder(nodes, lambda node: node.all_input_nodes[:1] if node.target in _LEFTOVERS else ())):
        if node.target in _LEFTOVERS and not node.users:
            graph.erase_node(node)


def realign_unrepeated(graph: fx.Graph) -> None:
    """On the graph that runs: keys and values may now be the caller's tensors, whose addresses nothing guards."""
    for node in [node for node in graph.nodes if node.target in _CALLS and node.meta.get(_UNREPEATED)]:
        for place, (name, operand) in enumerate(named_arguments(node).items()):
            if name in ("key", "value"):
                with graph.inserting_before(node):
                    set_argument(node, place, name, graph.call_function(aligned, (operand,)))
