"""Scripts: those that a definition or a failed segment is saved as, and `fx-fuser run`, which runs them."""

import importlib.util
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from fx_fuser import cli
from fx_fuser.compile import segment
from fx_fuser.compile.failures import save_reproducer
from fx_fuser.definition.scripts import run_script
from fx_fuser.ir.tensor.evaluator import evaluate
from fx_fuser.script.reproducer import as_definition
from tests.support.defining import define, read_back

FORMAT_1 = Path(__file__).parents[1] / "data" / "reproducer_format_1.txt"


def every_kind_of_node(x, index, state):
    padded = F.pad(x.flip(1)[:, 1:], (1, 0), value=-torch.inf)
    weights = F.softmax(padded, -1).cumsum(1) + torch.arange(x.size(1), device=x.device)
    picked = torch.where(x > 0, F.gelu(x), weights).index_select(0, index)
    state.add_(x.var(0))
    bits = torch.cat([x, x]).view(torch.int32) // 3
    best = *x.topk(3), torch.addmm(state, x[:, :3], x[:3], beta=2, alpha=0.5), x @ state
    return picked.half().T, x.index_add(0, index, picked), x.argmax(1), bits, x.reshape(-1)[::2] * x.size(0), *best


def arguments_for(rows, device):
    return torch.randn(rows, 20, device=device), torch.tensor([2, 0, 1], device=device), torch.ones(20, device=device)


@pytest.fixture
def calls(monkeypatch):
    """Each segment's fusion and arguments. The segments run on the evaluator, so nothing is built for them."""
    seen = []

    def record(self, *arguments):
        seen.append((self.fusion, copies(arguments)))
        return evaluate(self.fusion, arguments, self.device.device)

    with monkeypatch.context() as patch:
        patch.setattr(segment.CompiledSegment, "_miss", record)
        patch.setattr(segment, "_build", lambda fresh: None)
        yield seen, patch.undo


def copies(arguments):
    return [x.clone() if torch.is_tensor(x) else x for x in arguments]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_segment_prints_as_a_definition_with_the_same_results(dynamic, calls, device):
    seen, restore = calls
    torch.compile(every_kind_of_node, backend="fx_fuser", dynamic=dynamic, fullgraph=True)(*arguments_for(5, device))
    restore()
    assert seen
    for fusion, arguments in seen:
        ours, theirs = copies(arguments), copies(arguments)
        results = zip(evaluate(fusion, theirs, device), fusion.outputs, strict=True)
        expected = [result for result, output in results if output.into is None]
        fd = read_back(repr(read_back(as_definition(fusion))))
        torch.testing.assert_close([fd.execute(ours), ours], [expected, theirs], check_stride=True)


def test_a_failure_warns_once_and_names_a_script_without_the_users_data(device, monkeypatch, tmp_path):
    def fail(*arguments):
        raise AssertionError("a bug in the compiler")

    monkeypatch.setenv("FX_FUSER_CACHE_DIR", str(tmp_path / "my cache"))
    monkeypatch.setenv("FX_FUSER_STRICT", "0")
    monkeypatch.setattr(segment, "compile_variant", fail)
    compiled = torch.compile(lambda secret_name: secret_name.sin().sum(0), backend="fx_fuser", dynamic=True)
    x = torch.full((37, 21), 0.987654, device=device)
    with pytest.warns(UserWarning, match="a bug in the compiler") as caught:
        for _ in range(2):
            torch.testing.assert_close(compiled(x), x.sin().sum(0))
    (message,) = (str(warning.message) for warning in caught if "fx_fuser" in str(warning.message))
    path = Path(shlex.split(message.splitlines()[-1])[-1])
    text = path.read_text()
    assert text.startswith("# fx_fuser reproducer, format 1\n") and "(37, 21)" in text
    assert "9876" not in text and "secret" not in text

    monkeypatch.setenv("FX_FUSER_STRICT", "1")
    with pytest.raises(AssertionError, match="a bug in the compiler"):
        run_script(path)


def test_a_reproducer_is_saved_even_where_the_cache_cannot_be(calls, device, monkeypatch, tmp_path):
    seen, _ = calls
    torch.compile(lambda x: x + 1, backend="fx_fuser")(torch.ones(3, device=device))
    (tmp_path / "file").touch()
    monkeypatch.setenv("FX_FUSER_CACHE_DIR", str(tmp_path / "file"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert "fd.ops.add" in save_reproducer(seen[0][0]).read_text()


def test_a_reproducer_of_format_1_still_runs():
    """The file is what the first release saved for `every_kind_of_node`. It must never be regenerated."""
    script = run_script(FORMAT_1)
    x, index, state = arguments_for(6, script["device"])
    updated = state.clone()
    outputs = script["fd"].execute([x, index, updated, len(x)])
    picked, added, best, bits, scaled, *_ = every_kind_of_node(x, index, state)
    torch.testing.assert_close([*outputs, updated], [bits, picked.T, added, best, scaled, state])


def test_a_script_has_the_layouts_of_the_inputs(device, tmp_path):
    inputs = [torch.randn(9, 6, device=device)[1:, ::2].T, torch.ones(8, dtype=torch.bool, device=device), 2.5]
    fd = define(lambda fd, x, mask, fill: [fd.ops.where(mask, x, fill)], *inputs)
    (tmp_path / "script.py").write_text(fd.repro_script_for(inputs))
    script = run_script(tmp_path / "script.py")
    x, mask, fill = script["inputs"]
    assert (x.shape, x.stride(), x.data_ptr() % 16, fill) == (inputs[0].shape, inputs[0].stride(), 8, 2.5)
    torch.testing.assert_close(script["outputs"], [x.where(mask, fill)])


@pytest.mark.parametrize("module", ["nvfuser", "nvfuser_direct"])
def test_run_gives_a_script_the_stand_ins_and_then_takes_them_away(module, device, tmp_path, capsys):
    (tmp_path / "script.py").write_text(f"""
import sys, torch
from {module} import FusionDefinition, DataType
from {module}.pytorch_utils import torch_dtype_to_nvfuser_dtype, python_scalar_to_nvfuser_dtype
with FusionDefinition() as fd:
    x = fd.define_tensor([-1], [True], torch_dtype_to_nvfuser_dtype(torch.int32))
    fd.add_output(fd.ops.mul(x, fd.define_scalar(3, python_scalar_to_nvfuser_dtype(3))))
print(__name__, sys.argv[1:], fd.execute([torch.arange(3, device="{device}").int()])[0].tolist())
""")
    before = importlib.util.find_spec(module), sys.path[:]
    assert cli.main(["run", str(tmp_path / "script.py"), "--flag"]) == 0
    assert capsys.readouterr().out == "__main__ ['--flag'] [0, 3, 6]\n"
    assert (importlib.util.find_spec(module), sys.path) == before


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "cannot read .*script.py"),
        ("# fx_fuser reproducer, format 999\n", "format 999"),
        ("import nvfuser\nnvfuser.FusionCache\n", r"line 2(.|\n)*does not have nvFuser's nvfuser.FusionCache"),
    ],
)
def test_run_says_why_it_stopped(source, message, tmp_path, capsys):
    if source:
        (tmp_path / "script.py").write_text(source)
    assert cli.main(["run", str(tmp_path / "script.py")]) == 1
    assert re.search(message, capsys.readouterr().err)
