"""Work that a compiled function puts on another stream stays there, in eager's order."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch.fx.traceback import annotate
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fx_fuser.compat.streams import table
from fx_fuser.compile.segment import CompiledSegment
from fx_fuser.frontend import streams
from tests.support.watching import Watch, needs_gpu

DELAY = 400_000_000  # cycles, or about a fifth of a second


def test_each_stretch_is_fused_and_runs_under_its_stream(device, monkeypatch):
    """Dynamo marks a stream's nodes with this very annotation, so no GPU is needed."""
    log, current = [], [None]

    @contextmanager
    def stream(number):
        current.append(number)
        yield
        current.pop()

    def fn(x, w):
        a = x.sin() + 1
        with annotate({"stream": 7}):
            with torch.no_grad():
                scale = a.abs().sum()
            b = checkpoint(lambda a: (a @ w).cos() * scale, a, use_reentrant=False)
        return (a + b).relu()

    watch, add = Watch(), CompiledSegment.add

    def add_logged(segment, *arguments):
        add(segment, *arguments)
        run = segment.run
        segment.run = lambda *given: log.append(current[-1]) or run(*given)

    monkeypatch.setattr(streams, "numbered_stream", stream)
    monkeypatch.setattr(CompiledSegment, "add", add_logged)
    x, w = torch.randn(4, 4, device=device, requires_grad=True), torch.randn(4, 4, device=device)
    got, want = watch.compile(fn, fullgraph=True)(x, w), fn(x, w)
    assert log == [None, 7, 7, None]
    assert_close(*((y, torch.autograd.grad(y.sum(), x)) for y in (got, want)))


def test_records_and_waits_keep_their_place_among_the_writes(device, monkeypatch):
    x, seen = torch.zeros(4, device=device), []
    event = SimpleNamespace(record=lambda stream: seen.append(x[0].item()), wait=lambda stream: x.add_(10))
    monkeypatch.setattr(table, "get_external_object_by_index", lambda number: event)

    def fn(x):
        x.add_(1)
        torch.ops.streams.record_event(0, 1)
        torch.ops.streams.wait_event(0, 1)
        return x.mul_(2) + 1

    assert torch.compile(fn, backend="fx_fuser", fullgraph=True)(x).tolist() == [23] * 4
    assert seen == [1]


@needs_gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_work_on_a_side_stream_follows_what_that_stream_holds(mode):
    side = torch.cuda.Stream()

    def fn(x, y):
        with torch.cuda.stream(side):
            late = x * 2 + 1
        early = y.sin()
        torch.cuda.current_stream().wait_stream(side)
        return late + early

    def outcome(f):
        x, y = torch.zeros(2, 1024, device="cuda")
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(DELAY)
            x.fill_(5)
        return f(x, y).clone()

    fast = torch.compile(fn, backend="fx_fuser", mode=mode)
    for _ in range(3):  # while the first call compiles, the delay runs out
        assert_close(outcome(fast), outcome(fn))


@needs_gpu
def test_a_write_comes_before_the_event_that_follows_it():
    side, event = torch.cuda.Stream(), torch.cuda.Event()

    def fn(x):
        x.add_(1)
        event.record()
        side.wait_event(event)
        with torch.cuda.stream(side):
            return x * 2

    def outcome(f):
        x = torch.zeros(1024, device="cuda")
        torch.cuda._sleep(DELAY)
        result = f(x)
        torch.cuda.synchronize()
        return x, result

    fast = torch.compile(fn, backend="fx_fuser")
    for _ in range(3):
        assert_close(outcome(fast), outcome(fn))


@needs_gpu
def test_training_across_streams():
    watch, side = Watch(), torch.cuda.Stream()

    def fn(x, w):
        main = torch.cuda.current_stream()
        hidden = x.sin()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            branch = (hidden @ w).tanh()
        trunk = hidden.cos()
        main.wait_stream(side)
        return (trunk * branch).sum()

    x, w = (torch.randn(64, 64, device="cuda", requires_grad=True) for _ in range(2))
    fast = watch.compile(fn)
    for _ in range(2):
        assert_close(*(torch.autograd.grad(f(x, w), (x, w)) for f in (fast, fn)), atol=1e-4, rtol=1e-4)
    watch.assert_fused()
