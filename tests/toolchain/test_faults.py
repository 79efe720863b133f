"""Each fault ends in a working launcher or a clear error. test_cache.py has those that concern the cache alone."""

import errno
import multiprocessing
import os
import shlex
import struct
import tempfile
import time
from pathlib import Path

import pytest

from fx_fuser.errors import ToolchainError
from fx_fuser.target import Target
from fx_fuser.toolchain import build, builder, cache, workspace
from tests.toolchain.samples import forget, kernel

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

PATIENCE = 300


def build_one():
    (launcher,) = build([kernel("a")], Target(), "nvcc")
    assert launcher(struct.pack("@QQPi", 0, 0, 0, 0)) == 0


def build_in_child():
    child = multiprocessing.get_context("fork").Process(target=build_one, daemon=True)
    child.start()
    return child


def exit_code(child):
    child.join(PATIENCE)
    return child.exitcode


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    folder = tmp_path / "fichiers d'été"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def test_a_kill_in_mid_build(nvcc, temporary, tmp_path):
    started = tmp_path / "started"
    nvcc.instead(
        f"touch {shlex.quote(str(started))}; while [ -e {shlex.quote(str(started))} ]; do sleep 0.1; done; exit 1"
    )
    child = build_in_child()
    wait_until(started.exists)
    child.kill()
    started.unlink()
    assert exit_code(child) == -9

    abandoned = list(temporary.iterdir())
    assert abandoned
    nvcc.instead("")
    build_one()
    for folder in abandoned:
        os.utime(folder, (1, 1))
    workspace.remove_abandoned()
    assert not list(temporary.iterdir())


def test_eight_processes_race_on_one_cache(nvcc):
    children = [build_in_child() for _ in range(8)]
    assert [exit_code(child) for child in children] == [0] * 8
    runs = nvcc.runs()
    build_one()
    assert nvcc.runs() == runs


def test_a_fork_while_another_thread_builds(nvcc):
    with builder._lock:
        child = build_in_child()
    assert exit_code(child) == 0


def test_a_truncated_library_is_rebuilt(nvcc):
    build_one()
    library = max(cache.directory().iterdir(), key=lambda path: path.stat().st_size)
    os.truncate(library, 5000)
    build_one()  # what is loaded does not depend on the file
    runs = nvcc.runs()
    forget()
    build_one()
    assert nvcc.runs() == runs + 1


def test_paths_with_spaces_and_accents(nvcc, temporary, monkeypatch):
    monkeypatch.setenv("FX_FUSER_CACHE_DIR", str(temporary / "mémoire $cache"))
    build_one()
    forget()
    build_one()
    assert nvcc.runs() == 2
    assert [path.name for path in temporary.iterdir()] == ["mémoire $cache"]


def test_a_cache_that_cannot_be_written(nvcc, monkeypatch, caplog):
    monkeypatch.setenv("FX_FUSER_CACHE_DIR", str(nvcc.log / "under a file"))
    build_one()
    assert "cannot write to its kernel cache" in caplog.text


def test_a_full_temporary_folder(nvcc, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", refuse)
    with pytest.raises(ToolchainError, match=r"TMPDIR.*No space left"):
        build_one()


def test_a_compiler_that_hangs_is_stopped(nvcc, monkeypatch, tmp_path):
    builder.choose("nvcc")
    pid = tmp_path / "pid"
    nvcc.instead(f"echo $$ > {shlex.quote(str(pid))}; exec sleep {2 * PATIENCE}")
    monkeypatch.setenv("FX_FUSER_BUILD_TIMEOUT", "2")
    with pytest.raises(ToolchainError, match="did not finish in 2 s"):
        build_one()
    wait_until(lambda: not is_running(int(pid.read_text())))


@pytest.mark.parametrize(("script", "message"), [("exec sleep 600", "did not finish"), ("echo hello", "hello")])
def test_a_program_that_is_not_nvcc(script, message, nvcc, monkeypatch):
    monkeypatch.setenv("FX_FUSER_BUILD_TIMEOUT", "1")
    nvcc.path.write_text(f"#!/bin/sh\n{script}\n")
    with pytest.raises(ToolchainError, match=message):
        build_one()
