"""How long compiling takes.

    python compile_time.py scaling       # from FX graph to CUDA text, beside the time to trace; needs no GPU
    python compile_time.py first-call    # the models of models.py, with empty caches and then with warm ones

Each first call runs in a process of its own, one at a time. `--together` starts all the models at once, which is
quicker, but then they share the cores.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import models
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from fx_fuser.options import Options
from fx_fuser.passes.decompose import decompositions
from fx_fuser.pipeline import fuse_graph
from fx_fuser.runtime.segment import Request, plan_variants

Program = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def layers(nodes: int) -> Program:
    """Like a model: the same few segments between matmuls, again and again."""

    def program(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        for _ in range(nodes // 20):
            hidden = F.silu(F.linear(F.layer_norm(x, x.shape[-1:]), weight))
            x = x + F.linear(hidden * hidden.softmax(-1), weight)
        return x

    return program


def chain(nodes: int) -> Program:
    """The worst case: one run of fusible ops, no stretch of which repeats another."""

    def program(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        for step in range(nodes // 4):
            x = (x * (1 + step / nodes)).sin() + x.abs()
        return x

    return program


def trace_and_compile(program: Program) -> dict[str, float]:
    """In CPU time: all of it is one thread, and other work on the machine should not count."""
    x, weight = torch.empty(8, 128, 256, dtype=torch.bfloat16), torch.empty(256, 256, dtype=torch.bfloat16)
    start = time.process_time()
    gm = make_fx(torch.func.functionalize(program), decompositions(), tracing_mode="fake")(x, weight)
    traced, requests = time.process_time(), list[Request]()
    fuse_graph(gm.graph, Options(), guarded=True, build=requests.extend)
    kernels = sum(len(variant.program.launches) for variant in plan_variants(requests).values())
    seconds = {"trace_s": round(traced - start, 2), "compile_s": round(time.process_time() - traced, 2)}
    return {"nodes": len(gm.graph.nodes), "kernels": kernels, **seconds}


def scaling() -> dict[str, object]:
    os.environ["FX_FUSER_EMULATE"] = "1"  # the text is the same, and no device is asked for its size
    trace_and_compile(layers(20))  # what is imported or set up on first use
    results: dict[str, object] = {}
    for family in (layers, chain):
        small, large = results[family.__name__] = [trace_and_compile(family(nodes)) for nodes in (1_000, 10_000)]
        print(f"{family.__name__:8}{small}\n{'':8}{large}  {large['compile_s'] / small['compile_s']:.1f} times as long")
    return results


def first_call(name: str, backend: str, cache: str) -> float:
    for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "FX_FUSER_CACHE_DIR"):
        os.environ[variable] = f"{cache}/{name}/{variable}"
    torch.manual_seed(0)
    return round(models.seconds(models.MODELS[name](models.compiler(backend))), 1)


def first_calls(names: list[str], backends: list[str], together: bool) -> dict[str, dict[str, dict[str, float]]]:
    results: dict[str, dict[str, dict[str, float]]] = {"cold": {}, "warm": {}}
    spawn = multiprocessing.get_context("spawn")
    for backend in backends:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
            for start, rows in results.items():
                with ProcessPoolExecutor(len(names) if together else 1, spawn, max_tasks_per_child=1) as pool:
                    jobs = {name: pool.submit(first_call, name, backend, cache) for name in names}
                rows[backend] = {name: job.result() for name, job in jobs.items()}
                print(f"{backend:10}{start:6}{rows[backend]}", flush=True)
    if {"fx_fuser", "inductor"} <= {*backends}:
        for start, rows in results.items():
            ratio = statistics.geometric_mean(rows["fx_fuser"][name] / rows["inductor"][name] for name in names)
            print(f"{start}: {ratio:.2f} of Inductor's time")
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["scaling", "first-call"])
    parser.add_argument("--backends", nargs="+", default=["inductor", "fx_fuser"])
    parser.add_argument("--only", nargs="+", default=list(models.MODELS), choices=models.MODELS)
    parser.add_argument("--together", action="store_true")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    os.environ["FX_FUSER_STRICT"] = "1"
    results = (
        scaling() if options.measure == "scaling" else first_calls(options.only, options.backends, options.together)
    )
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
