import re
from pathlib import Path

import pytest
import torch

from fx_fuser.compile.check_results import VerificationError
from fx_fuser.ir import ops


def block(x, weight, state):
    y = torch.nn.functional.layer_norm(x, x.shape[-1:], weight).softmax(-1)
    state.add_(y.sum(0))
    return y


def test_right_kernels_pass_and_mutate_their_input_once(device):
    x, weight = torch.randn(40, 96, device=device), torch.randn(96, device=device)
    states = [torch.ones(96, device=device) for _ in range(2)]
    result = torch.compile(block, backend="fx_fuser", options={"verify": True})(x, weight, states[0])
    torch.testing.assert_close((result, states[0]), (block(x, weight, states[1]), states[1]))


def test_a_wrong_kernel_is_reported_with_a_reproducer(device, monkeypatch, tmp_path):
    monkeypatch.setenv("FX_FUSER_CACHE_DIR", str(tmp_path))
    right = ops.Op.template
    monkeypatch.setattr(ops.Op, "template", lambda op, *args: right(op, *args).replace("sinh(", "cosh("))
    compiled = torch.compile(lambda x: x.sinh(), backend="fx_fuser", options={"verify": True})
    with pytest.raises(
        VerificationError, match=r"differs from ATen in 7 of 7 elements: at \[0\] it is 1.0, not 0.0"
    ) as e:
        compiled(torch.zeros(7, device=device))
    assert "sinh" in Path(re.search(r"saved in (.*)", str(e.value))[1]).read_text()
