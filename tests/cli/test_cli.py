import subprocess
import sys

import pytest
import torch

from fx_fuser import cli
from fx_fuser.cli import demo, doctor
from fx_fuser.compile import segment
from fx_fuser.errors import MissingCompilerError


def test_the_demo_checks_and_shows_its_kernels(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("FX_FUSER_EMULATE")
    assert cli.main(["demo", "--html", str(tmp_path / "demo.html")]) == 0
    printed = capsys.readouterr().out
    for expected in (") fused_mm_silu", "normalization", "backward", "0 fallbacks", "7 gradients match eager's"):
        assert expected in printed
    assert ("us eager" in printed) == torch.cuda.is_available()
    assert "__global__" in (tmp_path / "demo.html").read_text()


def test_the_demo_fails_on_a_wrong_result(capsys, monkeypatch):
    monkeypatch.setattr(demo, "backend", lambda gm, inputs: lambda *args: [1.05 * x for x in gm(*args)])
    assert cli.main(["demo"]) == 1
    assert "DO NOT MATCH" in capsys.readouterr().out


def test_the_demo_names_what_stops_it(tmp_path, capsys, monkeypatch):
    def no_compiler(fresh):
        raise MissingCompilerError("no compiler was found")

    assert cli.main(["demo", "--html", str(tmp_path / "missing" / "demo.html")]) == 1
    assert "there is no folder" in capsys.readouterr().err
    monkeypatch.setattr(segment, "_build", no_compiler)
    assert cli.main(["demo"]) == 1
    assert "fx-fuser: no compiler was found\n" in capsys.readouterr().err


def test_doctor_passes_on_its_text_and_status(capsys, monkeypatch):
    monkeypatch.setattr(doctor, "doctor", lambda: ("FAILED torch", 1))
    assert cli.main(["doctor"]) == 1
    assert capsys.readouterr().out == "FAILED torch\n"


def test_cache_shows_and_clears(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("FX_FUSER_CACHE_DIR", str(tmp_path))
    assert cli.main(["cache"]) == cli.main(["cache", "clear"]) == 0
    shown, cleared = capsys.readouterr().out.splitlines()
    assert str(tmp_path) in shown and cleared.startswith("removed 0 entries")


@pytest.mark.parametrize("argv", [[], ["nonsense"], ["cache", "nonsense"]])
def test_a_bad_command_prints_the_usage(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(argv)
    assert "usage: fx-fuser" in capsys.readouterr().err


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "fx_fuser", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "doctor" in result.stdout and "| torch\n" not in result.stderr and "fx_fuser.cli" in result.stderr
