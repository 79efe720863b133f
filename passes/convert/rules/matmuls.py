"""Matmuls. `passes.convert.matmuls.py` says which of them go into a segment at all."""

import torch

from fx_fuser.ir.tensor.build import require
from fx_fuser.ir.tensor.matmul import matmul
from fx_fuser.ir.tensor.value import Value
from fx_fuser.passes.convert.registry import Call, aten, rule


def _product(call: Call, left: Value, right: Value, addend: Value | None, beta: object, alpha: object) -> Value:
    """The product, with a vector on the left as one row and a vector on the right as one column."""
    require(not call.exact_math, "exact_math leaves every matmul to the library")
    require(isinstance(beta, int | float) and isinstance(alpha, int | float), "its factors are known only at run time")
    require(alpha != 0, "with alpha = 0 the library does not read its operands")
    assert isinstance(beta, int | float) and isinstance(alpha, int | float)
    if right.rank == 1:
        right = right.place(2, [0])
        addend = None if addend is None else addend.place(addend.rank + 1, range(addend.rank))
    left = left.place(2, [1]) if left.rank == 1 else left
    right = right.expand((*left.shape[:-2], left.shape[-1], right.shape[-1]))
    shape = (*left.shape[:-1], right.shape[-1])
    added = addend.expand(shape).node if addend is not None and beta != 0 else None  # with beta = 0, NaNs are ignored
    require(added is not None or alpha == 1, "it scales its product, and adds nothing")
    return Value(matmul(left.node, right.node, added, alpha, beta if added else 1))


@rule(aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default)
def _mm(call: Call, left: Value, right: Value) -> Value:
    return _product(call, left, right, None, 1, 1)


@rule(aten.addmm.default, aten.baddbmm.default, aten.addmv.default)
def _addmm(call: Call, addend: Value, left: Value, right: Value, beta: object, alpha: object) -> Value:
    return _product(call, left, right, addend, beta, alpha)


@rule(aten._weight_int8pack_mm.default)
def _int8_mm(call: Call, rows: Value, codes: Value, scales: Value) -> Value:
    """Eager scales the sums before it rounds them. Unscaled, they could overflow float16."""
    left, right = rows.to(torch.float32), codes.permute([1, 0]).to(torch.float32)
    return _product(call, left, right, None, 1, 1) * scales.to(torch.float32)
