"""The CUDA of every elementwise op, against ATen on edge values and against float64 on every 16-bit input."""

import itertools
import math
import shutil
import struct

import pytest
import torch

from fx_fuser import emulator, toolchain
from fx_fuser.codegen.kernel import Kernel
from fx_fuser.ir.dtypes import C_NAMES, dtype_name, is_narrow_float
from fx_fuser.ir.ops import OPS, Kind
from fx_fuser.target import Target

DTYPES = [dtype for dtype in C_NAMES if not is_narrow_float(dtype)]
THREADS = 128
OPERANDS = "abc"


def elementwise_kernel(name, dtype, results):
    """Loads `a`, `b` and `c`, and stores row `k` of an output of 8-byte cells from the `k`th (dtype, expression)."""
    lines = [
        f'extern "C" __global__ void {name}(const {C_NAMES[dtype]}* in, i64* out, int n) {{',
        f"  const int i = block_index() * {THREADS} + thread_index();",
        "  if (i >= n) return;",
        *(f"  const {C_NAMES[dtype]} {x} = load_one(in + {k} * n + i);" for k, x in enumerate(OPERANDS)),
    ]
    for row, (result, expression) in enumerate(results):
        c_name = C_NAMES[result]
        cell = f"reinterpret_cast<{c_name}*>(out + {row} * n + i)"
        lines.append(f"  {{ const {c_name} r = {expression}; store_one({cell}, r); }}")
    return Kernel(name, "\n".join(["namespace fxf {", *lines, "}", "}"]), "PPi", THREADS)


