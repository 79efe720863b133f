"""What torch's device properties do not say about a GPU: how large its clusters can be, and whether it runs CUDA."""

import logging
from ctypes import byref, c_int, c_void_p
from functools import cache

import torch

from fx_fuser.target import FIRST_WITH_CLUSTERS
from fx_fuser.toolchain import driver
from fx_fuser.toolchain.status import error_text

log = logging.getLogger(__name__)

ROCM_NOTICE = "fx_fuser generates CUDA, and this torch is built for ROCm, so everything runs on ATen"

_PORTABLE_CLUSTERS = (8, 4, 2)  # a larger one has to be asked for, kernel by kernel
_LARGEST_BLOCK = 1024
_BLOCKS = 840  # a multiple of every size up to 8

# The driver answers only about a kernel. It compiles this one itself, so the question needs none of our compilers.
EMPTY_KERNEL = b".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry empty()\n{\n  ret;\n}\n"


def largest_cluster(device: torch.device, arch: int, shared_bytes: int) -> int:
    """How many blocks a cluster can have when each takes all of an SM's `shared_bytes`.

    A cluster lies within one group of SMs, and a small GPU or a MIG slice has groups of fewer than 8.
    """
    if arch < FIRST_WITH_CLUSTERS:
        return 1
    try:
        fitting = _ask_driver(torch.cuda.current_device() if device.index is None else device.index, shared_bytes)
    except driver.DriverError as error:
        log.warning("fx_fuser uses no clusters, as asking for their size failed with %s", error_text(error.args[0]))
        return 1
    return next((size for size in _PORTABLE_CLUSTERS if size <= fitting), 1)


def _ask_driver(index: int, shared_bytes: int) -> int:
    cuda, size = driver.driver(), c_int()
    driver.check(cuda.cuCtxPushCurrent_v2(driver.primary_context(index)))
    try:
        function = driver.load_function(EMPTY_KERNEL, "empty", shared_bytes)
        config = driver.Config(_BLOCKS, (1, 1), (_LARGEST_BLOCK, 1, 1), shared_bytes)
        driver.check(cuda.cuOccupancyMaxPotentialClusterSize(byref(size), function, byref(config)))
    finally:
        cuda.cuCtxPopCurrent_v2(byref(c_void_p()))
    return size.value


def declines_rocm() -> bool:
    """Whether the tensors that torch calls CUDA's are on an AMD GPU. The first time that they are, it says so."""
    if torch.version.hip:
        _notice_rocm()
    return bool(torch.version.hip)


@cache
def _notice_rocm() -> None:
    log.warning(ROCM_NOTICE)
