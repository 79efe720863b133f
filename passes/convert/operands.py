"""Reading an op's arguments as eager CUDA reads them."""

from collections.abc import Sequence
from typing import TypeAlias

import torch

from fx_fuser.ir import index as ix
from fx_fuser.ir.dtypes import compute_dtype
from fx_fuser.ir.index import Index
from fx_fuser.ir.tensor.build import IllFormed
from fx_fuser.ir.tensor.compound import Standing, promote
from fx_fuser.ir.tensor.value import Number, Term, Value, lift
from fx_fuser.passes.convert.registry import Operand

Scalar: TypeAlias = Value | Number


def is_host(x: Term) -> bool:
    return not isinstance(x, Value) or (isinstance(x, Operand) and x.on_host)


def common_dtype(*operands: Scalar) -> torch.dtype:
    return promote([_standing(x) for x in operands])


def rounded(x: Term, dtype: torch.dtype) -> Value:
    """The operand as an element of `dtype`, ready for arithmetic."""
    return lift(x, dtype).widen()


def precise(x: Term, dtype: torch.dtype) -> Value:
    """Like `rounded`, but a host scalar keeps all the precision that the arithmetic has."""
    return lift(x, compute_dtype(dtype)) if is_host(x) else rounded(x, dtype)


def constant(x: Term, name: str) -> Number:
    if not isinstance(x, bool | int | float):
        raise IllFormed(f"its {name} is known only at run time")
    return x


def static(x: Index, name: str) -> int:
    return int(constant(x, name))


def axis_of(dim: Index, rank: int) -> int:
    return static(dim, "dim") % max(rank, 1)


def reduced_axes(dims: Index | Sequence[Index] | None, rank: int) -> list[int]:
    """The axes that a reduction names. To name none is to name all."""
    listed = dims if isinstance(dims, Sequence) else [] if dims is None else [dims]
    return sorted(axis_of(dim, rank) for dim in listed) if listed and rank else list(range(rank))


def at_least_1d(x: Value) -> Value:
    return x if x.rank else x.reshape((1,))


def from_end(position: Index, extent: Index) -> Index:
    """Count a negative position from the end."""
    return position + extent * clamp(-position, 0, 1)


def clamp(x: Index, low: Index, high: Index) -> Index:
    return ix.maximum(ix.minimum(x, high), low)


def _standing(x: Scalar) -> tuple[torch.dtype, Standing]:
    if isinstance(x, Value) and not (isinstance(x, Operand) and x.is_number):
        return x.dtype, Standing.TENSOR if x.rank else Standing.ZERO_DIM
    dtype = x.dtype if isinstance(x, Value) else {bool: torch.bool, int: torch.int64, float: torch.float64}[type(x)]
    return torch.get_default_dtype() if dtype.is_floating_point else dtype, Standing.NUMBER
