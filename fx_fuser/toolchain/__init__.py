"""From kernels to functions that launch them."""

from fx_fuser.toolchain.builder import CompilerName, build
from fx_fuser.toolchain.compiler import Launcher
from fx_fuser.toolchain.gpus import declines_rocm, largest_cluster
from fx_fuser.toolchain.nvcc import compile_only
from fx_fuser.toolchain.status import error_text
from fx_fuser.toolchain.tensor_maps import tensor_map

__all__ = [
    "CompilerName",
    "Launcher",
    "build",
    "compile_only",
    "declines_rocm",
    "error_text",
    "largest_cluster",
    "tensor_map",
]
