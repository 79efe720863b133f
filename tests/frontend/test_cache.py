import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._functorch import config
from torch.nn.attention import SDPBackend, sdpa_kernel

from fx_fuser import backend
from fx_fuser.compile import segment
from fx_fuser.frontend import cache_key, tracing
from fx_fuser.options import Options
from fx_fuser.toolchain import cache


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FX_FUSER_CACHE_DIR", str(tmp_path))
    counters.clear()
    with config.patch(enable_autograd_cache=True, strict_autograd_cache=True):
        yield


def compile_anew(fn, **settings):
    torch.compiler.reset()
    return torch.compile(fn, backend="fx_fuser", **settings)


def hits():
    return counters["aot_autograd"]["autograd_cache_hit"]


def layer(x, weight):
    hidden = F.layer_norm(F.linear(x, weight), weight.shape[:1]) * torch.tensor([2.0], device=x.device)
    return hidden.masked_fill(hidden > 9, -torch.inf).softmax(-1).median(-1).values


def with_gradients(fn, *inputs):
    result = fn(*inputs)
    return result, torch.autograd.grad(result.square().sum(), inputs)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_second_compilation_neither_traces_nor_plans(device, monkeypatch, dynamic):
    x, weight = (torch.randn(shape, device=device, requires_grad=True) for shape in ((3, 5, 8), (16, 8)))
    first = with_gradients(compile_anew(layer, dynamic=dynamic), x, weight)
    with monkeypatch.context() as patch:
        patch.delattr(tracing, "compile_graph")
        patch.delattr(segment, "compile_variant")
        again = compile_anew(layer, dynamic=dynamic)
        torch.testing.assert_close(with_gradients(again, x, weight), first, rtol=0, atol=0)
    assert hits() == 1
    if dynamic:
        wider = torch.randn(21, 8, device=device, requires_grad=True)
        expected = with_gradients(layer, x, wider)
        torch.testing.assert_close(with_gradients(again, x, wider), expected, atol=1e-4, rtol=1e-4)


def test_a_reused_graph_still_counts_and_checks_its_writes(device):
    def fn(a, b):
        return a.add_(1) + b

    for _ in range(2):
        compiled = compile_anew(fn)
        a, b = torch.zeros(4, device=device), torch.ones(4, device=device)
        assert compiled(a, b).tolist() == [2] * 4
        assert (a.tolist(), a._version) == ([1] * 4, 1)
    assert hits() == 1
    assert compiled(a, a.view(4)).tolist() == [4] * 4


def test_a_reused_graph_draws_the_same_random_numbers(device):
    x, results = torch.ones(64, device=device), []
    for _ in range(2):
        torch.manual_seed(1)
        results.append(compile_anew(lambda x: F.dropout(x))(x))
    assert hits() == 1
    assert torch.equal(*results)


def test_a_long_chain_can_be_saved(device):
    def fn(x):
        for _ in range(250):
            x = -x + 1
        return x

    x = torch.arange(4, device=device)
    assert all(torch.equal(compile_anew(fn)(x), x) for _ in range(2))
    assert hits() == 1


def test_nothing_is_reused_across_options_versions_or_a_cleared_cache(device, monkeypatch):
    x = torch.ones(4, device=device)

    def fn(x):
        return x + 1

    compile_anew(fn)(x)
    compile_anew(fn, options={"exact_math": True})(x)
    cache.clear()
    compile_anew(fn)(x)
    monkeypatch.setattr(cache_key, "_source_digest", lambda: "another version")
    compile_anew(fn)(x)
    assert hits() == 0
    compile_anew(fn)(x)
    assert hits() == 1


def test_an_observer_sees_every_graph(device):
    roles = []

    def observed(gm, inputs):
        return backend.compile_module(gm, inputs, Options(), lambda role, fused: roles.append(role))

    for chosen in ("fx_fuser", observed, observed):
        torch.compiler.reset()
        torch.compile(lambda x: x + 1, backend=chosen)(torch.ones(4, device=device))
    assert roles == ["inference"] * 2


def test_a_reused_backward_reads_lazy_gradients_by_their_values(device):
    x = torch.randn(8, device=device, requires_grad=True)
    for _ in range(2):
        compiled = compile_anew(lambda x: x * 2)
        assert torch.autograd.grad(compiled(x).sgn().sum(), x)[0].tolist() == [0] * 8
        assert torch.autograd.grad(compiled(x), x, torch._neg_view(torch.ones_like(x)))[0].tolist() == [-2] * 8
    assert hits() == 1


def test_nothing_is_reused_for_inputs_that_overlap_in_another_way(device):
    def fn(a, b):
        return a.add_(1) * b

    def pair(shift):
        x = torch.arange(16.0, device=device)
        return (x[:8], x[shift : shift + 8]) if shift else (x[:8].clone(), x[8:].clone())

    for shift in (4, 2, 0, 3):
        assert torch.equal(compile_anew(fn)(*pair(shift)), fn(*pair(shift)))
    assert hits() == 0


def test_nothing_is_reused_under_another_choice_of_attention(device):
    def fn(x):
        return F.scaled_dot_product_attention(x, x, x)

    x = torch.randn(1, 2, 8, 16, device=device)
    compile_anew(fn)(x)
    with sdpa_kernel(SDPBackend.MATH):
        compile_anew(fn)(x)
    assert hits() == 0


def test_a_graph_is_not_reused_by_another_build_of_torch(device, monkeypatch):
    for version in ("one", "one", "other"):
        monkeypatch.setattr(torch.version, "git_version", version)
        assert compile_anew(lambda x: x + 1)(torch.zeros(1, device=device)).item() == 1
    assert hits() == 1
