"""The gradients of `embedding_bag`. `joint/even_bags.py` takes its forward apart, where the bags are of one size."""

import torch

from fx_fuser.ir.index import Index
from fx_fuser.ir.reducers import SUM
from fx_fuser.ir.tensor.build import require
from fx_fuser.ir.tensor.value import Value, apply, gather, lift, positions, where
from fx_fuser.passes.convert.registry import Call, aten, rule
from fx_fuser.passes.convert.rules.indexing import accumulate, add_rows

SUM_MODE, MEAN_MODE, MAX_MODE = range(3)


def _bag_gradients(grad: Value, indices: Value, bags: Value, padding: Index) -> tuple[Value, Value]:
    """As columns: each index's bag, and its row of the gradient, which is zero for padding."""
    require(0 not in bags.shape, "its forward did not say which bag each index is in")
    bags = bags.to(torch.int64).place(2, [0])
    counts = (bags >= 0) & (bags < grad.shape[0]) & indices.place(2, [0]).ne(padding)
    bags = where(counts, bags, 0)
    return bags, where(counts, gather(grad.widen(), [bags, positions([1, grad.shape[1]], 1)]), 0)


@rule(aten._embedding_bag_backward)
def _table_gradient(
    call: Call,
    grad: Value,
    indices: Value,
    offsets: Value,
    bags: Value,
    sizes: Value,
    winners: Value,
    rows: Index,
    by_count: bool,
    mode: int,
    is_sparse: bool,
    weights: Value | None,
    padding: Index,
) -> Value | int:
    """Atomic adds, where eager sorts the indices first."""
    require(not is_sparse, "its result is sparse")
    require(not by_count, "it scales the gradient by how often each index occurs")
    if 0 in grad.shape or 0 in indices.shape:
        return 0
    zeros, columns = lift(0, call.dtype).expand(call.shape), positions([1, call.shape[1]], 1)
    if mode == MAX_MODE:
        has_winner = (sizes.narrow(0, 0, grad.shape[0]).place(2, [0]) > 0) & (winners >= 0)
        return accumulate(zeros, where(has_winner, grad.widen(), 0), [where(has_winner, winners, 0), columns])
    bags, updates = _bag_gradients(grad, indices, bags, padding)
    if mode == MEAN_MODE:
        updates = updates * apply("reciprocal", apply("maximum", gather(sizes, [bags]), 1).to(updates.dtype))
    if weights is not None:
        updates = updates * weights.widen().place(2, [0])
    return add_rows(zeros, indices.place(2, [0]), updates)


@rule(aten._embedding_bag_per_sample_weights_backward)
def _weights_gradient(
    call: Call, grad: Value, table: Value, indices: Value, offsets: Value, bags: Value, mode: int, padding: Index
) -> Value | int:
    if 0 in grad.shape:
        return 0
    rows = gather(table.widen(), [indices.place(2, [0]), positions([1, table.shape[1]], 1)])
    products = _bag_gradients(grad, indices, bags, padding)[1] * rows
    return where(indices.place(2, [0]).eq(padding), 0, products.reduce(SUM, [1]))
