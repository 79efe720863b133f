"""Builds a batch of kernels and their launchers into one library, with torch's `load_inline`."""

import ctypes
import os
import secrets
import shlex
import struct
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from fx_fuser.codegen.kernel import Kernel
from fx_fuser.target import Target
from fx_fuser.toolchain import toolkit
from fx_fuser.toolchain.compiler import Launcher, arch_name, arch_to_build, device_source, refusal, starts_early
from fx_fuser.toolchain.toolkit import Toolkit
from fx_fuser.toolchain.workspace import open_library, workspace

LAUNCH_HEADER = Path(__file__).with_name("launch.h")

# nvcc includes cuda_runtime.h whether asked or not, and parses it three times. Defining the include guards of parts
# that no kernel uses skips them. Where a guard has another name, the build is only slower.
SKIPPED_HEADERS = (
    "_GLIBCXX_BITS_SPECFUN_H",
    "__TEXTURE_INDIRECT_FUNCTIONS_H__",
    "__SURFACE_INDIRECT_FUNCTIONS_H__",
)
# nvcc reads these itself, so they are part of what decides a library.
NVCC_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")


@dataclass(frozen=True, slots=True)
class Nvcc:
    """The compiler that runs a toolkit's nvcc."""

    toolkit: Toolkit

    name: ClassVar[str] = "nvcc"
    largest_batch: ClassVar[int] = 24  # most of a small build is the same for any number of kernels

    def fingerprint(self, target: Target) -> str:
        settings = [os.environ.get(name) for name in NVCC_VARIABLES]
        return repr(
            (self.toolkit.fingerprint, flags(target.arch), settings, starts_early(target), LAUNCH_HEADER.read_text())
        )

    @contextmanager
    def session(self) -> Iterator[None]:
        """`load_inline` takes its tools from process-wide settings: point them at ours, and put them back after."""
        from torch.utils import cpp_extension  # slow to import, and a warm start does without

        toolkit.find_host_compiler()
        with ExitStack() as stack:
            folder = stack.enter_context(workspace())
            _write_ninja_wrapper(folder / "ninja")
            variables = {
                "PATH": os.pathsep.join([str(folder), *os.get_exec_path()]),
                "PYTORCH_NVCC": _quoted(self.toolkit.nvcc),
                "TORCH_DONT_CHECK_COMPILER_ABI": "1",  # nothing is linked against torch
                "TORCH_EXTENSION_SKIP_NVCC_GEN_DEPENDENCIES": "1",  # nor ever built twice in one folder
            }
            for name, value in variables.items():
                stack.callback(_set_variable, name, os.environ.get(name))
                _set_variable(name, value)
            stack.callback(setattr, cpp_extension, "CUDA_HOME", cpp_extension.CUDA_HOME)
            cpp_extension.CUDA_HOME = str(self.toolkit.home)
            yield

    def compile(self, kernels: Sequence[Kernel], target: Target) -> bytes:
        from torch.utils.cpp_extension import load_inline

        name = f"fx_fuser_{secrets.token_hex(8)}"  # a name that it has seen before is not built again
        runtime, arch = self.toolkit.runtime, arch_to_build(target.arch, self.toolkit.architectures)
        # load_inline goes on to list torch's libraries. They are not needed, slow to link, partly absent from a
        # CPU-only torch and not quoted, so the command is finished here and the rest of it is made a comment.
        link = [_quoted(runtime), "-Xlinker -rpath -Xlinker", _quoted(runtime.parent), f"-o {name}.so", "#"]
        with workspace() as folder:
            try:
                load_inline(
                    name,
                    cpp_sources="",
                    cuda_sources=library_source(kernels, target),
                    extra_cuda_cflags=flags(arch),
                    extra_ldflags=link,
                    build_directory=str(folder),
                    is_python_module=False,
                    no_implicit_headers=True,
                )
            except (RuntimeError, OSError) as error:
                raise self._failure(kernels, error) from None
            return (folder / f"{name}.so").read_bytes()

    @staticmethod
    def load(image: bytes, kernels: Sequence[Kernel], target: Target) -> list[Launcher]:
        # Not PyDLL: a launch blocks while the GPU's queue is full, and what would drain it may be waiting for the GIL.
        # No argtypes either: ctypes passes bytes as a pointer and returns an int by default, and is faster that way.
        library = open_library(image, ctypes.CDLL)
        return [library[f"launch_{kernel.name}"] for kernel in kernels]

    def _failure(self, kernels: Sequence[Kernel], error: Exception) -> Exception:
        ninja = error.__cause__
        if not isinstance(ninja, subprocess.CalledProcessError):
            return refusal(self.name, kernels, f"{error}\n{ninja or ''}")
        if ninja.returncode in toolkit.TIMED_OUT:
            return toolkit.timed_out(self.toolkit.nvcc)
        # ninja follows "FAILED:" with the command, and then with what the command printed.
        output = (ninja.output or b"").decode(errors="replace")
        printed = output.partition("FAILED:")[2].splitlines()[2:]
        message = "\n".join(line for line in printed if not line.startswith(("ninja: ", "[1/3]", "[2/3]")))
        return refusal(self.name, kernels, message or output)


