"""Whose a matmul is, ours or the library's, as sizes and settings change, and what the caller can see of that."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters

import fx_fuser
from fx_fuser.passes.convert.matmuls import MANY_ROWS
from fx_fuser.passes.partition import Segment
from tests.support.compiling import bodies_of, program_of, steps_of, tensor
from tests.support.watching import assert_like_eager


@pytest.fixture
def whole(device):
    """Small whole numbers, whose sums are the same in any order."""
    return lambda *shape: torch.randint(-2, 3, shape, device=device).float()


def layer(x, weight, bias):
    return F.linear(x + 1, weight.to(x.dtype), bias).relu()


def calls_the_library(fn, *arguments):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        got = fn(*arguments)
    assert torch.equal(got, layer(*arguments))
    return any(event.name in ("aten::mm", "aten::addmm") for event in trace.events())


@pytest.mark.parametrize(
    ("dynamic", "history", "generated"),
    [
        (True, (64, 4, 100, 16, 17), {4, 16}),
        (True, (65, 4, 1), {1}),  # traced with so many rows, the matmul is in no segment. One row is traced anew.
        (None, (4, 40, 4, 7), {4, 7}),
    ],
    ids=str,
)
def test_rows_that_vary(dynamic, history, generated, whole, watch):
    fast, parameters = watch.compile(layer, dynamic=dynamic), (whole(72, 64), whole(72))
    for rows in history:
        fast(x := whole(rows, 64), *parameters)
        assert calls_the_library(fast, x, *parameters) == (rows not in generated), rows


@pytest.mark.parametrize("history", [(4, 100, 4), (300, 4)], ids=str)
def test_a_quantized_weight_is_decoded_in_the_kernel_whatever_rows_came_first(history, whole, watch):
    fast, parameters = watch.compile(layer), (whole(72, 64).to(torch.int8), whole(72))
    for rows in history:
        fast(x := whole(rows, 64), *parameters)
        assert calls_the_library(fast, x, *parameters) == (rows > 16), rows


def test_a_warm_start_has_both_choices(whole, empty_graph_cache):
    parameters = whole(24, 64), whole(24)
    for start in ("cold", "warm"):
        torch.compiler.reset()
        fast = torch.compile(layer, backend="fx_fuser", dynamic=True)
        for rows in (4, 40):
            fast(x := whole(rows, 64), *parameters)
            assert calls_the_library(fast, x, *parameters) == (rows > 16), start
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1


def test_the_report_says_whose_each_matmul_is_and_why(whole, tmp_path):
    def fn(few, many, varying, weight):
        ours = (few @ weight).relu()
        wide = many @ weight
        grown = varying @ weight
        precise = few.double() @ weight.double()
        return ours, wide, grown, precise

    varying = whole(40, 64)
    torch._dynamo.mark_dynamic(varying, 0)
    report = fx_fuser.explain(fn, whole(4, 64), whole(17, 64), varying, whole(64, 24))
    (kernel,) = (kernel for kernel in report.kernels if "mm" in kernel.ops)
    assert "few_rows" in kernel.scheduler and "ours = (few @ weight).relu()" in [line.text for line in kernel.lines]
    reasons = {call.lines[-1].text.split()[0]: call.reason for call in report.library_calls}
    assert reasons == {
        "wide": MANY_ROWS,
        "grown": "large matmuls are generated only in bfloat16 and float16",
        "precise": "a generated matmul does not take float64",
    }
    report.html(page := tmp_path / "report.html")
    assert all(reason in str(report) and reason in page.read_text() for reason in reasons.values())


@pytest.mark.parametrize("rows", [4, 40])
def test_autocast_in_training(rows, device):
    def build():
        layers = nn.Sequential(nn.Linear(64, 32), nn.ReLU()).to(device)
        layers.forward = torch.autocast(device, torch.bfloat16)(layers.forward)
        return layers, [(torch.randn(rows, 64, device=device, requires_grad=True),)]

    assert_like_eager(build, dynamic=True)


@torch.no_grad()
def test_autocast_writes_no_narrow_copy_of_the_weight(whole, device, watch):
    arguments = whole(4, 64), whole(24, 64), whole(24)
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(watch.compile(layer)(*arguments), layer(*arguments), rtol=0, atol=0)
    (launch,) = watch.launches
    assert [buffer.span for part in launch.parts for buffer in part.writes] == [4 * 24] and not watch.unfused


@pytest.mark.parametrize("precision", ["highest", "high", "medium"])
def test_float32_keeps_every_bit_whatever_precision_is_allowed(precision, device, watch):
    x, identity = torch.randn(4, 64, device=device), torch.eye(64, device=device)
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        assert torch.equal(watch.compile(lambda x, w: x @ w)(x, identity), x)
    finally:
        torch.set_float32_matmul_precision(before)


def test_backward_saves_no_more_than_it_does_around_the_library(device):
    model = nn.Sequential(nn.RMSNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32), nn.Tanh()).to(device)
    x, saved = torch.randn(4, 32, device=device, requires_grad=True), {False: [], True: []}
    for exact_math, sizes in saved.items():
        with torch.autograd.graph.saved_tensors_hooks(lambda t, sizes=sizes: sizes.append(t.nbytes) or t, lambda t: t):
            torch.compile(model, backend="fx_fuser", options={"exact_math": exact_math})(x)
    assert 0 < sum(saved[False]) <= sum(saved[True])


def test_more_equal_layers_make_no_more_fusions():
    def stack(x, weights):
        for up, down in weights:
            x = x + F.linear(F.linear(x, up).relu(), down)
        return x

    def fusions(layers):
        converter, steps = steps_of(stack, tensor(4, 32), [(tensor(64, 32), tensor(32, 64)) for _ in range(layers)])
        return {converter.convert(step.nodes, step.outputs).fusion for step in steps if isinstance(step, Segment)}

    assert fusions(18) == fusions(36)


@pytest.mark.parametrize(("depth", "is_streamed"), [(897, False), (898, True)])
def test_a_large_weight_with_odd_lines_is_not_streamed(depth, is_streamed):
    program = program_of(lambda x, w: F.linear(x, w).relu(), tensor(5, depth), tensor(16384, depth))
    assert any(body.schedule.scheduler == "few_rows" for body in bodies_of(program)) == is_streamed


def test_a_reduction_over_the_few_rows_does_not_take_them_apart():
    program = program_of(lambda a, b: (a @ b).amax(-1), tensor(96, 101, 512), tensor(96, 512, 8))
    assert len(bodies_of(program)[0].part.reductions) == 1
