"""A seeded slice of the fuzzer, and evidence that it sees what it should."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

from fx_fuser.codegen import values
from tests.fuzz import compare
from tests.fuzz.compare import Mismatch, Outcome
from tests.fuzz.program import Input, Program
from tests.fuzz.run import Case, Way, draw, run
from tests.fuzz.shrink import shrink

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")


@pytest.mark.parametrize("first", [0, 50])
def test_random_programs_agree_with_eager(first):
    tally = Counter()
    failures = run([case for seed in range(first, first + 50) for case in draw(seed)], tally=tally)
    assert not failures, "\n".join(map(str, failures))
    assert tally["calls"] >= 48
    assert tally["unchecked results"] * 8 < tally["exact results"]


@pytest.mark.parametrize(("rows", "scheduler"), [("few", "few_rows"), ("many", "tiles")])
def test_random_matmuls_agree_with_eager(rows, scheduler):
    tally = Counter()
    failures = run([case for seed in range(8) for case in draw(seed, rows=rows)], tally=tally)
    assert not failures, "\n".join(map(str, failures))
    assert tally[f"{scheduler} schedules"] >= 3


def test_a_seed_gives_one_program():
    assert draw(7, ways=3) == draw(7, ways=3) != draw(8, ways=3)


def test_a_planted_bug_is_found_and_shrunk(monkeypatch):
    literal = values.literal
    monkeypatch.setattr(values, "literal", lambda value, dtype: literal(4 if value == 3 else value, dtype))
    inputs = Input("x0", ((6, 40),), order=(1, 0)), Input("x1", ((40,),), offset=1)
    lines = "v0 = x0 * x1", "v1 = 3 - v0", "v2 = v1.flip([0])", "v3 = v2.sum([1])"
    (failure,) = run([Case(Program(inputs, lines, ("v3",)), Way(schedules="random"))])
    small = shrink(failure, run, seconds=300)
    (given,), (line,) = small.case.program.inputs, small.case.program.lines
    assert (given.shapes, line) == (((2, 2),), f"v1 = 3 - {given.name}")
    with pytest.raises(Mismatch, match="values: result 0"):
        exec(str(small), {})


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("v0 = x0.sum(1)", 1e-7),
        ("v0 = x0.softmax(1)", 1e-4),
        ("v0 = x0.var(1)", 1e-4),
        ("v0 = x0.sigmoid().cumsum(1)", 1e-4),
    ],
)
def test_bounds_hold_eager_and_little_else(line, error):
    program = Program((Input("x0", ((8, 100),)),), (line,), ("v0",))
    eager, allowed = Outcome.of(program.function(), program.arguments(0)), compare.intervals(program, 0)
    compare.compare_values(eager, allowed)
    with pytest.raises(Mismatch, match="values"):
        compare.compare_values(replace(eager, results=[eager.results[0] * (1 + error)]), allowed)


@pytest.mark.parametrize("line", ["v1 = negate(v0)", "add_into(v0, x0)"])
def test_bounds_follow_what_a_custom_op_writes(line):
    program = Program((Input("x0", ((8,),)),), ("v0 = x0.sigmoid()", line), ("v0",))
    compare.compare_values(Outcome.of(program.function(), program.arguments(0)), compare.intervals(program, 0))


def test_layouts_include_strides_and_aliasing():
    x = torch.zeros(3, 4)
    for wrong, right in ((x.clone(), x), (x[1], x[2]), (x.T.contiguous().T, x.clone())):
        with pytest.raises(Mismatch, match="layout"):
            compare.compare_layouts(Outcome([wrong], [x]), Outcome([right], [x]), traced=[])
