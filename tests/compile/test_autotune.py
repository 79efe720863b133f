import pytest
import torch

from fx_fuser.compile import autotune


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
