"""Each scheduler's kernels against eager, at sizes, strides and offsets that reach its corners."""

import pytest
import torch

from tests.support import programs
from tests.support.tolerances import TOLERANCE
from tests.support.watching import Watch

CASES = [
    ("pointwise", programs.bias_gelu, [(37, 64), (64,)]),
    ("pointwise", programs.affine, [(21, 1001), (1001,), (21, 1)]),
    ("pointwise", programs.affine, [(33, 7), (7,), (33, 1)]),
    ("pointwise", programs.rope, [(3, 17, 32), (17, 32), (17, 32)]),
    ("pointwise", programs.cat_and_pad, [(19, 40), (19, 24)]),
    ("pointwise", programs.cat_and_pad, [(19, 5), (19, 3)]),
    ("transpose", programs.add_transposed, [(72, 136), (136, 72)]),
    ("transpose", programs.add_transposed, [(37, 50), (50, 37)]),
    ("reduction", programs.squared_error, [(301, 1001), (301, 1001)]),
    ("reduction", programs.column_sums, [(9000, 72)]),
    ("reduction", programs.column_sums, [(130, 1001)]),
    ("reduction", programs.columns_and_total, [(300, 72)]),
    ("reduction", programs.best, [(5, 50257)]),
    ("normalization", programs.rms_norm, [(9, 4096), (4096,)]),
    ("normalization", programs.layer_norm, [(35, 96), (96,), (96,)]),
    ("normalization", programs.norm_in_blocks, [(9, 2200), (2200,)]),
    ("normalization", programs.norm_in_blocks, [(70, 120), (120,)]),
    ("normalization", programs.softmax, [(301, 16)]),
    ("normalization", programs.softmax, [(13, 197)]),
    ("normalization", programs.softmax, [(3, 70001)]),
    ("normalization", programs.soft_cross_entropy, [(19, 1000), (19, 1000)]),
    ("normalization", programs.column_softmax, [(50, 264)]),
    ("inner_outer", programs.norm_backward, [(67, 1048), (67, 1048), (67, 1)]),
    ("inner_outer", programs.adaptive_norm_backward, [(3, 67, 264), (3, 67, 264), (3, 67, 1)]),
    ("inner_outer", programs.maxima, [(40, 4096)]),
    ("scan", programs.running_total, [(7, 1500)]),
    ("scan", programs.running_total, [(2, 40001)]),
    ("scan", programs.running_mean, [(3, 70, 40)]),
]


def check(fn, args, dtype):
    watch = Watch()
    actual, expected = watch.compile(fn)(*args), fn(*args)
    watch.assert_fused()
    for got, want in zip(*(x if isinstance(x, tuple) else (x,) for x in (actual, expected)), strict=True):
        scale = want.double().square().mean().sqrt().item()
        tolerance = max(TOLERANCE[dtype].one_op, TOLERANCE[want.dtype].one_op) if want.is_floating_point() else 0
        if fn in (programs.squared_error, programs.rms_norm, programs.norm_backward):  # these work in float32
            tolerance = max(tolerance, TOLERANCE[torch.float32].one_op)
        torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance * scale, check_stride=True)
    return watch


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
@pytest.mark.parametrize(("scheduler", "fn", "shapes"), CASES, ids=lambda x: getattr(x, "__name__", str(x)))
def test_kernels_match_eager(scheduler, fn, shapes, dtype, device):
    if scheduler == "scan" and dtype == torch.bfloat16 and device == "cuda":
        dtype = torch.float64  # eager's CUDA scan rounds its partial sums to bfloat16
    watch = check(fn, [torch.randn(shape, dtype=dtype, device=device) for shape in shapes], dtype)
    assert watch.launches[0].bodies[0].schedule.scheduler == scheduler


@pytest.mark.parametrize("fn", [programs.softmax, programs.column_sums, programs.best, programs.running_total])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, 3:-4],
        lambda x: x[::2, ::3],
        lambda x: x.t(),
        lambda x: x[:1].expand(9, -1),
        lambda x: x.flatten()[1:-255].view(-1, 256),
    ],
    ids=["offset", "strided", "transposed", "expanded", "misaligned"],
)
def test_any_layout_of_an_input(fn, view, device):
    check(fn, [view(torch.randn(40, 256, dtype=torch.float64, device=device))], torch.float64)


@pytest.mark.parametrize("shape", [(), (0,), (1,), (0, 5), (5, 0), (1, 1)])
def test_empty_and_single_element_tensors(shape, device):
    def fn(x):
        return x * 2 + 1, x.sum(), x.prod(0), (x > 0).any(-1), x.softmax(-1)

    x = torch.randn(shape, device=device)
    torch.testing.assert_close(torch.compile(fn, backend="fx_fuser")(x), fn(x))


def groups_over_a_late_result_of_the_row(x):
    weights = x.softmax(-1)
    return weights.unflatten(-1, (-1, 32)).sum(-1) / weights.amax(-1, keepdim=True)


