"""Train a small transformer block through Thunder, with fx_fuser in nvFuser's place.

It needs a GPU, and `pip install lightning-thunder`.
"""

import torch
import torch.nn.functional as F
from torch import nn

import fx_fuser.third_party

fx_fuser.third_party.install()  # Thunder looks for nvFuser as it is imported

import thunder  # noqa: E402


class Block(nn.Module):
    def __init__(self, tokens, width, heads):
        super().__init__()
        self.heads = heads
        self.embed, self.head = nn.Embedding(tokens, width), nn.Linear(width, tokens)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv = nn.Linear(width, 3 * width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Dropout(0.1), nn.Linear(4 * width, width))

    def forward(self, ids, labels):
        x = self.embed(ids)
        q, k, v = self.qkv(self.norms[0](x)).view(*ids.shape, 3, self.heads, -1).permute(2, 0, 3, 1, 4).unbind()
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        x = x + self.mlp(self.norms[1](x))
        return F.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


torch.manual_seed(0)
model = Block(tokens=64, width=64, heads=4).cuda()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
ids = torch.randint(0, 64, (8, 32), device="cuda")
loss_of = thunder.jit(model)

for step in range(31):
    loss = loss_of(ids, (ids + 1) % 64)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0:
        print(f"step {step}: loss {loss.item():.3f}")

traces = thunder.last_traces(loss_of)[-1], thunder.last_backward_traces(loss_of)[-1]
regions = [call for trace in traces for call in trace.bound_symbols if call.sym.name.startswith("nvFusion")]
print(f"Thunder handed fx_fuser {len(regions)} regions")
assert regions and loss < 0.1
