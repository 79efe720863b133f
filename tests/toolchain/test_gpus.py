"""GPUs other than the one that the schedulers were tuned on. Nothing here needs one."""

import subprocess
from dataclasses import replace

import pytest
import torch

import fx_fuser
from fx_fuser import toolchain
from fx_fuser.compile import segment
from fx_fuser.target import Target
from fx_fuser.toolchain import gpus
from fx_fuser.toolchain.compiler import arch_name
from tests.support.compiling import program_of
from tests.support.defining import run
from tests.test_golden import CASES
from tests.toolchain.samples import require

GPUS = {
    "A100": Target(80, sm_count=108, shared_bytes=163 << 10, l2_bytes=40 << 20),
    "RTX 4090": Target(89, sm_count=128, threads_per_sm=1536, shared_bytes=99 << 10, l2_bytes=72 << 20),
    "H100, a seventh": Target(90, sm_count=16, l2_bytes=5 << 20, max_cluster=4),
    "B200": Target(100, sm_count=148, l2_bytes=126 << 20),
    "RTX 5090": Target(120, sm_count=170, threads_per_sm=1536, shared_bytes=99 << 10, l2_bytes=96 << 20),
}


@pytest.mark.parametrize("gpu", GPUS)
def test_a_kernel_of_every_kind_fits_the_gpu_and_compiles_for_it(gpu):
    target = GPUS[gpu]
    if target.arch not in require("nvcc").architectures():
        pytest.skip(f"nvcc is older than sm_{target.arch}")
    kernels = {launch.kernel for case in CASES.values() for launch in program_of(*case, target=target).launches}
    assert max(kernel.shared_bytes for kernel in kernels) <= target.shared_bytes
    assert max(kernel.cluster for kernel in kernels) <= target.max_cluster
    report = toolchain.compile_only(list(kernels), target)
    assert all(f"'{kernel.name}' for 'sm_{arch_name(target.arch)}'" in report for kernel in kernels)


def test_there_are_no_clusters_before_sm_90():
    assert Target(arch=80).max_cluster == replace(Target(), arch=89).max_cluster == 1


def test_the_kernel_that_the_driver_is_asked_about_assembles(tmp_path):
    (tmp_path / "empty.ptx").write_bytes(gpus.EMPTY_KERNEL)
    subprocess.run([require("nvcc").nvcc, "-cubin", "-arch=sm_90", "empty.ptx"], cwd=tmp_path, check=True)
    assert b".text.empty" in (tmp_path / "empty.cubin").read_bytes()


def test_rocm_gets_one_notice_and_aten(device, monkeypatch, caplog):
    monkeypatch.setenv("FX_FUSER_EMULATE", "0")
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(segment, "_build", lambda *arguments: pytest.fail("a kernel was built"))
    gpus._notice_rocm.cache_clear()
    x = torch.randn(4, 8, device=device)

    def fn(x):
        return x.sin() + x

    results = [torch.compile(fn, backend="fx_fuser")(x), fx_fuser.fuse(torch.fx.symbolic_trace(fn), [x])(x)]
    results += run(lambda fd, x: [fd.ops.sin(x) + x], x)
    torch.testing.assert_close(results, [fn(x)] * 3)
    assert [record.message for record in caplog.records if record.name.startswith("fx_fuser")] == [gpus.ROCM_NOTICE]
