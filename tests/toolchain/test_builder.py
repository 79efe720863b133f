import logging
import os
import struct
import sys
from dataclasses import replace

import pytest
import torch

from fx_fuser.errors import ToolchainError
from fx_fuser.target import Target
from fx_fuser.toolchain import build, builder, compile_only, error_text, toolkit
from tests.toolchain.samples import forget, kernel, require

NO_BLOCKS = struct.pack("@QQPi", 0, 0, 0, 0)


def test_each_kernel_is_built_once(nvcc, monkeypatch, caplog):
    monkeypatch.setenv("MAX_JOBS", "2")
    caplog.set_level(logging.INFO, "fx_fuser")
    a, b, c = map(kernel, "abc")
    environment = dict(os.environ)

    launchers = build([a, b, a, c], Target())
    assert [launcher.__name__ for launcher in launchers] == ["launch_a", "launch_b", "launch_a", "launch_c"]
    assert "built 3 kernels for sm_90 with nvcc" in caplog.text
    assert nvcc.runs() == 1 + 2  # one to see through the wrapper, and one for each core
    assert dict(os.environ) == environment
    assert build([b], Target())[0] is launchers[1]

    forget()
    assert [launcher(NO_BLOCKS) for launcher in build([c, b], Target())] == [0, 0]
    assert nvcc.runs() == 3


def test_the_key_holds_all_that_decides_a_library(nvcc, monkeypatch):
    original = kernel("a")
    build([original], Target())
    nvcc.instead("echo compiling again; exit 1")

    def assert_miss(changed=original, arch=90):
        forget()
        with pytest.raises(ToolchainError, match="compiling again"):
            build([changed], Target(arch), "nvcc")

    assert_miss(kernel("a", body="*out = 1;"))
    assert_miss(replace(original, threads=64))
    assert_miss(arch=80)
    with monkeypatch.context() as patch:
        patch.setattr(builder, "prelude", lambda: "// another")
        assert_miss()
    with monkeypatch.context() as patch:
        patch.setenv("NVCC_APPEND_FLAGS", "-lineinfo")
        assert_miss()
    assert build([original], Target())[0](NO_BLOCKS) == 0
    os.utime(nvcc.path, (1, 1))
    assert_miss()


def test_nvrtc_takes_over_from_an_nvcc_that_cannot_build(nvcc, caplog):
    require("nvrtc")
    nvcc.instead("echo unsupported GNU version; exit 1")
    assert build([kernel("a")], Target())[0].image.startswith(b"\x7fELF")
    runs = nvcc.runs()
    assert build([kernel("b")], Target())[0].image.startswith(b"\x7fELF")
    assert nvcc.runs() == runs and caplog.text.count("unsupported GNU version") == 1


def test_nvcc_builds_for_the_first_of_a_family_whose_member_it_lacks(nvcc):
    nvcc.instead('[ "$1" = --list-gpu-code ] && { echo sm_80; echo sm_86; exit; }')
    assert "for 'sm_86'" in compile_only([kernel("a")], Target(arch=86))
    assert "for 'sm_80'" in compile_only([kernel("a")], Target(arch=89))


def test_a_gpu_newer_than_the_compiler_gets_its_familys_binary(compiler):
    if compiler == "nvcc":
        (launch,) = build([kernel("a")], Target(arch=99), compiler)
        assert launch(NO_BLOCKS) == 0
    else:
        newer, base = (build([kernel("a")], Target(arch=arch), compiler)[0] for arch in (99, 90))
        assert newer.image == base.image


def test_nvrtc_has_a_warm_start_too(caplog):
    require("nvrtc")
    caplog.set_level(logging.INFO, "fx_fuser")
    (cold,) = build([kernel("a")], Target(), "nvrtc")
    forget()
    (warm,) = build([kernel("a")], Target(), "nvrtc")
    assert warm.image == cold.image and warm.image.startswith(b"\x7fELF")
    assert caplog.text.count("built 1 kernels for sm_90 with NVRTC") == 1


def test_a_failed_build_gives_the_compilers_message_each_time(compiler, monkeypatch):
    monkeypatch.setenv("MAX_JOBS", "1")
    for _ in range(2):
        with pytest.raises(ToolchainError, match=r'could not build bad:\nbad.cu\(4\): error: identifier "oops"'):
            build([kernel("good"), kernel("bad", body="*out = oops;")], Target(), compiler)


def test_auto_turns_to_nvrtc(monkeypatch):
    require("nvrtc")
    major = require("nvcc").major
    assert builder.choose("auto").name == "nvcc"
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "no-such-compiler")
        assert builder.choose("auto").name == "NVRTC"
        with pytest.raises(ToolchainError, match="host compiler 'no-such-compiler' was not found"):
            build([kernel("a")], Target(), "nvcc")
    with monkeypatch.context() as patch:
        patch.setattr(torch.version, "cuda", f"{major - 1}.8")
        assert builder.choose("auto").name == "NVRTC"
    monkeypatch.setattr(toolkit, "_find_program", lambda *args, **kwargs: None)
    assert builder.choose("auto").name == "NVRTC"


def test_with_no_compiler_the_error_names_both(monkeypatch):
    monkeypatch.setattr(toolkit, "_find_program", lambda *args, **kwargs: None)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(ToolchainError, match=r"(?s)nvcc was not found.*pip install cuda-bindings"):
        build([kernel("a")], Target())


def test_tools_are_found_without_path(monkeypatch, tmp_path):
    real = require("nvcc")
    for name in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(toolkit, "STANDARD_HOMES", (real.home,))
    assert toolkit.find_toolkit().home == real.home
    assert toolkit.find_ninja().name == "ninja"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([kernel("a")], Target(), "clang"), "unknown compiler 'clang': choose from auto, nvcc, nvrtc"),
        (([kernel("a")], Target(arch=75)), "sm_80 or later"),
        (([kernel("a b")], Target()), "must be a C identifier"),
        (([kernel("a"), kernel("a", threads=64)], Target()), "both named a"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ToolchainError, match=message):
        build(*arguments)


def test_compile_only_reports_registers():
    require("nvcc")
    report = compile_only([kernel("a")], Target(arch=80))
    assert "entry function 'a' for 'sm_80'" in report and "registers" in report


def test_a_wrong_signature_does_not_build():
    require("nvcc")
    with pytest.raises(ToolchainError, match=r"(?s)build a:.*signature does not match"):
        compile_only([kernel("a", signature="P"), kernel("b")], Target())


def test_error_text():
    assert "device-side assert" in error_text(710)
    assert error_text(12345).startswith("CUDA error 12345")
