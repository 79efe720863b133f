"""Both ends of shipping a small Llama: `python -m tests.support.shipping save|load FOLDER`.

`save` compiles it in three ways and keeps each one's results. `load` refuses every build, and compares bits.
"""

import sys
from pathlib import Path

import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.nn import functional as F

torch._dynamo.config.enable_aot_compile = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Layer(nn.Module):
    """transformers' own Llama has local classes, on which torch cannot save a guard."""

    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(32) for _ in range(2))
        shapes = (32, 64), (32, 32), (32, 96), (48, 32)
        self.qkv, self.out, self.up, self.down = (nn.Linear(*shape, bias=False) for shape in shapes)

    def forward(self, x, angles):
        def turned(x):
            return x * angles.cos() + torch.cat([-x[..., 4:], x[..., :4]], -1) * angles.sin()

        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (8, 8)).transpose(1, 2).split([4, 2, 2], 1)
        mixed = F.scaled_dot_product_attention(turned(q), turned(k), v, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.up(self.norms[1](x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class Llama(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.layers = nn.Embedding(64, 32), nn.ModuleList(Layer() for _ in range(2))
        self.head = nn.Sequential(nn.RMSNorm(32), nn.Linear(32, 64, bias=False))

    def forward(self, ids):
        positions, pairs = (torch.arange(n, device=ids.device) for n in (ids.shape[1], 8))
        x, angles = self.embed(ids), positions[:, None] * 1e4 ** (pairs % 4 / -4)
        for layer in self.layers:
            x = layer(x, angles)
        return self.head(x)


torch.manual_seed(0)
MODEL, IDS = Llama().to(DEVICE), torch.randint(64, (2, 9), device=DEVICE)


def logits(model, ids):
    return model(ids)


def save(folder):
    import fx_fuser

    compiled = torch.compile(logits, backend="fx_fuser", fullgraph=True)
    results = {"artifacts": compiled(MODEL, IDS)}
    torch.testing.assert_close(results["artifacts"], logits(MODEL, IDS), rtol=1e-4, atol=1e-4)
    (folder / "artifacts").write_bytes(torch.compiler.save_cache_artifacts()[0])
    ahead = compiled.aot_compile(((MODEL, IDS), {}))
    results["ahead"] = ahead(MODEL, IDS)
    ahead.save_compiled_function(str(folder / "ahead"))
    fused = fx_fuser.fuse(torch.export.export(MODEL, (IDS,)).module(), [IDS])
    results["fused"] = fused(IDS)
    torch.save(fused, folder / "fused")
    torch.save(results, folder / "results")


def load(folder):
    from fx_fuser.emulator import compiler, launch
    from fx_fuser.toolchain import builder, carried

    def forget_kernels():
        for kept in (builder._loaded, launch._launchers, carried._received):
            kept.clear()

    builder.choose = compiler._run_compiler = None
    expected = torch.load(folder / "results")
    with (folder / "ahead").open("rb") as file:
        ahead = torch.compiler.load_compiled_function(file, f_globals=globals())
    assert torch.equal(ahead(MODEL, IDS), expected["ahead"])
    assert not counters["aot_autograd"]["total"], "it was traced"
    forget_kernels()
    assert torch.equal(torch.load(folder / "fused", weights_only=False)(IDS), expected["fused"])
    forget_kernels()
    torch.compiler.load_cache_artifacts((folder / "artifacts").read_bytes())
    assert torch.equal(torch.compile(logits, backend="fx_fuser")(MODEL, IDS), expected["artifacts"])
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1


if __name__ == "__main__":
    with torch.no_grad():
        {"save": save, "load": load}[sys.argv[1]](Path(sys.argv[2]))
