"""Whatever fails inside the compiler, the program still runs."""

import pytest
import torch
from torch.testing import assert_close

import fx_fuser
from fx_fuser.compat.logs import output_code
from fx_fuser.compile import segment
from fx_fuser.frontend import compiled, graph, tracing
from fx_fuser.passes import pipeline

STAGES = {
    "a pass on Dynamo's graph": (pipeline, "densify_masks"),
    "a pass on the joint graph": (pipeline, "rewrite_library_calls"),
    "the split": (tracing, "split_joint_graph"),
    "the partitioner": (graph, "partition"),
    "a conversion": (graph.Converter, "convert"),
    "a pass on the final graph": (pipeline, "collapse_views"),
    "emitting": (compiled, "emit"),
    "loading a variant": (segment.CompiledSegment, "add"),
}


def fail(*arguments, **keywords):
    raise RecursionError("planted failure")


def step(x, total):
    total.add_(x.detach().sum(0))
    return (x.sin() @ x.t()).relu()


def outcome(fn, device):
    x, total = torch.linspace(-1, 1, 12, device=device).view(3, 4).requires_grad_(), torch.ones(4, device=device)
    y = fn(x, total)
    return y, total, torch.autograd.grad(y.sum(), x)


@pytest.mark.parametrize("stage", STAGES)
def test_a_failure_raises_in_strict_mode_and_otherwise_warns_and_runs_on_aten(stage, device, monkeypatch):
    monkeypatch.setattr(*STAGES[stage], fail)
    with pytest.raises(Exception, match="planted failure"):
        outcome(torch.compile(step, backend="fx_fuser"), device)
    monkeypatch.setenv("FX_FUSER_STRICT", "0")
    with pytest.warns(UserWarning, match="to ATen after RecursionError: planted failure"):
        assert_close(outcome(torch.compile(step, backend="fx_fuser"), device), outcome(step, device))


@pytest.mark.filterwarnings("ignore:fx_fuser left")
def test_fuse_and_explain_survive_a_failure(device, monkeypatch):
    monkeypatch.setattr(graph, "partition", fail)
    monkeypatch.setenv("FX_FUSER_STRICT", "0")
    x = torch.randn(4, device=device)
    assert_close(fx_fuser.fuse(torch.fx.symbolic_trace(lambda x: x + 1), [x])(x), x + 1)
    (fallback,) = fx_fuser.explain(lambda x: x + 1, x).fallbacks
    assert "planted failure" in fallback.reason


def test_an_optimizer_step_over_a_thousand_parameters(device):
    lists = [[torch.ones(4, device=device) for _ in range(1000)] for _ in range(3)]
    torch.compile(lambda *lists: torch._foreach_addcdiv_(*lists), backend="fx_fuser")(*lists)
    assert torch.stack(lists[0]).eq(2).all()


def test_torchs_own_log_of_output_code_shows_the_kernels_and_their_caller(device, caplog):
    torch._logging.set_logs(output_code=True)
    output_code.addHandler(caplog.handler)
    try:
        torch.compile(torch.erf, backend="fx_fuser", mode="max-autotune-no-cudagraphs")(torch.ones(8, device=device))
    finally:
        output_code.removeHandler(caplog.handler)
        torch._logging.set_logs()
    assert "__global__" in caplog.text and "def run(inputs)" in caplog.text
