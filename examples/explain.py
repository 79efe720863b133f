"""See what a function compiles to, and write report.html. Without a GPU, run it with FX_FUSER_EMULATE=1."""

import torch

import fx_fuser


def attention_weights(q, k):
    scores = q @ k.T / q.shape[-1] ** 0.5
    future = torch.ones_like(scores, dtype=torch.bool).triu(1)
    return scores.masked_fill(future, -torch.inf).softmax(-1)


device = "cuda" if torch.cuda.is_available() else "cpu"
q, k = torch.randn(128, 64, device=device), torch.randn(128, 64, device=device)

report = fx_fuser.explain(attention_weights, q, k)
if device == "cuda":
    report.profile()
print(report)
print(report.kernels[0].source)
report.html("report.html")
assert not report.fallbacks
