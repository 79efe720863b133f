"""Train a small model under torch.compile. Without a GPU, run it with FX_FUSER_EMULATE=1."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 4)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
x = torch.randn(64, 32, device=device)
labels = x[:, :4].argmax(1)


@torch.compile(backend="fx_fuser")
def loss_of(x, labels):
    return nn.functional.cross_entropy(model(x), labels)


for step in range(21):
    loss = loss_of(x, labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0:
        print(f"step {step}: loss {loss.item():.3f}")
assert loss < 0.1
