"""What `fx-fuser doctor` and `fx-fuser cache` have to say: each function returns its text and an exit status."""

import struct
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch

from fx_fuser.codegen.kernel import Kernel
from fx_fuser.errors import FuserError
from fx_fuser.runtime.devices import device_of
from fx_fuser.target import Target
from fx_fuser.toolchain import cache, error_text, toolkit, workspace
from fx_fuser.toolchain.builder import OLDEST_ARCH, choose
from fx_fuser.toolchain.gpus import ROCM_NOTICE
from fx_fuser.toolchain.nvrtc import find_nvrtc

OLDEST_TORCH = "2.11"

PROBE = Kernel(
    name="count_threads",
    source="""namespace fxf {
extern "C" __global__ void count_threads(int* out) {
  await_predecessor();
  out[thread_index()] = thread_index();
}
}""",
    signature="P",
    threads=32,
)


@dataclass(frozen=True, slots=True)
class Finding:
    """The outcome of one of the doctor's checks."""

    status: Literal["ok", "warning", "FAILED"]
    text: str


def doctor() -> tuple[str, int]:
    """Check everything that a build needs. One missing tool is only a warning while the other compiler works."""
    findings = {
        "torch": _torch(),
        "GPU": _gpu(),
        "nvcc": _attempt(_nvcc, "warning"),
        "host compiler": _attempt(lambda: str(toolkit.find_host_compiler()), "warning"),
        "ninja": _attempt(lambda: str(toolkit.find_ninja()), "warning"),
        "NVRTC": _attempt(lambda: f"version {find_nvrtc().version}", "warning"),
        "cache": _attempt(_cache, "FAILED"),
        "test kernel": _attempt(_probe, "FAILED"),
    }
    lines = []
    for subject, finding in findings.items():
        label = f"{finding.status:<9}{subject:<15}"
        lines.append(label + finding.text.replace("\n", "\n" + " " * len(label)))
    return "\n".join(lines), int(any(finding.status == "FAILED" for finding in findings.values()))


def show_cache() -> tuple[str, int]:
    try:
        return _cache_summary(), 0
    except (FuserError, OSError) as error:
        return f"cannot read the cache: {error}", 1


def clear_cache() -> tuple[str, int]:
    """Remove what fx_fuser wrote, and nothing else that shares its folder."""
    try:
        usage = cache.usage()
        cache.clear()
        workspace.remove_abandoned()
    except OSError as error:
        return f"cannot clear the cache: {error}", 1
    return f"removed {usage.keys} entries ({usage.bytes / 2**20:.1f} MB) from {cache.directory()}", 0


def _attempt(check: Callable[[], str], otherwise: Literal["warning", "FAILED"]) -> Finding:
    try:
        return Finding("ok", check())
    except RuntimeError as error:  # ours, or torch's about the GPU
        return Finding(otherwise, str(error))


def _torch() -> Finding:
    if torch.__version__ < OLDEST_TORCH:  # a TorchVersion, which compares as a version
        return Finding("FAILED", f"{torch.__version__} is too old: run `pip install 'torch>={OLDEST_TORCH}'`")
    if torch.version.hip:
        return Finding("FAILED", f"{torch.__version__}: {ROCM_NOTICE}")
    return Finding(
        "ok", f"{torch.__version__}, " + (f"CUDA {torch.version.cuda}" if torch.version.cuda else "CPU only")
    )


def _gpu() -> Finding:
    if not torch.cuda.is_available():
        remedy = "check the driver with `nvidia-smi`" if torch.version.cuda else "install a CUDA build of torch"
        return Finding("warning", f"none found: {remedy}, or set FX_FUSER_EMULATE=1 to run kernels on the CPU")
    if torch.version.hip:
        return Finding("warning", f"{torch.cuda.get_device_name()}, which does not run CUDA")
    target = _target()
    text = f"{torch.cuda.get_device_name()}, sm_{target.arch}"
    if target.arch < OLDEST_ARCH:
        return Finding("FAILED", f"{text}: fx_fuser needs sm_{OLDEST_ARCH} or later")
    return Finding("ok", f"{text}, clusters of up to {target.max_cluster} blocks" if target.max_cluster > 1 else text)


def _nvcc() -> str:
    found = toolkit.find_toolkit()
    return f"{found.nvcc}, CUDA {found.major} in {found.home}"


def _cache() -> str:
    try:
        tempfile.TemporaryFile(dir=cache.prepare()).close()
        return _cache_summary()
    except OSError as error:
        raise FuserError(f"{error}: set FX_FUSER_CACHE_DIR to a folder that you alone can write to") from error


def _cache_summary() -> str:
    usage = cache.usage()
    return f"{cache.directory()}: {usage.keys} entries, {usage.bytes / 2**20:.1f} of {cache.limit_bytes() >> 20} MB"


def _probe() -> str:
    """Goes around the cache, which would hide a compiler that has stopped working."""
    compiler, target, start = choose("auto"), _target(), time.monotonic()
    with compiler.session():
        image = compiler.compile([PROBE], target)
    (launch,) = compiler.load(image, [PROBE], target)
    built = f"built for sm_{target.arch} with {compiler.name} in {time.monotonic() - start:.1f} s"
    if not _has_cuda():
        return f"{built}; not run, as there is no NVIDIA GPU"
    out = torch.zeros(PROBE.threads, dtype=torch.int32, device="cuda")
    if code := launch(struct.pack("@QQP", 1, torch.cuda.current_stream().cuda_stream, out.data_ptr())):
        raise FuserError(f"{built}, but its launch failed with {error_text(code)}")
    if out.tolist() != list(range(PROBE.threads)):
        raise FuserError(f"{built}, but it wrote {out.tolist()}")
    return f"{built}, and ran correctly"


def _has_cuda() -> bool:
    return torch.cuda.is_available() and not torch.version.hip


def _target() -> Target:
    return device_of(torch.device("cuda", torch.cuda.current_device())).target if _has_cuda() else Target()
