"""Programs that are saved in one process and run in another."""

import io
import json
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fx_fuser
from fx_fuser.compile import segment
from fx_fuser.errors import FuserError
from fx_fuser.frontend import saved
from fx_fuser.frontend.saved import SavedGraph

ROOT = Path(__file__).parents[2]
FORMAT_1 = ROOT / "tests/data/saved_format_1.json"


@pytest.fixture(autouse=True)
def aot_compile():
    with torch._dynamo.config.patch(enable_aot_compile=True):
        yield


def block(x, w):
    y = F.layer_norm(x, x.shape[-1:]) @ w.to(torch.float32)
    y = checkpoint(torch.erf, y, use_reentrant=False)
    return F.gelu(y[..., ::2], approximate="tanh").clamp(max=float("inf")).softmax(dim=-1) * x.shape[0]


def reloaded(fn, args, folder, **settings):
    path = folder / "program"
    torch.compile(fn, backend="fx_fuser", fullgraph=True, **settings).aot_compile((args, {})).save_compiled_function(
        path
    )
    return lambda: torch.compiler.load_compiled_function(io.BytesIO(path.read_bytes()), f_globals=globals())


def with_gradients(fn, *args):
    return (y := fn(*args)), torch.autograd.grad(y.square().sum(), args)


def inputs(device, rows=5):
    return tuple(torch.randn(n, 8, device=device, requires_grad=True) for n in (rows, 8))


def zipped(manifest):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("manifest.json", json.dumps(manifest))
    return file.getvalue()


def test_a_llama_gives_the_same_bits_where_caches_are_empty_and_nothing_can_be_built(tmp_path):
    empty = {name: str(tmp_path / name) for name in ("FX_FUSER_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
    for step, variables in (("save", {}), ("load", empty)):
        command = [sys.executable, "-m", "tests.support.shipping", step, tmp_path]
        done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-5000:]


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_loaded_graph_trains_at_any_size_without_compiling(mode, device, tmp_path, monkeypatch):
    examples = inputs(device)
    torch._dynamo.mark_dynamic(examples[0], 0)
    load = reloaded(block, examples, tmp_path, mode=mode)
    monkeypatch.setattr(segment, "compile_variant", None)
    loaded = load()
    for rows in (5, 3000, 2):
        torch.compiler.cudagraph_mark_step_begin()
        case = inputs(device, rows)
        assert_close(with_gradients(loaded, *case), with_gradients(block, *case), rtol=1e-3, atol=1e-4 * rows**2)


@torch.compiler.nested_compile_region
def layer(x, w):
    return (x @ w).tanh()


def regions(x, w):
    return layer(layer(x, w), w)


@pytest.mark.parametrize("fn", [block, regions])
def test_another_release_or_gpu_compiles_the_graph_again(fn, device, tmp_path, monkeypatch):
    examples = inputs(device)
    torch._dynamo.mark_dynamic(examples[0], 0)
    load = reloaded(fn, examples, tmp_path)
    monkeypatch.setattr(saved, "machine", lambda *_: "another")
    monkeypatch.setattr(saved, "load_traced", None)
    loaded = load()
    for case in (inputs(device, rows) for rows in (5, 6, 7)):
        assert_close(with_gradients(loaded, *case), with_gradients(fn, *case), rtol=1e-4, atol=1e-4)
        assert "Compiled" in loaded(*case).grad_fn.name()


def test_format_1_still_loads(device):
    loaded = SavedGraph.deserialize_compile_artifacts(zipped(json.loads(FORMAT_1.read_text())))
    x, w = inputs(device)
    assert_close(loaded(x, w)[0], F.gelu((x @ w)[..., ::2].to(torch.float64), approximate="tanh").softmax(dim=-1))
    assert SavedGraph.__module__ == "fx_fuser.frontend.saved", "torch's files name it"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "format 2, which needs a later fx_fuser"),
        (
            {"graph": [["call_function", {"name": "torch:ops.absent.op"}, [], {}]]},
            "absent.op, which this process lacks",
        ),
        (None, "damaged"),
    ],
)
def test_what_cannot_be_loaded_says_why(change, message):
    data = zipped(json.loads(FORMAT_1.read_text()) | (change or {}))
    with pytest.raises(FuserError, match=message):
        SavedGraph.deserialize_compile_artifacts(data if change else data[:100])


@pytest.mark.parametrize("exported", [False, True])
def test_a_fused_module_is_pickled_with_its_state(exported, device):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.GELU()).to(device), torch.randn(8, 4, device=device).t()
    gm = (
        torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("rows")}]).module()
        if exported
        else torch.fx.symbolic_trace(model)
    )
    fused = fx_fuser.fuse(gm, [x], exact_math=True)
    loaded = pickle.loads(pickle.dumps(fused))
    with torch.no_grad():
        assert torch.equal(loaded(x), fused(x)) and loaded.code == fused.code
        assert_close(loaded(more := x.repeat(2, 1)), model(more))
    assert_close(loaded.state_dict(), model.state_dict())
