"""Changes between one process and the next, which a key must either name or refuse to stand for."""

import dataclasses
import functools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from fx_fuser.compat import aot_cache
from fx_fuser.frontend import cache_key, tracing
from fx_fuser.runtime.devices import device_of

pytestmark = pytest.mark.usefixtures("empty_graph_cache")


def restarted(fn, **settings):
    torch.compiler.reset()
    return torch.compile(fn, backend="fx_fuser", **settings)


def hits():
    return counters["aot_autograd"]["autograd_cache_hit"]


def with_gradient(fn, x):
    y = fn(x)
    return y, torch.autograd.grad(y.sum(), x)


def test_a_learning_rate_that_changes(device):
    def step(p, g, rate):
        p.mul_(1 - rate * 0.1)
        p.add_(g, alpha=-rate)

    g = torch.randn(4, device=device)
    for _ in range(2):
        fast = restarted(step)
        for rate in (0.1, 0.2, 0.3):
            got, want = torch.ones_like(g), torch.ones_like(g)
            fast(got, g, rate), step(want, g, rate)
            assert_close(got, want)


def test_a_float_that_tracing_leaves_open_is_served_warm(device):
    def fn(x, epsilon):
        return (x * x + epsilon).rsqrt()

    x = torch.randn(4, device=device)
    for _ in range(2):
        fast = restarted(fn, dynamic=True)
        for epsilon in (0.5, 3.0):
            assert_close(fast(x, epsilon), fn(x, epsilon))
    assert hits() == 1


factor = 1


@torch.library.custom_op("fx_fuser_tests::edited", mutates_args=())
def edited(x: torch.Tensor) -> torch.Tensor:
    return x * x


edited.register_fake(torch.empty_like)
edited.register_autograd(lambda ctx, gradient: gradient * factor)


@torch.compiler.allow_in_graph
def opaque(x):
    return x * factor


@torch.compiler.allow_in_graph
@functools.wraps(F.softsign)
def impostor(x):
    return x * factor


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: edited(x) + 1,
        lambda x: impostor(x) + 1,
        lambda x: checkpoint(lambda x: opaque(x).sin(), x, use_reentrant=False),
        lambda x: checkpoint(lambda x: edited(x).sin(), x, use_reentrant=False),
    ],
    ids=["custom gradient", "under torch's name", "allow_in_graph in a checkpoint", "custom op in a checkpoint"],
)
def test_foreign_code_that_is_edited_between_runs(fn, device, monkeypatch):
    x = torch.randn(4, device=device, requires_grad=True)
    for value in (1, 2):
        monkeypatch.setitem(globals(), "factor", value)
        assert_close(with_gradient(restarted(fn), x), with_gradient(fn, x))
    assert hits() == 0


def test_a_checkpoints_policy_is_asked_again(device):
    def fn(x):
        contexts = functools.partial(create_selective_checkpoint_contexts, policy)
        return checkpoint(lambda x: (x @ x).sin(), x, use_reentrant=False, context_fn=contexts)

    def policy(*unused, **more):
        return CheckpointPolicy.MUST_SAVE

    x = torch.randn(4, 4, device=device, requires_grad=True)
    for _ in range(2):
        assert_close(with_gradient(restarted(fn), x), with_gradient(fn, x))
    assert hits() == 0


def test_a_graph_with_a_custom_op_is_traced_again_but_not_compiled_again(device, monkeypatch):
    def fn(x):
        return edited(x * torch.tensor([2.0, 3.0], device=x.device)).sin()

    x = torch.randn(2, device=device, requires_grad=True)
    restarted(fn)(x)
    monkeypatch.delattr(tracing, "compile_graph")
    assert_close(with_gradient(restarted(fn), x), with_gradient(fn, x))


def test_a_literal_is_part_of_the_traced_graph(device):
    x = torch.randn(2, device=device)
    for literal in ([2.0, 3.0], [2.0, 4.0]):

        def fn(x, literal=literal):
            return edited(x) * torch.tensor(literal, device=x.device)

        assert_close(restarted(fn)(x), fn(x))


def test_attentions_precision_changed_between_runs(device):
    def fn(q):
        return F.scaled_dot_product_attention(q, q.flip(2), q)

    q = torch.randn(1, 2, 64, 16, dtype=torch.bfloat16, device=device) * 8
    for is_reduced in (True, False):
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(is_reduced)
        with sdpa_kernel(SDPBackend.MATH):
            got, want = restarted(fn)(q), fn(q)
    assert_close(got, want, atol=0.13, rtol=0.02)
    assert hits() == 0


def test_attentions_priority_changed_between_runs(device):
    q, kernels = torch.randn(1, 2, 8, 16, device=device), [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]
    F.scaled_dot_product_attention(q, q, q)  # on a GPU, a process's first call sets an order of its own
    for order in (kernels, kernels[::-1], kernels):
        with sdpa_kernel(order, set_priority=True):
            restarted(lambda q: F.scaled_dot_product_attention(q, q, q))(q)
    assert hits() == 1


def test_autocasts_type_and_the_default_dtype(device):
    def fn(x):
        return (x @ x).relu(), torch.ones(2, device=x.device) * 2

    fast, x = restarted(fn), torch.randn(8, 8, device=device)
    try:
        for narrow, default in [(torch.bfloat16, torch.float), (torch.half, torch.float), (torch.half, torch.double)]:
            torch.set_default_dtype(default)
            with torch.autocast(device, narrow):
                assert_close(fast(x), fn(x))
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_gpu_with_fewer_sms_shares_no_entry(device, monkeypatch):
    x = torch.ones(4, device=device)
    restarted(torch.sin)(x)
    gpu = device_of(x.device)
    monkeypatch.setattr(gpu, "target", dataclasses.replace(gpu.target, sm_count=gpu.target.sm_count // 2))
    restarted(torch.sin)(x)
    assert hits() == 0


def test_a_python_override_of_a_built_in_op_is_served_no_entry(device):
    x = torch.randn(4, device=device, requires_grad=True)
    restarted(torch.frac)(x)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("frac", lambda x: x * 3, f"Autograd{device.upper()}")
        restarted(torch.frac)(x)
    assert hits() == 0


def test_a_checkpoint_and_an_autograd_function_are_served_warm(device):
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2

    def fn(x):
        return Twice.apply(checkpoint(lambda x: F.gelu(x @ x), x, use_reentrant=False))

    x = torch.randn(4, 4, device=device, requires_grad=True)
    for _ in range(2):
        assert_close(with_gradient(restarted(fn), x), with_gradient(fn, x))
    assert hits() == 1


def test_a_torch_that_lacks_what_we_patch_gets_no_cache(device, monkeypatch, caplog):
    monkeypatch.delattr(aot_cache.AOTAutogradCache, "_get_tmp_dir_for_key")
    monkeypatch.delattr(aot_cache.AOTAutogradCache.__mro__[1], "_get_tmp_dir_for_key")
    x = torch.randn(4, device=device)
    for _ in range(2):
        assert_close(restarted(torch.sin)(x), x.sin())
    assert hits() == 0
    assert "has no AOTAutogradCache._get_tmp_dir_for_key" in caplog.text


def test_a_failure_to_make_a_key_costs_only_the_cache(device, monkeypatch, caplog):
    monkeypatch.setenv("FX_FUSER_STRICT", "0")
    monkeypatch.setattr(cache_key, "_source_digest", lambda: 1 // 0)
    x = torch.randn(4, device=device)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fx_fuser left")
        assert_close(restarted(torch.sin)(x), x.sin())
    assert "does not cache a graph, after ZeroDivisionError" in caplog.text
