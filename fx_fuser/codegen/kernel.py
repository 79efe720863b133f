"""A finished kernel: all that a toolchain needs to build and launch it."""

import math
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from fx_fuser.ir.tensor.build import represent

DEVICE_HEADERS = Path(__file__).with_name("device")


@dataclass(frozen=True, slots=True)
class Kernel:
    """One `extern "C" __global__` function in `namespace fxf`, on a one-dimensional grid.

    A launch is one bytes object, `struct.pack("@QQ" + signature, blocks, stream, *arguments)`.
    """

    name: str
    source: str  # includes nothing: the toolchain puts the prelude before it
    signature: str  # the parameters, as a `struct` format with native alignment
    threads: int
    shared_bytes: int = 0
    cluster: int = 1


@cache
def prelude() -> str:
    """The device library as one text, which nvcc, NVRTC and the emulator all take."""
    order = ("hardware", "types", "memory", "index", "math", "random", "reduce")
    paths = (DEVICE_HEADERS / f"{name}.cuh" for name in order)
    return "\n".join([*_switches(), *(path.read_text() for path in paths)])


def _switches() -> list[str]:
    """Where releases of torch disagree, kernels follow the one that is installed."""
    overflowed = represent(1e3, torch.float8_e4m3fn)
    return ["#define FXF_E4M3_OVERFLOWS_TO_NAN"] if math.isnan(overflowed) else []
