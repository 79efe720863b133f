import pytest
import torch

from tests.support.watching import run_python


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_train_like_one_eager_process(strategy, device, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    result = run_python("-m", "tests.integration.two_ranks", strategy, device, tmp_path / "rendezvous")
    assert result.returncode == 0, result.stderr
