"""Random mixtures of 16-bit and float32 arithmetic around a reduction, under each way of keeping a row on chip.

What is kept between passes may change no bit. The general fuzzer seldom draws this mixture beside such a schedule.
"""

import random

import pytest
import torch

from fx_fuser.compile import variants
from fx_fuser.compile.fusion import compile_fusion
from fx_fuser.schedule import default_schedule
from fx_fuser.schedule.schedule import Schedule, Tiling
from tests.support.watching import Watch

ROWS, WIDTH, THREADS = 3, 1536, 32
MOVES = (
    "{a} + {b}",
    "{a} - {b}",
    "{a} * {b}",
    "{a} / ({b}.abs() + 1)",
    "torch.maximum({a}, {b})",
    "torch.where(first, {a}, {b})",
    "-{a}",
    "{a}.sigmoid()",
    "{a}.to(half)",
    "{a}.to(half)",
    "{a}.float()",
    "{a}.float() + {b}.float()",
    "{a}.to(half).float() * {b}.to(half).float()",
)


def draw(rng):
    lines, names = ["def fn(x, y, bias, first):"], ["x", "y"]

    def add(expression):
        names.append(f"v{len(names)}")
        lines.append(f"    {names[-1]} = {expression}")

    for _ in range(2):
        for _ in range(rng.randint(1, 4)):
            add(rng.choice(MOVES).format(a=rng.choice(names[-3:]), b=rng.choice([*names, "bias"])))
        if not any("amax" in line for line in lines):
            add(f"{rng.choice(names[-3:])} * {names[-1]}.abs().amax(-1, keepdim=True)")
            normed = names[-1]
    extras = (f"{name}{rng.choice(('', '.to(half)'))}" for name in rng.sample(names[2:], 2))
    return "\n".join([*lines, f"    return {normed}, {names[-1]}, {', '.join(extras)}"])


def keeping(vector, unroll, **flags):
    def choose(problem):
        if problem.nest.passes == 1 or len(problem.nest.levels) > 1:
            return default_schedule(problem)
        rows = problem.nest.row_axes
        along = Tiling(problem.among(rows), vector, THREADS, unroll, 1, WIDTH // (vector * THREADS * unroll))
        return Schedule("by hand", (Tiling(problem.apart_from(rows)), along), **flags)

    return choose


@pytest.mark.parametrize("seed", range(6))
def test_what_is_kept_between_passes_changes_no_bit(seed, device, monkeypatch):
    rng = random.Random(seed)
    half, source, vector = rng.choice((torch.bfloat16, torch.float16)), draw(rng), rng.choice((4, 8))
    exec(source, scope := {"torch": torch, "half": half})
    shapes = (ROWS, WIDTH), (ROWS, WIDTH), (WIDTH,)
    arguments = [torch.randn(shape, device=device).to(rng.choice((half, torch.float32))) for shape in shapes]
    arguments.append(torch.tensor([[True], [False], [True]], device=device))
    whole = WIDTH // (vector * THREADS)

    def results(choose):
        def compiled(fusion, target, facts, labels, misaligned, _, *rest):
            return compile_fusion(fusion, target, facts, labels, misaligned, choose, *rest)

        torch.compiler.reset()
        monkeypatch.setattr(variants, "compile_fusion", compiled)
        return Watch().compile(scope["fn"])(*arguments)

    read_again = results(keeping(1, 2))
    in_steps = (keeping(vector, 2, **{flag: True}) for flag in ("staged", "stashes", "prefetch"))
    for choose in (*in_steps, keeping(vector, whole), keeping(vector, whole, recompute=True)):
        torch.testing.assert_close(results(choose), read_again, rtol=0, atol=0, equal_nan=True, msg=source)
