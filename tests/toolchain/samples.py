"""Small kernels, and a stand-in for nvcc."""

import shlex

import pytest

from fx_fuser.codegen.kernel import Kernel
from fx_fuser.errors import ToolchainError
from fx_fuser.toolchain import builder, nvrtc, toolkit


def kernel(
    name, parameters="int* out, int value", signature="Pi", body="out[threadIdx.x] = value;", before="", **shape
):
    function = f'extern "C" __global__ void {name}({parameters}) {{\n  await_predecessor();\n  {body}\n}}'
    return Kernel(name, f"namespace fxf {{ {before}\n{function}\n}}\n", signature, **{"threads": 32, **shape})


def forget():
    """Leave this process knowing no more than a new one."""
    builder._loaded.clear()
    builder._beyond_nvcc.clear()


def require(compiler):
    try:
        return toolkit.find_toolkit() if compiler == "nvcc" else nvrtc.find_nvrtc()
    except ToolchainError as error:
        pytest.skip(str(error))


class Wrapper:
    """A wrapper script for nvcc that counts its runs, and can be told to do something else than compile."""

    def __init__(self, home, real):
        self.path = home / "bin" / "nvcc"
        self.log = home / "runs"
        self.orders = home / "orders"
        self.path.parent.mkdir(parents=True)
        self.log.touch()
        self.orders.touch()
        log, orders, real = (shlex.quote(str(path)) for path in (self.log, self.orders, real))
        self.path.write_text(f'#!/bin/sh\necho "$1" >> {log}\n[ "$1" = --dryrun ] || . {orders}\nexec {real} "$@"\n')
        self.path.chmod(0o755)

    def runs(self):
        return len(self.log.read_text().splitlines())

    def instead(self, commands):
        self.orders.write_text(commands)
