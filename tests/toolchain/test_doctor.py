import re
import sys

import torch

from fx_fuser.cli.doctor import clear_cache, doctor, show_cache
from fx_fuser.toolchain import cache, toolkit


def test_a_healthy_machine(nvcc):
    text, status = doctor()
    assert status == 0, text
    assert re.search(r"ok +test kernel +built for sm_\d+ with nvcc", text)


def test_a_broken_compiler(nvcc):
    nvcc.instead("echo unsupported GNU version; exit 1")
    text, status = doctor()
    assert status == 1
    assert re.search(r"FAILED +test kernel .*\n +unsupported GNU version", text)


def test_what_is_missing_comes_with_a_remedy(monkeypatch):
    monkeypatch.setattr(toolkit, "_find_program", lambda *args, **kwargs: None)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    cache.prepare().chmod(0o777)
    text, status = doctor()
    assert status == 1
    for remedy in ("set CUDA_HOME", "pip install ninja", "pip install cuda-bindings", "set FX_FUSER_CACHE_DIR"):
        assert remedy in text


def test_rocm_is_named(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    text, status = doctor()
    assert status == 1 and re.search("FAILED +torch .* ROCm", text)


def test_clearing_removes_only_our_files():
    assert show_cache() == (f"{cache.directory()}: 0 entries, 0.0 of 1024 MB", 0)
    cache.store([cache.key("a"), cache.key("b")], bytes(2**20))
    theirs = [cache.root() / "notes.txt", cache.directory() / "model.data"]
    for path in theirs:
        path.touch()
    assert "2 entries, 1.0 of" in show_cache()[0]
    assert clear_cache() == (f"removed 2 entries (1.0 MB) from {cache.directory()}", 0)
    assert {path for path in cache.root().rglob("*") if path.is_file()} == set(theirs)
