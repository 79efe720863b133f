"""Launches NVRTC's binaries through the CUDA driver: launch.h again, for machines that cannot compile it."""

import ctypes
import struct
import threading
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p
from functools import cache

import torch

from fx_fuser.codegen.kernel import Kernel
from fx_fuser.errors import ToolchainError
from fx_fuser.target import Target
from fx_fuser.toolchain.compiler import starts_early

HEADER = struct.Struct("@QQ")  # blocks and stream
MAX_BLOCKS = 2**31 - 1

# From cuda.h.
INVALID_VALUE = 1
MAX_DYNAMIC_SHARED_BYTES = 8
CLUSTER_DIMENSION = 4
PROGRAMMATIC_STREAM_SERIALIZATION = 6
INVALID_CONFIGURATION = 9  # the runtime's code for an impossible grid


class Attribute(ctypes.Structure):
    """CUlaunchAttribute."""

    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_uint * 16))


class Config(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("blocks", c_uint),
        ("other_grid_axes", c_uint * 2),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(Attribute)),
        ("attribute_count", c_uint),
    )


@cache
def driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise ToolchainError(f"the NVIDIA driver was not found: {error}") from error


class _Failure(Exception):
    """Carries a CUDA error code."""


class _Call:
    """A kernel in one context, with the buffers that one thread reuses for each launch."""

    def __init__(self, function: c_void_p, kernel: Kernel, target: Target) -> None:
        attributes = []
        if kernel.cluster > 1:
            attributes.append(Attribute(CLUSTER_DIMENSION, 0, (kernel.cluster, 1, 1)))
        if starts_early(target):
            attributes.append(Attribute(PROGRAMMATIC_STREAM_SERIALIZATION, 0, (1,)))
        array = (Attribute * 2)(*attributes)
        self.config = Config(0, (1, 1), (kernel.threads, 1, 1), kernel.shared_bytes, None, array, len(attributes))

        offsets, end = _parameter_layout(function)
        packed = struct.calcsize("@" + kernel.signature)
        if (packed + 7) // 8 != (end + 7) // 8:  # `struct` leaves out the padding at the end
            raise ToolchainError(f"the signature of {kernel.name} does not match its parameters")
        self.buffer = ctypes.create_string_buffer(HEADER.size + max(end, packed))
        start = ctypes.addressof(self.buffer) + HEADER.size
        pointers = (c_void_p * (len(offsets) + 1))(*(start + offset for offset in offsets))
        self.arguments = (byref(self.config), function, pointers, None)


class DriverLauncher:
    """Loads its kernel into each context that it is first called in, so that building needs no GPU."""

    def __init__(self, image: bytes, kernel: Kernel, target: Target) -> None:
        self.image = image
        self.kernel = kernel
        self.target = target
        self.functions: dict[int | None, c_void_p] = {}
        self.calls: dict[tuple[int | None, int], _Call] = {}

    def __call__(self, launch: bytes) -> int:
        blocks, stream = HEADER.unpack_from(launch)
        if not 0 < blocks <= MAX_BLOCKS:
            return INVALID_CONFIGURATION if blocks else 0
        try:
            context = _current_context()
            place = (context, threading.get_ident())
            if place not in self.calls:
                self.calls[place] = _Call(self._function(context), self.kernel, self.target)
        except _Failure as failure:
            return int(failure.args[0])
        call = self.calls[place]
        call.config.blocks = blocks
        call.config.stream = stream
        call.buffer.raw = launch
        return int(driver().cuLaunchKernelEx(*call.arguments))

    def _function(self, context: int | None) -> c_void_p:
        if context not in self.functions:
            module, function = c_void_p(), c_void_p()
            _check(driver().cuModuleLoadData(byref(module), self.image))
            _check(driver().cuModuleGetFunction(byref(function), module, self.kernel.name.encode()))
            if self.kernel.shared_bytes:
                _check(driver().cuFuncSetAttribute(function, MAX_DYNAMIC_SHARED_BYTES, self.kernel.shared_bytes))
            self.functions[context] = function
        return self.functions[context]


def _current_context() -> int | None:
    """A new thread has no context. The runtime would give it one by itself; the driver does not."""
    context = c_void_p()
    if driver().cuCtxGetCurrent(byref(context)) or not context:
        device = c_int()
        _check(driver().cuInit(0))
        _check(driver().cuDeviceGet(byref(device), torch.cuda.current_device()))
        _check(driver().cuDevicePrimaryCtxRetain(byref(context), device))
        _check(driver().cuCtxSetCurrent(context))
    return context.value


def _parameter_layout(function: c_void_p) -> tuple[list[int], int]:
    """Where each parameter starts, and where the last one ends. The driver refuses an index past the last."""
    offsets: list[int] = []
    offset, size, end = c_size_t(), c_size_t(), 0
    while (status := driver().cuFuncGetParamInfo(function, c_size_t(len(offsets)), byref(offset), byref(size))) == 0:
        offsets.append(offset.value)
        end = offset.value + size.value
    if status != INVALID_VALUE:
        raise _Failure(status)
    return offsets, end


def _check(status: int) -> None:
    if status:
        raise _Failure(status)
