"""Random histories of calls and restarts, through the plain backend with its caches on, compared with eager.

The programs are few and small. What varies is all that lies around them, which a guard or a cache's key could miss.

    python -m tests.fuzz.histories --histories 2000
"""

import argparse
import os
import random
import sys
import tempfile
import time
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._functorch import config
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# What can change from one call to the next, with the usual value first.
KNOBS = {
    "rate": (0.5, 0.25, 2.0, 0.0),
    "rows": (4, 4, 4, 6),
    "offset": (0, 1, 4),
    "aliasing": ("apart", "same", "shifted", "shifted further", "longer base", "square base", "interleaved"),
    "autocast": (None, torch.bfloat16, torch.float16),
    "default dtype": (torch.float32, torch.float64),
    "deterministic": (False, True),
    "derivative": ("backward", "none", "lazy", "batched", "under autocast", "forward"),
    "hook": (None, "clone", "negated", "transposed", "misaligned"),
}
# What Dynamo guards for no backend, so that it changes only with a restart.
EDITS = {
    "gradient": (1, 2, 3),
    "result": (torch.float32, torch.float64),
    "constant": (1, 2),
    "attention": (SDPBackend.MATH, SDPBackend.FLASH_ATTENTION if DEVICE == "cpu" else SDPBackend.EFFICIENT_ATTENTION),
}
HOOKS = {
    "clone": (torch.clone, lambda saved: saved),
    "negated": (torch.neg, torch._neg_view),
    "transposed": (lambda x: x.mT.contiguous().mT if x.dim() > 1 else x, lambda saved: saved),
    "misaligned": (lambda x: x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x), lambda saved: saved),
}

edited = {}  # the user's code, as it stands in this "process"