def flags(arch: int) -> list[str]:
    return [
        f"-gencode=arch=compute_{arch_name(arch)},code=sm_{arch_name(arch)}",
        "-std=c++17",
        "--fmad=false",
        "--expt-relaxed-constexpr",
        "-w",
        "--pre-include=assert.h",  # nvcc includes it for the device only, and then checks device code for the host too
        "-Xcompiler=-fvisibility=hidden",
        "-Xcompiler=-fno-exceptions,-fno-threadsafe-statics",  # without libstdc++ the link takes 30 ms, not 110
        *(f"-D{guard}" for guard in SKIPPED_HEADERS),
    ]


def library_source(kernels: Sequence[Kernel], target: Target) -> str:
    launchers = [
        f'#line 1 "launcher of {kernel.name}.cu"\n'
        f"FXF_LAUNCHER({kernel.name}, {struct.calcsize(kernel.launch_format)}, "
        f"{kernel.threads}, {kernel.shared_bytes}, {kernel.cluster}, {str(starts_early(target)).lower()})"
        for kernel in kernels
    ]
    host = ['#line 1 "launch.h"', LAUNCH_HEADER.read_text(), *launchers]
    return "\n".join([device_source(kernels), "#ifndef __CUDA_ARCH__", *host, "#endif", ""])


def compile_only(kernels: Sequence[Kernel], target: Target) -> str:
    """Compile for the target, load nothing, and return what `ptxas -v` says of registers, spills and shared memory."""
    kernels = list(dict.fromkeys(kernels))
    found = toolkit.find_toolkit()
    arch = arch_to_build(target.arch, found.architectures)
    with workspace() as folder:
        (folder / "kernels.cu").write_text(library_source(kernels, target), encoding="utf-8")
        result = toolkit.run_nvcc(found.nvcc, [*flags(arch), "-Xptxas=-v", "-c", "kernels.cu"], folder)
    if result.returncode:
        raise refusal(Nvcc.name, kernels, result.stdout)
    return result.stdout


def _write_ninja_wrapper(path: Path) -> None:
    """`load_inline` has no time limit, so it gets a ninja that has one. ninja stops its compilers with itself."""
    timeout, *arguments = toolkit.time_limited(toolkit.find_ninja())
    command = shlex.join([timeout, "--foreground", *arguments])  # in the foreground, Ctrl-C reaches it
    path.write_bytes(os.fsencode(f'#!/bin/sh\nexport TMPDIR=.\nexec {command} "$@"\n'))
    path.chmod(0o700)


def _quoted(path: Path) -> str:
    """As one word, after both ninja and the shell have read it."""
    return shlex.quote(str(path)).replace("$", "$$")


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
