"""The element types that kernels handle."""

import torch

C_NAMES = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float8_e4m3fn: "f8e4m3",
    torch.float8_e5m2: "f8e5m2",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "float",
    torch.float64: "double",
}


def is_narrow_float(dtype: torch.dtype) -> bool:
    """Whether it is a float of 16 or 8 bits, which is only a storage format: arithmetic on it is in float32."""
    return dtype.is_floating_point and dtype.itemsize < 4


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which eager does arithmetic on `dtype`, and in which a kernel holds it in a register."""
    return torch.float32 if is_narrow_float(dtype) else dtype


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
