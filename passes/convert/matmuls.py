"""Telling which matmuls of a graph are worth a place in a segment."""

import torch
from torch import fx

from fx_fuser.ir.tensor.matmul import FEW_ROWS, MATMUL_DTYPES
from fx_fuser.ir.traversal import postorder
from fx_fuser.passes.convert.sizes import hint

aten = torch.ops.aten

MATMULS = frozenset(
    op.default
    for op in (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv, aten.dot, aten._weight_int8pack_mm)
)
MANY_ROWS = f"it has over {FEW_ROWS} rows, and no epilogue that can be fused with a gain"
LEAST_TILED = 1 << 19  # elements of a result
_MAY_BECOME_FEW = 4 * FEW_ROWS  # a symbolic row count up to this is likely a batch of decoding requests
_NO_CODES = (*MATMUL_DTYPES, torch.float64, torch.int64, torch.bool)  # values, indices and masks


def why_library(node: fx.Node) -> str | None:
    """Why a matmul stays a call to the library, or None if it has few rows, or a later call may give it few.

    In a segment each variant still chooses between a kernel and the library, by the sizes that it meets.
    """
    sides = node.meta["val"].shape[-2:]
    if len(sides) < 2 or any(hint(x) <= (FEW_ROWS if isinstance(x, int) else _MAY_BECOME_FEW) for x in sides):
        return None
    return None if not isinstance(sides[0], int) and _has_quantized_weight(node) else MANY_ROWS


def is_worth_tiling(node: fx.Node) -> bool:
    """Whether a large matmul could be one of ours: of 16 bits, with a result whose traffic is worth saving."""
    result = node.meta["val"]
    return result.dtype in (torch.bfloat16, torch.float16) and hint(result.numel()) >= LEAST_TILED


def is_awkward(node: fx.Node) -> bool:
    """Whether a matmul's rows do not start at multiples of 16 bytes, which makes the library's kernels slow."""
    matrices = (x for source in (node, *node.all_input_nodes) if (x := source.meta["val"]).ndim >= 2)
    return any(hint(stride) > 1 and hint(stride) % 8 for x in matrices for stride in x.stride()[-2:])


def _has_quantized_weight(node: fx.Node) -> bool:
    """Whether the right operand is decoded from codes, which the library would need written out in full.

    Then a call of few rows loses too much there, however many the graph was traced with.
    """
    *_, weight = (x for x in node.all_input_nodes if getattr(x.meta["val"], "ndim", 0) >= 2)
    cone = postorder([weight], lambda x: () if x.target in MATMULS else x.all_input_nodes)
    inputs = (x.meta.get("val") for x in cone if x.op in ("placeholder", "get_attr"))
    codes = (x for x in inputs if isinstance(x, torch.Tensor) and x.dtype not in _NO_CODES)
    return any(hint(x.numel()) * x.itemsize * 8 >= hint(weight.meta["val"].numel()) for x in codes)  # a bit for each
