"""nvFuser's names for dtypes. Definitions are written in them, and so are reproducers."""

from enum import Enum

import torch


class DataType(Enum):
    """Each member's value is its torch dtype. No kernel takes those after `Null` as they are."""

    Double = torch.float64
    Float = torch.float32
    Half = torch.float16
    BFloat16 = torch.bfloat16
    Float8_e4m3fn = torch.float8_e4m3fn
    Float8_e5m2 = torch.float8_e5m2
    Int = torch.int64
    Index = Int
    Int32 = torch.int32
    Short = torch.int16
    Char = torch.int8
    Byte = torch.uint8
    Bool = torch.bool
    Null = None
    UInt64 = torch.uint64
    ComplexFloat = torch.complex64
    ComplexDouble = torch.complex128
    Float8_e8m0fnu = torch.float8_e8m0fnu
    Float4_e2m1fn_x2 = torch.float4_e2m1fn_x2

    def __repr__(self) -> str:
        return f"DataType.{self.name}"