def launch(kernel, results, operands):
    """Each result, where the operands are."""
    inputs = torch.stack(operands)
    n = inputs.shape[1]
    cells = torch.zeros(len(results), n, 1, dtype=torch.int64, device=inputs.device)
    packed = struct.pack("@QQ" + kernel.signature, -(-n // THREADS), 0, inputs.data_ptr(), cells.data_ptr(), n)
    if inputs.is_cuda:
        major, minor = torch.cuda.get_device_capability()
        assert toolchain.build([kernel], Target(arch=10 * major + minor))[0](packed) == 0
        torch.cuda.synchronize()
    else:
        with emulator.Memory() as memory:
            memory.admit(inputs)
            memory.admit(cells, writable=True)
            emulator.build([kernel])[0](packed)
    return [row.view(dtype)[:, 0] for row, (dtype, _) in zip(cells, results, strict=True)]


def compute(name, results, operands):
    return launch(elementwise_kernel(name, operands[0].dtype, results), results, operands)


def ops_for(dtype):
    return [op for op in OPS.values() if Kind.of(dtype) in op.accepts]


def results_of(ops, dtype):
    return [(op.result or dtype, op.template(dtype).format(*OPERANDS[: op.arity])) for op in ops]


def edge_values(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        small = [0.0, info.tiny / 4, info.tiny, 1e-5, 0.1, 0.3, 0.5, 0.75, 1 - info.eps, 1, 1.5, 2, 2.5, 3, 7.25]
        magnitudes = [*small, 10, 30.1, 80, 1000, 2**24 - 1, 1e12, info.max, math.inf]
        return torch.tensor([*magnitudes, *(-x for x in magnitudes), math.nan], dtype=dtype)
    bits = 8 * dtype.itemsize
    magnitudes = [0, 1, 2, 3, 7, 12, 100, bits - 1, bits, bits + 1, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 10**12]
    info = torch.iinfo(dtype)
    values = [*magnitudes, *(-x for x in magnitudes), info.min, info.min + 1, info.max - 1, info.max]
    return torch.tensor(values).to(dtype).unique()


def edge_operands(dtype, device):
    """Every pair of edge values, with a third picked at random."""
    values = edge_values(dtype)
    a, b = torch.cartesian_prod(values, values).unbind(1)
    return [x.to(device) for x in (a, b, values[torch.randint(len(values), a.shape)])]


def reference(op, operands):
    """ATen's answer. On a CPU it is taken element by element, as the vector loops differ from CUDA at the edges."""
    if operands[0].is_cuda:
        return op.reference(*operands)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        return op.reference(*(torch.stack([x, x], 1)[:, 0] for x in operands))


# These round at most once, so every bit must match, the sign of a zero included.
CORRECTLY_ROUNDED = {
    *("add", "sub", "mul", "neg", "div", "reciprocal", "abs", "floor_divide", "trunc_divide", "remainder", "fmod"),
    *("floor", "ceil", "trunc", "round", "frac", "sign", "copysign", "nextafter"),
}
# Results near a root, or made by cancellation, are only as accurate as the terms were. A gradient scales them.
CANCELLING = ("gelu", "silu_backward", "lgamma", "digamma", "logaddexp", "sinc")


def is_compared(op, a, b, c):
    """Where the first term of zeta's series leaves the range, eager's answer differs between a CPU and a GPU."""
    if op.name != "zeta":
        return True
    first = b.pow(-a).abs()
    return (a <= 1) | ~((first < torch.finfo(a.dtype).tiny) | first.isinf() | (a > 1e30))


def disagreements(op, actual, expected, first_operand):
    if not actual.is_floating_point():
        return actual != expected
    if op.name in CORRECTLY_ROUNDED:
        same = (actual == expected) & (actual.signbit() == expected.signbit())
        return ~(same | (actual.isnan() & expected.isnan()))
    info = torch.finfo(actual.dtype)
    atol = 16 * info.eps if any(part in op.name for part in CANCELLING) else info.tiny * 4 * info.eps
    scale = first_operand.abs().nan_to_num(0, posinf=0) if op.name.endswith("_backward") else 0
    near = (actual - expected).abs() <= 16 * info.eps * scale
    return ~(near | torch.isclose(actual, expected, rtol=16 * info.eps, atol=atol, equal_nan=True))


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_every_op_matches_aten_on_edge_values(dtype, device):
    ops = [op for op in ops_for(dtype) if not (op.name.startswith("fast_") and dtype == torch.float32)]
    operands = edge_operands(dtype, device)
    results = compute(f"ops_{dtype_name(dtype)}", results_of(ops, dtype), operands)
    failures = []
    for op, actual in zip(ops, results, strict=True):
        expected = reference(op, operands[: op.arity])
        assert expected.dtype == actual.dtype, op
        wrong = (disagreements(op, actual, expected, operands[0]) & is_compared(op, *operands)).nonzero()[:, 0].tolist()
        cases = {tuple(str(x[i].item()) for x in operands[: op.arity]): i for i in wrong}
        for case, i in list(cases.items())[:4]:
            failures.append(f"{op}({', '.join(case)}) is {actual[i].item()}, not {expected[i].item()}")
    assert not failures, "\n".join(failures)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="on a CPU, eager raises or traps")
@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if Kind.of(dtype) == Kind.INT], ids=dtype_name)
def test_the_references_for_integer_division_are_what_eager_gives_on_a_gpu(dtype):
    a, b, _ = edge_operands(dtype, "cuda")
    # Releases of torch disagree on `a // 0`: later ones give 0, as the reference does, and 2.11 what the GPU leaves.
    eager = {"trunc_divide": a.div(b, rounding_mode="trunc"), "floor_divide": (a // b).masked_fill(b == 0, 0)}
    eager |= {name: getattr(torch, name)(a, b) for name in ("fmod", "remainder", "gcd", "lcm")}
    for name, expected in eager.items():
        torch.testing.assert_close(OPS[name].reference(a, b), expected, msg=f"{name}: {{}}".format)


@pytest.mark.parametrize("source", DTYPES, ids=dtype_name)
def test_convert_matches_to(source, device):
    x = edge_values(source).to(device)
    results = compute("conversions", [(dtype, f"convert<{C_NAMES[dtype]}>(a)") for dtype in DTYPES], [x] * 3)
    for dtype, actual in zip(DTYPES, results, strict=True):
        torch.testing.assert_close(actual, x.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_limits(device):
    expected = {(torch.bool, "lowest"): False, (torch.bool, "highest"): True}
    for dtype in DTYPES:
        if dtype.is_floating_point:
            limits = {"lowest": -math.inf, "highest": math.inf, "infinity": math.inf, "quiet_nan": math.nan}
            expected |= {(dtype, name): value for name, value in limits.items()}
        elif dtype != torch.bool:
            expected |= {(dtype, "lowest"): torch.iinfo(dtype).min, (dtype, "highest"): torch.iinfo(dtype).max}
    calls = [(dtype, f"{name}<{C_NAMES[dtype]}>()") for dtype, name in expected]
    results = compute("limits", calls, [torch.zeros(1, device=device)] * 3)
    assert [str(result.item()) for result in results] == [str(value) for value in expected.values()]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=dtype_name)
def test_an_optimizer_cannot_assume_that_integers_do_not_overflow(dtype, device):
    one = f"{C_NAMES[dtype]}(1)"
    grown, negated = OPS["add"].template(dtype).format("a", one), OPS["neg"].template(dtype).format("b")
    info = torch.iinfo(dtype)
    operands = [torch.tensor([value], dtype=dtype, device=device) for value in (info.max, info.min, 0)]
    results = compute("overflows", [(torch.bool, f"{grown} < a"), (torch.bool, f"{negated} < 0")], operands)
    assert all(results)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "div"])
