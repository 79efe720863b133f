"""A returned view of an input shows the caller's elements, wherever in its storage that input starts."""

import pytest
import torch

from fx_fuser.passes.host import recordings
from tests.support.writing import add_into


def unchanged(x, y):
    return y * 2, x.view(-1, x.shape[0])


def added_to(x, y):
    x.add_(y)
    return (x.view(-1, x.shape[0]),)


def overwritten(x, y):
    x.copy_(y)
    return x[x.shape[0] // 2 :], y[x.shape[0] // 3 :]


def partly_written(x, y):
    flat = x.view(-1, x.shape[0])
    flat.chunk(3)[0].add_(1)
    return flat, x.chunk(2, 1)[1], x @ y.T


def as_integers(x, y):
    return y * 2, x.view(torch.int32).view(-1, x.shape[0])


def written_by_a_custom_op(x, y):
    add_into(x, y)
    return x.sum(0), x[1 : x.shape[0] - 1]


def assert_same_views(compiled, fn, make):
    for offset, shape in ((3, (6, 18)), (3, (6, 18)), (8, (6, 18)), (5, (9, 20))):
        outcomes = []
        for run in (compiled, fn):
            torch.manual_seed(0)
            x, y = make(offset, shape)
            results = run(x, y)
            outcomes.append((x, results, [(result.storage_offset(), result.stride()) for result in results]))
        torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-4)


def at_offset(device, trains=False):
    def make(offset, shape):
        whole = torch.randn(offset + shape[0] * shape[1], device=device, requires_grad=trains).clone()
        return whole[offset:].view(shape), torch.randn(shape, device=device)

    return make


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
@pytest.mark.parametrize("fn", [unchanged, added_to, overwritten, partly_written, as_integers, written_by_a_custom_op])
def test_with_symbolic_sizes(fn, mode, device):
    compiled = torch.compile(fn, backend="fx_fuser", mode=mode, dynamic=True, fullgraph=True)
    assert_same_views(compiled, fn, at_offset(device))


def test_when_autograd_makes_the_write(device):
    compiled = torch.compile(added_to, backend="fx_fuser", dynamic=True, fullgraph=True)
    assert_same_views(compiled, added_to, at_offset(device, trains=True))


def test_an_input_with_gaps(device):
    def make(offset, shape):
        return torch.randn(shape[0], offset + shape[1], device=device)[:, offset:], torch.randn(shape, device=device)

    assert_same_views(torch.compile(overwritten, backend="fx_fuser", dynamic=True), overwritten, make)


def test_no_recording_makes_such_a_view(device, monkeypatch):
    made, stretch = [], recordings.Stretch
    monkeypatch.setattr(recordings, "Stretch", lambda **fields: made.append(stretch(**fields)) or made[-1])
    torch.compile(unchanged, backend="fx_fuser", mode="reduce-overhead", dynamic=True)(*at_offset(device)(3, (6, 18)))
    assert [len(piece.stack_traces) for piece in made] == [1]  # one for each of its results
