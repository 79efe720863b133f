"""Shorter ways to the same bits, where a result is rounded to a narrow float."""

import torch

from fx_fuser.ir.dtypes import compute_dtype, is_narrow_float
from fx_fuser.ir.loop import scalars as sc
from fx_fuser.ir.loop.scalars import Scalar
from fx_fuser.schedule.pairing import narrow_op

_BF16_OPS = ("add", "sub", "mul", "div")  # math.cuh has a `bf16_` function for each


def bf16_arithmetic(scalar: Scalar) -> sc.Apply | None:
    """The op that this scalar rounds to bfloat16, if its operands are bfloat16 too and one function does both."""
    wide = narrow_op(scalar) if scalar.dtype == torch.bfloat16 else None
    return wide if wide and wide.op.name in _BF16_OPS else None


def needed_by(scalar: Scalar) -> tuple[Scalar, ...]:
    """The values that a scalar's code names."""
    return (bf16_arithmetic(scalar) or scalar).operands


def before_rounding(value: Scalar) -> Scalar:
    """The float that a narrow value is rounded from, or else the value. Packing rounds two in one instruction."""
    match value:
        case sc.Convert(bitwise=False, operands=(source,)) if is_narrow_float(value.dtype):
            if compute_dtype(source.dtype) == torch.float32 and not bf16_arithmetic(value):
                return source
    return value