def test_bf16_arithmetic_has_the_bits_of_float32_rounded(name, device):
    """Every significand meets every other, at exponents that reach subnormal and infinite operands and results."""
    exponents = range(256) if device == "cuda" else (0, 1, 62, 120, 127, 129, 191, 254, 255)
    bits = torch.tensor(exponents)[:, None] << 7 | torch.arange(128)
    values = bits.flatten().to(device, torch.int16).view(torch.bfloat16).float()
    for some in values.split(256):
        a, b = torch.cartesian_prod(some, torch.cat((values, -values[::3]))).unbind(1)
        (actual,) = compute(f"narrow_{name}", [(torch.float32, f"bf16_{name}(a, b)")], [a, b, b])
        expected = OPS[name].reference(a, b).bfloat16().float()
        assert not disagreements(OPS[name], actual, expected, a).any()


def last_place(x, dtype):
    """The distance between the two values of `dtype` around `x`."""
    info = torch.finfo(dtype)
    return info.eps * x.abs().clamp(info.tiny, info.max).log2().floor().exp2()


FAST_FAMILIES = ("fast_expm1", "fast_log_sigmoid", "fast_sigmoid", "fast_silu", "fast_gelu")
FAST_ACTIVATIONS = [op for op in OPS.values() if op.name.startswith(FAST_FAMILIES)]


def true_value(name, x):
    """In float64, and by formulas that do not cancel in the tails."""
    x = x.double()
    inner = math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)
    inner_slope = math.sqrt(8 / math.pi) * (1 + 3 * 0.044715 * x**2)
    match name.removeprefix("fast_").removesuffix("_backward"):
        case "expm1" | "log_sigmoid" | "sigmoid":
            return OPS[name].reference(x)
        case "silu":
            gate, slope = x.sigmoid(), x.sigmoid() * (-x).sigmoid()
        case "gelu":
            gate, slope = torch.erfc(-x / math.sqrt(2)) / 2, torch.exp(-x * x / 2) / math.sqrt(2 * math.pi)
        case "gelu_tanh":
            gate, slope = inner.sigmoid(), inner.sigmoid() * (-inner).sigmoid() * inner_slope
    return gate + x * slope if name.endswith("_backward") else x * gate


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=dtype_name)
@pytest.mark.parametrize("op", FAST_ACTIVATIONS, ids=str)
def test_fast_activation_is_within_a_last_place_or_no_worse_than_eager(op, dtype, device):
    x = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(dtype).float()
    operands = [torch.ones_like(x), x, x] if op.arity == 2 else [x] * 3
    forms = results_of([op, OPS[op.name.removeprefix("fast_")]], torch.float32)
    fast, eager = (result.to(dtype).double() for result in compute(f"both_{op}", forms, operands))
    true = true_value(op.name, x)

    finite = eager.isfinite()
    torch.testing.assert_close(fast[~x.isfinite()], eager[~x.isfinite()], rtol=0, atol=0, equal_nan=True)
    assert fast[finite].isfinite().all()
    error, eager_error = (((result - true).abs() / last_place(true, dtype))[finite] for result in (fast, eager))
    wrong = error > eager_error.clamp(min=1)
    assert not wrong.any(), f"off by {error[wrong][:5].tolist()} last places at {x[finite][wrong][:5].tolist()}"


def test_relaxed_primitives_are_good_to_a_few_last_places_of_float32(device):
    x = torch.cat([torch.linspace(-87, 87, 20000), edge_values(torch.float32)]).to(device)
    x = x[(x == 0) | ~(x.abs() < torch.finfo().tiny)]
    ops = [OPS[name] for name in ("fast_exp", "fast_reciprocal", "fast_sigmoid", "fast_log_sigmoid")]
    results = compute("relaxed", results_of(ops, torch.float32), [x] * 3)
    # Rounding x * log2(e) costs an exponential a relative error in proportion to x.
    allowed = [3 + x.abs(), torch.full_like(x, 1.5), 6 + x.clamp(max=0).abs(), 6 + x.clamp(min=0)]
    for op, actual, epsilons in zip(ops, results, allowed, strict=True):
        true = op.reference(x.double())
        bound = epsilons.nan_to_num(posinf=0) * torch.finfo().eps * true.abs() + torch.finfo().tiny
        same = (actual == true.float()) | (actual.isnan() & true.isnan())
        assert (same | (true.isfinite() & ((actual - true).abs() <= bound))).all(), op


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_nvcc_compiles_every_op_and_conversion_without_a_warning():
    kernels = []
    for dtype in DTYPES:
        conversions = ((to, f"convert<{C_NAMES[to]}>(a)") for to in DTYPES)
        results = list(itertools.chain(results_of(ops_for(dtype), dtype), conversions))
        kernels.append(elementwise_kernel(f"all_{dtype_name(dtype)}", dtype, results))
    log = toolchain.compile_only(kernels, Target())
    assert all(kernel.name in log for kernel in kernels)
    assert "warning" not in log, log
