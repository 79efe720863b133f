"""What the launchers of both compilers ask of CUDA, seen by a library that stands in for it."""

import ctypes
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from fx_fuser.target import Target
from fx_fuser.toolchain import build, driver, largest_cluster, toolkit
from tests.toolchain.samples import kernel, require

STREAM = 0x7F00_0000_1234


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    real = require("nvcc")
    path = tmp_path_factory.mktemp("fake") / f"libfake_cuda.so.{real.major}"
    source = Path(__file__).with_name("fake_cuda.cpp")
    subprocess.run([real.nvcc, "-std=c++17", "-Xcompiler=-fPIC", "-c", source, "-o", f"{path}.o"], check=True)
    # Symbols with a version of their own are not confused with those of a CUDA that torch has loaded.
    link = [f"-Wl,-soname,{path.name},--default-symver,--no-as-needed,-rpath,{real.runtime.parent}", real.runtime]
    subprocess.run([toolkit.find_host_compiler(), "-shared", f"{path}.o", *link, "-o", path], check=True)
    return replace(real, runtime=path)


@pytest.fixture
def cuda(library, monkeypatch):
    fake = ctypes.CDLL(str(library.runtime))
    fake.recorded_calls.restype = ctypes.c_char_p
    fake.reset()
    fake.use_device(0)
    monkeypatch.setattr(toolkit, "find_toolkit", lambda: library)
    monkeypatch.setattr(driver, "driver", lambda: fake)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    return fake


class OldDriver:
    """The driver as it was before CUDA 12.4."""

    def __init__(self, driver):
        self.driver = driver

    def __getattr__(self, name):
        return getattr(self.driver, "absent" if name == "cuFuncGetParamInfo" else name)


@pytest.mark.parametrize(("compiler", "is_old"), [("nvcc", False), ("nvrtc", False), ("nvrtc", True)])
def test_arguments_arrive_at_their_natural_alignment(cuda, compiler, is_old, monkeypatch):
    require(compiler)
    if is_old:
        monkeypatch.setattr(driver, "driver", lambda: OldDriver(cuda))
    mixed = kernel(
        "mixed",
        before="struct Table { float* rows[480]; int count; };",
        parameters="bool a, double b, short c, float* __restrict__ d, char e, const __grid_constant__ Table f, int g",
        signature="?dhPb480Pi0Pi",
        body="*d = *f.rows[g];",
    )
    for offset, size in [(0, 1), (8, 8), (16, 2), (24, 8), (32, 1), (40, 3848), (3888, 4)]:
        cuda.expect_parameter(offset, size)
    values = (True, 2.5, -3, 1 << 40, 5, *range(1000, 1480), 6, 7)
    (launch,) = build([mixed], Target(arch=80), compiler)

    assert launch(struct.pack("@QQ" + mixed.signature, 2**31 - 1, STREAM, *values)) == 0
    assert cuda.recorded_calls().decode() == f"launch mixed grid=2147483647x1x1 block=32x1x1 shared=0 stream={STREAM}\n"
    unpadded = struct.Struct("=?dhQb480Qi4xi")
    received = ctypes.create_string_buffer(unpadded.size)
    cuda.copy_arguments(received)
    assert unpadded.unpack(received.raw) == values


def test_attributes_devices_threads_and_errors(cuda, compiler):
    wide = kernel("wide", parameters="", signature="", body="", threads=512, shared_bytes=100_000, cluster=4)
    (launch,) = build([wide], Target(), compiler)
    eight_blocks = struct.pack("@QQ", 8, 0)

    assert launch(struct.pack("@QQ", 0, 0)) == 0
    assert launch(struct.pack("@QQ", 2**32 + 8, 0)) == 9
    assert cuda.recorded_calls() == b""

    with ThreadPoolExecutor(1) as new_thread:
        assert new_thread.submit(launch, eight_blocks).result() == 0
    for device in (0, 1, 1):
        cuda.use_device(device)
        assert launch(eight_blocks) == 0
    line = "launch wide grid=8x1x1 block=512x1x1 shared=100000 stream=0 cluster=4x1x1 early=1"
    expected = ["allow 100000 on 0", line, line, "allow 100000 on 1", line, line]
    assert cuda.recorded_calls().decode().splitlines() == expected

    cuda.fail_with(701)
    assert launch(eight_blocks) == 701


@pytest.mark.parametrize(("fitting", "used"), [(16, 8), (8, 8), (7, 4), (2, 2), (0, 1)])
def test_the_driver_says_how_large_a_cluster_can_be(cuda, fitting, used):
    cuda.fit_clusters_of(fitting)
    assert largest_cluster(torch.device("cuda", 1), 120, 99 << 10) == used
    assert f"fit {99 << 10} on 1" in cuda.recorded_calls().decode()
    assert driver.current_context() & 0xFF == 0  # the caller's device is current again


def test_no_clusters_before_sm_90_or_where_the_driver_cannot_say(cuda, caplog):
    cuda.fit_clusters_of(8)
    assert largest_cluster(torch.device("cuda", 0), 89, 99 << 10) == 1
    assert cuda.recorded_calls() == b""
    cuda.fail_with(801)
    assert largest_cluster(torch.device("cuda", 0), 90, 227 << 10) == 1
    assert "uses no clusters" in caplog.text and "CUDA error 801" in caplog.text
