"""Shorter ways to the same bits, where a result is rounded to a narrow float."""

from functools import lru_cache

import torch

from fx_fuser.ir.loop import scalars as sc
from fx_fuser.ir.loop.scalars import Scalar
from fx_fuser.ir.tensor.build import represent

_BF16_OPS = ("add", "sub", "mul", "div")  # math.cuh has a `bf16_` function for each


def is_exact(value: Scalar, dtype: torch.dtype, depth: int = 3) -> bool:
    """Whether a float is known to be one that `dtype` holds, as the negative or the larger of such floats is."""
    match value:
        case sc.Const(value=number):
            return _holds(dtype, number)
        case sc.Convert(bitwise=False, operands=(source,)):
            return source.dtype == dtype and value.dtype == torch.float32
        case sc.Apply(op=op) if op.name in ("neg", "abs", "maximum", "minimum") and dtype.itemsize > 1:
            return depth > 0 and all(is_exact(operand, dtype, depth - 1) for operand in value.operands)
        case sc.Choose():
            return depth > 0 and all(is_exact(operand, dtype, depth - 1) for operand in value.operands[1:])
    return False


@lru_cache(maxsize=1024)
def _holds(dtype: torch.dtype, number: bool | int | float) -> bool:
    """Whether a dtype has this number exactly. It is cached because finding out makes a tensor."""
    return represent(number, dtype) == number


def bf16_arithmetic(scalar: Scalar) -> sc.Apply | None:
    """The op that this scalar rounds to bfloat16, if its operands are bfloat16 too and one function does both."""
    match scalar:
        case sc.Convert(dtype=torch.bfloat16, bitwise=False, operands=(sc.Apply(dtype=torch.float32) as wide,)):
            if wide.op.name in _BF16_OPS and all(is_exact(operand, torch.bfloat16) for operand in wide.operands):
                return wide
    return None


def needed_by(scalar: Scalar) -> tuple[Scalar, ...]:
    """The values that a scalar's code names."""
    return (bf16_arithmetic(scalar) or scalar).operands
