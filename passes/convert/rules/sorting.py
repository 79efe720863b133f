"""Sorts and top-k. Every one is stable and gives its result in order, which also suits a call that asks for neither."""

from fx_fuser.ir.index import Index
from fx_fuser.ir.tensor.sorting import first_in_order
from fx_fuser.ir.tensor.value import Value
from fx_fuser.passes.convert.operands import at_least_1d, axis_of
from fx_fuser.passes.convert.registry import Call, aten, rule


@rule(aten.topk.default)
def _topk(call: Call, x: Value, count: Index, dim: int, largest: bool, in_order: bool) -> tuple[Value, Value]:
    return first_in_order(at_least_1d(x), axis_of(dim, x.rank), count if x.rank else 1, largest)


@rule(aten.sort.default)
def _sort(call: Call, x: Value, dim: int, descending: bool) -> tuple[Value, Value]:
    x, axis = at_least_1d(x), axis_of(dim, x.rank)
    return first_in_order(x, axis, x.shape[axis], descending)


@rule(aten.sort.stable)
def _stable_sort(call: Call, x: Value, stable: bool | None, dim: int, descending: bool) -> tuple[Value, Value]:
    return _sort(call, x, dim, descending)
