"""Matrix products. They run in PyTorch's libraries, between kernels."""

from __future__ import annotations

import torch

from fx_fuser.definition.ops.operands import Tensor, common_shape, expanded, require_floats
from fx_fuser.definition.ops.registry import operation
from fx_fuser.definition.trace import Trace
from fx_fuser.ir.dtypes import dtype_name
from fx_fuser.ir.ops import Kind
from fx_fuser.ir.tensor.build import require
from fx_fuser.ir.tensor.value import Value
from fx_fuser.target import VECTOR_BYTES


@operation("ops.matmul")
def _matmul(trace: Trace, arg1: Tensor, arg2: Tensor) -> Value:
    require_floats(arg1, arg2)
    a, b = arg1.shape, arg2.shape
    fits = len(a) > 0 and len(b) > 0 and trace.sizes.equate(a[-1], b[-2:][0])
    require(fits, f"cannot multiply shapes {list(a)} and {list(b)}")
    shape = (*common_shape(trace, [a[:-2], b[:-2]]), *a[-2:-1], *b[1:][-1:])
    return trace.call(lambda _, x, y: [torch.matmul(x, y)], (arg1, arg2), [(shape, arg1.dtype)])[0]


@operation("ops.linear")
def _linear(trace: Trace, arg1: Tensor, arg2: Tensor, bias: Tensor | None = None) -> Value:
    require_floats(arg1, arg2, *([] if bias is None else [bias]))
    a, weight = arg1.shape, arg2.shape
    fits = len(a) > 0 and len(weight) == 2 and trace.sizes.equate(a[-1], weight[1])
    require(fits, f"cannot apply a weight of shape {list(weight)} to shape {list(a)}")
    operands = arg1, arg2, None if bias is None else expanded(trace, bias, weight[:1])
    return trace.call(lambda _, *xs: [torch.nn.functional.linear(*xs)], operands, [((*a[:-1], weight[0]), arg1.dtype)])[
        0
    ]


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
