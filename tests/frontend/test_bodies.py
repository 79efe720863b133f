"""Branches, loops and nested regions: their bodies become kernels, forward and backward."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop
from torch.nn import functional as F

import fx_fuser
from fx_fuser.frontend import compiled


@torch.compiler.nested_compile_region
def layer(x, w):
    return x + F.silu(F.layer_norm(x, (8,)) @ w) * 2


def nested(x, w):
    return layer(layer(layer(x, w), w), w)


def branch(x, w):
    return torch.cond(x.sum() > 0, lambda x: (x @ w).erf() * 2, lambda x: x.softmax(-1) * w[0], (x,))


def loop(x, w):
    start = torch.zeros((), dtype=torch.int64, device=x.device)
    return while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, (x @ w).tanh() + 1), (start, x))[1]


def recurrence(x, w):
    last, rows = scan(lambda h, row: ((h * w[0] + row).tanh(), h * row), torch.ones_like(x[0]), x)
    return rows + last


def each_row(x, w):
    return map_rows(lambda row, w: (row.view(2, 4).sin() * w[:2, :4]).flatten(), x, w)


PROGRAMS = [nested, branch, loop, recurrence, each_row]


def results(fn, x, w):
    y = fn(x, w)
    return y, torch.autograd.grad(y.t().square().sum(), (x, w))


def inputs(device, rows=5, sign=1):
    return [(x * sign).requires_grad_() for x in (torch.rand(rows, 8, device=device), torch.randn(8, 8, device=device))]


@pytest.mark.parametrize("fn", PROGRAMS)
def test_values_and_gradients_are_eagers_and_a_second_start_compiles_nothing(
    fn, device, empty_graph_cache, monkeypatch
):
    cases = [inputs(device, sign=sign) for sign in (1, -1)]
    expected = [results(fn, *case) for case in cases]
    for _ in range(2):
        torch.compiler.reset()
        fast = torch.compile(fn, backend="fx_fuser", fullgraph=True)
        torch.testing.assert_close([results(fast, *case) for case in cases], expected, rtol=1e-4, atol=1e-4)
        monkeypatch.setattr(compiled, "fuse_segments", None)
    assert not counters["aot_autograd"]["autograd_cache_bypass"]


@pytest.mark.parametrize(("fn", "runs"), [(nested, 3), (branch, 1), (loop, 7), (recurrence, 5), (each_row, 5)])
def test_the_report_has_each_run_of_a_body(fn, runs, device):
    report = fx_fuser.explain(fn, *(x.detach() for x in inputs(device)))
    assert [graph.role for graph in report.graphs] == ["inference", *["body"] * runs]
    assert report.kernels and not report.fallbacks


def test_a_region_is_compiled_once_for_all_its_calls_and_sizes(device, monkeypatch):
    roles, fuse = [], compiled.fuse_segments
    monkeypatch.setattr(compiled, "fuse_segments", lambda g, c, *more: roles.append(c.role) or fuse(g, c, *more))
    fast = torch.compile(nested, backend="fx_fuser", fullgraph=True)
    with torch.no_grad():
        for rows in (5, 11):
            x, w = (x.detach() for x in inputs(device, rows))
            torch._dynamo.mark_dynamic(x, 0)
            torch.testing.assert_close(fast(x, w), nested(x, w), rtol=1e-4, atol=1e-4)
    assert roles == ["body", "inference"]


def test_a_branch_that_is_not_taken_draws_no_random_number(device):
    fast = torch.compile(lambda x: torch.cond(x[0] > 0, torch.rand_like, torch.neg, (x,)), backend="fx_fuser")
    x, state = torch.ones(64, device=device), torch.get_device_module(device)
    fast(x)
    before = state.get_rng_state() if device == "cuda" else torch.get_rng_state()
    assert torch.equal(fast(-x), x)
    assert torch.equal(before, state.get_rng_state() if device == "cuda" else torch.get_rng_state())
    assert not torch.equal(fast(x), fast(x))
