"""Builds the emulator's runtime, and kernels against it, with the host compiler."""

import ctypes
import functools
import platform
import subprocess
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fx_fuser.codegen.kernel import Kernel, prelude
from fx_fuser.errors import ToolchainError
from fx_fuser.toolchain import cache, carried, toolkit
from fx_fuser.toolchain.workspace import open_library, workspace

HOST_HEADERS = Path(__file__).with_name("host")
KERNEL_HEADERS = ("interface", "libm", "twins", "hopper_twins")
RUNTIME_HEADERS = (
    "interface",
    "special",
    "state",
    "shared_memory",
    "ordering",
    "global_memory",
    "threads",
    "mbarriers",
    "tensor_cores",
    "division",
    "launch",
)

COMMON_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-pipe", "-ffp-contract=off", "-fno-exceptions")
# Fortified longjmp and shadow stacks both refuse a jump to another fiber's stack.
RUNTIME_FLAGS = ("-O2", "-U_FORTIFY_SOURCE", "-fcf-protection=none", "-fno-semantic-interposition")
KERNEL_FLAGS = (
    "-w",
    "-nostdlib",
    "-fwrapv",
    "-fno-strict-aliasing",
    "-fno-math-errno",
    "-fno-stack-protector",
    "-fno-asynchronous-unwind-tables",
    "-fvisibility=hidden",
    "-Wl,-z,norelro,-z,noseparate-code",  # halves the mappings, which limit how many libraries a process can load
)


@dataclass(frozen=True, slots=True)
class Entry:
    """A built kernel."""

    address: int  # of a function that runs one thread, given the packed arguments
    parameter_bytes: int


class _GlobalLibrary(ctypes.CDLL):
    """A library in which those loaded later find their undefined symbols."""

    def __init__(self, path: str) -> None:
        super().__init__(path, mode=ctypes.RTLD_GLOBAL)


_runtime_lock = threading.Lock()


def runtime() -> ctypes.CDLL:
    """The one copy of the runtime in this process."""
    with _runtime_lock:
        return _load_runtime()


@functools.cache
def _load_runtime() -> ctypes.CDLL:
    source = _headers(RUNTIME_HEADERS)
    portable = carried.image_key(str(platform.libc_ver()), *COMMON_FLAGS, *RUNTIME_FLAGS, source)
    if (image := carried.find(portable)) is None:
        key = cache.key(_compiler_identity(), portable)
        if (image := cache.load(key)) is None:
            image = _compile(source, RUNTIME_FLAGS)
            cache.store([key], image)
    carried.note_image(None, portable, image)
    return open_library(image, _GlobalLibrary)


def entries(kernels: Sequence[Kernel], optimization: str) -> list[Entry]:
    """Load the kernels, first building in one translation unit those that the cache lacks."""
    runtime()
    flags = (optimization, *KERNEL_FLAGS)
    portable = {kernel: carried.image_key(_kernel_context(), *flags, kernel.name, kernel.source) for kernel in kernels}
    images = {kernel: image for kernel, key in portable.items() if (image := carried.find(key))}
    keys = {kernel: cache.key(_compiler_identity(), key) for kernel, key in portable.items() if kernel not in images}
    images |= {kernel: image for kernel, key in keys.items() if (image := cache.load(key))}
    if missing := [kernel for kernel in keys if kernel not in images]:
        units = {kernel.name: _unit(kernel) for kernel in missing}
        image = _compile("\n".join([_kernel_prelude(), *units.values()]), flags)
        cache.store([keys[kernel] for kernel in missing], image)
        images |= dict.fromkeys(missing, image)
    for kernel, image in images.items():
        carried.note_image(kernel, portable[kernel], image)
    libraries = {image: open_library(image) for image in set(images.values())}
    return [_entry(libraries[images[kernel]], kernel.name) for kernel in kernels]


def _unit(kernel: Kernel) -> str:
    return f'#line 1 "{kernel.name}"\n{kernel.source}\nFXF_EXPORT({kernel.name})'


def _entry(library: ctypes.CDLL, name: str) -> Entry:
    address = ctypes.addressof(ctypes.c_char.in_dll(library, f"fxf_call_{name}"))
    return Entry(address, ctypes.c_int.in_dll(library, f"fxf_bytes_{name}").value)


def _headers(names: Sequence[str]) -> str:
    return "\n".join(f'#line 1 "{name}.h"\n' + (HOST_HEADERS / f"{name}.h").read_text() for name in names)


@functools.cache
def _kernel_prelude() -> str:
    return f'{_headers(KERNEL_HEADERS)}\n#line 1 "prelude"\n{prelude()}'


@functools.cache
def _kernel_context() -> str:
    return cache.key(str(platform.libc_ver()), *COMMON_FLAGS, _kernel_prelude())


@functools.cache
def _compiler_identity() -> str:
    return _run_compiler("--version")


def _compile(source: str, flags: Sequence[str]) -> bytes:
    with workspace() as folder:
        library = folder / "library.so"
        _run_compiler(*COMMON_FLAGS, *flags, "-x", "c++", "-", "-o", str(library), source=source)
        return library.read_bytes()


def _run_compiler(*arguments: str, source: str = "") -> str:
    compiler = toolkit.find_host_compiler()
    try:
        result = subprocess.run(
            [compiler, *arguments],
            input=source,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=toolkit.timeout_seconds(),
        )
    except subprocess.TimeoutExpired:
        raise toolkit.timed_out(compiler) from None
    except OSError as error:
        raise ToolchainError(f"cannot run the host compiler {compiler}: {error}") from error
    if result.returncode:
        raise ToolchainError(f"{compiler} failed to build for the emulator:\n{result.stderr[:4000]}")
    return result.stdout
