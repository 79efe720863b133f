"""Whole jobs as people run them: padded batches, adapters, experts, decoding, FlexAttention, recommenders.

    python models.py --file jobs.py --backends eager inductor fx_fuser

A job takes `compile_` and returns its step. `compile_(model, graphs=True)` asks for CUDA graphs, as a server would.
"""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from models import Compile, Step, image_training, training
from torch import Tensor, nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
}
LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
QWEN_2B = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
EXPERTS = dict(QWEN_2B, moe_intermediate_size=768, num_experts=64, num_experts_per_tok=8, vocab_size=32000)


def pretrained_like(kind: str, family: str = "AutoModelForCausalLM", load: Any = None, **sizes: Any) -> Any:
    import transformers

    config = transformers.AutoConfig.for_model(kind, **sizes)
    with torch.device("cuda"):
        return getattr(transformers, family).from_config(config, dtype=torch.bfloat16, **(load or {}))


def padded_batch(batch: int, tokens: int) -> dict[str, Tensor]:
    """Rows of between half and all of `tokens`, padded on the right."""
    lengths = torch.linspace(tokens // 2, tokens, batch, device="cuda").long()
    mask = torch.arange(tokens, device="cuda") < lengths[:, None]
    return {"input_ids": torch.randint(5, 30000, (batch, tokens), device="cuda"), "attention_mask": mask.long()}


def fine_tuning(model: Any, compile_: Compile, batch: int, tokens: int) -> Step:
    model.config.use_cache = False
    inputs, run = padded_batch(batch, tokens), compile_(model.train())
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    return training(model, lambda: run(**inputs, labels=labels).loss)


def with_lora(model: Any, rank: int) -> Any:
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=rank, lora_dropout=0.05, target_modules="all-linear", init_lora_weights=False)
    return get_peft_model(model, config, autocast_adapter_dtype=False)


def serving(model: Any, compile_: Compile, batch: int, tokens: int) -> Step:
    inputs, run = padded_batch(batch, tokens), compile_(model.eval())
    return torch.no_grad()(lambda: run(**inputs).last_hidden_state[:, 0])


def generating(model: Any, compile_: Compile, batch: int, context: int = 512) -> Step:
    """One token for each row, after `context` of them, with top-k sampling inside the compiled region."""
    from transformers import StaticCache

    ids, cache = torch.randint(5, 30000, (batch, context), device="cuda"), StaticCache(model.config, 2 * context)
    with torch.no_grad():
        model.eval()(input_ids=ids, past_key_values=cache, logits_to_keep=1)

    def next_token(token: Tensor) -> tuple[Tensor, Tensor]:
        logits = model(input_ids=token, past_key_values=cache).logits[:, -1].float()
        best, places = logits.topk(50)
        odds = best.softmax(-1)
        return places.gather(-1, (odds / torch.empty_like(odds).exponential_()).argmax(-1, keepdim=True)), logits

    token, run = ids[:, -1:].clone(), compile_(next_token, graphs=True)
    return torch.no_grad()(lambda: run(token)[1])


class Int8Linear(nn.Module):
    """Weight-only quantization, written in plain PyTorch."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.register_buffer("scale", linear.weight.detach().abs().amax(1) / 127)
        self.register_buffer(
            "weight", (linear.weight.detach() / self.scale[:, None]).round().clamp(-127, 127).to(torch.int8)
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype)) * self.scale


def quantized(model: Any, kind: type[nn.Module]) -> Any:
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.Linear):
                setattr(parent, name, kind(child))
    return model


class Block(nn.Module):
    """A pre-norm transformer block around `attend`. With a condition it is a diffusion transformer's."""

    def __init__(self, width: int, heads: int, attend: Any, conditioned: bool = False) -> None:
        super().__init__()
        self.heads, self.attend = heads, attend
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))
        self.modulation = nn.Linear(width, 6 * width) if conditioned else None

    def forward(self, x: Tensor, condition: Tensor | None = None) -> Tensor:
        terms = self.modulation(F.silu(condition))[:, None].chunk(6, -1) if self.modulation else (0, 0, 1) * 2
        normed = F.layer_norm(x, x.shape[-1:]) * (1 + terms[0]) + terms[1]
        q, k, v = self.qkv(normed).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + terms[2] * self.out(self.attend(q, k, v).transpose(1, 2).flatten(2))
        return x + terms[5] * self.mlp(F.layer_norm(x, x.shape[-1:]) * (1 + terms[3]) + terms[4])


def blocks_training(blocks: list[Block], compile_: Compile, x: Tensor, condition: Tensor | None = None) -> Step:
    model, target = nn.ModuleList(blocks).to("cuda", torch.bfloat16), torch.randn_like(x)

    def loss(x: Tensor) -> Tensor:
        for block in model:
            x = block(x, condition)
        return F.mse_loss(x.float(), target.float())

    run = compile_(loss)
    return training(model, lambda: run(x))


