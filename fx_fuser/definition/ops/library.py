"""Matrix products. Those of few rows go into a fusion, and the others run in PyTorch's libraries, between kernels."""

from __future__ import annotations

import torch

from fx_fuser.definition.ops.operands import Tensor, common_shape, expanded, require_floats
from fx_fuser.definition.ops.registry import operation
from fx_fuser.definition.trace import Trace
from fx_fuser.ir import index as ix
from fx_fuser.ir.dtypes import dtype_name
from fx_fuser.ir.ops import Kind
from fx_fuser.ir.tensor.build import require
from fx_fuser.ir.tensor.matmul import FEW_ROWS, MATMUL_DTYPES, matmul
from fx_fuser.ir.tensor.value import Value
from fx_fuser.target import VECTOR_BYTES


@operation("ops.matmul")
def _matmul(trace: Trace, arg1: Tensor, arg2: Tensor) -> Value:
    require_floats(arg1, arg2)
    a, b = arg1.shape, arg2.shape
    fits = len(a) > 0 and len(b) > 0 and trace.sizes.equate(a[-1], b[-2:][0])
    require(fits, f"cannot multiply shapes {list(a)} and {list(b)}")
    shape = (*common_shape(trace, [a[:-2], b[:-2]]), *a[-2:-1], *b[1:][-1:])
    left, right = arg1.place(2, [1]) if len(a) == 1 else arg1, arg2.place(2, [0]) if len(b) == 1 else arg2
    if (product := _of_few_rows(trace, left, right, None)) is not None:
        return product.reshape(shape)
    return trace.call(lambda _, x, y: [torch.matmul(x, y)], (arg1, arg2), [(shape, arg1.dtype)])[0]


@operation("ops.linear")
def _linear(trace: Trace, arg1: Tensor, arg2: Tensor, bias: Tensor | None = None) -> Value:
    require_floats(arg1, arg2, *([] if bias is None else [bias]))
    a, weight = arg1.shape, arg2.shape
    fits = len(a) > 0 and len(weight) == 2 and trace.sizes.equate(a[-1], weight[1])
    require(fits, f"cannot apply a weight of shape {list(weight)} to shape {list(a)}")
    shape, added = (*a[:-1], weight[0]), None if bias is None else expanded(trace, bias, weight[:1])
    if (
        product := _of_few_rows(trace, arg1.place(2, [1]) if len(a) == 1 else arg1, arg2.permute([1, 0]), added)
    ) is not None:
        return product.reshape(shape)
    return trace.call(lambda _, *xs: [torch.nn.functional.linear(*xs)], (arg1, arg2, added), [(shape, arg1.dtype)])[0]


def _of_few_rows(trace: Trace, left: Value, right: Value, addend: Value | None) -> Value | None:
    """The product as a node of the IR, with its batch axes as one, or None unless this call gives it few rows.

    Against a lone matrix the batch counts as rows: [2, 3, K] by [K, N] is one product of 6 rows.
    """
    depth, width = right.shape[-2:]
    if right.rank == 2:
        left = left.reshape((ix.product(left.shape[:-1]), left.shape[-1])).expand((ix.product(left.shape[:-1]), depth))
    else:
        batch = common_shape(trace, [left.shape[:-2], right.shape[:-2]])
        sides = ((left, (left.shape[-2], depth)), (right, (depth, width)))
        left, right = (x.expand((*batch, *own)).reshape((ix.product(batch), *own)) for x, own in sides)
    shape = (*left.shape[:-1], width)
    sizes = [trace.sizes.value(size) for size in shape[-2:]]
    if left.dtype not in MATMUL_DTYPES or None in sizes or min(filter(None, sizes), default=0) > FEW_ROWS:
        return None
    return Value(matmul(left.node, right.node, None if addend is None else addend.expand(shape).node))


@operation("ops.grouped_mm")
def _grouped_mm(trace: Trace, mat1: Tensor, mat2: Tensor, offsets: Tensor) -> Value:
    """Products of groups that end at `offsets`, which cut whichever axis stands in for a missing axis of groups.

    With g groups, [m, k] x [g, k, n] and [g, m, k] x [k, n] give [m, n], and [m, k] x [k, n] gives [g, m, n].
    """
    require_floats(mat1, mat2)
    a, b = mat1.shape, mat2.shape
    is_vector = offsets.rank == 1 and Kind.of(offsets.dtype) == Kind.INT
    require(is_vector, f"offsets must be a vector of integers, not {dtype_name(offsets.dtype)}{list(offsets.shape)}")
    pairs = [(a[-1:], b[-2:-1]), *((shape[:1], offsets.shape) for shape in (a, b) if len(shape) == 3)]
    fits = (len(a), len(b)) in ((2, 2), (2, 3), (3, 2)) and all(trace.sizes.equate(*x, *y) for x, y in pairs)
    require(fits, f"cannot multiply shapes {list(a)} and {list(b)} in {offsets.shape[0]} groups")
    shape = (*(offsets.shape if len(a) == len(b) else ()), a[-2], b[-1])
    return trace.call(_run_grouped_mm, (mat1, mat2, offsets.to(torch.int32)), [(shape, mat1.dtype)])[0]


def _run_grouped_mm(device: torch.device, a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor) -> list[torch.Tensor]:
    return [torch.nn.functional.grouped_mm(_aligned(a), _aligned(b), offs=ends.contiguous())]


def _aligned(x: torch.Tensor) -> torch.Tensor:
    """The matrices, copied unless their rows or their columns are contiguous and each starts on a 16-byte boundary."""
    step = VECTOR_BYTES // x.itemsize
    for lines in (x, x.mT):
        *starts, inner = lines.stride()
        if inner == 1 and starts[-1] >= lines.size(-1) and not any(n % step for n in (*starts, x.storage_offset())):
            return x
    width = x.size(-1)
    return x.new_empty(*x.shape[:-1], width + -width % step)[..., :width].copy_(x)
