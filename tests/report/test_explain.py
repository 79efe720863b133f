import dataclasses
import runpy

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.utils.checkpoint import checkpoint

import fx_fuser
from fx_fuser.compile import segment


def scaled_relu(x):
    return (x * 2).relu()


def broken(x):
    y = scaled_relu(x)
    torch._dynamo.graph_break()
    return scaled_relu(y)


def test_a_kernel_has_its_name_scheduler_source_bytes_and_lines(device):
    x = torch.randn(8, 64, device=device)
    report = fx_fuser.explain(scaled_relu, x)
    (kernel,) = report.kernels
    assert {"fused", "mul", "relu"} < set(kernel.name.split("_")) and kernel.name in kernel.source
    assert (kernel.scheduler, kernel.bytes, kernel.ops) == ("pointwise", 2 * x.nbytes, ("mul", "relu"))
    assert [(line.file, line.text) for line in kernel.lines] == [(__file__, "return (x * 2).relu()")]
    assert not report.fallbacks and not report.library_calls
    assert str(report).startswith("1 kernel (1 distinct) moving 4.1 kB, 0 library calls, 0 fallbacks")


def test_steps_are_sorted_into_kernels_library_calls_and_fallbacks(device):
    def fn(x, *, fn):
        product = scaled_relu(x) @ fn.t()
        return torch.linalg.matrix_exp(product)[0], x.view(-1).split(4)

    report = fx_fuser.explain(fn, torch.randn(20, 64, device=device), fn=torch.randn(20, 64, device=device))
    assert [call.op for call in report.library_calls] == ["aten.mm.default"]
    assert [(x.op, x.reason) for x in report.fallbacks] == [
        ("aten.linalg_matrix_exp.default", "there is no rule for this op")
    ]
    assert report.kernels[0].cuts == ("aten.mm.default reads its result, and is a library call",)
    assert [step.after for step in report.graphs[0].steps] == [(), (0,), (1,)]
    assert "FALLBACK" in str(report) and "there is no rule for this op" in str(report)


def test_sizes_and_asserts_are_no_fallbacks_and_bytes_follow_symbolic_sizes(device):
    def fn(x):
        torch._assert_async(x.sum().isfinite())
        return scaled_relu(x).reshape(x.shape[0] * 2, -1)

    x = torch.randn(6, 64, device=device)
    torch._dynamo.mark_dynamic(x, 0)
    assert not fx_fuser.explain(fn, x).fallbacks
    assert [kernel.bytes for kernel in fx_fuser.explain(scaled_relu, x).kernels] == [2 * x.nbytes]


def test_backward_is_included_and_leaves_gradients_and_history_alone(device):
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU()).to(device)
    model[0].weight.grad = torch.ones_like(model[0].weight)
    leaf = torch.randn(20, 64, device=device, requires_grad=True)
    x = leaf.exp()
    report = fx_fuser.explain(model, x)
    assert [graph.role for graph in report.graphs] == ["forward", "backward"]
    assert len(report.library_calls) == 3
    assert model[0].weight.grad.eq(1).all() and model[0].bias.grad is None and leaf.grad is None
    x.sum().backward()
    torch.testing.assert_close(leaf.grad, x)
    with torch.no_grad():
        assert [graph.role for graph in fx_fuser.explain(model, x).graphs] == ["inference"]


def test_a_training_step_is_not_differentiated_twice(device):
    def step(x):
        loss = scaled_relu(x).sum()
        loss.backward()
        return loss

    report = fx_fuser.explain(step, torch.randn(8, 64, device=device, requires_grad=True))
    assert [graph.role for graph in report.graphs] == ["forward", "backward"]


def test_every_run_of_a_graph_is_listed(device):
    def repeated(x):
        for _ in range(3):
            x = broken(x)
        return x

    report = fx_fuser.explain(repeated, torch.randn(8, 64, device=device))
    assert len(report.kernels) == 6
    assert "graph_break" in report.graphs[0].graph_break and report.graphs[1].graph_break is None


def test_a_split_reduction_is_two_launches_and_says_why(device):
    first, second = fx_fuser.explain(lambda x: x.sum(), torch.randn(1 << 20, device=device)).kernels
    assert "partial results" in first.cuts[0] and second.after == (0,)


CUTS = {
    "a scan shares its kernel only with pointwise work on its result": lambda x: x.cumsum(1).sum(1),
    "a later kernel reads its result at other indices than it is computed at": lambda x: x + x.sum(1).roll(1)[:, None],
    "a scatter can write anywhere": lambda x: x.exp().index_copy(0, torch.arange(2, device=x.device) * 3, x[:2]),
    "its result replaces an input that is still needed": lambda x: x.copy_(x.flip(0) + 1),
}


@pytest.mark.parametrize("reason", CUTS)
def test_a_cut_shows_the_reason_of_the_stage_that_made_it(device, reason):
    first, *_ = fx_fuser.explain(CUTS[reason], torch.randn(8, 64, device=device)).kernels
    assert any(cut.startswith(reason) for cut in first.cuts), first.cuts


