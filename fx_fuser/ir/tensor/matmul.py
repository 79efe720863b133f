"""Building matmuls, and which of them have few enough rows for a kernel of ours."""

from collections.abc import Callable

import torch

from fx_fuser.ir.dtypes import dtype_name
from fx_fuser.ir.index import Index
from fx_fuser.ir.tensor.build import require
from fx_fuser.ir.tensor.nodes import MatMul, Node

FEW_ROWS = 16  # two `mma` instructions wide. Up to here a matmul is bound by its weights' bytes on every GPU.
MATMUL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def matmul(left: Node, right: Node, addend: Node | None = None, alpha: float = 1.0, beta: float = 1.0) -> Node:
    """`alpha * left @ right + beta * addend`, for two matrices or two equal batches of them."""
    require(left.dtype in MATMUL_DTYPES, f"a generated matmul does not take {dtype_name(left.dtype)}")
    shapes = f"matmul got shapes {list(left.shape)} and {list(right.shape)}"
    require(len(left.shape) == len(right.shape) and len(left.shape) in (2, 3), shapes)
    require(left.shape[:-2] == right.shape[:-2] and left.shape[-1] == right.shape[-2], shapes)
    shape, operands = (*left.shape[:-1], right.shape[-1]), (left, right, *([addend] if addend else []))
    require(not addend or addend.shape == shape, f"{shapes}, and an addend of another shape than their product")
    require(
        all(x.dtype == left.dtype for x in operands), f"matmul got {', '.join(dtype_name(x.dtype) for x in operands)}"
    )
    require(addend is not None or alpha == beta == 1, "a matmul has factors only together with an addend")
    return MatMul(shape, left.dtype, operands, float(alpha), float(beta))


def rows_side(node: MatMul, is_few: Callable[[Index], bool]) -> int | None:
    """Which operand holds few rows, 0 or 1, or None if neither does. The other is then the weight.

    For `x @ w` with x of [4, 4096] it is 0. For `w @ x` with x of [4096, 1] it is 1, whose "rows" are its columns.
    """
    return next((side for side, extent in enumerate(node.shape[-2:]) if is_few(extent)), None)
