import pytest
import torch

from fx_fuser.codegen.library import LibraryLaunch
from fx_fuser.compile import autotune
from tests.support.epilogues import linear_gelu
from tests.support.watching import Watch, assert_close


def normalize(x):
    return x.softmax(-1), x.sum(0)


def test_tuned_kernels_give_eagers_answers(device):
    x = torch.randn(300, 1000, device=device)
    torch.testing.assert_close(
        torch.compile(normalize, backend="fx_fuser", mode="max-autotune")(x), normalize(x), atol=1e-4, rtol=1e-4
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="tuning times kernels on a GPU")
def test_the_winner_is_remembered(monkeypatch, tmp_path):
    monkeypatch.setenv("FX_FUSER_CACHE_DIR", str(tmp_path))
    timed, measure = [], autotune.microseconds
    monkeypatch.setattr(autotune, "microseconds", lambda *args: timed.append(len(args[0])) or measure(*args))
    x = torch.randn(512, 2048, device="cuda")
    # Two functions, so that the second is compiled again and meets the same kernel.
    for fn in (lambda x: x.softmax(-1), lambda y: torch.nn.functional.softmax(y, dim=1)):
        torch.testing.assert_close(torch.compile(fn, backend="fx_fuser", mode="max-autotune")(x), x.softmax(-1))
    assert len(timed) == 1 and timed[0] > 1


@pytest.mark.skipif(not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="needs sm_90")
@pytest.mark.parametrize(("times", "is_tiled"), [([1, 2], True), ([2, 1], False)])
def test_a_large_matmul_is_timed_against_the_library(times, is_tiled, monkeypatch, tmp_path):
    def measured(trials, *more):
        found = measure(trials, *more)
        assert all(0 < time < 1e6 for time in found)
        return times if isinstance(trials[-1][0], LibraryLaunch) else found

    monkeypatch.setenv("FX_FUSER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(autotune, "_CANDIDATES", 2)
    measure, watch = autotune.microseconds, Watch(autotune=True)
    monkeypatch.setattr(autotune, "microseconds", measured)
    arguments = [torch.randn(shape, device="cuda").bfloat16() for shape in ((2048, 64), (512, 64), (512,))]
    assert_close(watch.compile(linear_gelu)(*arguments), linear_gelu(*arguments))
    assert bool(watch.library_calls) != is_tiled
