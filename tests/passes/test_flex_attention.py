"""FlexAttention runs as torch's kernel on a GPU, and is reported as a fallback where it has none."""

import pytest
import torch
from torch import fx
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fx_fuser
from fx_fuser.frontend import compiled
from fx_fuser.passes import flex_attention as flex

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch's kernels for it need a GPU")
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def attend(x, slopes, mask):
    q, k, v = (x * 0.5).transpose(1, 2).split([4, 2, 2], 1)

    def capped(score, batch, head, i, j):
        return 20 * torch.tanh(score / 20) + slopes[head] * (j - i) / 64

    return flex_attention(q, k, v, capped, mask, enable_gqa=True).sin()


def inputs(device, length, dtype=torch.float32, grad=False):
    document = torch.arange(length, device=device) // 100
    mask = create_block_mask(lambda b, h, i, j: (i >= j) & (document[i] == document[j]), 1, 1, length, length, device)
    x = torch.randn(2, length, 8, 32, device=device, dtype=dtype, requires_grad=grad)
    return x, torch.rand(4, device=device, requires_grad=grad), mask


def results(fn, x, slopes, mask):
    y = fn(x, slopes, mask)
    return y, *torch.autograd.grad(y.float().square().mean() * 100, (x, slopes))


def test_without_a_kernel_it_warns_once_and_is_a_fallback(device, monkeypatch, caplog):
    monkeypatch.setattr(flex, "DEVICE_TYPES", ())
    flex._warn_once.cache_clear()
    case = inputs(device, 130)
    torch.testing.assert_close(torch.compile(attend, backend="fx_fuser")(*case), attend(*case))
    report = fx_fuser.explain(attend, *case)
    assert [(step.op, "every score" in step.reason) for step in report.fallbacks] == [("flex_attention", True)]
    assert caplog.text.count("FlexAttention unfused") == 1


def test_the_quick_tanh_keeps_its_bound():
    gm = fx.symbolic_trace(lambda x: torch.ops.aten.tanh.default(x))
    flex._quicken_tanh(gm.graph)
    gm.recompile()
    x = torch.cat([torch.linspace(-12, 12, 100001), torch.tensor([-torch.inf, -1e30, 1e-30, 1e30, torch.inf])])
    assert "tanh" not in gm.code and (gm(x) - x.double().tanh()).abs().max() < 3e-7


@needs_gpu
@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, False), (torch.float16, False), (torch.float16, True)])
def test_values_and_gradients_are_eagers(dtype, dynamic, caplog):
    flex._warn_once.cache_clear()
    fast = torch.compile(attend, backend="fx_fuser", fullgraph=True, dynamic=dynamic)
    tolerance = 1e-4 if dtype == torch.float32 else 4e-3
    for length in (300, 333)[: 1 + dynamic]:
        case = inputs("cuda", length, dtype, grad=True)
        torch.testing.assert_close(results(fast, *case), results(attend, *case), rtol=tolerance, atol=tolerance)
    assert "unfused" not in caplog.text


@needs_gpu
def test_it_is_a_library_call_between_our_kernels():
    report = fx_fuser.explain(attend, *inputs("cuda", 300, torch.float16, grad=True))
    assert [step.op for step in report.library_calls] == ["flex_attention", "flex_attention_backward"]
    assert report.kernels and not report.fallbacks


def test_its_graph_has_the_same_key_each_time(device, empty_graph_cache, monkeypatch):
    monkeypatch.setattr(flex, "DEVICE_TYPES", ())
    case = inputs(device, 130)
    for _ in range(2):
        torch.compiler.reset()
        torch.testing.assert_close(torch.compile(attend, backend="fx_fuser")(*case), attend(*case))
        monkeypatch.setattr(compiled, "fuse_segments", None)


@needs_gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_second_start_compiles_nothing(mode, empty_graph_cache, monkeypatch):
    """It does not matter that the process has met a Triton kernel which cannot be saved."""
    monkeypatch.setitem(kernel_side_table.id_to_kernel, -1, object())
    case = inputs("cuda", 300, torch.float16, grad=True)
    for _ in range(2):
        torch.compiler.reset()
        fast = torch.compile(attend, backend="fx_fuser", fullgraph=True, mode=mode)
        for _ in range(3):
            torch.testing.assert_close(results(fast, *case), results(attend, *case), rtol=4e-3, atol=4e-3)
        monkeypatch.setattr(compiled, "fuse_segments", None)


@needs_gpu
def test_one_query_with_a_constant_and_the_log_of_the_sum(caplog):
    def step(q, k):
        def scaled(score, *_):
            return score * torch.tensor(0.5, device="cuda")

        out, log_sum = flex_attention(q[..., 1:], k, k, scaled, return_lse=True)
        return out + log_sum[..., None]

    flex._warn_once.cache_clear()
    q, k = torch.randn(2, 4, 1, 33, device="cuda"), torch.randn(2, 4, 200, 32, device="cuda")
    torch.testing.assert_close(torch.compile(step, backend="fx_fuser")(q, k), step(q, k), rtol=1e-4, atol=1e-4)
    assert "unfused" not in caplog.text