def activations(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def packed_documents(compile_: Compile, tokens: int = 4096) -> Step:
    document = torch.arange(tokens, device="cuda") // 700
    mask = create_block_mask(lambda b, h, q, k: (q >= k) & (document[q] == document[k]), None, None, tokens, tokens)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
        return flex_attention(q, k, v, lambda score, *_: 30 * torch.tanh(score / 30), mask)

    return blocks_training([Block(1024, 8, attend) for _ in range(4)], compile_, activations(2, tokens, 1024))


def diffusion_transformer(compile_: Compile) -> Step:
    blocks = [Block(1152, 16, F.scaled_dot_product_attention, conditioned=True) for _ in range(8)]
    return blocks_training(blocks, compile_, activations(32, 256, 1152), activations(32, 1152))


def recommender(compile_: Compile, batch: int = 16384, tables: int = 16, width: int = 128) -> Step:
    def mlp(*sizes: int) -> nn.Module:
        return nn.Sequential(*(m for a, b in pairwise(sizes) for m in (nn.Linear(a, b), nn.GELU())))

    bags = nn.ModuleList(nn.EmbeddingBag(50_000, width, mode="mean") for _ in range(tables))
    rows, columns = torch.triu_indices(tables + 1, tables + 1, 1, device="cuda")
    bottom, top = mlp(13, 512, 256, width), mlp(width + len(rows), 1024, 512, 256, 1)
    model = nn.ModuleList([bottom, top, bags]).cuda()
    dense, clicked = torch.randn(batch, 13, device="cuda"), torch.rand(batch, 1, device="cuda").round()
    sparse = [torch.randint(0, 50_000, (batch, 8), device="cuda") for _ in range(tables)]

    @torch.autocast("cuda", torch.bfloat16)
    def loss() -> Tensor:
        own = bottom(dense)
        features = torch.stack([own.float(), *(bag(ids) for bag, ids in zip(bags, sparse, strict=True))], 1)
        pairs = (features @ features.mT)[:, rows, columns]
        return F.binary_cross_entropy_with_logits(top(torch.cat([own, pairs], 1)), clicked)

    return training(model, compile_(loss))


def whisper(c: Compile) -> Step:
    sizes = {
        "d_model": 768,
        "encoder_layers": 4,
        "decoder_layers": 4,
        "encoder_attention_heads": 12,
        "decoder_attention_heads": 12,
    }
    model = pretrained_like("whisper", "AutoModelForSpeechSeq2Seq", encoder_ffn_dim=3072, decoder_ffn_dim=3072, **sizes)
    sound, labels, run = activations(8, 80, 3000), torch.randint(0, 30000, (8, 128), device="cuda"), c(model.train())
    return training(model, lambda: run(input_features=sound, labels=labels, use_cache=False).loss)


def graph_network(c: Compile, nodes: int = 100_000, edges: int = 1_500_000, width: int = 128) -> Step:
    model = nn.ModuleList(nn.Linear(width, width + 2) for _ in range(3)).cuda()
    source, target = torch.randint(0, nodes, (2, edges), device="cuda")
    x, labels = torch.randn(nodes, width, device="cuda"), torch.randint(0, width, (nodes,), device="cuda")

    def loss(x: Tensor) -> Tensor:
        for layer in model:
            h, left, right = layer(x).split([width, 1, 1], 1)
            weight = F.leaky_relu(left[source] + right[target], 0.2).exp()
            total = torch.zeros_like(left).index_add(0, target, weight)
            x = F.elu(torch.zeros_like(x).index_add(0, target, h[source] * (weight / total[target])))
        return F.cross_entropy(x, labels)

    run = c(loss)
    return training(model, lambda: run(x))


def llama_8b() -> Any:
    return pretrained_like("llama", **LLAMA_8B, num_hidden_layers=8, vocab_size=32000)


def experts(how: str) -> Any:
    return pretrained_like("qwen3_moe", load={"experts_implementation": how}, **EXPERTS, num_hidden_layers=3)


MODELS = {
    "llama_sft": lambda c: fine_tuning(
        pretrained_like("llama", **LLAMA_1B, num_hidden_layers=6, vocab_size=128256), c, 4, 1024
    ),
    "qwen3_lora": lambda c: fine_tuning(
        with_lora(pretrained_like("qwen3", **QWEN_2B, num_hidden_layers=6), 16), c, 4, 1024
    ),
    "moe_train": lambda c: fine_tuning(experts("grouped_mm"), c, 4, 1024),
    "packed_flex_train": packed_documents,
    "dit_train": diffusion_transformer,
    "swin_train": lambda c: image_training("swin_tiny_patch4_window7_224", c),
    "efficientnet_train": lambda c: image_training("efficientnet_b0", c),
    "recommender_train": recommender,
    "whisper_train": whisper,
    "graph_train": graph_network,
    "bert_serve": lambda c: serving(pretrained_like("bert", "AutoModel"), c, 64, 256),
    "llama_decode": lambda c: generating(llama_8b(), c, 1),
    "int8_decode": lambda c: generating(quantized(llama_8b(), Int8Linear), c, 1),
    "moe_decode": lambda c: generating(experts("batched_mm"), c, 1),
}
