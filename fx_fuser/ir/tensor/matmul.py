"""Building matmuls, and which of them have few enough rows for a kernel of ours."""

from collections.abc import Callable

import torch

from fx_fuser.ir import index as ix
from fx_fuser.ir.dtypes import dtype_name
from fx_fuser.ir.index import Index
from fx_fuser.ir.tensor.build import require
from fx_fuser.ir.tensor.nodes import Input, MatMul, Node, Reindex, axes_of

FEW_ROWS = 16  # two `mma` instructions wide. Up to here a matmul is bound by its weights' bytes on every GPU.
_LARGE = 1 << 22  # elements of a weight. A smaller one gains more from its epilogue than it can lose in reading.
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
    It is None too for a weight that the library reads faster.
    """
    side = next((side for side, extent in enumerate(node.shape[-2:]) if is_few(extent)), None)
    return None if side is None or _has_odd_lines(node.operands[1 - side]) else side


def _has_odd_lines(weight: Node) -> bool:
    """Whether a weight is a large view of an input, whose 16-bit lines start at odd elements. `cp.async` takes none."""
    base, axes = weight.operands[0] if isinstance(weight, Reindex) else weight, axes_of(weight.shape)
    if not (
        isinstance(base, Input)
        and base.strides
        and base.dtype.itemsize == 2
        and ix.at_most(_LARGE, ix.product(weight.shape))
    ):
        return False
    offset = ix.dot(weight.index if isinstance(weight, Reindex) else [axis.expr for axis in axes], base.strides)
    strides = [ix.stride_of(offset, axis) for axis in axes[-2:]]
    return any(isinstance(stride, int) and stride > 1 and stride % 2 for stride in strides)
