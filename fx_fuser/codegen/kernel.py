"""A finished kernel: all that a toolchain needs to build and launch it."""

import math
import struct
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from fx_fuser.ir.tensor.build import represent

DEVICE_HEADERS = Path(__file__).with_name("device")
LAUNCH_HEAD = struct.Struct("@QQ")  # the number of blocks, and the stream
TENSOR_MAP_BYTES, TENSOR_MAP_ALIGNMENT = 128, 64  # a kernel that takes tensor maps takes them first


@dataclass(frozen=True, slots=True)
class Kernel:
    """One `extern "C" __global__` function in `namespace fxf`, on a one-dimensional grid."""

    name: str
    source: str  # includes nothing: the toolchain puts the prelude before it
    signature: str  # the parameters, as a `struct` format with native alignment
    threads: int
    shared_bytes: int = 0
    cluster: int = 1

    @property
    def takes_tensor_maps(self) -> bool:
        return self.signature.startswith(f"{TENSOR_MAP_BYTES}s")

    @property
    def launch_format(self) -> str:
        """The `struct` format of a launch: its head, and then the arguments."""
        return LAUNCH_HEAD.format + self.signature


@cache
def prelude() -> str:
    """The device library as one text, which nvcc, NVRTC and the emulator all take."""
    order = "hardware hopper types memory shared index math pairs special random reduce sort matmul tiles"
    paths = (DEVICE_HEADERS / f"{name}.cuh" for name in order.split())
    return "\n".join([*_switches(), *(path.read_text() for path in paths)])


def _switches() -> list[str]:
    """The macros that make kernels follow the installed torch, where its releases disagree."""
    overflowed = represent(1e3, torch.float8_e4m3fn)
    return ["#define FXF_E4M3_OVERFLOWS_TO_NAN"] if math.isnan(overflowed) else []
