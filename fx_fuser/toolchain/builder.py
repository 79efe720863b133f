"""Finds each kernel in memory, on disk or nowhere, and compiles those of the last kind."""

import functools
import logging
import os
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal, get_args

import torch

from fx_fuser.codegen.kernel import Kernel, prelude
from fx_fuser.errors import MissingCompilerError, ToolchainError
from fx_fuser.target import Target
from fx_fuser.toolchain import cache, carried, jobs, nvcc, nvrtc, toolkit, workspace
from fx_fuser.toolchain.compiler import Compiler, Launcher
from fx_fuser.toolchain.nvcc import Nvcc
from fx_fuser.toolchain.nvrtc import Nvrtc, find_nvrtc

log = logging.getLogger(__name__)

CompilerName = Literal["auto", "nvcc", "nvrtc"]

OLDEST_ARCH = 80

_loaded: dict[tuple[int, CompilerName], dict[Kernel, Launcher]] = defaultdict(dict)
_beyond_nvcc: set[int] = set()  # architectures
_lock = threading.Lock()  # one build at a time: it takes every core, and sets process-wide variables


def build(kernels: Sequence[Kernel], target: Target, compiler: CompilerName = "auto") -> list[Launcher]:
    """A launcher for each kernel.

    A launcher takes `struct.pack(kernel.launch_format, blocks, stream, *arguments)`, launches on the current
    device, and returns 0 or a code for `error_text`.
    """
    _validate(kernels, target, compiler)
    loaded = _loaded[target.arch, compiler]
    if not all(kernel in loaded for kernel in kernels):
        with _lock:
            if missing := [kernel for kernel in dict.fromkeys(kernels) if kernel not in loaded]:
                loaded.update(_load_carried(compiler, missing, target))
            if missing := [kernel for kernel in missing if kernel not in loaded]:
                loaded.update(_load_with(compiler, missing, target))
    return [loaded[kernel] for kernel in kernels]


def choose(name: CompilerName) -> Compiler:
    """For "auto": nvcc, unless a tool is missing or its CUDA is not torch's, which the driver is known to run."""
    if name == "nvrtc":
        return find_nvrtc()
    if name == "nvcc":
        return Nvcc(toolkit.find_toolkit())
    try:
        found = toolkit.find_toolkit()
        toolkit.find_host_compiler()
        toolkit.find_ninja()
    except ToolchainError as missing:
        log.info("using NVRTC, because %s", missing)
        try:
            return find_nvrtc()
        except ToolchainError as error:
            raise MissingCompilerError(
                f"there is no CUDA compiler. Mend either of these:\n- {missing}\n- {error}"
            ) from None
    if torch.version.cuda and not torch.version.cuda.startswith(f"{found.major}."):
        log.info("nvcc is of CUDA %d and torch of CUDA %s", found.major, torch.version.cuda)
        with suppress(ToolchainError):
            return find_nvrtc()
    return Nvcc(found)


def _load_carried(name: CompilerName, kernels: list[Kernel], target: Target) -> dict[Kernel, Launcher]:
    """Those whose images came from another process. This needs no compiler."""
    launchers: dict[Kernel, Launcher] = {}
    for kind in (kind for kind in (Nvcc, Nvrtc) if name in ("auto", kind.name.lower())):
        images: dict[bytes | None, list[Kernel]] = defaultdict(list)
        for kernel in (kernel for kernel in kernels if kernel not in launchers):
            images[carried.find(_image_key(kind.name, kernel, target))].append(kernel)
        for image, members in images.items():
            try:
                launchers |= _launchers(kind, image, members, target) if image else {}
            except ToolchainError as error:
                log.info("%d kernels that were carried here are built again, because %s", len(members), error)
    return launchers


def _launchers(compiler: Any, image: bytes, kernels: list[Kernel], target: Target) -> dict[Kernel, Launcher]:
    launchers = dict(zip(kernels, compiler.load(image, kernels, target), strict=True))
    for kernel in kernels:
        carried.note_image(kernel, _image_key(compiler.name, kernel, target), image)
    return launchers


def _image_key(compiler: str, kernel: Kernel, target: Target) -> str:
    return carried.image_key(compiler, _image_context(target.arch), repr(kernel))


@functools.cache
def _image_context(arch: int) -> str:
    """The driver is known to run what torch's own CUDA builds, so that version counts."""
    return cache.key(
        repr((torch.version.cuda, nvcc.flags(arch), nvrtc.flags(arch))), prelude(), nvcc.LAUNCH_HEADER.read_text()
    )


def _load_with(name: CompilerName, kernels: list[Kernel], target: Target) -> dict[Kernel, Launcher]:
    """For "auto", NVRTC takes over from an nvcc that cannot build: one older than the GPU, or than the host's gcc."""
    compiler = choose("nvrtc" if name == "auto" and target.arch in _beyond_nvcc else name)
    try:
        return _load(kernels, target, compiler)
    except ToolchainError as failure:
        if name == "auto" and isinstance(compiler, Nvcc):
            with suppress(ToolchainError):
                launchers = _load(kernels, target, find_nvrtc())
                log.warning("fx_fuser builds with NVRTC from now on, because %s", failure)
                _beyond_nvcc.add(target.arch)
                return launchers
        raise


def _load(kernels: list[Kernel], target: Target, compiler: Compiler) -> dict[Kernel, Launcher]:
    # A key does not depend on the batch, so a kernel is found in whichever library it was first built into.
    common = cache.key(compiler.name, compiler.fingerprint(target), prelude())
    keys = {kernel: cache.key(common, repr(kernel)) for kernel in kernels}
    images: dict[bytes, list[Kernel]] = defaultdict(list)
    missing = []
    for kernel, key in keys.items():
        if image := cache.load(key):
            images[image].append(kernel)
        else:
            missing.append(kernel)
    log.debug("found %d of %d kernels in the cache", len(kernels) - len(missing), len(kernels))

    def compile_batch(batch: list[Kernel]) -> None:
        image = compiler.compile(batch, target)
        cache.store([keys[kernel] for kernel in batch], image)
        images[image].extend(batch)

    if missing:
        start, workers = time.monotonic(), jobs.cores()
        with compiler.session():
            workspace.remove_abandoned()
            jobs.run(compile_batch, jobs.split(missing, workers, compiler.largest_batch), workers)
        seconds = time.monotonic() - start
        log.info("built %d kernels for sm_%d with %s in %.1f s", len(missing), target.arch, compiler.name, seconds)

    launchers: dict[Kernel, Launcher] = {}
    for image, members in images.items():
        launchers |= _launchers(compiler, image, members, target)
    return launchers


def _validate(kernels: Sequence[Kernel], target: Target, compiler: str) -> None:
    if compiler not in get_args(CompilerName):
        raise ToolchainError(f"unknown compiler {compiler!r}: choose from {', '.join(get_args(CompilerName))}")
    if target.arch < OLDEST_ARCH:
        raise ToolchainError(f"fx_fuser needs a GPU of sm_{OLDEST_ARCH} or later, and this one is sm_{target.arch}")
    named: dict[str, Kernel] = {}
    for kernel in kernels:
        if not (kernel.name.isascii() and kernel.name.isidentifier()):
            raise ToolchainError(f"a kernel's name must be a C identifier, not {kernel.name!r}")
        if named.setdefault(kernel.name, kernel) != kernel:
            raise ToolchainError(f"two different kernels are both named {kernel.name}")


def _renew_lock() -> None:
    """The thread that holds the lock at a fork does not exist in the child."""
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)
