"""Telling which matmuls of a graph are worth a place in a segment."""

import torch
from torch import fx

from fx_fuser.ir.tensor.matmul import FEW_ROWS
from fx_fuser.passes.convert.sizes import hint

aten = torch.ops.aten

MATMULS = frozenset(
    op.default
    for op in (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv, aten.dot, aten._weight_int8pack_mm)
)
MANY_ROWS = f"it has more than {FEW_ROWS} rows and columns"
_MAY_BECOME_FEW = 4 * FEW_ROWS  # a symbolic row count up to this is likely a batch of decoding requests


def why_library(node: fx.Node) -> str | None:
    """Why a matmul stays a call to the library, or None if it has few rows, or a later call may give it few.

    In a segment each variant still chooses between a kernel and the library, by the sizes that it meets.
    """
    sides = node.meta["val"].shape[-2:]
    if len(sides) < 2 or any(hint(x) <= (FEW_ROWS if isinstance(x, int) else _MAY_BECOME_FEW) for x in sides):
        return None
    return MANY_ROWS
