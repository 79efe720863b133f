"""Turns kernels into functions that run a launch on the host."""

import ctypes
import struct
import time
from collections.abc import Callable, Sequence

from fx_fuser.codegen.kernel import LAUNCH_HEAD, TENSOR_MAP_BYTES, Kernel
from fx_fuser.emulator import compiler
from fx_fuser.emulator.errors import DeviceAssertionError, EmulatorError
from fx_fuser.emulator.memory import Region, accessible_regions

FAULT, FAILED_ASSERTION = 1, 2  # `Outcome` in host/state.h

# The limits of an H100.
MAX_BLOCKS = 2**31 - 1
MAX_THREADS = 1024
MAX_SHARED_BYTES = 227 * 1024
MAX_CLUSTER = 16

# Most kernels run once on a few elements, so they are built unoptimized. One that has run for about as long as a
# second build takes is worth building again.
OPTIMIZE_AFTER_SECONDS = 0.3


class _Launch(ctypes.Structure):
    """One launch as the C++ side takes it. Its fields mirror `Launch` in host/state.h."""

    _fields_ = (
        ("call", ctypes.c_void_p),
        ("arguments", ctypes.c_char_p),
        ("regions", ctypes.POINTER(Region)),
        ("region_count", ctypes.c_int),
        ("blocks", ctypes.c_int),
        ("threads", ctypes.c_int),
        ("shared_bytes", ctypes.c_int),
        ("cluster", ctypes.c_int),
        ("message", ctypes.c_char * 1024),
    )


class _Launcher:
    """A function that runs a packed launch of one kernel on the host, and raises what the checks find."""

    def __init__(self, kernel: Kernel, entry: compiler.Entry) -> None:
        declared = struct.calcsize("@" + kernel.signature)
        if _words(declared) != _words(entry.parameter_bytes):
            raise EmulatorError(
                f"kernel {kernel.name} takes {entry.parameter_bytes} bytes of parameters, "
                f"but its signature {kernel.signature!r} describes {declared}"
            )
        self.kernel = kernel
        self.entry = entry
        self.launch_bytes = LAUNCH_HEAD.size + declared
        self.optimized = False
        self.seconds = 0.0

    def __call__(self, packed: bytes) -> None:
        kernel = self.kernel
        if len(packed) != self.launch_bytes:
            raise EmulatorError(f"a launch of kernel {kernel.name} is {self.launch_bytes} bytes, not {len(packed)}")
        blocks, _ = LAUNCH_HEAD.unpack_from(packed)
        if blocks == 0:
            return
        if blocks > MAX_BLOCKS or blocks % kernel.cluster:
            raise EmulatorError(f"kernel {kernel.name} cannot run {blocks} blocks in clusters of {kernel.cluster}")
        if not self.optimized and self.seconds > OPTIMIZE_AFTER_SECONDS:
            [self.entry] = compiler.entries([kernel], "-O1")
            self.optimized = True
        start = time.thread_time()
        self._run(blocks, packed[LAUNCH_HEAD.size :])
        self.seconds += time.thread_time() - start

    def _run(self, blocks: int, arguments: bytes) -> None:
        kernel = self.kernel
        regions = accessible_regions()
        launch = _Launch(
            call=self.entry.address,
            arguments=arguments.ljust(self.entry.parameter_bytes, b"\0"),
            regions=(Region * len(regions))(*regions),
            region_count=len(regions),
            blocks=blocks,
            threads=kernel.threads,
            shared_bytes=kernel.shared_bytes,
            cluster=kernel.cluster,
        )
        if outcome := compiler.runtime().fxf_launch(ctypes.byref(launch)):
            error = {FAULT: EmulatorError, FAILED_ASSERTION: DeviceAssertionError}[outcome]
            raise error(f"kernel {kernel.name}, {launch.message.decode(errors='replace')}")


_launchers: dict[Kernel, _Launcher] = {}


def build(kernels: Sequence[Kernel]) -> list[Callable[[bytes], None]]:
    """For each kernel, a function that takes a packed launch and runs it in the current `Memory`."""
    if new := [kernel for kernel in kernels if kernel not in _launchers]:
        for kernel in new:
            _require_launchable(kernel)
        for kernel, entry in zip(new, compiler.entries(new, "-O0"), strict=True):
            _launchers[kernel] = _Launcher(kernel, entry)
    return [_launchers[kernel] for kernel in kernels]


def tensor_map(address: int, *sizes_and_strides: int) -> bytes:
    """What `toolchain.tensor_map` gives on a GPU: an `FxfTensorMap` of host/interface.h."""
    return struct.pack("@P5q", address, *sizes_and_strides).ljust(TENSOR_MAP_BYTES, b"\0")


def _require_launchable(kernel: Kernel) -> None:
    if not (kernel.name.isascii() and kernel.name.isidentifier()):
        raise EmulatorError(f"the name of a kernel must be an identifier, not {kernel.name!r}")
    for field, least, most in (
        ("threads", 1, MAX_THREADS),
        ("shared_bytes", 0, MAX_SHARED_BYTES),
        ("cluster", 1, MAX_CLUSTER),
    ):
        if not least <= (value := getattr(kernel, field)) <= most:
            raise EmulatorError(f"kernel {kernel.name} has {field}={value}, but a GPU allows {least} to {most}")


def _words(size: int) -> int:
    """A size in 8-byte words. Sizes are compared so because a signature may leave out a struct's last padding."""
    return -(-size // 8)
