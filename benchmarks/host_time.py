"""The host's time for one call of a compiled function whose kernels are too small to matter. Needs a GPU.

    python host_time.py --backends eager inductor fx_fuser

The backends take turns, so that a busy spell on the machine slows all of them. The GPU is idle at the start of each
round, and a round is too short to fill its queue.
"""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

ROUNDS = 40
LAUNCHES_PER_ROUND = 200
WIDTH, HEADS, LAYERS = 64, 4, 8

Compile = Callable[[Any], Any]
Case = tuple[Callable[[], Any], int]  # a call, and about how many kernels it launches


def one_kernel(compile_: Compile, device: str) -> Case:
    run = compile_(lambda x, y: (x * y + 1).relu())
    x, y = torch.randn(2, 1024, device=device)
    return lambda: run(x, y), 1


def layers(x: torch.Tensor, weights: list[torch.Tensor]) -> torch.Tensor:
    """About 400 ATen nodes, most of them views."""
    for first in range(0, len(weights), 6):
        *projections, out, up, down = weights[first : first + 6]
        hidden = F.layer_norm(x, (WIDTH,))
        q, k, v = (F.linear(hidden, weight).unflatten(-1, (HEADS, -1)).transpose(1, 2) for weight in projections)
        x = x + F.linear(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2), out)
        x = x + F.linear(F.gelu(F.linear(x, up)), down)
    return x


def transformer(compile_: Compile, device: str, training: bool) -> Case:
    def small(*shape: int) -> torch.Tensor:
        return (torch.randn(shape, device=device, dtype=torch.bfloat16) / WIDTH).requires_grad_(training)

    run, x, weights = compile_(layers), small(2, 8, WIDTH), [small(WIDTH, WIDTH) for _ in range(6 * LAYERS)]
    if training:
        return lambda: torch.autograd.grad(run(x, weights), weights, x), 30 * LAYERS
    return lambda: run(x, weights), 10 * LAYERS


CASES: dict[str, Callable[[Compile, str], Case]] = {
    "one_kernel": one_kernel,
    "transformer": lambda compile_, device: transformer(compile_, device, training=False),
    "transformer_train": lambda compile_, device: transformer(compile_, device, training=True),
}


def microseconds(call: Callable[[], Any], launches: int) -> float:
    calls = max(1, LAUNCHES_PER_ROUND // launches)
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) / calls * 1e6


def compiler(backend: str) -> Compile:
    """Each backend gets a copy of the code, or its calls would first be checked against the others' guards."""

    def compile_(fn: Any) -> Any:
        own = type(fn)(fn.__code__.replace(), fn.__globals__)
        return own if backend == "eager" else torch.compile(own, backend=backend, dynamic=False)

    return compile_


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", default=["eager", "inductor", "fx_fuser"])
    parser.add_argument("--only", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    os.environ["FX_FUSER_STRICT"] = "1"

    results = {}
    for name in options.only:
        cases = {backend: CASES[name](compiler(backend), "cuda") for backend in options.backends}
        for case in cases.values():
            microseconds(*case)
        rounds = [{backend: microseconds(*case) for backend, case in cases.items()} for _ in range(ROUNDS)]
        results[name] = row = {backend: statistics.median(times[backend] for times in rounds) for backend in cases}
        ratio = f"{row['fx_fuser'] / row['inductor']:.2f} of Inductor's" if {"fx_fuser", "inductor"} <= {*row} else ""
        print(f"{name:20}", *(f"{backend} {us:8.1f} µs  " for backend, us in row.items()), ratio, flush=True)
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
