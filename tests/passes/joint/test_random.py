"""Fused random ops: against a recording of eager on the emulator, and against eager itself on a GPU."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch
from torch.nn.functional import dropout, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

import fx_fuser
from fx_fuser.backend import compile_module
from fx_fuser.ir.philox import philox
from fx_fuser.options import Options
from fx_fuser.runtime import random
from fx_fuser.runtime.devices import device_of
from tests.data import record_random as recording

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="compares with eager on a GPU")
RECORDED = Path(recording.__file__).with_name("eager_random.json")
BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64


class Compiled:
    def __init__(self, function, dynamic=False, **options):
        self.graphs = []

        def backend(gm, inputs):
            return compile_module(gm, inputs, Options(**options), lambda role, graph: self.graphs.append(graph))

        self._function = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)

    def __call__(self, *arguments):
        return self._function(*arguments)

    def calls(self):
        return [node.target for graph in self.graphs for node in graph.graph.nodes if node.op == "call_function"]

    def reservations(self):
        return sum(call in (random.reserve_random, random.reserve_on_device) for call in self.calls())

    def random_on_aten(self):
        return [op for op in self.calls() if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())]


def seeded(function, *arguments, seed=2**63 + 5):
    torch.manual_seed(seed)
    return function(*arguments)


def assert_as_eager(compiled, function, *arguments):
    expected = seeded(function, *arguments)
    offset = torch.cuda.default_generators[0].get_offset()
    torch.testing.assert_close(seeded(compiled, *arguments), expected, rtol=0, atol=0, check_stride=True)
    assert torch.cuda.default_generators[0].get_offset() == offset


def test_philox_gives_the_known_answer_for_a_zero_key_and_counter():
    zero = torch.zeros(1, dtype=torch.int64)
    words = torch.cat([philox(zero, zero, zero, half) for half in (0, 1)]).view(torch.uint32).tolist()
    assert words == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU is compared with eager directly")
@pytest.mark.parametrize("name", recording.CASES)
def test_the_emulator_gives_what_eager_gave_on_a_gpu(name, monkeypatch):
    recorded = json.loads(RECORDED.read_text())
    emulator, reserved = device_of(torch.device("cpu")), []
    card = {field: recorded[field] for field in ("sm_count", "threads_per_sm")}

    def advance(device, words):
        reserved.append(words)
        return recording.SEED, recording.OFFSET + sum(reserved[:-1])

    monkeypatch.setattr(emulator, "target", dataclasses.replace(emulator.target, **card))
    monkeypatch.setattr(random, "advance", advance)
    function, shape, dtype = recording.CASES[name]
    result, expected = Compiled(function)(recording.ramp(shape, dtype)), recorded["cases"][name]
    assert sum(reserved) == expected["words"]
    assert recording.samples(result) == pytest.approx(expected["samples"], abs=2e-5, rel=2e-5)
    assert name.startswith(recording.APPROXIMATE) or recording.digest(result) == expected["digest"]


def distributions(x):
    return (
        dropout(x, 0.25),
        torch.rand(x.shape, device=x.device),
        torch.rand(x.shape, device=x.device),
        torch.randn_like(x),
        torch.normal(3.0, 0.5, x.shape, device=x.device),
        torch.bernoulli(x, 0.1),
        torch.bernoulli(x * 0.75),
    )


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_each_distribution_has_its_moments_and_follows_the_seed(cuda_graphs, device):
    compiled, x = Compiled(distributions, cuda_graphs=cuda_graphs), torch.ones(200, 200, device=device)
    first = torch.stack(seeded(compiled, x)).flatten(1)
    assert not compiled.random_on_aten()
    assert first.mean(1).tolist() == pytest.approx([1, 0.5, 0.5, 0, 3, 0.1, 0.75], abs=0.02)
    assert first.var(1).tolist() == pytest.approx([1 / 3, 1 / 12, 1 / 12, 1, 0.25, 0.09, 0.1875], rel=0.05)
    assert (torch.corrcoef(first) - torch.eye(7, device=device)).abs().max() < 0.03
    assert (torch.stack(compiled(x)).flatten(1) != first).any(1).all()
    assert torch.equal(torch.stack(seeded(compiled, x)).flatten(1), first)


def two_dropouts(x):
    return dropout(dropout(x, 0.5) * 3, 0.5)


@pytest.mark.parametrize("function", [two_dropouts, lambda x: checkpoint(two_dropouts, x, use_reentrant=False)])
def test_backward_computes_the_mask_again_and_draws_nothing(function, device):
    compiled, saved = Compiled(function), []
    x = torch.ones(16, 64, device=device, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        y = compiled(x)
    y.sum().backward()
    assert set(y.unique().tolist()) == {0, 12}
    assert torch.equal(x.grad, y)
    assert set(saved) == {1}
    assert compiled.reservations() == 2


def test_dynamic_shapes_give_the_masks_of_static_ones(device):
    dynamic = Compiled(lambda x: dropout(x.t() * 2, 0.5), dynamic=True)
    for shape in [(6, 16), (6, 10), (5, 10), (5, 7)]:
        x = torch.ones(shape, dtype=BF16, device=device, requires_grad=True)
        y = seeded(dynamic, x)
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y.t())
        assert torch.equal(y, seeded(Compiled(lambda x: dropout(x.t() * 2, 0.5)), x.detach()))
    assert (len(dynamic.graphs), dynamic.reservations()) == (2, 1)


@pytest.mark.parametrize(
    "function",
    [lambda x: dropout(x[1:], 0.5), lambda x: torch.rand_like(x, dtype=F64), lambda x: torch.normal(2.0, x)],
    ids=["misaligned", "double", "tensor deviation"],
)
def test_what_cannot_be_matched_stays_on_aten(function, device):
    compiled, x = Compiled(function), torch.ones(65, device=device)
    compiled(x)
    assert (compiled.reservations(), len(compiled.random_on_aten())) == (0, 1)


def test_an_argument_that_turns_up_misaligned_gets_the_mask_of_eager(device):
    compiled, x = Compiled(recording.drop), torch.ones(65, device=device)
    compiled(x[:64])
    assert torch.equal(seeded(compiled, x[1:]), seeded(recording.drop, x[1:]))
    assert (len(compiled.graphs), compiled.reservations()) == (1, 1)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a device-side assert ends the process's use of the GPU")
def test_a_probability_above_one_is_an_error():
    with pytest.raises(Exception, match="out of range"):
        Compiled(recording.CASES["bernoulli each"][0])(torch.tensor([0.5, 1.5]))


@pytest.mark.skipif(torch.cuda.is_available(), reason="a device-side assert ends the process's use of the GPU")
def test_multinomial_refuses_odds_that_are_no_distribution():
    compiled = Compiled(lambda odds: torch.multinomial(odds, 1))
    assert compiled(torch.tensor([[0.0, 3, 0], [1e-30, 0, 0]])).tolist() == [[1], [0]]
    for row in ([0.0, 0, 0], [1, -1, 1], [1, torch.inf, 1], [1, torch.nan, 1]):
        with pytest.raises(Exception, match="out of range"):
            compiled(torch.tensor([[1.0, 1, 1], row]))


def test_a_refused_op_says_why(device):
    report = fx_fuser.explain(lambda x: dropout(x[1:], 0.5).sin(), torch.ones(65, device=device))
    assert "16-byte aligned" in report.fallbacks[0].reason


def test_random_integers_follow_a_symbolic_bound(device):
    compiled = Compiled(lambda x: torch.randint(-2, len(x), (300,), device=x.device), dynamic=True)
    for length in (3, 7):
        assert set(compiled(torch.ones(length, device=device)).tolist()) == set(range(-2, length))
    assert (len(compiled.graphs), compiled.reservations()) == (1, 1)


@needs_gpu
@pytest.mark.parametrize("name", recording.CASES)
def test_values_and_generator_match_eager(name):
    function, shape, dtype = recording.CASES[name]
    compiled = Compiled(lambda x: function(x))
    assert_as_eager(compiled, function, recording.ramp(shape, dtype).cuda())
    assert compiled.reservations() and not compiled.random_on_aten()


@needs_gpu
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_layouts_match_eager(dtype):
    def function(x):
        last = x.contiguous(memory_format=torch.channels_last)
        views = [last, last[:, :, ::2], x[:, :1].expand_as(x), x[2:], x.transpose(0, 3), x[0, 0, 0, 0]]
        return [(dropout(view, 0.2), torch.rand_like(view), torch.randn_like(view)) for view in views]

    assert_as_eager(Compiled(function), function, torch.randn(16, 24, 33, 130, dtype=dtype, device="cuda"))


@needs_gpu
@pytest.mark.parametrize("dtype", [F16, F32])
def test_dynamic_shapes_match_eager(dtype):
    def function(x):
        return dropout(x + 1, 0.2), torch.rand_like(x)

    compiled = Compiled(function, dynamic=True)
    for shape in [(3000, 1024), (7, 1024), (3001, 1004), (3001, 1002), (3001, 1001), (3, 5), (2000, 2048)]:
        assert_as_eager(compiled, function, torch.randn(shape, dtype=dtype, device="cuda"))
    assert compiled.reservations() == 2


@needs_gpu
def test_the_order_with_random_ops_on_aten_is_kept():
    def function(x):
        q = dropout(x * 2, 0.1)
        attended = scaled_dot_product_attention(q, q, q, dropout_p=0.2)
        return dropout(attended, 0.3), torch.randperm(50, device="cuda"), torch.rand(9, device="cuda")

    assert_as_eager(Compiled(function), function, torch.randn(2, 4, 128, 64, dtype=BF16, device="cuda"))


@needs_gpu
@pytest.mark.parametrize("function", [two_dropouts, lambda x: checkpoint(two_dropouts, x, use_reentrant=False)])
def test_gradients_match_eager(function):
    def with_gradient(forward):
        return lambda x: (y := forward(x), torch.autograd.grad(y, x, x.detach())[0])

    x = torch.randn(3000, 1024, dtype=BF16, device="cuda", requires_grad=True)
    assert_as_eager(with_gradient(Compiled(function)), with_gradient(function), x)


@needs_gpu
def test_each_replay_of_the_callers_own_graph_draws_new_numbers():
    compiled, x = Compiled(lambda x: dropout(x + 1, 0.5)), torch.zeros(4096, device="cuda")
    compiled(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = compiled(x)

    def replay():
        graph.replay()
        return y.clone()

    first, second = seeded(replay), replay()
    assert (first == second).float().mean().item() == pytest.approx(0.5, abs=0.05)
    assert torch.equal(seeded(replay), first)


def test_dropout_in_a_nested_region_trains(device):
    @torch.compiler.nested_compile_region
    def block(x):
        return dropout(x * 3, 0.5)

    x = torch.ones(256, device=device, requires_grad=True)
    y = torch.compile(lambda x: block(block(x)), backend="fx_fuser", fullgraph=True)(x)
    assert set(y.tolist()) == {0, 36}
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
