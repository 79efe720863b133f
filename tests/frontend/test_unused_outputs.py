"""An output that the caller does not differentiate gets no gradient of zeros."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo import compiled_autograd
from torch._dynamo.utils import counters
from torch.profiler import ProfilerActivity, profile

from fx_fuser.compile import segment
from tests.frontend.test_saved import reloaded
from tests.support.watching import Watch, assert_close

ROWS, CLASSES = 72, 1024
USES = {
    "loss": lambda loss, penalty, logits, features: loss,
    "both losses": lambda loss, penalty, logits, features: loss + penalty,
    "loss and logits": lambda loss, penalty, logits, features: loss + logits[3].sum(),
    "features": lambda loss, penalty, logits, features: features.square().mean(),
    "all": lambda *outputs: sum(x.mean() for x in outputs),
}


def model(x, head, side, labels):
    logits = x @ head
    return F.cross_entropy(logits, labels), x.square().mean(), logits, (x @ side).tanh().t().contiguous().t()


def inputs(device, rows=ROWS):
    floats = (torch.randn(shape, device=device, requires_grad=True) for shape in ((rows, 20), (20, CLASSES), (20, 80)))
    return *floats, torch.randint(CLASSES, (rows,), device=device)


def gradients(fn, arguments, use):
    return torch.autograd.grad(USES[use](*fn(*arguments)), arguments[:3], materialize_grads=True)


def assert_lean(fn, arguments):
    """The side's two matmuls are gone, and nothing as large as the logits is filled."""
    loss = fn(*arguments)[0]
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as trace:
        found = torch.autograd.grad(loss, arguments[:3])
    assert_close(found, gradients(model, arguments, "loss"))
    assert not [x for x in trace.events() if x.name == "aten::zero_" and x.input_shapes[0][-1:] == [CLASSES]]
    assert sum(event.name == "aten::mm" for event in trace.events()) <= 2


def test_any_outputs_can_be_used_on_a_cold_start_and_a_warm_one(device, empty_graph_cache):
    arguments = inputs(device)
    for mode in (None, None, "reduce-overhead"):
        torch.compiler.reset()
        compiled = torch.compile(model, backend="fx_fuser", mode=mode)
        for use in (*USES, *USES, *USES):
            torch.compiler.cudagraph_mark_step_begin()
            assert_close(gradients(compiled, arguments, use), gradients(model, arguments, use))
        assert_lean(compiled, arguments)
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1


def test_no_kernel_reads_the_zeros(device):
    watch, arguments = Watch(), inputs(device)
    watch.compile(model)(*arguments)

    def large_inputs(graph):
        given = (x for step in graph.steps if hasattr(step, "conversion") for x in step.conversion.arguments)
        return {x.name for x in given if x.name.startswith("tangents") and x.meta["val"].dim()}

    assert [len(large_inputs(graph)) for graph in watch.graphs] == [0, 2, 0]


@torch._dynamo.config.patch(enable_aot_compile=True)
def test_a_saved_program_has_both_backwards_at_any_size(device, tmp_path, monkeypatch):
    examples = inputs(device)
    for x in (examples[0], examples[3]):
        torch._dynamo.mark_dynamic(x, 0)
    load = reloaded(model, examples, tmp_path)
    monkeypatch.setattr(segment, "compile_variant", None)
    loaded, arguments = load(), inputs(device, 19)
    assert_lean(loaded, arguments)
    assert_close(gradients(loaded, arguments, "features"), gradients(model, arguments, "features"))


@pytest.mark.filterwarnings("ignore:.*Dynamo")
def test_compiled_autograd_still_gets_its_zeros(device):
    arguments = inputs(device)
    loss = torch.compile(model, backend="fx_fuser")(*arguments)[0]
    with compiled_autograd._enable(lambda graph: graph):
        loss.backward()
    assert_close([x.grad for x in arguments[:3]], gradients(model, arguments, "loss"))
