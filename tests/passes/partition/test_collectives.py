"""A collective starts no later, and is waited for no earlier, than in the traced graph."""

import re

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fx_fuser.frontend.compiled import compile_graph
from fx_fuser.frontend.graph import FusedSegment, op_name
from fx_fuser.options import Options, Settings
from fx_fuser.passes.pipeline import Context

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")


def start(x):
    return torch.ops._c10d_functional.all_reduce(x, "sum", "0")


def wait(x):
    return torch.ops._c10d_functional.wait_tensor(x)


def emitted_order(fn, device):
    """The collectives and waits in the text that runs, and between them each segment's ops."""
    gm = make_fx(fn, tracing_mode="fake")(*torch.randn(2, 8, 8, device=device).clone().unbind())
    compiled = compile_graph(gm, Context(Settings.resolve(Options())))
    segments = (step.segment for step in compiled.fused.steps if isinstance(step, FusedSegment))
    calls = re.findall(r"(all_reduce|wait_tensor|CompiledSegment)_\d+\.\w+\(", compiled.graph.listing.source)
    return [set(map(op_name, next(segments).nodes)) if call == "CompiledSegment" else call for call in calls]


def test_work_between_a_start_and_its_wait_stays_there(device):
    def fn(x, y):
        pending = start(x.sin())
        meanwhile = y.exp().cumsum(0)
        return [wait(pending) * meanwhile]

    assert emitted_order(fn, device) == [{"sin"}, "all_reduce", {"exp", "cumsum"}, "wait_tensor", {"mul"}]


def test_later_work_does_not_hold_up_a_start(device):
    def fn(x, y):
        first, second = start(x.sin()), start(x.cos())
        small = y.exp()
        done = wait(first).tanh()
        return [small, done + wait(second)]

    expected = [{"sin"}, "all_reduce", {"cos"}, "all_reduce", {"exp"}, "wait_tensor", {"tanh"}, "wait_tensor", {"add"}]
    assert emitted_order(fn, device) == expected


def test_work_from_before_a_start_still_fuses_with_what_follows_the_wait(device):
    def fn(x, y):
        residual = y.exp()
        return [wait(start(x)) + residual]

    assert emitted_order(fn, device) == ["all_reduce", "wait_tensor", {"exp", "add"}]
