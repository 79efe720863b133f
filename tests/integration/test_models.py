"""Whole models against eager: training steps and decoding."""

import copy
import logging

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch._dynamo.utils import counters

from fx_fuser.frontend import tracing
from fx_fuser.frontend.compiled import compile_graph
from fx_fuser.ir.loop.part import extent
from tests.integration import models
from tests.support.watching import assert_close, needs_gpu

# The ops that each model leaves to ATen, apart from library calls.
FALLBACKS = {
    models.llama: (),
    models.qwen2: (),
    models.mistral: (),
    models.gemma2: (),
    models.mixtral: (),
    models.gpt2: (),
    models.bert: (),
    models.t5: (),
    models.vit: (),
    models.whisper: (),
    models.resnet: (),
    models.convnext: (),
    models.swin: (),
}


def step(model, inputs):
    result = model(**inputs)
    result.loss.backward()
    return result.loss, result.logits


def assert_same_gradients(model, reference):
    """Some gradients are zero but for rounding, as a key's bias is, so the largest one sets a floor."""
    floor = 1e-6 * max(float(p.grad.abs().max()) for p in reference.parameters() if p.grad is not None)
    for (name, got), want in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert (got.grad is None) == (want.grad is None), name
        if want.grad is not None:
            error = float((got.grad - want.grad).abs().max())
            assert error <= 1e-4 * float(want.grad.abs().max()) + floor, name


def assert_cold_and_warm_match_eager(reference, inputs, device):
    """Through the plain backend, with its cache on. The second start must find every graph before tracing it."""
    reference.to(device)
    inputs = {name: value.to(device) for name, value in inputs.items()}
    starts = [copy.deepcopy(reference) for _ in ("cold", "warm")]
    expected = step(reference, inputs)
    for model in starts:
        torch.compiler.reset()
        counters.clear()
        assert_close(step(torch.compile(model, backend="fx_fuser"), inputs), expected)
        assert_same_gradients(model, reference)
        assert_close(list(model.buffers()), list(reference.buffers()))
    assert counters["aot_autograd"]["autograd_cache_hit"] == counters["aot_autograd"]["total"] > 0


@pytest.fixture
def noted(watch, monkeypatch, empty_graph_cache, caplog):
    """A `Watch` that is told what the plain backend compiles. No call may be left to ATen as a whole."""

    def compile_and_note(*arguments):
        compilation = compile_graph(*arguments)
        watch.graphs.append(compilation.fused)
        return compilation

    monkeypatch.setattr(tracing, "compile_graph", compile_and_note)
    with caplog.at_level(logging.INFO, "fx_fuser"):
        yield watch
    assert not [record.message for record in caplog.get_records("call") if "runs on ATen" in record.message]


@pytest.mark.parametrize("build", FALLBACKS, ids=lambda build: build.__name__)
def test_outputs_gradients_and_buffers_match_eager(build, device, noted):
    assert_cold_and_warm_match_eager(*build(), device)
    noted.assert_fused(FALLBACKS[build])


def test_a_checkpointed_model_starts_warm(device, noted):
    model, inputs = models.llama()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_cold_and_warm_match_eager(model, inputs, device)
    assert noted.launches


@pytest.mark.parametrize("mode", ["default", "deterministic"])
@torch.no_grad()
def test_decoding_writes_one_row_of_a_static_cache(mode, device, watch, request):
    model = models.llama()[0].to(device).eval()
    tokens, capacity = torch.randint(models.VOCABULARY, (2, 8), device=device), 59
    if mode == "deterministic":
        request.getfixturevalue(mode)

    def decode(run):
        cache = hf.StaticCache(model.config, max_cache_len=capacity)
        model(tokens[:, :5], past_key_values=cache, use_cache=True)
        addresses = [layer.keys.data_ptr() for layer in cache.layers]
        logits = [run(tokens[:, k : k + 1].clone(), past_key_values=cache, use_cache=True).logits for k in (5, 6, 7)]
        assert addresses == [layer.keys.data_ptr() for layer in cache.layers]
        return logits, [(layer.keys, layer.values) for layer in cache.layers]

    assert_close(decode(watch.compile(model, fullgraph=True)), decode(model))
    watch.assert_fused()
    assert watch.captures == 1
    cache_shape = (2, 2, capacity, 8)
    whole = [out for segment in watch.segments for out in segment.fusion.outputs if out.value.shape == cache_shape]
    assert whole and all(output.into for output in whole)
    for part in (body.part for launch in watch.launches for body in launch.bodies):
        if any(buffer.role == "in" for buffer in part.writes):
            assert extent(part.axes) % capacity, "a kernel walks the whole cache"


class SmallGpt(nn.Module):
    def __init__(self, width=64, heads=4, length=32):
        super().__init__()
        self.heads = heads
        self.tokens, self.places = nn.Embedding(models.VOCABULARY, width), nn.Parameter(torch.zeros(length, width))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.qkv, self.mix = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.head = nn.Linear(width, models.VOCABULARY)

    def forward(self, tokens, targets):
        x = F.dropout(self.tokens(tokens) + self.places, 0.1)
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        x = x + F.dropout(self.mix(attended), 0.1)
        x = x + F.dropout(self.mlp(self.norms[1](x)), 0.1)
        return F.cross_entropy(self.head(self.norms[2](x)).flatten(0, 1), targets.flatten())


@needs_gpu
def test_training_with_dropout_follows_the_eager_loss_curve(watch):
    def train(wrap):
        torch.manual_seed(0)
        model = SmallGpt().cuda()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
        run, losses = wrap(model), []
        for _ in range(200):
            starts = torch.randint(models.VOCABULARY, (16, 1), device="cuda")
            text = (starts + 7 * torch.arange(33, device="cuda")) % models.VOCABULARY
            loss = run(text[:, :-1], text[:, 1:])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        return torch.stack(losses)

    expected = train(lambda model: model)
    assert expected[-1] < expected[0] / 10
    torch.testing.assert_close(train(watch.compile), expected, rtol=2e-3, atol=0)
    watch.assert_fused()
