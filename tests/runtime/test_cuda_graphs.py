"""Which graphs may be recorded, and on a GPU, that replays do what the graphs do."""

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

from fx_fuser.backend import backend
from fx_fuser.passes.host import recordings
from fx_fuser.passes.host.device_ints import move_counters
from fx_fuser.runtime import cuda_graphs

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs need a GPU")
STEPS = 5  # one to warm up and one to record; the recording is replayed at once


@torch.library.custom_op("fx_fuser_tests::count_on_host", mutates_args=["x"], tags=[torch.Tag.cudagraph_unsafe])
def count_on_host(x: torch.Tensor) -> None:
    x.add_(int(x.max()))


def around_an_unsafe_op(x, w):
    x.mul_(0.5)
    count_on_host(x)
    return (x @ w).sin()


def around_nonzero(x, w):
    y = (x @ w).relu()
    return (y * y[y > 0.5].mean()) @ w


def around_a_branch(x, w):
    y = (x @ w).tanh()
    return torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,)) @ w


def writes_through_a_view_after_a_cut(x, w):
    row = x[1]
    count_on_host(y := row @ w)
    row.add_(y)
    return x @ w


@torch.compiler.nested_compile_region
def layer(x, w):
    return (x @ w).tanh() * 2


def with_a_region(x, w):
    return layer(layer(x, w), w) * x.shape[0] ** -0.5


CUT = {around_an_unsafe_op: 2, around_nonzero: 2, around_a_branch: 2, writes_through_a_view_after_a_cut: 2}


@pytest.fixture
def pieces(monkeypatch):
    made, stretch = [], recordings.Stretch
    monkeypatch.setattr(recordings, "Stretch", lambda **fields: made.append(stretch(**fields)) or made[-1])
    return made


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("fn", "count"), [*CUT.items(), (with_a_region, 1)])
def test_a_graph_is_recorded_around_the_hosts_work(fn, count, dynamic, device, pieces, replays):
    compiled = torch.compile(fn, backend=backend, mode="reduce-overhead", fullgraph=True, dynamic=dynamic)
    x, w = torch.empty(68, 72, device=device), torch.randn(72, 72, device=device) / 8  # for the library's matmuls
    for _ in range(STEPS):
        expected = x.normal_().clone()
        torch.testing.assert_close((compiled(x, w), x), (fn(expected, w), expected), rtol=1e-4, atol=1e-4)
    assert len(pieces) == count
    assert len(replays) == (count * (STEPS - 1) if device == "cuda" else 0)


@pytest.mark.parametrize("fn", [around_nonzero, around_a_branch])
def test_a_graph_in_pieces_trains(fn, device):
    compiled, w = recorded(fn), nn.Parameter(torch.randn(8, 8, device=device))
    for _ in range(STEPS):
        x = torch.randn(4, 8, device=device, requires_grad=True)
        found, expected = (torch.autograd.grad(run(x, w).sum(), (x, w)) for run in (compiled, fn))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)


def noisy(x):
    y = F.dropout(x * 2, 0.3) + torch.rand_like(x)
    return F.dropout(y + torch.poisson(torch.full_like(x, 3.0)), 0.5)


@pytest.mark.parametrize("trains", [False, True])
def test_a_second_start_finds_the_pieces(trains, device, pieces, empty_graph_cache, replays):
    x, results = torch.ones(500, device=device, requires_grad=trains), []
    for _ in range(2):
        torch.compiler.reset()
        torch.manual_seed(3)
        compiled = recorded(noisy)
        for _ in range(3):
            y = compiled(x)
            results.append((y.tolist(), trains and torch.autograd.grad(y.sum(), x)[0].tolist()))
    assert results[:3] == results[3:] and results[0] != results[1]
    assert len(pieces) == 2 + trains and counters["aot_autograd"]["autograd_cache_hit"] == 1
    assert len(replays) == (4 * len(pieces) if device == "cuda" else 0)


@needs_gpu
@pytest.mark.parametrize(("trains", "dynamic"), [(False, False), (True, False), (True, True)])
def test_replays_draw_eagers_numbers(trains, dynamic, replays):
    def history(run):
        seen = []
        for step in range(2 * STEPS):
            if step % STEPS == 0:
                torch.manual_seed(2**63 + step)
            x = torch.ones(700_000, device="cuda", requires_grad=trains)
            y = run(x)
            seen += [y.detach().clone(), *(g.clone() for g in (torch.autograd.grad(y.sum(), x) if trains else ()))]
        return seen, torch.cuda.default_generators[0].get_offset()

    compiled = torch.compile(noisy, backend=backend, mode="reduce-overhead", dynamic=dynamic)
    torch.testing.assert_close(history(compiled), history(noisy))
    assert len(replays) == (2 + trains) * (2 * STEPS - 1)


@pytest.fixture
def replays(monkeypatch):
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: seen.append(id(graph)) or replay(graph))
    return seen


def recorded(function):
    return torch.compile(function, backend=backend, mode="reduce-overhead", fullgraph=True)


def network():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(32, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Linear(64, 8)).cuda()


@needs_gpu
@torch.no_grad()
def test_inference_is_replayed_on_new_inputs_and_sizes(replays):
    model = network().eval()
    compiled = recorded(model)
    for rows in [5, 9] * STEPS:
        x = torch.randn(rows, 32, device="cuda")
        torch._dynamo.mark_dynamic(x, 0)
        torch.testing.assert_close(compiled(x), model(x))
    assert (len(set(replays)), len(replays)) == (2, 2 * (STEPS - 1))


