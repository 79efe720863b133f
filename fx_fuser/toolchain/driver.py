"""Launches NVRTC's binaries through the CUDA driver: launch.h again, for machines that cannot compile it."""

import ctypes
import struct
import threading
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p
from functools import cache

import torch

from fx_fuser.codegen.kernel import LAUNCH_HEAD, TENSOR_MAP_ALIGNMENT, Kernel
from fx_fuser.errors import ToolchainError
from fx_fuser.target import Target
from fx_fuser.toolchain.compiler import starts_early

MAX_BLOCKS = 2**31 - 1
FIRST_PARAMETER = 0x210  # its place in the constant bank of sm_90, in which a tensor map is aligned

# From cuda.h.
INVALID_VALUE = 1
MAX_DYNAMIC_SHARED_BYTES = 8
CLUSTER_DIMENSION = 4
PROGRAMMATIC_STREAM_SERIALIZATION = 6
END, BUFFER_POINTER, BUFFER_SIZE = 0, 1, 2  # CU_LAUNCH_PARAM_*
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


class DriverError(Exception):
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

        lead = -FIRST_PARAMETER % TENSOR_MAP_ALIGNMENT if kernel.takes_tensor_maps else 0
        packed = lead + struct.calcsize("@" + kernel.signature)
        can_ask = hasattr(driver(), "cuFuncGetParamInfo")  # from CUDA 12.4 on
        end = _parameter_bytes(function, packed) if can_ask else packed
        if (packed + 7) // 8 != (end + 7) // 8:  # `struct` leaves out the padding at the end
            raise ToolchainError(f"the signature of {kernel.name} does not match its parameters")
        room, self.size = ctypes.create_string_buffer(LAUNCH_HEAD.size + max(end, packed)), c_size_t(end)
        self.buffer = (ctypes.c_char * (len(room) - lead)).from_buffer(room, lead)
        start = ctypes.addressof(room) + LAUNCH_HEAD.size
        extra = (c_void_p * 5)(BUFFER_POINTER, start, BUFFER_SIZE, ctypes.addressof(self.size), END)
        self.arguments = (byref(self.config), function, None, extra if end else None)


class DriverLauncher:
    """Loads its kernel into each context that it is first called in, so that building needs no GPU."""

    def __init__(self, image: bytes, kernel: Kernel, target: Target) -> None:
        self.image = image
        self.kernel = kernel
        self.target = target
        self.functions: dict[int | None, c_void_p] = {}
        self.calls: dict[tuple[int | None, int], _Call] = {}

    def __call__(self, launch: bytes) -> int:
        blocks, stream = LAUNCH_HEAD.unpack_from(launch)
        if not 0 < blocks <= MAX_BLOCKS:
            return INVALID_CONFIGURATION if blocks else 0
        try:
            context = current_context()
            place = (context, threading.get_ident())
            if place not in self.calls:
                self.calls[place] = _Call(self._function(context), self.kernel, self.target)
        except DriverError as failure:
            return int(failure.args[0])
        call = self.calls[place]
        call.config.blocks = blocks
        call.config.stream = stream
        call.buffer.raw = launch
        return int(driver().cuLaunchKernelEx(*call.arguments))

    def _function(self, context: int | None) -> c_void_p:
        if context not in self.functions:
            self.functions[context] = load_function(self.image, self.kernel.name, self.kernel.shared_bytes)
        return self.functions[context]


def load_function(image: bytes, name: str, shared_bytes: int) -> c_void_p:
    """A kernel of a cubin or of PTX, loaded into the current context and allowed this much shared memory."""
    module, function = c_void_p(), c_void_p()
    check(driver().cuModuleLoadData(byref(module), image))
    check(driver().cuModuleGetFunction(byref(function), module, name.encode()))
    if shared_bytes:
        check(driver().cuFuncSetAttribute(function, MAX_DYNAMIC_SHARED_BYTES, shared_bytes))
    return function


def primary_context(index: int) -> c_void_p:
    """The context in which torch runs on that GPU."""
    device, context = c_int(), c_void_p()
    check(driver().cuInit(0))
    check(driver().cuDeviceGet(byref(device), index))
    check(driver().cuDevicePrimaryCtxRetain(byref(context), device))
    return context


def current_context() -> int | None:
    """A new thread has no context. The runtime would give it one by itself; the driver does not."""
    context = c_void_p()
    if driver().cuCtxGetCurrent(byref(context)) or not context:
        context = primary_context(torch.cuda.current_device())
        check(driver().cuCtxSetCurrent(context))
    return context.value


def _parameter_bytes(function: c_void_p, expected: int) -> int:
    """Where the parameters end that reach `expected`. To ask past the last is an error, which memcheck would report."""
    offset, size, count, end = c_size_t(), c_size_t(), 0, 0
    while end < expected:
        if (
            status := driver().cuFuncGetParamInfo(function, c_size_t(count), byref(offset), byref(size))
        ) == INVALID_VALUE:
            break
        check(status)
        count, end = count + 1, offset.value + size.value
    return end


def check(status: int) -> None:
    if status:
        raise DriverError(status)
