import copy
import logging

import pytest
import torch
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import fx_fuser
from fx_fuser.frontend import captured

TRACERS = {
    "symbolic_trace": lambda module, args: fx.symbolic_trace(module),
    "make_fx": lambda module, args: make_fx(module)(*copy.deepcopy(args)),
    "export": lambda module, args: torch.export.export(module, copy.deepcopy(args)).module(),
}


@pytest.fixture(params=TRACERS)
def trace(request):
    return TRACERS[request.param]


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 20)
        self.register_buffer("scale", torch.rand(20))

    def forward(self, x):
        return (self.linear(x.relu() + 1) * self.scale).relu()


class Nested(nn.Module):
    def forward(self, pair, named):
        return {"sum": pair[0] + pair[1] * named["w"], "rest": (pair[0], None, 3)}


class Mutating(nn.Module):
    def forward(self, x, y):
        return x.add_(y), (x * 2).relu_()


def calls(module):
    return [getattr(node.target, "__name__", "") for node in module.graph.nodes if node.op == "call_function"]


def graph_only(fused):
    """Makes it an error to go around the module's own graph."""
    fused.compiled = None
    return fused


def test_each_segment_is_one_call_and_the_original_is_untouched(trace, device):
    model, x = Layer().to(device), torch.randn(20, 16, device=device)  # enough rows for the library
    gm = trace(model, (x,))
    before = gm.code, str(gm.graph), dict(gm.state_dict(keep_vars=True))
    fused = fx_fuser.fuse(gm, [x])
    assert isinstance(fused, fx.GraphModule)
    fused.graph.lint()
    assert [name for name in calls(fused) if name not in ("checked_tensors", "getitem", "t.default")] == [
        "fused",
        "addmm.default",
        "fused",
    ]
    with torch.no_grad():
        assert_close(graph_only(fused)(x), model(x))
    assert (gm.code, str(gm.graph)) == before[:2]
    for state in (gm.state_dict(keep_vars=True), fused.state_dict(keep_vars=True)):
        assert {name: id(x) for name, x in state.items()} == {name: id(x) for name, x in before[2].items()}


def test_parameters_and_buffers_stay_live(trace, device):
    model, x = Layer().to(device), torch.randn(4, 16, device=device)
    gm = trace(model, (x,))
    fused = graph_only(fx_fuser.fuse(gm, [x]))
    with torch.no_grad():
        old = fused(x)
        model.linear.weight.mul_(2)
        name, buffer = next(gm.named_buffers())
        setattr(gm, name, buffer + 1)
        assert_close(fused(x), gm(x))
        assert not torch.allclose(fused(x), old)


def test_gradients_flow_although_the_examples_needed_none(trace, device):
    model, x = Layer().to(device), torch.randn(4, 16, device=device)
    gm = trace(model, (x,))
    with torch.no_grad():
        fused = fx_fuser.fuse(gm, [x])
    leaves = [x.requires_grad_(), *model.parameters()]
    assert "CompiledFunction" in fused(x).grad_fn.name()
    assert_close(torch.autograd.grad(fused(x).sum(), leaves), torch.autograd.grad(model(x).sum(), leaves))
    with pytest.raises(ValueError, match="computes no gradient"):
        fx.Interpreter(fused).run(x)


def test_nested_inputs_and_outputs(trace, device):
    a, b, w = torch.randn(3, 4, 16, device=device).unbind()
    args = ([a.clone(), b.clone()], {"w": w.clone()})
    result = graph_only(fx_fuser.fuse(trace(Nested(), args), args))(*args)
    assert_close(result["sum"], a + b * w)
    assert result["rest"][0] is args[0][0] and result["rest"][1:] == (None, 3)


def test_a_mutated_input_is_written_once_and_gets_a_new_version(trace, device):
    x, y = torch.randn(4, 16, device=device), torch.randn(4, 16, device=device)
    expected, version = x + y, x._version
    fused = graph_only(fx_fuser.fuse(trace(Mutating(), (x, y)), (x, y)))
    assert x._version == version
    same, doubled = fused(x, y)
    assert same is x and x._version > version
    assert_close((x, doubled), (expected, (expected * 2).relu()))


@pytest.mark.parametrize("fn", [lambda x: x.add_(1)[1], lambda x: x.t_() + 1], ids=["view", "metadata"])
def test_mutations_that_a_graph_cannot_express(fn, device):
    x = torch.randn(4, 16, device=device)
    twin = x.clone()
    got, expected = fx_fuser.fuse(fx.symbolic_trace(fn), [x])(x), fn(twin)
    assert_close((got, x), (expected, twin))
    assert (got._base is x) == (expected._base is twin)


def test_inputs_unlike_the_examples_are_compiled_for(device):
    def fn(x, y, scale=2):
        return (x + y).sum(0) * scale / x.shape[0]

    x, y = torch.randn(16, 16, device=device), torch.randn(16, 16, device=device)
    fused = fx_fuser.fuse(fx.symbolic_trace(fn), [x, x, 2])
    for args in [(x, x, 2), (x, y, 2), (x, x, 3), (x, x), (x.t(), y.double(), 2), (x[:5], y[0], 2)]:
        assert_close(fused(*args), fn(*args))
    assert_close(graph_only(fused)(x, scale=2, y=x), fn(x, x))


