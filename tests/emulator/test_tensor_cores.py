"""`mma.sync` and matmul.cuh against torch: the PTX on a GPU, and its twins elsewhere."""

import pytest
import torch

from fx_fuser.schedule import fragments
from tests.emulator.test_device_library import assert_same, every_value

HALVES = {"bf16": torch.bfloat16, "f16": torch.float16}

# The holder of the codes, and each field's shift, width, signedness and bias.
FIELDS = {
    "i8": (torch.int8, [(0, 8, True, 0), (4, 4, True, 0), (0, 4, False, -8), (1, 7, True, 0)]),
    "u8": (torch.uint8, [(0, 8, False, 0), (0, 4, False, 0), (4, 4, False, 0), (4, 4, False, -8), (1, 7, False, -128)]),
    "i32": (torch.int32, [(12, 4, False, -8), (28, 4, True, 0), (6, 3, False, 0), (13, 8, False, 0), (24, 8, True, 0)]),
}


def whole(dtype, *shape):
    return torch.randint(-16, 17, shape).to(dtype)


@pytest.mark.parametrize("name", HALVES)
def test_the_fragments_of_one_instruction(name, make_kernel, run):
    """The words of `a` and `b` hold two neighbours along k, and `b` is stored by columns."""
    body = f"""
        const int g = t / 4, q = t % 4;
        u32 left[4], right[2];
        float sums[4];
        for (int i = 0; i < 4; ++i) left[i] = load<1>(a + (g + i % 2 * 8) * 8 + q + i / 2 * 4)[0];
        for (int i = 0; i < 2; ++i) right[i] = load<1>(columns + g * 8 + q + i * 4)[0];
        for (int i = 0; i < 4; ++i) sums[i] = load<1>(d + (g + i / 2 * 8) * 8 + 2 * q + i % 2)[0];
        hardware::mma_m16n8k16<{int(name == "bf16")}>(sums, left, right);
        for (int i = 0; i < 4; ++i) store_one(d + (g + i / 2 * 8) * 8 + 2 * q + i % 2, sums[i]);
    """
    a, columns, c = whole(HALVES[name], 16, 16), whole(HALVES[name], 8, 16), whole(torch.float32, 16, 8)
    *_, d = run(make_kernel("const i32* a, const i32* columns, float* d", body), 1, a, columns, c)
    assert torch.equal(d, c + a.float() @ columns.float().T)


@pytest.mark.parametrize("name", HALVES)
def test_lanes_supply_and_receive_the_rows_that_the_schedule_says(name, make_kernel, run):
    """Each lane has 3 of 24 weights and 6 of 24 points along k, so both are padded to whole instructions."""
    body = f"""
        const int g = t / 4, q = t % 4, row = load<1>(supplier + g)[0];
        float weights[3][6], rows[2][6];
        for (int k = 0; k < 6; ++k) {{
            for (int n = 0; n < 3; ++n) weights[n][k] = load<1>(w + (8 * n + g) * 24 + 6 * q + k)[0];
            for (int m = 0; m < 2; ++m) rows[m][k] = load<1>(x + (8 * m + row) * 24 + 6 * q + k)[0];
        }}
        Dot<float> sums[12];
        multiply(sums, pairs<{name}>(weights), pairs<{name}>(rows));
        for (int i = 0; i < 12; ++i) store_one(y + (i % 4 * 4 + q) * 24 + i / 4 * 8 + g, sums[i].value);
    """
    supplier = torch.tensor([fragments.supplier(g) for g in range(fragments.LANES_ALONG_N)], dtype=torch.int32)
    x, w = whole(torch.float32, 16, 24), whole(torch.float32, 24, 24)
    kernel = make_kernel("const i32* supplier, const float* x, const float* w, float* y", body)
    *_, y = run(kernel, 1, supplier, x, w, torch.zeros(16, 24))
    assert torch.equal(y, x @ w.T)


def decode(name, place, shift, width, is_signed, bias):
    """A thread's four codes, from their pack and then as single values."""
    return f"""{{
        Field fields[2][4];
        for (int i = 0; i < 4; ++i) fields[0][i] = field(codes, i, {shift}), fields[1][i] = field(codes[i], {shift});
        const auto decoded = pairs<{name}, {width}, {int(is_signed)}, {bias}>(fields);
        for (int i = 0; i < 4; ++i) {{
            store_one(y + ({2 * place} + i / 2) * 512 + 2 * t + i % 2, i32(decoded.words[i / 2][i % 2]));
        }}
    }}"""


@pytest.mark.parametrize("name", HALVES)
@pytest.mark.parametrize("holder", FIELDS)
def test_decoding_every_code_in_every_place_of_a_pack(holder, name, make_kernel, run):
    dtype, fields = FIELDS[holder]
    lines = [decode(name, place, *field) for place, field in enumerate(fields)]
    body = "\n".join(["const auto codes = load<4>(x + 4 * t);", *lines])
    every = torch.stack([torch.randperm(256) for _ in range(4)], 1).flatten()
    x = (every * 0x01010101).to(dtype)  # any eight neighbouring bits of these words take every value
    y = torch.zeros(len(fields), 2, len(x), dtype=HALVES[name])
    _, y = run(make_kernel(f"const {holder}* x, i32* y", body, 256), 1, x, y)
    for got, (shift, width, is_signed, bias) in zip(y, fields, strict=True):
        bits = x.long() >> shift & (1 << width) - 1
        assert len(bits.unique()) == 1 << width
        assert_same(got, (bits - (bits >> width - 1 << width) * is_signed + bias).to(y.dtype).expand(2, -1))


@pytest.mark.parametrize("name", HALVES)
def test_arithmetic_on_pairs_rounds_as_eager_does(name, make_kernel, run):
    body = f"""
        const int at = b * 256 + t;
        Pairs<{name}, 1, 1> left = {{{{{{u32(load<1>(x + at)[0])}}}}}}, right = {{{{{{u32(load<1>(y + at)[0])}}}}}};
        store_one(z + at, i32((left + right).words[0][0]));
        store_one(z + at + 32768, i32((left - right).words[0][0]));
        store_one(z + at + 65536, i32((left * right).words[0][0]));
    """
    x = every_value(HALVES[name])
    y = torch.where(torch.rand(len(x)) < 0.5, x[torch.randperm(len(x))], x.roll(5))  # far apart, and close
    kernel = make_kernel("const i32* x, const i32* y, i32* z", body, 256)
    *_, z = run(kernel, 128, x, y, x.new_zeros(3, len(x)))
    assert_same(z, torch.stack((x + y, x - y, x * y)))
