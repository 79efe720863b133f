"""hardware.cuh, types.cuh and memory.cuh against torch: the PTX on a GPU, and its twins elsewhere."""

import math
import re
import shutil

import pytest
import torch

from fx_fuser import toolchain
from fx_fuser.target import Target

NARROW = {"f16": torch.float16, "bf16": torch.bfloat16, "f8e4m3": torch.float8_e4m3fn, "f8e5m2": torch.float8_e5m2}
WIDE = {"float": torch.float32, "double": torch.float64}
INTEGERS = {"bool": torch.bool, "u8": torch.uint8, "i8": torch.int8, "i16": torch.int16, "i32": torch.int32}
TYPES = NARROW | WIDE | INTEGERS | {"i64": torch.int64}


def every_value(dtype):
    bits = torch.arange(256**dtype.itemsize)
    return bits.to(torch.uint8 if dtype.itemsize == 1 else torch.int16).view(dtype)


def random_values(dtype, *size):
    if dtype.is_floating_point:
        return torch.randn(size, dtype=torch.float64).to(dtype)
    return (
        torch.randint(0, 2, size, dtype=dtype)
        if dtype == torch.bool
        else torch.randint(-(2**62), 2**62, size).to(dtype)
    )


def assert_same(actual, expected):
    """Bit for bit, except that any NaN will do for another."""
    assert actual.dtype == expected.dtype
    nan = expected.double().isnan()
    assert torch.equal(actual.double().isnan(), nan)
    as_bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.itemsize]
    assert torch.equal(actual.view(as_bits)[~nan], expected.view(as_bits)[~nan])


