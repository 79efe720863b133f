"""Bad input, and failures of the compiler itself."""

import warnings

import pytest
import torch
import torch.nn.functional as F

from fx_fuser.compile import segment
from tests.support.watching import assert_close, run_python

INDEXING = {
    "index": lambda x, index: x[index] + 1,
    "embedding": lambda x, index: F.embedding(index, x) * 2,
    "index_add": lambda x, index: x.index_add(0, index, x[:2]),
    "index_copy": lambda x, index: x.index_copy_(0, index, x[:2] * 2),
    "cross_entropy": lambda x, index: F.cross_entropy(x[:2], index),
}

OUT_OF_RANGE_ON_GPU = """
import sys, torch
from tests.integration.test_errors import INDEXING
compiled, x = torch.compile(INDEXING[sys.argv[1]], backend="fx_fuser"), torch.randn(8, 8, device="cuda")
compiled(x, torch.tensor([0, 7], device="cuda")).cpu()
print("in range", flush=True)
compiled(x, torch.tensor([0, 8], device="cuda")).cpu()
"""


@pytest.mark.parametrize("name", INDEXING)
def test_an_index_out_of_range_fails(name, device, watch):
    if device == "cuda":  # a device-side assert ends the process's use of the GPU
        result = run_python("-c", OUT_OF_RANGE_ON_GPU, name)
        assert "in range" in result.stdout, result.stderr
        assert result.returncode and "device-side assert" in result.stderr
        return
    compiled, x = watch.compile(INDEXING[name]), torch.randn(8, 8)
    compiled(x, torch.tensor([0, 7]))
    watch.assert_fused()
    for wrong in (8, -9, 2**32):
        with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
            compiled(x, torch.tensor([0, wrong]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mode": "fastest"}, "no mode 'fastest'; its modes are default, reduce-overhead"),
        ({"options": {"fast_math": True}}, "no option 'fast_math'; its options are exact_math"),
        ({"options": {"exact_math": "yes"}}, "exact_math must be one of"),
    ],
)
def test_unknown_settings_are_named(settings, message, device):
    with pytest.raises(Exception, match=message):
        torch.compile(lambda x: x + 1, backend="fx_fuser", **settings)(torch.ones(3, device=device))


@pytest.fixture
def broken_compiler(monkeypatch):
    def fail(*arguments):
        raise AssertionError("planted failure")

    monkeypatch.setattr(segment, "compile_variant", fail)


def accumulate(x, total):
    return total.add_(x.sum(0)) * x


def test_an_internal_failure_raises_in_strict_mode(broken_compiler, device, watch):
    with pytest.raises(Exception, match="planted failure"):
        watch.compile(accumulate)(torch.randn(4, 8, device=device), torch.ones(8, device=device))


def test_an_internal_failure_otherwise_warns_once_and_runs_on_aten(broken_compiler, device, watch, monkeypatch):
    monkeypatch.setenv("FX_FUSER_STRICT", "0")
    compiled, x = watch.compile(accumulate), torch.randn(4, 8, device=device)
    total, expected = torch.ones(8, device=device), torch.ones(8, device=device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            assert_close((compiled(x, total), total), (accumulate(x, expected), expected))
    assert sum("planted failure" in str(warning.message) for warning in caught) == 1
    assert not watch.launches
