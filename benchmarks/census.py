"""Which generated kernels lose the most time in real models: a training step of each of 36 architectures.

    python census.py [--only resnet50 llama] [--json census.json]

Each launch is timed where it stands in the step, with the L2 that it finds there. Its floor is the time of a copy that
moves as many bytes, or of its matmuls at the library's best rate, and what it takes beyond that is lost. The floor is
of the kernel as it was planned, so a cut that should not be there does not show. Weights are random, and nothing is
downloaded. The models compile side by side, and are then timed one at a time.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from models import GRACE, Turns

from fx_fuser.report.recording import Invocation, recording
from fx_fuser.report.steps import KernelLaunch, steps_of
from fx_fuser.report.timing import timed_calls

Loss = Callable[[], torch.Tensor]

LONG_US = 20  # a shorter launch is mostly latency
VOCABULARY = 32000
WIDTHS = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "num_hidden_layers": 3}
DECODER = {**WIDTHS, "num_key_value_heads": 4, "head_dim": 64, "vocab_size": VOCABULARY, "pad_token_id": 0}
SIDES = {"layers": 2, "attention_heads": 12, "ffn_dim": 3072}
TWO_SIDED = {"d_model": 768, **{f"{side}_{name}": x for side in ("encoder", "decoder") for name, x in SIDES.items()}}


def vision(name: str, channels_last: bool = True) -> Loss:
    import timm

    layout = torch.channels_last if channels_last else torch.contiguous_format
    model = timm.create_model(name).to("cuda", memory_format=layout)
    images = torch.randn(48, *model.pretrained_cfg["input_size"], device="cuda").to(memory_format=layout)
    labels = torch.randint(0, 1000, (48,), device="cuda")

    def loss() -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            return torch.nn.functional.cross_entropy(model(images), labels)

    return loss


def transformer(kind: str, family: str, **sizes: Any) -> Loss:
    import transformers

    config = transformers.AutoConfig.for_model(kind, use_cache=False, **sizes)
    with torch.device("cuda"):
        model = getattr(transformers, f"AutoModelFor{family}").from_config(config, dtype=torch.bfloat16).train()
        ids = torch.randint(5, 30000, (16, 512))
        inputs = {"input_ids": ids, "labels": ids}
        if family == "SpeechSeq2Seq":
            inputs = {"input_features": torch.randn(8, 80, 3000).bfloat16(), "labels": ids[:8, :128].clone()}
    return lambda: model(**inputs).loss


def decoder(kind: str, **sizes: Any) -> Callable[[], Loss]:
    return partial(transformer, kind, "CausalLM", **DECODER | sizes)


ARCHITECTURES: dict[str, Callable[[], Loss]] = {
    **{
        name: partial(vision, name)
        for name in (
            *("resnet50", "seresnext26d_32x4d", "regnety_008", "mobilenetv3_large_100", "efficientnet_b0"),
            *("convnext_tiny", "convnextv2_atto", "poolformer_s12", "resnetv2_50d_gn", "nf_resnet26"),
            *("vit_small_patch16_224", "swin_tiny_patch4_window7_224", "mixer_s16_224", "pvt_v2_b0", "mobilevit_xxs"),
        )
    },
    **{name: partial(vision, name, channels_last=False) for name in ("resnet18", "vgg11_bn", "mobilenetv2_100")},
    **{kind: decoder(kind) for kind in ("llama", "qwen3", "gemma2", "olmo2", "phi3", "cohere", "starcoder2")},
    "qwen3_moe": decoder("qwen3_moe", num_experts=16, num_experts_per_tok=4, moe_intermediate_size=512),
    "gpt2": partial(transformer, "gpt2", "CausalLM", n_layer=3),
    "gpt_neox": partial(transformer, "gpt_neox", "CausalLM", **WIDTHS),
    "bloom": partial(transformer, "bloom", "CausalLM", hidden_size=1024, n_head=16, n_layer=3, vocab_size=VOCABULARY),
    "opt": partial(transformer, "opt", "CausalLM", num_hidden_layers=3),
    **{kind: partial(transformer, kind, "MaskedLM", **WIDTHS) for kind in ("bert", "deberta-v2", "modernbert")},
    "t5": partial(transformer, "t5", "Seq2SeqLM", num_layers=2, decoder_start_token_id=0),
    "bart": partial(transformer, "bart", "Seq2SeqLM", **TWO_SIDED),
    "whisper": partial(transformer, "whisper", "SpeechSeq2Seq", **TWO_SIDED),
}


@dataclass(frozen=True)
class Entry:
    """One distinct kernel of one model. The times are summed over its launches in a step."""

    model: str
    name: str
    launches: int
    microseconds: float
    floor: float
    schedules: tuple[str, ...]

    @property
    def lost(self) -> float:
        return max(0.0, self.microseconds - self.floor)


def entries_of(model: str, launches: Iterable[KernelLaunch]) -> list[Entry]:
    by_name: dict[str, list[Any]] = {}
    for launch in launches:
        by_name.setdefault(launch.name, []).append(launch)
    return [
        Entry(
            model,
            name,
            len(alike),
            sum(launch.microseconds for launch in alike),
            sum(launch.microseconds * launch.share_of_floor for launch in alike),
            alike[0].schedules,
        )
        for name, alike in by_name.items()
    ]


def share_of_floor(entries: Iterable[Entry]) -> float:
    """Weighted by time, over the long kernels. One that beats its floor, thanks to L2, makes up for no other."""
    long = [entry for entry in entries if entry.microseconds > LONG_US * entry.launches]
    total = sum(entry.microseconds for entry in long)
    return 1 - sum(entry.lost for entry in long) / total if long else float("nan")


def measure(name: str, turns: Turns, results: Any) -> None:
    has_met = False
    try:
        with recording(Invocation(ARCHITECTURES[name](), (), {})) as run:
            run()
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            has_met = True
            turns.meet()
            with turns.lock:
                launches = steps_of(timed_calls(run), KernelLaunch)
                torch.cuda.empty_cache()
        results[name] = [asdict(entry) for entry in entries_of(name, launches)]
    except Exception as error:  # one failure must not cost the rest of the census
        results[name] = f"{type(error).__name__}: {error}"[:400]
        if not has_met:
            turns.meet()


def measure_together(names: list[str], patience: float) -> dict[str, Any]:
    """For each model its entries as dictionaries, or why it has none."""
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager:
        turns, results = Turns(manager.Barrier(len(names)), manager.Lock(), time.time() + patience), manager.dict()
        workers = [spawn.Process(target=measure, args=(name, turns, results)) for name in names]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join(max(0.0, turns.deadline + GRACE - time.time()))
            worker.kill()
        return {name: results.get(name, "it died or took too long") for name in names}


def show(results: dict[str, Any], worst: int) -> None:
    measured = {name: [Entry(**row) for row in rows] for name, rows in results.items() if not isinstance(rows, str)}
    print(f"{'model':30}{'kernels':>8}{'us':>9}{'lost':>9}{'floor':>7}")
    for name, rows in results.items():
        if (own := measured.get(name)) is None:
            print(f"{name:30}failed: {rows}")
            continue
        total, lost = sum(entry.microseconds for entry in own), sum(entry.lost for entry in own)
        print(f"{name:30}{len(own):8}{total:9.0f}{lost:9.0f}{share_of_floor(own):7.0%}")
    entries = [entry for own in measured.values() for entry in own]
    print(f"\n{'lost us':>8}{'launches':>9}{'us each':>9}{'floor':>7}  kernel")
    for entry in sorted(entries, key=lambda entry: -entry.lost)[:worst]:
        each, share = entry.microseconds / entry.launches, entry.floor / entry.microseconds
        print(f"{entry.lost:8.0f}{entry.launches:9}{each:9.1f}{share:7.0%}  {entry.model}: {entry.name}")
        print(" " * 35 + " ".join(entry.schedules[0].split()))
    share = share_of_floor(entries)
    print(f"\nIn {len(measured)} models, kernels of over {LONG_US} us reach {share:.1%} of their floor, by time.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(ARCHITECTURES), default=list(ARCHITECTURES), metavar="NAME")
    parser.add_argument("--jobs", type=int, default=18, help="models that compile at once; each holds about 2 GB")
    parser.add_argument("--patience", type=float, default=240, help="seconds that their compiles may take")
    parser.add_argument("--worst", type=int, default=40, help="how many kernels to list")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    os.environ["FX_FUSER_STRICT"] = "1"
    results: dict[str, Any] = {}
    for start in range(0, len(options.only), options.jobs):
        results |= measure_together(options.only[start : start + options.jobs], options.patience)
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))
    show(results, options.worst)


if __name__ == "__main__":
    main()
