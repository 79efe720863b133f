"""Taking `embedding_bag` apart where every bag has the same size, as it has for a matrix of indices.

The bags are then a gather and a sum along an axis, which fuse with their neighbours. Bags of different sizes keep
eager's kernel, since a thread's loop would have to end where the data say.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fx_fuser.ir.dtypes import compute_dtype
from fx_fuser.passes.convert.rules.bags import MAX_MODE, MEAN_MODE
from fx_fuser.passes.graph.editing import become, insert, traced
from fx_fuser.passes.graph.schemas import named_arguments

aten = torch.ops.aten

_Insert = Callable[..., fx.Node]
_BACKWARD = aten._embedding_bag_backward.default


def split_even_bags(graph: fx.Graph, device_type: str) -> None:
    for target in (aten._embedding_bag.default, aten._embedding_bag_forward_only.default):
        for node in graph.find_nodes(op="call_function", target=target):
            given = named_arguments(node)
            is_plain = given["mode"] != MAX_MODE and not given["include_last_offset"]
            if traced(given["weight"]).device.type != device_type:
                continue
            if is_plain and (size := _bag_size(given)):
                _split(node, given, size)
            elif device_type == "cpu":
                _number_bags(node, given)


def _bag_size(given: dict[str, Any]) -> fx.Node | int | None:
    """The step of offsets that are `arange(0, len(indices), step)`, if it divides the length."""
    offsets = given["offsets"]
    if offsets.target is not aten.arange.start_step:
        return None
    bounds = [named_arguments(offsets)[name] for name in ("start", "end", "step")]
    start, end, step = fx.map_arg(bounds, traced)
    conditions = (start == 0, end > 0, end == traced(given["indices"]).numel(), end % step == 0)
    return bounds[2] if all(map(statically_known_true, conditions)) else None


def _number_bags(node: fx.Node, given: dict[str, Any]) -> None:
    """Compute each index's bag for the backward. The CPU's forward may leave that out, whatever tracing foretells."""
    for user in [user for user in node.users if user.args[1] == 1 and user.users]:
        ones = insert(user, aten.ones_like.default, given["indices"])
        places = insert(user, aten.sub.Tensor, insert(user, aten.cumsum.default, ones, 0), 1)
        following = insert(user, aten.searchsorted.Tensor, given["offsets"], places, right=True)
        bags = insert(user, aten.sub.Tensor, following, 1)
        user.replace_all_uses_with(insert(user, aten._to_copy.default, bags, dtype=traced(user).dtype))


def _split(node: fx.Node, given: dict[str, Any], size: fx.Node | int) -> None:
    op = partial(insert, node)
    dtype, index_dtype = traced(given["weight"]).dtype, traced(given["offsets"]).dtype
    indices = op(aten.view.default, given["indices"], [-1, size])
    rows = op(aten._to_copy.default, op(aten.embedding.default, given["weight"], indices), dtype=compute_dtype(dtype))
    rows = _weighted(op, rows, given["per_sample_weights"], size)
    if given["padding_idx"] >= 0:
        is_padding = op(aten.eq.Scalar, indices, given["padding_idx"])
        rows = op(aten.masked_fill.Scalar, rows, op(aten.unsqueeze.default, is_padding, 2), 0)
        sizes = op(aten.sum.dim_IntList, op(aten.logical_not.default, is_padding), [1], dtype=index_dtype)
    else:
        sizes = op(aten.full_like.default, given["offsets"], size)
    sums = op(aten.sum.dim_IntList, rows, [1])
    sums = _mean(op, sums, sizes) if given["mode"] == MEAN_MODE else sums
    for backward in dict.fromkeys(reader for user in node.users for reader in user.users if reader.target is _BACKWARD):
        _split_backward(backward, indices, sizes, size)
    places = op(aten.arange.default, given["offsets"].args[1], dtype=index_dtype, device=traced(indices).device)
    results = sums, op(aten.floor_divide.default, places, size), sizes, sizes  # only a maximum has a fourth result
    for user in list(node.users):
        place = user.args[1]
        assert isinstance(place, int)
        if place == 0:
            become(user, aten._to_copy.default, sums, dtype=dtype)
        else:
            user.replace_all_uses_with(results[place])
            node.graph.erase_node(user)
    node.graph.erase_node(node)


def _split_backward(node: fx.Node, indices: fx.Node, sizes: fx.Node, size: fx.Node | int) -> None:
    """A plain embedding's backward, with the bag's gradient for each of its rows. That needs no look-up of the bag."""
    given, op = named_arguments(node), partial(insert, node)
    if given["sparse"] or given["scale_grad_by_freq"]:
        return
    dtype = traced(node).dtype
    grad = op(aten._to_copy.default, given["grad"], dtype=compute_dtype(dtype))
    grad = _mean(op, grad, sizes) if given["mode"] == MEAN_MODE else grad
    rows = op(aten.expand.default, op(aten.unsqueeze.default, grad, 1), [-1, size, -1])
    rows = _weighted(op, rows, given["per_sample_weights"], size)
    table = op(aten.embedding_dense_backward.default, rows, indices, given["num_weights"], given["padding_idx"], False)
    become(node, aten._to_copy.default, table, dtype=dtype)


def _weighted(op: _Insert, rows: fx.Node, weights: fx.Node | None, size: fx.Node | int) -> fx.Node:
    return rows if weights is None else op(aten.mul.Tensor, rows, op(aten.view.default, weights, [-1, size, 1]))


def _mean(op: _Insert, sums: fx.Node, sizes: fx.Node) -> fx.Node:
    return op(aten.div.Tensor, sums, op(aten.unsqueeze.default, op(aten.clamp_min.default, sizes, 1), 1))
