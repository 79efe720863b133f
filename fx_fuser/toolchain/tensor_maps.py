"""Tensor maps: the driver's description of a batch of matrices, by which TMA copies their panels."""

import ctypes
from ctypes import c_uint32, c_uint64, c_void_p
from functools import lru_cache

from fx_fuser.codegen.kernel import TENSOR_MAP_ALIGNMENT, TENSOR_MAP_BYTES
from fx_fuser.errors import FuserError
from fx_fuser.target import PANEL
from fx_fuser.toolchain import driver
from fx_fuser.toolchain.status import error_text

# From cuda.h.
_UINT16, _NO_INTERLEAVE, _SWIZZLE_128B, _L2_PROMOTION_128B, _FILL_ZEROS = 1, 0, 3, 2, 0

_BOX, _EVERY_ELEMENT = (c_uint32 * 3)(PANEL, PANEL, 1), (c_uint32 * 3)(1, 1, 1)


@lru_cache(maxsize=8192)
def tensor_map(address: int, elements: int, lines: int, matrices: int, line_bytes: int, matrix_bytes: int) -> bytes:
    """The map of 16-bit matrices at this address. It holds only these numbers, and a training step repeats them."""
    room = ctypes.create_string_buffer(TENSOR_MAP_BYTES + TENSOR_MAP_ALIGNMENT)
    start = ctypes.addressof(room) + -ctypes.addressof(room) % TENSOR_MAP_ALIGNMENT
    sizes, strides = (c_uint64 * 3)(elements, lines, matrices), (c_uint64 * 2)(line_bytes, matrix_bytes)
    driver.current_context()
    status = driver.driver().cuTensorMapEncodeTiled(
        *(c_void_p(start), _UINT16, 3, c_void_p(address), sizes, strides, _BOX, _EVERY_ELEMENT),
        *(_NO_INTERLEAVE, _SWIZZLE_128B, _L2_PROMOTION_128B, _FILL_ZEROS),
    )
    if status:
        raise FuserError(f"CUDA could not map {matrices} matrices of {lines} x {elements}: {error_text(status)}")
    return ctypes.string_at(start, TENSOR_MAP_BYTES)
