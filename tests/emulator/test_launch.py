"""Building, passing parameters, and what the host must survive."""

import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from fx_fuser import emulator
from fx_fuser.emulator import EmulatorError, Memory, compiler
from fx_fuser.errors import ToolchainError


@pytest.fixture(params=["unoptimized", "optimized"])
def optimization(request, monkeypatch):
    monkeypatch.setattr("fx_fuser.emulator.launch._launchers", {})
    if request.param == "optimized":
        monkeypatch.setattr("fx_fuser.emulator.launch.OPTIMIZE_AFTER_SECONDS", -1)


def test_parameters_have_natural_alignment(make_kernel, launch, memory, optimization):
    parameters = "bool a, double* y, i32 c, i64 d, float e, bool f, double g, const __grid_constant__ Pack<i32, 3> h"
    body = "const double all[] = {1.0 * a, 1.0 * c, 1.0 * d, e, 1.0 * f, g, 1.0 * h[2]}; store_one(y + t, all[t]);"
    y = memory.empty_strided([7], [1], torch.float64)
    launch(make_kernel(parameters, body, 7, signature="?Piqf?d3i"), 1, True, y, -2, 2**40, 0.5, False, 0.1, 7, 8, 9)
    assert y.tolist() == [1, -2, 2**40, 0.5, 0, 0.1, 9]


@pytest.mark.parametrize(("name", "dtype"), [("i32", torch.int32), ("i64", torch.int64)])
def test_bad_division_lets_the_kernel_go_on(name, dtype, make_kernel, launch, memory, optimization):
    body = """
        const auto p = load_one(x + t), q = load_one(x + 3 + t);
        store_one(y + t, p / q);
        store_one(y + 3 + t, p % q);
        store_one(y + 6 + t, u64(p) / u32(q) + u8(p) / u8(q) + p / 0);
    """
    least = torch.iinfo(dtype).min
    x = torch.tensor([5, least, 7, 0, -1, 2], dtype=dtype)
    memory.admit(x)
    y = memory.empty_strided([3, 3], [3, 1], dtype)
    launch(make_kernel(f"const {name}* x, {name}* y", body, 3), 1, x, y)
    memory.require_written(y)
    assert y[:2, 1:].tolist() == [[least, 3], [0, 1]]


def test_host_threads_have_their_own_memory(make_kernel, launch):
    kernel = make_kernel("int* y, int n", "store_one(y + b * 32 + t, shuffle_xor(t, 1) + n);", signature="Pi")

    def work(n):
        with Memory() as memory:
            y = memory.empty_strided([20, 32], [32, 1], torch.int32)
            launch(kernel, 20, y, n)
            return y

    with ThreadPoolExecutor(4) as pool:
        for n, y in enumerate(pool.map(work, range(40))):
            assert (y == (torch.arange(32) ^ 1) + n).all()


def test_largest_cluster(make_kernel, launch, memory):
    body = """
        int* s = shared_memory<int>(0);
        store_shared(s + t, b);
        sync_cluster();
        store_one(y + b * 1024 + t, load_from_peer(s + t, t % 8));
        sync_cluster();
    """
    y = memory.empty_strided([2, 8, 1024], [8192, 1024, 1], torch.int32)
    launch(make_kernel("int* y", body, 1024, 4096, 8), 16, y)
    assert (y == torch.arange(1024) % 8 + torch.tensor([0, 8]).view(2, 1, 1)).all()


def test_a_batch_is_one_build_and_each_kernel_is_cached(make_kernel, monkeypatch, tmp_path):
    kernels = [make_kernel("int* y", f"store_one(y, {n});") for n in range(3)]
    compiler.entries(kernels[:1], "-O0")
    monkeypatch.setenv("FX_FUSER_CACHE_DIR", str(tmp_path))
    commands, run = [], subprocess.run
    monkeypatch.setattr(
        subprocess, "run", lambda command, **options: commands.append(command) or run(command, **options)
    )
    assert len(compiler.entries([*kernels, kernels[0]], "-O0")) == 4
    compiler.entries(kernels[1:], "-O0")
    assert len(commands) == 1


def test_no_blocks_do_nothing(make_kernel, launch, memory):
    y = memory.empty_strided([1], [1], torch.int32)
    launch(make_kernel("int* y", "store_one(y, 0);"), 0, y)
    assert y.item() == -1


def test_only_the_innermost_memory_counts(make_kernel, launch):
    kernel, y = make_kernel("int* y", "store_one(y, 0);"), torch.ones(1, dtype=torch.int32)
    with pytest.raises(EmulatorError, match="inside `with Memory"):
        launch(kernel, 1, y)
    with Memory() as outer:
        outer.admit(y, writable=True)
        with Memory(), pytest.raises(EmulatorError, match="no tensor was admitted"):
            launch(kernel, 1, y)
        launch(kernel, 1, y)
    assert y.item() == 0


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"threads": 1025}, "threads=1025"),
        ({"shared_bytes": 1 << 20}, "shared_bytes=1048576"),
        ({"cluster": 0}, "cluster=0"),
        ({"signature": "PP"}, "takes 8 bytes of parameters"),
        ({"name": "a b"}, "must be an identifier"),
    ],
)
def test_kernel_that_no_gpu_could_launch(change, cause, make_kernel):
    with pytest.raises(EmulatorError, match=cause):
        emulator.build([replace(make_kernel("int* y", "store_one(y, 0);"), **change)])


def test_malformed_launch(make_kernel, memory):
    [launcher] = emulator.build([make_kernel("int* y", "", cluster=2)])
    with pytest.raises(EmulatorError, match="is 24 bytes, not 16"):
        launcher(struct.pack("@QQ", 2, 0))
    with pytest.raises(EmulatorError, match="3 blocks in clusters of 2"):
        launcher(struct.pack("@QQP", 3, 0, 0))


def test_compile_error_names_the_kernel_and_line(make_kernel):
    kernel = make_kernel("int* y", "no_such_function(y);")
    with pytest.raises(ToolchainError, match=rf"{kernel.name}:3.*no_such_function"):
        emulator.build([kernel])


def test_foreign_tensors(memory):
    with pytest.raises(EmulatorError, match="CPU tensors"):
        memory.admit(torch.empty(1, device="meta"))
    with pytest.raises(EmulatorError, match="neither admitted"):
        memory.require_written(torch.empty(1))
