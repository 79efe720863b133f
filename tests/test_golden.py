"""The IR, the plan and the CUDA of a program for each scheduler. `EXPECTTEST_ACCEPT=1` rewrites tests/golden."""

import re
from pathlib import Path

import expecttest
import pytest
import torch

from fx_fuser import toolchain
from fx_fuser.ir.tensor.printer import format_fusion
from fx_fuser.runtime.printer import format_executable
from fx_fuser.target import Target
from tests.support import epilogues, matmuls, programs
from tests.support.compiling import bodies_of, executable_of, program_of, tensor

GOLDEN = Path(__file__).with_name("golden")
IDS, WIDE = {"dtype": torch.int64}, {"dtype": torch.float32}

CASES = {
    "pointwise": (programs.bias_gelu, tensor(8192, 4096), tensor(4096)),
    "pointwise_peeled": (programs.affine, tensor(8191, 1001), tensor(1001), tensor(8191, 1)),
    "pointwise_halves": (programs.rope, tensor(32, 2048, 128), tensor(2048, 128), tensor(2048, 128)),
    "pointwise_parts": (programs.cat_and_pad, tensor(8192, 1024), tensor(8192, 496)),
    "pointwise_gather": (programs.embedding_sum, tensor(8192, **IDS), tensor(32000, 1024), tensor(8192, 1024)),
    "pointwise_scatter": (
        programs.accumulate,
        tensor(512, 256, **WIDE),
        tensor(8192, **IDS),
        tensor(8192, 256, **WIDE),
    ),
    "transpose": (programs.add_transposed, tensor(4096, 2048), tensor(2048, 4096)),
    "reduction_all": (programs.squared_error, tensor(8192, 4096), tensor(8192, 4096)),
    "reduction_columns": (programs.column_sums, tensor(65536, 1024)),
    "reduction_rows": (programs.best, tensor(4096, 32000)),
    "normalization": (programs.rms_norm, tensor(8192, 4096), tensor(4096)),
    "normalization_warp": (programs.layer_norm, tensor(65536, 768), tensor(768), tensor(768)),
    "normalization_cluster": (programs.softmax, tensor(1024, 131072)),
    "normalization_columns": (programs.column_softmax, tensor(128, 65536)),
    "inner_outer": (programs.norm_backward, tensor(8192, 4096), tensor(8192, 4096), tensor(8192, 1, **WIDE)),
    "scan": (programs.running_total, tensor(4096, 4096, **WIDE)),
    "search_patch": (programs.turned_softmax, tensor(4096, 49, 197)),
    "search_stash": (programs.crossed_norm, tensor(60, 577, 1152), tensor(60, 1152, 577)),
    "sort_router": (programs.router, tensor(16384, 128, **WIDE)),
    "sort_chunks": (programs.likeliest, tensor(1, 32000, **WIDE)),
    "reduction_before_sorts": (programs.likeliest, tensor(64, 150000)),
    "sort_integers": (programs.in_order, tensor(512, 4096, **IDS)),
    "few_rows_gate": (matmuls.normed_gate, tensor(8, 4096), tensor(4096), tensor(14336, 4096), tensor(14336, 4096)),
    "few_rows_int4": (
        matmuls.int4_linear,
        tensor(1, 4096),
        tensor(4096, 2048, dtype=torch.uint8),
        tensor(4096, 32, 1),
        tensor(4096, 32, 1),
    ),
    "tiles_gelu": (epilogues.linear_gelu, tensor(16384, 768), tensor(3072, 768), tensor(3072)),
    "tiles_gate": (epilogues.gate, tensor(4000, 2048), tensor(5632, 2048), tensor(5632, 2048)),
    "tiles_gradient": (epilogues.gelu_gradient, tensor(8192, 1024), tensor(1024, 4096), tensor(8192, 4096)),
    "tiles_windows": (epilogues.window_odds, tensor(4096, 3, 49, 32), tensor(4096, 3, 49, 32), tensor(3, 49, 49)),
    "few_rows_float32": (torch.addmm, tensor(3072, **WIDE), tensor(2, 768, **WIDE), tensor(768, 3072, **WIDE)),
}


def check_golden(actual, name):
    if expecttest.ACCEPT:
        (GOLDEN / name).write_text(actual)
    assert actual == (GOLDEN / name).read_text()


@pytest.mark.parametrize("name", CASES)
def test_the_ir_the_plan_and_the_cuda_are_the_golden_ones(name):
    program = program_of(*CASES[name])
    assert name.startswith(bodies_of(program)[0].schedule.scheduler)
    check_golden(format_fusion(program.fusion) + "\n", f"{name}.ir")
    check_golden(f"{program.plan}\n", f"{name}.plan")
    check_golden("\n".join(launch.kernel.source for launch in program.launches), f"{name}.cu")


def test_the_executable_of_two_launches_is_the_golden_one():
    executable = executable_of(program_of(*CASES["reduction_columns"]))
    check_golden(format_executable(executable) + "\n", "reduction_columns.executable")


@pytest.mark.parametrize("arch", [80, 90])
def test_nvcc_compiles_them_in_one_file_and_keeps_every_array_in_registers(arch, pytestconfig):
    if pytestconfig.getoption("--hide-nvcc"):
        pytest.skip("it reads nvcc's report")
    target = Target(arch=arch)
    kernels = [launch.kernel for case in CASES.values() for launch in program_of(*case, target=target).launches]
    report = toolchain.compile_only(list({kernel.name: kernel for kernel in kernels}.values()), target)
    frames = dict(re.findall(r"Function properties for (fused\w+)\s+(\d+) bytes stack frame", report))
    assert "Performance Loss" not in report  # as when ptxas serializes wgmma
    assert frames == {kernel.name: "0" for kernel in kernels}
