"""Which arithmetic a thread does a vector at a time. The estimate and `codegen/vectors.py` must agree on it."""

from collections.abc import Sequence
from functools import lru_cache

import torch

from fx_fuser.ir.loop import scalars as sc
from fx_fuser.ir.loop.scalars import Scalar
from fx_fuser.ir.tensor.build import represent
from fx_fuser.schedule.tile import Cursor, Tile

SHARED_DIVISION_ELEMENTS = 4  # from which a vector's divisions by one number share its reciprocal
HALVES = (torch.bfloat16, torch.float16)
_EXACT_OPS = ("neg", "abs", "maximum", "minimum")  # their results need no rounding
_PAIRED_OPS = ("add", "sub", "mul", *_EXACT_OPS)


def is_exact(value: Scalar, dtype: torch.dtype, depth: int = 3) -> bool:
    """Whether a float is known to be one that `dtype` holds, as the negative or the larger of such floats is."""
    match value:
        case sc.Const(value=number):
            return _holds(dtype, number)
        case sc.Convert(bitwise=False, operands=(source,)):
            return source.dtype == dtype and value.dtype == torch.float32
        case sc.Apply(op=op) if op.name in _EXACT_OPS and dtype.itemsize > 1:
            return depth > 0 and all(is_exact(operand, dtype, depth - 1) for operand in value.operands)
        case sc.Choose():
            return depth > 0 and all(is_exact(operand, dtype, depth - 1) for operand in value.operands[1:])
    return False


@lru_cache(maxsize=1024)
def _holds(dtype: torch.dtype, number: bool | int | float) -> bool:
    """Whether a dtype has this number exactly. It is cached because finding out makes a tensor."""
    return represent(number, dtype) == number


def narrow_op(scalar: Scalar) -> sc.Apply | None:
    """The op that this scalar rounds to 16 bits, if its operands have only as many, so that one function can do both.

    The scalar's code then skips the op's float32 result, and reads its operands.
    """
    match scalar:
        case sc.Convert(bitwise=False, operands=(sc.Apply(op=op, dtype=torch.float32) as wide,)):
            is_known = scalar.dtype in HALVES and op.name in (*_PAIRED_OPS, "div")
            if is_known and all(is_exact(operand, scalar.dtype) for operand in wide.operands):
                return wide
    return None


def paired_operands(scalar: Scalar) -> tuple[Scalar, ...]:
    """The operands of its `narrow_op`, if that is one instruction on pairs. Else none."""
    wide = narrow_op(scalar)
    return wide.operands if wide and wide.op.name in _PAIRED_OPS else ()


def fills_a_pack(value: Scalar, tile: Tile, cursors: Sequence[Cursor]) -> bool:
    """Whether a value is a 16-bit float that varies along the one vector that these cursors have."""
    elements = [cursor.element for cursor in cursors if cursor.element]
    return value.dtype in HALVES and len(elements) == 1 and elements[0] in tile.needs[value]


def is_paired(scalar: Scalar, tile: Tile, cursors: Sequence[Cursor]) -> bool:
    """Whether a scalar is computed on packs. A float16 is even with no vector, as each conversion is an instruction."""
    if scalar.dtype == torch.float16 and not any(cursor.element for cursor in cursors):
        return scalar.axes.issuperset(tile.part.axes) and bool(scalar.axes and paired_operands(scalar))
    return fills_a_pack(scalar, tile, cursors) and bool(paired_operands(scalar))