@needs_gpu
@torch.no_grad()
def test_results_outlive_later_replays_of_the_same_step(replays):
    """The first call in a step takes a short way to its recording, and the others must not."""
    first, second = recorded(lambda x: x.sin() + 1), recorded(lambda x: x.cos() * 2)
    for _ in range(STEPS):
        torch.compiler.cudagraph_mark_step_begin()
        x, y = torch.randn(2, 300, device="cuda")
        results = first(x), first(y), second(x), first(x + y)
        torch.testing.assert_close(results, (x.sin() + 1, y.sin() + 1, x.cos() * 2, (x + y).sin() + 1))
    assert len(set(replays)) == 4


@needs_gpu
def test_training_follows_eager(replays):
    models = network(), network()
    runs = [(run, torch.optim.SGD(run.parameters(), 0.1)) for run in (recorded(models[0]), models[1])]
    for _ in range(STEPS):
        x = torch.randn(16, 32, device="cuda")
        for run, optimizer in runs:
            optimizer.zero_grad()
            run(x).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), rtol=1e-4, atol=1e-4)
    assert (len(set(replays)), len(replays)) == (2, 2 * (STEPS - 1))


@needs_gpu
def test_each_replay_has_a_new_mask_that_its_backward_shares(replays):
    compiled, masks = recorded(lambda x: F.dropout(x * 1.5, 0.5)), set()
    for _ in range(STEPS):
        x = torch.ones(512, device="cuda", requires_grad=True)
        y = compiled(x)
        values = y.tolist()
        assert torch.autograd.grad(y.sum(), x)[0].tolist() == values
        masks.add(tuple(values))
    assert (len(masks), len(replays)) == (STEPS, 2 * (STEPS - 1))


@needs_gpu
@pytest.mark.parametrize("marked", [False, True])
def test_a_cache_is_written_in_place(marked, replays):
    def step(cache, position, row):
        cache.index_copy_(0, position, row)
        return cache.sum(0)

    compiled, expected = recorded(step), torch.zeros(STEPS, 64, device="cuda")
    cache = expected.clone()
    if marked:
        torch._dynamo.mark_static_address(cache)
    for position in torch.arange(STEPS, device="cuda")[:, None]:
        row = torch.randn(1, 64, device="cuda")
        torch.testing.assert_close(compiled(cache, position, row), step(expected, position, row))
    assert torch.equal(cache, expected)
    assert (len(set(replays)), len(replays)) == (1, STEPS - 1)


@needs_gpu
def test_a_mutated_input_may_move_or_be_misaligned(replays, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_MOST_RECORDINGS", 3)
    compiled, storage = recorded(lambda x: x.add_(1) * 2), torch.zeros(8, 64, device="cuda")
    for start in [0, 0, 0, 1, 4, 8, 12, 16]:
        before = storage.clone()
        result = compiled(storage[0, start : start + 32])
        before[0, start : start + 32] += 1
        assert torch.equal(storage, before)
        assert torch.equal(result, before[0, start : start + 32] * 2)
    assert len(set(replays)) == 3


@needs_gpu
def test_a_cpu_scalar_that_changes_is_not_frozen(replays):
    compiled, x = recorded(lambda x, scale: x * scale), torch.ones(8, device="cuda")
    assert [compiled(x, torch.tensor(float(step)))[0].item() for step in range(STEPS)] == list(range(STEPS))
    assert not replays


@needs_gpu
def test_it_runs_inside_the_callers_own_capture():
    compiled, x = recorded(lambda x: x.sin() + 1), torch.zeros(8, device="cuda")
    compiled(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = compiled(x)
    x.fill_(2)
    graph.replay()
    torch.testing.assert_close(y, x.sin() + 1)


def test_sizes_that_never_come_back_are_not_recorded():
    recurrence = cuda_graphs.Recurrence()
    assert [recurrence.is_likely((position,)) for position in range(50)] == [True] * 4 + [False] * 46
    assert recurrence.is_likely((20,)) and recurrence.is_likely((0,)) and not recurrence.is_likely((50,))


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32, torch.bfloat16])
def test_a_position_that_sizes_nothing_is_read_from_the_device(dtype, device, replays):
    def step(x, position, width):
        seen = torch.arange(x.shape[-1], device=x.device) < position + width
        return (x + torch.sym_max(position - 300, 0)) * seen, position + 1, x[:, :width] * position

    compiled = torch.compile(step, backend=backend, mode="reduce-overhead", fullgraph=True, dynamic=True)
    for position in range(296, 308):
        x = torch.randint(-9, 9, (3, 400), device=device).to(dtype)
        torch.testing.assert_close(compiled(x, position, 7), step(x, position, 7), rtol=0, atol=0)
    if device == "cuda":  # eager rounds a tensor's value to bfloat16, and not a number, so that one stays on the host
        assert (len(set(replays)), len(replays)) == ((0, 0) if dtype == torch.bfloat16 else (1, 11))


def test_only_integers_that_size_nothing_leave_the_graph():
    def step(x, position, width):
        return x[:width] + (position + width), position * 2

    gm = make_fx(step, tracing_mode="symbolic")(torch.ones(9), 5, 3)
    moved, calls = move_counters(gm), []
    gm.recompile()
    results = moved(lambda inputs: calls.append(inputs[1:]) or gm(*inputs), [torch.ones(9), 20, 4])
    torch.testing.assert_close(results, [torch.full([4], 25.0), 40])
    assert calls == [[0, 4, torch.tensor(24)]]
