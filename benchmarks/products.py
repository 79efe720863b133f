"""Products drawn from a seed, of any size, layout and alignment, with and without epilogues.

    SEED=7 python products.py --count 200

Each is timed as the default mode runs it, and with every matmul left to the library. The run fails if a result has
over twice eager's error against float64, or if the default is over 5% and 2 µs slower than the library.
"""

from __future__ import annotations

import argparse
import math
import os
import random
import statistics
import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any
from unittest.mock import patch

import torch
import torch._functorch.config
import torch.nn.functional as F
from torch import Tensor
from workloads import Builder, Inputs, Workload
from yardstick import accuracy, compile_with, gpu_us

MOST_FLOPS, MOST_ELEMENTS = 3e11, 6e7
ROUND = (32, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1152, 1536, 2048, 3072, 4096, 8192, 16384, 50176)

# Each takes the product, a vector along its columns, and a tensor of its shape.
EPILOGUES: dict[str, Callable[[Tensor, Tensor, Tensor], Any]] = {
    "plain": lambda y, vector, other: y,
    "gelu": lambda y, vector, other: F.gelu(y + vector),
    "both": lambda y, vector, other: (y, F.silu(y)),
    "residual": lambda y, vector, other: y * vector + other,
    "widened": lambda y, vector, other: y.float() * 0.125,
    "gate": lambda y, vector, other: F.silu(y[..., : y.shape[-1] // 2]) * y[..., -(y.shape[-1] // 2) :],
    "slope": lambda y, vector, other: (slope := y * other.sigmoid(), slope.sum(-2)),
    "maximum": lambda y, vector, other: (y + vector).amax(-1),
    "softmax": lambda y, vector, other: (y + other).softmax(-1),
}


def draw(rng: random.Random) -> tuple[str, Builder]:
    def size() -> int:
        return rng.choice(ROUND) if rng.random() < 0.6 else int(2 ** rng.uniform(2, 13))

    while True:
        batch, m, n, k = rng.choice((1, 1, 1, 8, 96, 1536)), size(), size(), size()
        if 2 * batch * m * n * k < MOST_FLOPS and batch * max(m * n, m * k, n * k) < MOST_ELEMENTS:
            break
    epilogue, dtype = rng.choice(("plain", *EPILOGUES)), rng.choice((torch.bfloat16, torch.bfloat16, torch.float16))
    turned, shift = (rng.random() < 0.25, rng.random() < 0.6), rng.choice((0,) * 8 + (1, 4))
    lead = (batch,) * (batch > 1)

    def builder(inputs: Inputs) -> Workload:
        def matrix(rows: int, columns: int, is_turned: bool, scale: float, shift: int) -> Tensor:
            flat = (inputs.randn(math.prod((*lead, rows, columns)) + shift, dtype=dtype) * scale)[shift:]
            return flat.view(*lead, columns, rows).mT if is_turned else flat.view(*lead, rows, columns)

        operands = matrix(m, k, turned[0], 1, shift), matrix(k, n, turned[1], k**-0.5, 0)
        others = inputs.randn(n, dtype=dtype), inputs.randn(*lead, m, n, dtype=dtype)
        return Workload(lambda a, b, vector, other: EPILOGUES[epilogue](a @ b, vector, other), (*operands, *others))

    layouts = "".join("T" if x else "N" for x in turned)
    return f"{epilogue}-{batch}x{m}x{n}x{k}-{layouts}{f'+{shift}' * bool(shift)}-{str(dtype)[6:]}", builder


def compiled(work: Workload, only_library: bool) -> Callable[[], Any]:
    """A call that skips Dynamo, whose cache could not hold both ways of one function."""
    calls = []

    def backend(gm: torch.fx.GraphModule, examples: list[Tensor]) -> Any:
        run = torch._dynamo.lookup_backend("fx_fuser")(gm, examples)
        return lambda *given: calls.append(lambda: run(*given)) or run(*given)

    refused = patch("fx_fuser.passes.convert.converter.why_library", lambda node: "it is left to the library")
    with refused if only_library else nullcontext(), torch._functorch.config.patch(enable_autograd_cache=False):
        torch._dynamo.reset()
        torch.compile(work.fn, backend=backend, dynamic=False)(*work.args)
    return calls[0]


def is_slower(ours: float, library: float) -> bool:
    return ours > 1.05 * library + 2


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    options = parser.parse_args()
    os.environ["FX_FUSER_STRICT"] = "1"
    rng, gains, faults = random.Random(int(os.environ.get("SEED", "0"))), [], 0
    for name, builder in (draw(rng) for _ in range(options.count)):
        work = builder(Inputs())
        is_right = accuracy(compile_with("fx_fuser", work.fn), work, [])["right"]
        ours, library = (gpu_us(compiled(work, only_library), repeats=9) for only_library in (False, True))
        gains.append(library / ours)
        faults += is_slower(ours, library) or not is_right
        print(f"{name:52}{ours:9.1f}us{library:9.1f}us", "SLOWER" * is_slower(ours, library), "WRONG" * (not is_right))
    spread = f"from {min(gains):.2f} to {max(gains):.2f}"
    print(f"{statistics.geometric_mean(gains):.2f}x the library, {spread}; {faults} faults")
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
