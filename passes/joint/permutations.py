"""Turning a scatter by a permutation into a gather by its inverse.

A scatter fills its result, updates it, and only then lets it be read. A gather fuses with whatever reads it, and
backward can redo it. An expert layer sorts its tokens by expert and afterwards puts them back, so it has both kinds:

    empty.index_copy(0, order, rows)                    becomes  rows[inverse]
    zeros.index_put([order // k], rows, accumulate)     becomes  rows[inverse].view(-1, k, width).sum(1)

The second is the gradient of `tokens[order // k]`, and now needs no atomics.
"""

import operator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fx_fuser.ir.dtypes import compute_dtype
from fx_fuser.passes.graph.editing import become, insert, traced
from fx_fuser.passes.graph.schemas import named_arguments

aten = torch.ops.aten

_SORTS = (aten.sort.default, aten.sort.stable)
_ZEROS = (aten.zeros.default, aten.new_zeros.default, aten.zeros_like.default)


@dataclass(frozen=True, slots=True)
class _RowScatter:
    """`base[index] = rows`, or `+=`, for a vector of indices."""

    base: fx.Node
    index: fx.Node
    rows: fx.Node
    adds: bool


def invert_permutations(graph: fx.Graph, device_type: str) -> None:
    inverses: dict[fx.Node, fx.Node] = {}
    for node in list(graph.nodes):
        if (scatter := _row_scatter(node)) is None or traced(node).device.type != device_type:
            continue
        order, copies = _undivided(scatter.index) if scatter.adds else (scatter.index, 1)
        count, base = traced(order).shape[0], traced(scatter.base)
        if not (order in inverses or _is_sorting_order(order)):
            continue
        if not statically_known_true(base.shape[0] * copies == count):
            continue
        if not scatter.adds and _counts_up(scatter.rows):  # the program's own inverse
            inverses[node] = order
            inverses.setdefault(order, node)
        elif base.dim() > 1 and base.is_contiguous() and base.is_floating_point():
            inverses[order] = inverses.get(order) or _inverse(order, node)
            _gather_instead(node, scatter, inverses[order], copies)


def _row_scatter(node: fx.Node) -> _RowScatter | None:
    if node.target in (aten.index_copy.default, aten.index_add.default):
        given = named_arguments(node)
        if given["dim"] != 0 or given.get("alpha", 1) != 1:
            return None
        found = _RowScatter(node.args[0], given["index"], given["source"], "alpha" in given)  # type: ignore[arg-type]
    elif node.target is aten.index_put.default:
        given = named_arguments(node)
        if given["indices"][0] is None or any(given["indices"][1:]):
            return None
        found = _RowScatter(node.args[0], given["indices"][0], given["values"], given["accumulate"])  # type: ignore[arg-type]
    else:
        return None
    base, index, rows = map(traced, (found.base, found.index, found.rows))
    is_whole = base.dim() and statically_known_true(sym_eq(rows.shape, (*index.shape, *base.shape[1:])))
    return found if is_whole and index.dim() == 1 and rows.dtype == base.dtype else None


def _undivided(index: fx.Node) -> tuple[Any, int]:
    """`(order, k)` for `order // k`, and otherwise `(index, 1)`."""
    divides = index.target in (aten.floor_divide.default, aten.floor_divide.Scalar) or (
        index.target in (aten.div.Tensor_mode, aten.div.Scalar_mode) and index.kwargs.get("rounding_mode")
    )
    return (index.args[0], index.args[1]) if divides and isinstance(index.args[1], int) else (index, 1)


def _is_sorting_order(node: fx.Node) -> bool:
    is_second = node.target is operator.getitem and node.args[1:] == (1,)
    return is_second and node.all_input_nodes[0].target in _SORTS


def _counts_up(node: fx.Node) -> bool:
    return node.target is aten.arange.default and traced(node).dtype is torch.int64


def _inverse(order: fx.Node, before: fx.Node) -> fx.Node:
    """Where each number stands in `order`: [2, 0, 1] gives [1, 2, 0]."""
    op, count = partial(insert, before), traced(order).shape[0]
    length = count if isinstance(count, int) else op(aten.sym_size.int, order, 0)
    places = op(aten.arange.default, length, dtype=torch.int64, device=traced(order).device)
    return op(aten.scatter.src, places, 0, order, places)


def _gather_instead(node: fx.Node, scatter: _RowScatter, inverse: fx.Node, copies: int) -> None:
    op, dtype = partial(insert, node), traced(node).dtype
    if not scatter.adds:
        become(node, aten.index.Tensor, scatter.rows, [inverse])
        return
    rows = op(aten.index.Tensor, scatter.rows, [op(aten.view.default, inverse, [-1, copies])])
    sums = op(aten.sum.dim_IntList, rows, [1], dtype=compute_dtype(dtype))
    if scatter.base.target not in _ZEROS:
        sums = op(aten.add.Tensor, sums, scatter.base)
    become(node, aten._to_copy.default, sums, dtype=dtype, memory_format=torch.contiguous_format)
