import pytest
import torch

from tests.support.watching import run_python


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_two_ranks_train_like_one_eager_process(device, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    strategies = ["ddp", "fsdp"] + ["tensor_parallel"] * (
        device == "cpu"
    )  # over gloo, its collectives are for CPU tensors
    result = run_python("-m", "tests.integration.two_ranks", 2, device, tmp_path / "rendezvous", *strategies)
    assert result.returncode == 0, result.stderr
