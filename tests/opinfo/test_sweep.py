"""A seeded slice of the sweep, in a process of its own, and the judge that it relies on."""

import json

import pytest
import torch

from tests.opinfo.judge import difference_in_kind, difference_in_value
from tests.opinfo.outcome import DTYPES, Outcome, Settings
from tests.opinfo.table import write_table
from tests.support.watching import run_python

_SLICE = 6


@pytest.mark.parametrize("seed", [1, 2])
def test_a_slice_has_no_wrong_value_and_no_crash(seed, tmp_path):
    log = tmp_path / "results.jsonl"
    result = run_python("-m", "tests.opinfo", "--slice", _SLICE, "--seed", seed, "--results", log)
    assert result.returncode == 0, result.stdout + result.stderr
    outcomes = [json.loads(line)["outcome"] for line in log.read_text().splitlines()]
    assert len(outcomes) == _SLICE
    assert any(outcome["kernels"] for outcome in outcomes)


@pytest.mark.parametrize(
    ("got", "eager", "exact", "is_right"),
    [
        (1.0, 1.0, None, True),
        (1.001, 1.0, None, False),
        (1.001, 1.0, 1.0, False),
        (1.001, 1.0, 1.001, True),
        (0.9985, 1.001, 1.0, True),
        (0.997, 1.001, 1.0, False),
        (torch.nan, 1.001, 1.0, False),
        (2.0, torch.inf, 1.0, False),
    ],
)
def test_a_value_must_be_eagers_or_about_as_near_to_float64(got, eager, exact, is_right):
    exact = None if exact is None else torch.tensor([exact], dtype=torch.float64)
    assert (difference_in_value(torch.tensor([got]), torch.tensor([eager]), lambda: exact) is None) == is_right


def test_integers_and_dtypes_must_be_exact():
    assert difference_in_value(torch.tensor([2**60]), torch.tensor([2**60 + 1]), lambda: None)
    assert "dtype" in difference_in_kind(torch.ones(1), torch.ones(1).double())


def test_the_table_tells_a_partly_fused_entry_from_one_without_a_rule(tmp_path):
    partly = Outcome("dropout", samples=2, kernels=1, fallbacks={"native_dropout": ["it is misaligned"]})
    wholly = Outcome("svd", samples=2, kernels=1, fallbacks={"svd": ["no rule"]}, lacks_rule=True)
    write_table(page := tmp_path / "ops.md", [partly, wholly], Settings(4, 0, False, DTYPES))
    some_forms, on_aten = page.read_text().split("\n### ")[1:3]
    assert "| dropout | `native_dropout`: it is misaligned |" in some_forms
    assert "svd" in on_aten and "dropout" not in on_aten
