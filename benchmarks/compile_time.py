"""How the time from FX graph to CUDA text grows with the graph, beside the time to trace it. Needs no GPU.

python compile_time.py
"""

import os
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from fx_fuser.compile.segment import Request, plan_variants
from fx_fuser.frontend.graph import fuse_graph
from fx_fuser.options import Options
from fx_fuser.passes.decompose import decompositions

Program = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def layers(nodes: int) -> Program:
    """Like a model: the same few segments between matmuls, again and again."""

    def program(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        for _ in range(nodes // 29):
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


def main() -> None:
    os.environ.update(FX_FUSER_STRICT="1", FX_FUSER_EMULATE="1")  # the text is the same, and no device is asked
    trace_and_compile(layers(20))  # what is imported or set up on first use
    for family in (layers, chain):
        small, large = (trace_and_compile(family(nodes)) for nodes in (1_000, 10_000))
        print(f"{family.__name__:8}{small}\n{'':8}{large}  {large['compile_s'] / small['compile_s']:.1f} times as long")


if __name__ == "__main__":
    main()