def test_a_cut_shows_a_schedulers_objection(device):
    first, *_ = fx_fuser.explain(lambda x: x - x.sum(), torch.randn(1 << 20, device=device)).kernels[-2:]
    assert any("estimated to take longer" in cut for cut in first.cuts), first.cuts


@pytest.mark.parametrize(("fn", "launches"), [(scaled_relu, 1), (broken, 2)])
def test_reports_do_not_disturb_a_compiled_function(device, fn, launches):
    counter = CompileCounter()
    compiled, x = torch.compile(fn, backend=counter), torch.randn(8, 64, device=device)
    compiled(x)
    with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True):
        for subject in (fn, compiled, fn):
            assert len(fx_fuser.explain(subject, x).kernels) == launches
        compiled(x)
        assert counter.frame_count == launches
        compiled(x.double())
        assert counter.frame_count == 2 * launches


def test_a_report_does_not_make_a_later_compile_dynamic(device):
    def backend(gm, inputs):
        seen.extend(inputs)
        return gm

    seen = []
    fx_fuser.explain(broken, torch.randn(8, 64, device=device))
    torch.compile(broken, backend=backend)(torch.randn(5, 64, device=device))
    assert seen and all(isinstance(x, torch.Tensor) for x in seen)


def test_a_function_whose_module_cannot_be_imported(device, tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import torch\ndef fn(x):\n    return torch.relu(x * 2)\n")
    scope = runpy.run_path(str(script))
    assert len(fx_fuser.explain(scope["fn"], torch.randn(8, 64, device=device)).kernels) == 1


def test_more_reports_than_the_recompile_limit(device):
    with torch._dynamo.config.patch(recompile_limit=1, accumulated_recompile_limit=2):
        for _ in range(3):
            assert len(fx_fuser.explain(broken, torch.randn(8, 64, device=device)).kernels) == 2


def test_a_compiled_module(device):
    model = torch.compile(nn.ReLU(), backend="eager")
    assert len(fx_fuser.explain(model, torch.randn(8, 64, device=device)).kernels) == 1


def test_a_failed_segment_is_reported_op_by_op(device, monkeypatch):
    monkeypatch.setenv("FX_FUSER_STRICT", "0")
    monkeypatch.setattr(segment, "compile_variant", lambda *arguments, **named: 1 // 0)
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        report = fx_fuser.explain(scaled_relu, torch.randn(8, 64, device=device))
    assert [fallback.op for fallback in report.fallbacks] == ["aten.mul.Tensor", "aten.relu.default"]
    assert not report.kernels and "failed to compile" in report.fallbacks[0].reason


def test_cpu_tensors_without_the_emulator_are_a_fallback(monkeypatch):
    monkeypatch.setenv("FX_FUSER_EMULATE", "0")
    (fallback,) = fx_fuser.explain(scaled_relu, torch.randn(4)).fallbacks
    assert "FX_FUSER_EMULATE" in fallback.reason


def test_what_is_not_callable_is_refused():
    with pytest.raises(TypeError, match="got a Tensor"):
        fx_fuser.explain(torch.ones(1))


def test_a_result_inside_a_dataclass_gets_its_backward(device):
    @dataclasses.dataclass
    class Result:
        value: torch.Tensor

    report = fx_fuser.explain(lambda x: Result(x.sin()), torch.randn(4, device=device, requires_grad=True))
    assert [graph.role for graph in report.graphs] == ["forward", "backward"]


def test_a_reentrant_checkpoint_leaves_the_forward_to_report(device, caplog):
    x = torch.randn(4, device=device, requires_grad=True)
    report = fx_fuser.explain(lambda x: checkpoint(broken, x.sin(), use_reentrant=True).cos(), x)
    assert report.kernels and x.grad is None and "the report has no backward" in caplog.text


def test_a_frame_that_dynamo_skips_is_listed_each_time(device):
    def layers(x):
        for _ in range(2):
            x = (x @ x).relu()
            torch._dynamo.graph_break()
        return x

    for _ in range(2):
        (step,) = fx_fuser.explain(lambda x: layers(x).softmax(-1), torch.randn(8, 8, device=device)).fallbacks
        assert step.op == "the function layers" and "Dynamo skipped it" in step.reason


def test_checkpointed_attention_is_a_library_call_each_time_it_runs(device):
    def attend(q):
        return torch.nn.functional.scaled_dot_product_attention(q * 2, q, q).sin()

    q = torch.randn(1, 2, 8, 16, device=device, requires_grad=True)
    report = fx_fuser.explain(lambda q: torch.utils.checkpoint.checkpoint(attend, q, use_reentrant=False), q)
    assert ["backward" in step.op for step in report.library_calls] == [False, False, True]
    assert not report.fallbacks
