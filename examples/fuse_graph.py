"""Fuse a traced graph, and read the result. Without a GPU, run it with FX_FUSER_EMULATE=1."""

import torch

import fx_fuser


def gated(x, weight, bias):
    return torch.sigmoid(x * 2 + bias) @ weight + bias


device = "cuda" if torch.cuda.is_available() else "cpu"
inputs = [torch.randn(shape, device=device) for shape in [(8, 32), (32, 32), (32,)]]

fused = fx_fuser.fuse(torch.fx.symbolic_trace(gated), inputs)
print(fused.code)
torch.testing.assert_close(fused(*inputs), gated(*inputs))