@torch.library.custom_op("fx_fuser_histories::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor:
    return (x * x).to(edited["result"])


square.register_fake(lambda x: torch.empty_like(x, dtype=edited["result"]))
square.register_autograd(
    lambda ctx, gradient: (gradient * ctx.saved_tensors[0] * edited["gradient"]).float(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@torch.compiler.allow_in_graph
def opaque(x):
    return x * edited["constant"]


def optimizer_step(a, b, rate):
    return a.mul_(1 - rate * 0.5).add_(b, alpha=-rate)


def scaled(a, b, rate):
    return (a * rate).sin() + b


def sloped(a, b, rate):
    return F.leaky_relu(a, rate) * b


def projected(a, b, rate):
    return a.sin() @ b.T + 1


def with_ones(a, b, rate):
    return a * b, torch.ones(8, device=a.device) * 2


def written(a, b, rate):
    a.mul_(3)
    return a + b.flip(0)


def custom(a, b, rate):
    return square(a) + b


def checkpointed(a, b, rate):
    return checkpoint(lambda x: opaque(x).sin(), a, use_reentrant=False) * b


def attended(a, b, rate):
    return F.scaled_dot_product_attention(*(x[None, None] for x in (a, b, b))) + 1


# Each program, with what is varied for it.
PROGRAMS = {
    optimizer_step: ("rate", "rate", "offset", "deterministic"),
    scaled: ("rate", "rows", "derivative", "hook"),
    sloped: ("rate", "rate", "derivative"),
    projected: ("autocast", "autocast", "derivative", "hook", "offset"),
    with_ones: ("default dtype", "derivative", "hook", "aliasing"),
    written: ("aliasing", "aliasing", "offset"),
    custom: ("gradient", "result", "hook"),
    checkpointed: ("constant", "hook", "default dtype"),
    attended: ("attention", "autocast"),
}
MUTATING = (optimizer_step, written)


@dataclass
class History:
    program: object
    calls: list  # of (whether the process restarts first, a value for each knob and edit)

    def __str__(self):
        varied = dict.fromkeys(PROGRAMS[self.program])
        lines = (
            f"  {'restart, ' * restarts}{ {name: call[name] for name in varied} }" for restarts, call in self.calls
        )
        return "\n".join([self.program.__name__, *lines])


def draw(seed, number, programs=PROGRAMS):
    """Each call differs from the one before in one thing, which is how a hole in a key shows."""
    chance, choices = random.Random(f"{seed} {number}"), KNOBS | EDITS
    program = chance.choice(list(programs))
    call = {name: values[0] for name, values in choices.items()}
    call |= {name: chance.choice(choices[name]) for name in PROGRAMS[program] if chance.random() < 0.5}
    calls = [(True, call)]
    for _ in range(chance.randint(2, 4)):
        name = chance.choice(PROGRAMS[program])
        call = call | {name: chance.choice(choices[name])}
        calls.append((name in EDITS or chance.random() < 0.2, call))
    return History(program, calls)


def operands(call, needs_gradient):
    """The two tensors, and the memory that they lie in."""
    rows, start, aliasing = call["rows"], call["offset"], call["aliasing"]
    size = {"longer base": 400, "square base": 256}.get(aliasing, 128)
    values = torch.linspace(-2, 2, size, device=DEVICE, dtype=torch.float32).mul(7).sin()
    memory = (values.view(16, 16).clone() if aliasing == "square base" else values).requires_grad_(needs_gradient)
    flat, count = memory.view(-1), 8 * rows
    if aliasing == "interleaved":
        return memory, *flat[start : start + 2 * count].view(rows, 8, 2).unbind(-1)
    shift = {"apart": 64, "same": 0, "shifted further": 16}.get(aliasing, 8)
    other = flat.clone() if aliasing == "apart" else flat
    return memory, flat[start:][:count].view(rows, 8), other[start + shift :][:count].view(rows, 8)


@contextmanager
def surroundings(call):
    torch.set_default_dtype(call["default dtype"])
    torch.use_deterministic_algorithms(call["deterministic"])
    try:
        with sdpa_kernel(call["attention"]):
            yield
    finally:
        torch.set_default_dtype(torch.float32)
        torch.use_deterministic_algorithms(False)


def outcome(function, call, mutates):
    """All that the caller sees of one call: results, memory and derivatives."""
    derivative = "none" if mutates else call["derivative"]
    memory, a, b = operands(call, needs_gradient=derivative not in ("none", "forward"))
    with ExitStack() as stack:
        if call["autocast"]:
            stack.enter_context(torch.autocast(DEVICE, call["autocast"]))
        if call["hook"]:
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*HOOKS[call["hook"]]))
        if derivative == "forward":
            stack.enter_context(forward_ad.dual_level())
            a = forward_ad.make_dual(a.clone(), b.clone())
        results = function(a, b, call["rate"])
        first = results[0] if isinstance(results, tuple) else results
        if derivative == "forward":
            return tuple(forward_ad.unpack_dual(first))
    if derivative == "none":
        return results, memory, b
    seed = first.detach().cos()
    seed = {"lazy": torch._neg_view(seed), "batched": torch.stack([seed, 1 - seed])}.get(derivative, seed)
    with torch.autocast(DEVICE, torch.bfloat16) if derivative == "under autocast" else nullcontext():
        return results, torch.autograd.grad(first, memory, seed, is_grads_batched=derivative == "batched")


def mismatch(history):
    """How the backend first differs from eager in this history, or None."""
    for place, (restarts, call) in enumerate(history.calls):
        if restarts:  # the front end keeps nothing in memory but what Dynamo holds
            torch.compiler.reset()
            edited.update({name: call[name] for name in EDITS})
            compiled = torch.compile(history.program, backend="fx_fuser")
        tolerance = 5e-2 if call["autocast"] or call["derivative"] == "under autocast" else 1e-5
        with surroundings(call):
            expected = outcome(history.program, call, history.program in MUTATING)
            try:
                actual = outcome(compiled, call, history.program in MUTATING)
                torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
            except Exception as error:
                return f"call {place}: {type(error).__name__}: {error}"
    return None


def run(seed, numbers, programs=PROGRAMS, most_failures=10):
    """The failures, and a tally. The histories share one cache, so each also meets the entries of those before it."""
    failures, tally, hits = [], Counter(), counters["aot_autograd"]["autograd_cache_hit"]
    with config.patch(enable_autograd_cache=True), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for number in numbers:
            history = draw(seed, number, programs)
            tally.update(histories=1, calls=len(history.calls), restarts=sum(restart for restart, _ in history.calls))
            if found := mismatch(history):
                failures.append(f"history {number}, {history}\n{found}")
            if len(failures) == most_failures:
                break
    tally["graphs found before tracing"] = counters["aot_autograd"]["autograd_cache_hit"] - hits
    return failures, tally


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz.histories", description=__doc__.partition("\n")[0])
    parser.add_argument("--histories", type=int, default=200, help="how many to draw")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="the number of the first history")
    options, start = parser.parse_args(), time.monotonic()
    os.environ |= {"FX_FUSER_STRICT": "1", "FX_FUSER_EMULATE": str(int(DEVICE == "cpu"))}
    with tempfile.TemporaryDirectory() as cache:
        os.environ["FX_FUSER_CACHE_DIR"] = cache
        failures, tally = run(options.seed, range(options.first, options.first + options.histories))
    print(*failures, *(f"{count:8} {name}" for name, count in tally.items()), sep="\n")
    print(f"{len(failures)} mismatches on {DEVICE}, in {time.monotonic() - start:.0f} s")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