def test_an_exported_module_keeps_its_keywords_and_its_checks(device):
    class Scaled(nn.Module):
        def forward(self, x, *, by):
            return x * by / x.shape[0] + torch.tensor([2.0], device=device)

    x, by = torch.randn(4, 16, device=device), torch.randn(16, device=device)
    fused = fx_fuser.fuse(torch.export.export(Scaled(), (x,), {"by": by}).module(), [x, by])
    assert_close(fused(x, by=by), x * by / 4 + 2)
    with pytest.raises((AssertionError, RuntimeError), match="4"):
        fused(x[:3], by=by)


def test_training_mode_and_running_statistics(device):
    model, x = nn.Sequential(nn.BatchNorm1d(16)).to(device), torch.randn(8, 16, device=device)
    twin = copy.deepcopy(model)
    fused = fx_fuser.fuse(fx.symbolic_trace(model), [x])
    with torch.no_grad():
        assert_close(fused(x), twin(x))
        assert_close(model.state_dict(), twin.state_dict())
        assert_close(fused.eval()(x), twin.eval()(x))


def test_autocast_and_data_dependent_sizes(device):
    model, x = Layer().to(device), torch.randn(4, 16, device=device)
    fused = fx_fuser.fuse(fx.symbolic_trace(model), [x])
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        assert_close(fused(x), model(x))
    positives = fx_fuser.fuse(fx.symbolic_trace(lambda x: x[x > 0] * 2), [x])
    assert_close(positives(-x), x[x < 0] * -2)


def test_a_copy_has_its_own_parameters(device):
    model, x = Layer().to(device), torch.randn(4, 16, device=device)
    fused = fx_fuser.fuse(fx.symbolic_trace(model), [x])
    twin = graph_only(copy.deepcopy(fused))
    with torch.no_grad():
        expected = model(x)
        model.linear.weight.zero_()
        assert_close(twin(x), expected)


def test_a_fused_module_can_be_explained(device):
    x = torch.randn(4, 16, device=device)
    report = fx_fuser.explain(fx_fuser.fuse(fx.symbolic_trace(lambda x: x.relu() + 1), [x]), x)
    assert len(report.kernels) == 1 and not report.fallbacks


def test_cpu_tensors_without_the_emulator_get_one_notice(monkeypatch, caplog):
    monkeypatch.setenv("FX_FUSER_EMULATE", "0")
    captured._notice_no_gpu.cache_clear()
    model, x = Layer(), torch.randn(4, 16)
    with caplog.at_level(logging.WARNING, "fx_fuser"):
        assert_close(fx_fuser.fuse(fx.symbolic_trace(model), [x])(x), model(x))
    assert sum("FX_FUSER_EMULATE" in record.getMessage() for record in caplog.records) == 1


def test_bad_arguments_are_named():
    gm, x = fx.symbolic_trace(Layer()), torch.randn(4, 16)
    with pytest.raises(TypeError, match="got a Layer: trace it first"):
        fx_fuser.fuse(Layer(), [x])
    with pytest.raises(TypeError, match="list or a tuple, not a Tensor"):
        fx_fuser.fuse(gm, x)
    with pytest.raises(ValueError, match=r"no option 'fast'.*exact_math"):
        fx_fuser.fuse(gm, [x], fast=True)
    for examples in ([], [x.t()]):
        with pytest.raises(ValueError, match="does not run on these example inputs"):
            fx_fuser.fuse(gm, examples)


def test_overlapping_inputs_are_right(device):
    gm = fx.symbolic_trace(lambda x, y: x.add_(1) * y)
    base, other = torch.randn(32, device=device), torch.randn(16, device=device)
    twin = base.clone()
    assert_close(fx_fuser.fuse(gm, [base[:16], base[8:24]])(base[:16], base[8:24]), gm(twin[:16], twin[8:24]))
    assert_close(base, twin)
    assert_close(fx_fuser.fuse(gm, [base[:16], other])(base[:16], base[8:24]), gm(twin[:16], twin[8:24]))
    assert_close(base, twin)


def test_each_call_draws_new_random_numbers(device):
    x = torch.ones(64, 16, device=device)
    fused = graph_only(fx_fuser.fuse(fx.symbolic_trace(nn.Dropout(0.5)), [x]))
    first, second = fused(x), fused(x)
    assert first.unique().tolist() == [0, 2] and not torch.equal(first, second)


@pytest.mark.parametrize("early", [False, True], ids=["added after", "added before"])
@torch.no_grad()
def test_a_hook_runs_on_every_call_while_it_is_there(device, early):
    gm, x, seen = fx.symbolic_trace(Layer().to(device)), torch.randn(4, 16, device=device), []
    plain = gm(x)

    def add_hook():
        return gm.linear.register_forward_hook(lambda module, inputs, result: seen.append(result) or -result)

    handle = add_hook() if early else None
    fused = fx_fuser.fuse(gm, [x])
    handle = handle or add_hook()
    results = [fused(x), fused(x), gm(x)]
    assert_close(results[:2], results[2:] * 2)
    assert_close(seen[:2], seen[2:] * 2)
    handle.remove()
    assert_close(fused(x), plain)


def test_a_setting_that_is_a_list_may_change(device):
    gm, x = fx.symbolic_trace(nn.Sequential(nn.Upsample(size=[4, 4]))), torch.randn(1, 1, 2, 2, device=device)
    fused = fx_fuser.fuse(gm, [x])
    gm.get_submodule("0").size[0] = 6
    assert_close(fused(x), gm(x))


def test_a_shallow_copy_takes_any_call(device):
    gm, x = fx.symbolic_trace(Layer().to(device)), torch.randn(4, 16, device=device)
    assert_close(copy.copy(fx_fuser.fuse(gm, [x]))(x[:3]), gm(x[:3]))