def groups_and_the_first_group(x):
    groups = (x / x.abs().sum(-1, keepdim=True)).unflatten(-1, (-1, 128))
    return groups.sum(-1), groups[:, 0].sum(-1)


@pytest.mark.parametrize("fn", [groups_over_a_late_result_of_the_row, groups_and_the_first_group])
def test_results_of_rows_and_of_their_groups_may_meet(fn, device):
    check(fn, [torch.randn(4, 4224, device=device)], torch.float32)


def test_gathers_and_scatters(device):
    ids = torch.randint(0, 11, (50,), device=device)
    table, rows = (torch.randint(-9, 9, (count, 24), device=device).float() for count in (11, 50))
    check(programs.embedding_sum, [ids, table, rows], torch.float32)
    check(programs.accumulate, [table, ids, rows], torch.float32)
    for dtype in (torch.bfloat16, torch.float16):
        check(programs.accumulate, [table[:, 1:].to(dtype), ids[:9], rows[:9, 1:].to(dtype)], dtype)


def test_division_by_a_rows_number_has_eagers_bits(device):
    """Elements share the divisor's reciprocal, which must show neither at ordinary values nor at the range's ends."""
    bits = torch.randint(-(2**31), 2**31, (512, 256), device=device).int().view(torch.float32)
    x = torch.cat((torch.randn(512, 256, device=device), bits, bits * 0))
    by = torch.cat((torch.rand(768, 1, device=device) * 100, x[512:, :1][:768]))
    actual, expected = torch.compile(torch.div, backend="fx_fuser")(x, by), x / by
    assert torch.equal(actual.nan_to_num(7).view(torch.int32), expected.nan_to_num(7).view(torch.int32))


def test_silu_has_the_bits_of_its_formula_with_an_ieee_division(device):
    """A GPU takes every float32. The emulator takes some of each exponent, and all where `exp` is about to overflow."""
    fn = torch.compile(lambda x: (torch.nn.functional.silu(x), x / (1 + (-x).exp())), backend="fx_fuser")
    stride, count = (1, 1 << 24) if device == "cuda" else (4099, 1 << 19)
    edges = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, -87.0], device=device).view(torch.int32).tolist()
    runs = [(start, stride) for start in range(-(2**31), 2**31, stride * count)] + [(start, 1) for start in edges]
    for start, step in runs:
        actual, expected = fn((start + step * torch.arange(count, device=device)).int().view(torch.float32))
        assert torch.equal(actual.nan_to_num(7).view(torch.int32), expected.nan_to_num(7).view(torch.int32))


def test_a_kernel_gives_the_same_bits_on_every_run(device):
    args = [torch.randn(shape, device=device) for shape in ((600, 256), (600, 256), (600, 1))]
    compiled = torch.compile(programs.norm_backward, backend="fx_fuser")
    torch.testing.assert_close(compiled(*args), compiled(*args), rtol=0, atol=0)


def gated_softmax(x, gate):
    return (torch.nn.functional.silu(x) * gate).softmax(-1)


def biased_norm(x, bias, weight):
    return programs.rms_norm(x + bias, weight)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
@pytest.mark.parametrize("width", [32000, 70008])
@pytest.mark.parametrize(("fn", "rows"), [(gated_softmax, [(2,), (2,)]), (biased_norm, [(2,), (), ()])])
def test_a_staged_row_is_overwritten_by_what_its_first_pass_computes(fn, rows, width, dtype, device):
    watch = check(fn, [torch.randn(*count, width, dtype=dtype, device=device) for count in rows], dtype)
    assert ">(reinterpret_cast<u32*>(staged_0)" in watch.launches[0].kernel.source


def test_a_long_row_that_is_looked_up_is_staged(device):
    arguments = [torch.randn(5, 70000, device=device), torch.tensor([4, -2], device=device)]
    watch = check(lambda x, rows: x[rows].softmax(-1), arguments, torch.float32)
    assert "copy_async" in watch.launches[0].kernel.source


@pytest.mark.parametrize("fn", [lambda x: x.log_softmax(0), lambda x: x.var(0)], ids=["log_softmax", "var"])
def test_tall_columns_with_infinities(fn, device):
    """Each element goes into its column's state singly. Only the first column is all finite."""
    x = torch.randn(20000, 16, device=device)
    x[:5000, 1], x[:, 2], x[7, 3], x[9, 4], x[::2, 5] = -torch.inf, -torch.inf, torch.inf, torch.nan, -torch.inf
    actual, expected = torch.compile(fn, backend="fx_fuser")(x), fn(x.double()).float()
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("op", [torch.add, torch.mul, torch.maximum], ids=lambda op: op.__name__)
def test_a_staged_row_keeps_the_operands_of_a_value_that_only_a_later_pass_rounds(op, dtype, device):
    def fn(x, y):
        wide = op(x.to(dtype).float(), y.to(dtype).float())
        return wide * torch.rsqrt(wide.square().mean(-1, keepdim=True)), wide.to(dtype)

    watch = check(fn, [torch.randn(2, 65536, device=device) for _ in range(2)], torch.float32)
    assert watch.launches[0].bodies[0].schedule.staged
