import pytest
import torch
import torch.nn.functional as F

from fx_fuser.backend import compile_module
from fx_fuser.options import Options
from fx_fuser.passes.graph.schemas import named_arguments
from tests.support.watching import Watch, assert_close

LENGTH = 16


def attention_calls(mask_of, device, options=None):
    """Run attention and its backward under this mask, check them against eager, and return the calls that remain."""

    def fn(q, k, v):
        i, j = torch.arange(LENGTH, device=q.device)[:, None], torch.arange(LENGTH, device=q.device)
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask_of(i, j, q).expand(2, 1, LENGTH, LENGTH))

    graphs = []

    def backend(gm, inputs):
        return compile_module(gm, inputs, options or Options(), lambda role, graph: graphs.append(graph))

    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    inputs = [torch.randn(2, 2, LENGTH, 64, dtype=dtype, device=device, requires_grad=True) for _ in range(3)]
    results = [run(*inputs) for run in (torch.compile(fn, backend=backend), fn)]
    actual, expected = ((y, *torch.autograd.grad(y.sum(), inputs)) for y in results)
    torch.testing.assert_close(actual, expected, **({"atol": 0.04, "rtol": 0.04} if device == "cuda" else {}))
    assert results[0].stride() == results[1].stride()

    steps = [step for graph in graphs for step in graph.steps if isinstance(step, torch.fx.Node)]
    calls = [step for step in steps if "scaled_dot_product" in str(step.target)]
    named = [dict(zip((a.name for a in c.target._schema.arguments), c.args, strict=False)) | c.kwargs for c in calls]
    return [(call.get("attn_bias", call.get("attn_mask")) is not None, call.get("is_causal", False)) for call in named]


@pytest.mark.parametrize(
    ("mask_of", "has_mask", "is_causal"),
    [
        (lambda i, j, q: j <= i, False, True),
        (lambda i, j, q: i + j >= 0, False, False),
        (lambda i, j, q: (j <= i) & (j > i - 4), True, False),
        (lambda i, j, q: (j <= i) & (q[0, 0, 0, 0] < 100), True, False),
    ],
    ids=["causal", "open", "sliding window", "depends on an input"],
)
def test_a_constant_mask_becomes_a_flag_where_one_says_the_same(mask_of, has_mask, is_causal, device):
    assert attention_calls(mask_of, device) == [(has_mask, is_causal)] * 2


def test_exact_math_keeps_the_mask(device):
    assert attention_calls(lambda i, j, q: j <= i, device, Options(exact_math=True)) == [(True, False)] * 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="only CUDA's attention refuses such a mask")
def test_a_mask_that_repeats_along_the_keys_gets_a_fused_attention(device):
    assert attention_calls(lambda i, j, q: i >= 0, device) == [(False, False)] * 2


def test_a_large_score_shows_through_a_finite_bias(device):
    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, attn_mask=torch.full((8, 8), -65000.0, device=q.device).triu(1))

    q, v = torch.full((1, 1, 8, 8), 100.0, device=device), torch.randn(1, 1, 8, 8, device=device)
    k = torch.arange(8.0, device=device)[:, None] * q * 3
    torch.testing.assert_close(torch.compile(fn, backend="fx_fuser")(q, k, v), fn(q, k, v))


@pytest.mark.parametrize("scale", [0.0, -0.5, 1e-60])
def test_a_causal_mask_holds_under_a_scale_that_is_not_positive(device, scale):
    def fn(q):
        mask = torch.ones(6, 6, dtype=torch.bool, device=q.device).tril()
        return F.scaled_dot_product_attention(q, q, q, mask, scale=scale)

    q = torch.randn(1, 2, 6, 8, device=device)
    torch.testing.assert_close(torch.compile(fn, backend="fx_fuser")(q), fn(q))


@pytest.mark.parametrize("trains", [False, True])
def test_layers_with_one_mask_share_its_bias(trains, device):
    def fn(x, mask, other):
        for each in (mask, other, mask, mask):
            x = F.scaled_dot_product_attention(x, x, x, each)
        return x

    watch, x = Watch(), torch.randn(2, 2, 13, 64, device=device, requires_grad=trains)
    masks = [(torch.rand(2, 1, 13, 13, device=device) < 0.5) | torch.eye(13, device=device).bool() for _ in range(2)]
    results = [run(x, *masks) for run in (watch.compile(fn), fn)]
    assert_close(*([y, *(torch.autograd.grad(y.sum(), x) if trains else ())] for y in results))
    calls = [step for step in watch.graphs[0].steps if "scaled_dot_product" in str(getattr(step, "target", ""))]
    biases = [given.get("attn_bias", given.get("attn_mask")) for given in map(named_arguments, calls)]
    assert [biases.index(bias) for bias in biases] == [0, 1, 0, 0]