@pytest.mark.parametrize("name", NARROW)
def test_widening_every_value(name, make_kernel, run):
    body = f"""
        const int at = (b * 32 + t) * 8;
        const auto p = load<8>(x + at);
        float v[8];
        for (int i = 0; i < 8; ++i) v[i] = p[i];
        store<4>(wide + at, pack<float>(v));
        store<8>(back + at, repack<{name}>(v));
    """
    kernel = make_kernel(f"const {name}* x, float* wide, {name}* back", body)
    x = every_value(NARROW[name])
    _, wide, back = run(kernel, len(x) // 256, x, torch.zeros(len(x)), torch.zeros_like(x))
    assert_same(wide, x.float())
    assert_same(back, x)
    if name == "bf16":
        assert torch.equal(back.view(torch.int16), x.view(torch.int16))


@pytest.mark.parametrize("name", NARROW)
def test_rounding_at_and_beside_every_value_and_tie(name, make_kernel, run):
    exact = torch.cat([every_value(torch.float16).float(), every_value(torch.bfloat16).float()]).view(torch.int32)
    offsets = torch.tensor([0, 1 << 12, 1 << 15]).view(3, 1) + torch.tensor([-1, 0, 1])
    x = (exact.view(-1, 1) + offsets.flatten().int()).flatten().view(torch.float32)
    body = f"""
        const int at = (b * 256 + t) * 4;
        const auto p = load<4>(x + at);
        const float v[4] = {{p[0], p[1], p[2], p[3]}};
        store<4>(packed + at, pack<{name}>(v));
        for (int i = 0; i < 4; ++i) store_one(rounded + at + i, round_to<{name}>(v[i]));
    """
    kernel = make_kernel(f"const float* x, {name}* packed, float* rounded", body, 256)
    expected = x.to(NARROW[name])
    _, packed, rounded = run(kernel, len(x) // 1024, x, torch.zeros_like(expected), torch.zeros_like(x))
    assert_same(packed, expected)
    assert_same(rounded, expected.float())


def reverse_rows(name, count, width):
    """Odd threads load nothing. The row goes through shared memory, and is reversed in registers."""
    return f"""{{
        using Row = Pack<{name}, {count}>;
        Row p = load<{count}, {width}>(x + t * 48, t % 2 == 0);
        p.pin();
        Row* slot = shared_memory<Row>(t * 384);
        store_shared(slot, p);
        p = load_shared(slot);
        compute_t<{name}> v[{count}];
        #pragma unroll
        for (int i = 0; i < {count}; ++i) v[i] = p[{count - 1} - i];
        store<{width}>(y + t * 48, pack<{name}>(v));
        copy_async<{count}, {width}>(slot, x + t * 48);
        wait_for_copies();
        store<{width}>(z + t * 48, load_shared(slot));
        y += 32 * 48, z += 32 * 48;
    }}"""


def pack_shapes(dtype):
    return [(1, 1)] + [(3 * width, width) for width in (1, 2, 4, 8, 16) if width * dtype.itemsize <= 16]


def packing_kernel(make_kernel, name):
    body = "\n".join(reverse_rows(name, *shape) for shape in pack_shapes(TYPES[name]))
    return make_kernel(f"const {name}* x, {name}* y, {name}* z", body, shared_bytes=32 * 384)


@pytest.mark.parametrize("name", TYPES)
def test_packs_of_every_width(name, make_kernel, run):
    dtype, shapes = TYPES[name], pack_shapes(TYPES[name])
    x, zeros = random_values(dtype, 32, 48), torch.zeros(len(shapes), 32, 48, dtype=dtype)
    _, y, z = run(packing_kernel(make_kernel, name), 1, x, zeros, zeros)
    reversed_rows, copied_rows = zeros.clone(), zeros.clone()
    for i, (count, _) in enumerate(shapes):
        reversed_rows[i, ::2, :count] = x[::2, list(reversed(range(count)))]
        copied_rows[i, :, :count] = x[:, :count]
    assert_same(y, reversed_rows)
    assert_same(z, copied_rows)


def atomics_kernel(make_kernel, name):
    updates = [f"atomic_{op}(y + {5 * i} + t % 5, v);" for i, op in enumerate(("add", "mul", "min", "max"))]
    return make_kernel(f"const {name}* x, {name}* y", "const auto v = load_one(x + b * 5 + t);" + "".join(updates), 5)


ATOMIC_TYPES = [name for name in TYPES if not name.startswith("f8")]


@pytest.mark.parametrize("name", ATOMIC_TYPES)
def test_atomics(name, make_kernel, run):
    dtype = TYPES[name]
    x = random_values(dtype, 7, 5)
    if dtype.is_floating_point:  # sums and products that are exact in any order
        x = torch.tensor([-2, -1, 0.5, 1, 4], dtype=dtype)[torch.randint(5, (7, 5))]
        x[3, 1] = x[0, 2] = math.nan
    _, y = run(atomics_kernel(make_kernel, name), 6, x[1:], x[0].repeat(4, 1))
    assert_same(y, torch.stack([x.sum(0).to(dtype), x.prod(0).to(dtype), x.amin(0), x.amax(0)]))


def shuffles_kernel(make_kernel):
    body = """
        struct Mixed { double wide; bool odd; };
        const Mixed mixed = shuffle_xor(Mixed{t + 0.5, t % 2 == 1}, 5);
        store_one(y + t, mixed.wide * (mixed.odd ? -1 : 1));
        store_one(y + 64 + t, shuffle_up(i8(t), 3));
        store_one(y + 128 + t, shuffle(i64(t) << 40, 31 - t % 32));
        device_assert(t < 64, "never");
        sync_cluster();
    """
    return make_kernel("double* y", body, 64)


def test_shuffles(make_kernel, run):
    [y] = run(shuffles_kernel(make_kernel), 1, torch.zeros(3, 64, dtype=torch.float64))
    assert y[0].tolist() == [((t ^ 5) + 0.5) * (-1) ** (t ^ 5) for t in range(64)]
    assert y[1].tolist() == [t - 3 if t % 32 >= 3 else t for t in range(64)]
    assert y[2].tolist() == [(t ^ 31) << 40 for t in range(64)]


def test_approximations_flush_subnormals(make_kernel, run):
    calls = ["exp2(v)", "reciprocal(v)", "rsqrt(v)"]
    stores = [f"store_one(y + {4 * i} + t, approx_{call});" for i, call in enumerate(calls)]
    kernel = make_kernel("const float* x, float* y", "const float v = load_one(x + t);" + "".join(stores), 4)
    _, y = run(kernel, 1, torch.tensor([4, 1e-40, -130, 2.0**127]), torch.zeros(3, 4))
    inf, nan = math.inf, math.nan
    expected = [[16, 1, 0, inf], [0.25, inf, -1 / 130, 0], [0.5, inf, nan, 2**-63.5]]
    torch.testing.assert_close(y, torch.tensor(expected), rtol=1e-6, atol=0, equal_nan=True)


SPECIAL = {
    "rsqrt": torch.rsqrt,
    "erfinv": torch.erfinv,
    "erfcinv": lambda x: -torch.special.ndtri(x / 2) / math.sqrt(2),
    "erfcx": torch.special.erfcx,
    "normcdf": lambda x: torch.erfc(-x / math.sqrt(2)) / 2,
    "normcdfinv": torch.special.ndtri,
    "sinpi": lambda x: torch.sin(math.pi * (x % 2)),
    "cospi": lambda x: torch.cos(math.pi * (x % 2)),
    "cyl_bessel_i0": torch.special.i0,
    "cyl_bessel_i1": torch.special.i1,
    "lgamma": torch.lgamma,
    "exp10": lambda x: 10**x,
}


@pytest.mark.parametrize(("name", "suffix", "tolerance"), [("float", "f", 1e-5), ("double", "", 1e-12)])
def test_math_library(name, suffix, tolerance, make_kernel, run):
    points = [-8.3, -1, -0.999, -0.3, 0, 1e-30, 1e-3, 0.49, 0.5, 0.9, 0.999999, 1, 1.7, 2, 5.5, 30, math.nan]
    x = torch.tensor(points, dtype=WIDE[name])
    stores = [f"store_one(y + {i * len(x)} + t, {f}{suffix}(load_one(x + t)));" for i, f in enumerate(SPECIAL)]
    kernel = make_kernel(f"const {name}* x, {name}* y", "".join(stores), len(x))
    _, y = run(kernel, 1, x, x.new_zeros(len(SPECIAL), len(x)))
    expected = {function: reference(x.double()).to(x.dtype) for function, reference in SPECIAL.items()}
    torch.testing.assert_close(dict(zip(SPECIAL, y, strict=True)), expected, rtol=tolerance, atol=1e-15, equal_nan=True)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("arch", [80, 90])
def test_nothing_falls_to_local_memory(arch, make_kernel):
    kernels = [packing_kernel(make_kernel, name) for name in TYPES]
    kernels += [atomics_kernel(make_kernel, name) for name in ATOMIC_TYPES]
    kernels.append(shuffles_kernel(make_kernel))
    report = toolchain.compile_only(kernels, Target(arch=arch))
    assert re.findall(r"(\d+) bytes stack frame", report) == ["0"] * len(kernels)
