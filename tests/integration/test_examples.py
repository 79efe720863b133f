import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

EXAMPLES = sorted(Path(__file__).parents[2].glob("examples/*.py"))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_runs_and_passes_its_own_check(path, tmp_path, monkeypatch, capsys):
    if "thunder" in path.stem and not (torch.cuda.is_available() and find_spec("thunder")):
        pytest.skip("needs a GPU and Thunder")
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out
