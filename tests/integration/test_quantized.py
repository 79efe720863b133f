"""Weight-only quantization as libraries write it. Of few rows, a layer writes only its result."""

import pytest
import torch
from torch import nn

from tests.support import matmuls
from tests.support.watching import assert_close, needs_gpu

WIDTH, DEPTH = 48, 256

# torchao's configurations, each given the module `torchao.quantization`.
DECODED = {
    "int8": lambda ao: ao.Int8WeightOnlyConfig(),
    "int8 in groups": lambda ao: ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32)),
    "int4 in groups": lambda ao: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC),
    "fp8": lambda ao: ao.Float8WeightOnlyConfig(),
}


def quantized(configure, device):
    ao = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(nn.Linear(DEPTH, WIDTH), nn.ReLU()).to(device, torch.bfloat16)
    ao.quantize_(model, configure(ao))
    return model


def assert_writes_only_the_result(watch, rows):
    (launch,) = watch.launches
    assert [buffer.span for part in launch.parts for buffer in part.writes] == [rows * WIDTH]
    assert not watch.unfused and not watch.library_calls


@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize("name", DECODED)
@torch.no_grad()
def test_torchao_weights_are_decoded_inside_the_matmul(name, rows, device, watch):
    model, x = quantized(DECODED[name], device), torch.randn(rows, 1, DEPTH, device=device).bfloat16()
    assert_close(watch.compile(model, fullgraph=True)(x), model(x))
    assert_writes_only_the_result(watch, rows)


@needs_gpu
@torch.no_grad()
def test_torchao_int4_in_tiles_keeps_the_kernel_that_knows_their_layout(watch):
    model = quantized(lambda ao: ao.Int4WeightOnlyConfig(32, int4_packing_format="tile_packed_to_4d"), "cuda")
    x = torch.randn(2, DEPTH, device="cuda").bfloat16()
    assert_close(watch.compile(model, fullgraph=True)(x), model(x))
    assert watch.unfused == [torch.ops.aten._weight_int4pack_mm.default]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_atens_int8_matmul_is_generated_and_scales_before_it_rounds(dtype, device, watch):
    x = torch.randint(1, 9, (3, DEPTH), device=device).to(dtype)
    codes = torch.randint(-8, 128, (WIDTH, DEPTH), device=device, dtype=torch.int8)
    scales = torch.rand(WIDTH, device=device).to(dtype) / 128
    sums = x.float() @ codes.float().T
    assert sums.max() > torch.finfo(torch.float16).max
    got = watch.compile(lambda *xs: torch._weight_int8pack_mm(*xs))(x, codes, scales)
    assert torch.equal(got, (sums * scales).to(dtype))
    assert_close(got, torch._weight_int8pack_mm(x, codes, scales))
    assert_writes_only_the_result(watch, 3)


def test_groups_so_small_that_their_scales_weigh_as_much_as_their_codes(device, watch):
    x, scale, zero = (torch.randint(-2, 3, s, device=device).bfloat16() for s in [(2, DEPTH), *[(WIDTH, 32, 1)] * 2])
    packed = torch.randint(256, (WIDTH, DEPTH // 2), device=device, dtype=torch.uint8)
    arguments = x, packed, scale, zero
    assert torch.equal(watch.compile(matmuls.int4_linear)(*arguments), matmuls.int4_linear(*arguments))
    assert_writes_only_the_result(watch, 2)
