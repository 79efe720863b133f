"""Greedy tokens through `model.generate` with a static cache, whose decoding steps have generated matmuls."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn

from fx_fuser.passes.convert.matmuls import MATMULS
from tests.integration import models
from tests.support import matmuls
from tests.support.watching import Watch, assert_close, needs_gpu


class Int8Linear(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.scale = nn.Buffer(weight.abs().amax(1) / 127)
        self.codes = nn.Buffer((weight / self.scale[:, None]).round().clamp(-127, 127).to(torch.int8))

    def forward(self, x):
        return matmuls.int8_linear(x, self.codes, self.scale)


class Int4Linear(nn.Module):
    def __init__(self, weight):
        super().__init__()
        groups = weight.unflatten(1, (-1, 8))
        self.zero = nn.Buffer(groups.amin(-1, keepdim=True))
        self.scale = nn.Buffer((groups.amax(-1, keepdim=True) - self.zero) / 15)
        codes = ((groups - self.zero) / self.scale).round().clamp(0, 15).to(torch.uint8).flatten(1)
        self.packed = nn.Buffer(codes[:, ::2] << 4 | codes[:, 1::2])

    def forward(self, x):
        return matmuls.int4_linear(x, self.packed, self.scale, self.zero)


def spread_out(model):
    """With the usual small weights a random model only repeats its last token."""
    for weight in model.parameters():
        if weight.dim() == 2:
            nn.init.normal_(weight, std=0.2)
    return model.eval()


def gpt2():
    """Its weights have k as the outer axis, and each has a bias."""
    return spread_out(models.gpt2()[0])


def quantized_llama():
    """Attention and the head in int8, and the MLPs in packed int4."""
    model = spread_out(models.llama()[0]).bfloat16()
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear):
            model.set_submodule(name, (Int4Linear if "mlp" in name else Int8Linear)(layer.weight.detach()))
    return model


def generate(model, prompt, count, watch=None):
    """The prompt runs eagerly, and transformers compiles the step that makes each later token."""
    compiling = {"disable_compile": True}
    if watch:
        # The settings are deep-copied, which leaves a function as it is.
        config = hf.CompileConfig(backend=lambda gm, inputs: watch(gm, inputs), mode=None, fullgraph=True)
        config._compile_all_devices = True  # the emulator's tensors are on the CPU
        compiling = {"compile_config": config}
    settings = {"do_sample": False, "use_cache": True, "cache_implementation": "static", "eos_token_id": None}
    results = {"output_logits": True, "return_dict_in_generate": True}
    return copy.deepcopy(model).generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, **settings, **results, **compiling
    )


def assert_eagers_tokens(model, prompt, count, watch):
    got, want = generate(model, prompt, count, watch), generate(model, prompt, count)
    assert want.sequences[0, -count:].unique().numel() > 1
    assert got.sequences.tolist() == want.sequences.tolist()
    assert watch.captures == 1
    watch.assert_fused()
    return got.logits, want.logits


def library_matmuls(watch):
    return len(watch.library_calls) + sum(op in MATMULS for op in watch.unfused)


def generates_matmuls(watch):
    return any(body.schedule.scheduler == "few_rows" for launch in watch.launches for body in launch.bodies)


@pytest.mark.parametrize(("build", "batch"), [(gpt2, 1), (quantized_llama, 2)])
def test_a_decoding_step_holds_no_matmul_of_the_library(build, batch, device, watch):
    model, prompt = build().to(device), torch.randint(3, models.VOCABULARY, (batch, 5)).to(device)
    assert_close(*assert_eagers_tokens(model, prompt, 6, watch))
    assert generates_matmuls(watch) and not library_matmuls(watch)


@pytest.mark.parametrize(("build", "linears"), [(gpt2, 4 + 1), (quantized_llama, 2 * 7 + 1)])
def test_under_exact_math_every_matmul_is_the_librarys(build, linears, device):
    model, prompt = build().to(device), torch.randint(3, models.VOCABULARY, (1, 5)).to(device)
    assert_eagers_tokens(model, prompt, 6, watch := Watch(exact_math=True))
    assert library_matmuls(watch) >= linears and not generates_matmuls(watch)


@needs_gpu
@pytest.mark.parametrize("exact_math", [False, True])
def test_pretrained_distilgpt2(exact_math, device):
    name = "distilbert/distilgpt2"
    try:
        tokenizer = hf.AutoTokenizer.from_pretrained(name)
        model = hf.AutoModelForCausalLM.from_pretrained(name).to(device)
    except OSError as error:
        pytest.skip(f"{name} is not cached and cannot be downloaded: {error}")
    prompt = tokenizer("The best way to learn how a compiler works is", return_tensors="pt").input_ids.to(device)
    assert_eagers_tokens(model, prompt, 12, watch := Watch(exact_math=exact_math))
    assert library_matmuls(watch) == (6 * 4 + 1 if exact_math else 0)
    assert generates_matmuls(watch) != exact_math
