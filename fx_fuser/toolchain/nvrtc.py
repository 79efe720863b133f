"""Builds kernels with NVRTC, which comes with torch's CUDA wheels, for machines without a toolkit."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

from fx_fuser.codegen.kernel import Kernel
from fx_fuser.errors import ToolchainError
from fx_fuser.target import Target
from fx_fuser.toolchain.compiler import Launcher, arch_name, arch_to_build, device_source, refusal
from fx_fuser.toolchain.driver import DriverLauncher


@dataclass(frozen=True, slots=True)
class Nvrtc:
    """The compiler that calls NVRTC in this process."""

    api: Any  # cuda.bindings.nvrtc
    version: str

    name: ClassVar[str] = "NVRTC"
    largest_batch: ClassVar[int] = 1  # there is little fixed cost to share

    def fingerprint(self, target: Target) -> str:
        return repr((self.version, flags(target.arch)))

    def session(self) -> AbstractContextManager[object]:
        return nullcontext()

    def compile(self, kernels: Sequence[Kernel], target: Target) -> bytes:
        arch = arch_to_build(target.arch, lambda: _checked(self.api.nvrtcGetSupportedArchs())[0])
        source = device_source(kernels).encode(errors="replace")
        (program,) = _checked(self.api.nvrtcCreateProgram(source, b"kernels.cu", 0, [], []))
        try:
            options = [flag.encode() for flag in flags(arch)]
            (status,) = self.api.nvrtcCompileProgram(program, len(options), options)
            if status:
                log = _fetch(program, self.api.nvrtcGetProgramLogSize, self.api.nvrtcGetProgramLog)
                raise refusal(self.name, kernels, log.rstrip(b"\0").decode(errors="replace") or status.name)
            return _fetch(program, self.api.nvrtcGetCUBINSize, self.api.nvrtcGetCUBIN)
        finally:
            self.api.nvrtcDestroyProgram(program)

    @staticmethod
    def load(image: bytes, kernels: Sequence[Kernel], target: Target) -> list[Launcher]:
        return [DriverLauncher(image, kernel, target) for kernel in kernels]


def find_nvrtc() -> Nvrtc:
    try:
        from cuda.bindings import nvrtc

        major, minor = _checked(nvrtc.nvrtcVersion())
    except (ImportError, RuntimeError, OSError) as error:
        raise ToolchainError(
            f"NVRTC was not found ({error}): install a CUDA build of torch, and `pip install cuda-bindings`"
        ) from error
    return Nvrtc(nvrtc, f"{major}.{minor}")


def flags(arch: int) -> list[str]:
    return [f"--gpu-architecture=sm_{arch_name(arch)}", "--std=c++17", "--fmad=false", "-default-device", "-w"]


def _fetch(program: Any, get_size: Any, get: Any) -> bytes:
    (size,) = _checked(get_size(program))
    buffer = bytes(size)  # cuda-bindings fills it in place
    _checked(get(program, buffer))
    return buffer


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise ToolchainError(f"NVRTC failed with {result[0].name}")
    return result[1:]
