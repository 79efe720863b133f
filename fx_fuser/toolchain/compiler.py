"""What the two compilers have in common."""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from fx_fuser.codegen.kernel import Kernel, prelude
from fx_fuser.errors import ToolchainError
from fx_fuser.target import HOPPER, Target

Launcher = Callable[[bytes], int]

MESSAGE_LINES = 60  # later errors mostly follow from the first


class Compiler(Protocol):
    """Turns a batch of kernels into an image, which the cache can keep, and an image into launchers."""

    @property
    def name(self) -> str: ...

    @property
    def largest_batch(self) -> int: ...

    def fingerprint(self, target: Target) -> str:
        """Everything that an image depends on, apart from its kernels and the prelude."""

    def session(self) -> AbstractContextManager[object]:
        """Inside one, any number of threads may call `compile`."""

    def compile(self, kernels: Sequence[Kernel], target: Target) -> bytes: ...

    def load(self, image: bytes, kernels: Sequence[Kernel], target: Target) -> list[Launcher]: ...


def device_source(kernels: Sequence[Kernel]) -> str:
    """The prelude and the kernels, marked so that an error gives a kernel's name and a line of its own text."""
    pieces = [("prelude", prelude()), *((kernel.name, kernel.source) for kernel in kernels)]
    return "".join(f'#line 1 "{name}.cu"\n{text}\n' for name, text in pieces)


def arch_to_build(arch: int, known: Callable[[], Collection[int]]) -> int:
    """The GPU's own architecture or, if the compiler does not know it, the first of its family.

    A binary runs on the later members of its family: CUDA 12.8 has no sm_103, and its sm_100 serves. Asking what the
    compiler knows may take a subprocess, so the first of a family does without.
    """
    base = arch - arch % 10
    return arch if arch == base or arch in known() else base


def arch_name(arch: int) -> str:
    """What a compiler calls the architecture. `wgmma` needs "90a", which runs on the same GPUs as "90"."""
    return f"{arch}a" if arch == HOPPER else str(arch)


def starts_early(target: Target) -> bool:
    """Whether to use programmatic dependent launch. Every kernel waits before it touches what another may write."""
    return target.arch >= 90


def refusal(compiler: str, kernels: Sequence[Kernel], message: str) -> ToolchainError:
    """A failed build, in the compiler's own words."""
    files = set(re.findall(r"(\w+)\.cu\b", message))
    blamed = [kernel for kernel in kernels if kernel.name in files] or kernels
    lines = message.strip().splitlines()
    if len(lines) > MESSAGE_LINES:
        lines[MESSAGE_LINES:] = [f"... and {len(lines) - MESSAGE_LINES} more lines"]
    names = ", ".join(kernel.name for kernel in blamed)
    return ToolchainError("\n".join([f"{compiler} could not build {names}:", *lines]))
