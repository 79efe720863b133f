"""Finds nvcc, its runtime library, the host compiler and ninja. Once the cache is warm it runs none of them."""

import os
import re
import shutil
import site
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from fx_fuser.errors import MissingCompilerError, ToolchainError
from fx_fuser.toolchain import cache

STANDARD_HOMES = (Path("/usr/local/cuda"), Path("/opt/cuda"))
DEFAULT_TIMEOUT_SECONDS = 600
TIMED_OUT = (124, 137, -9)  # the statuses with which `timeout` ends


@dataclass(frozen=True, slots=True)
class Toolkit:
    """An installed CUDA toolkit."""

    nvcc: Path  # as found, which may be a wrapper script
    home: Path  # holds the real bin/nvcc
    runtime: Path  # libcudart.so.<major>

    @property
    def major(self) -> int:
        return int(self.runtime.suffix[1:])

    @property
    def fingerprint(self) -> str:
        return f"{_stamp(self.nvcc)} {_stamp(self.home / 'bin' / 'nvcc')} {self.runtime}"

    def architectures(self) -> list[int]:
        """Those that nvcc can build for, such as 90 for sm_90."""
        listing = run_nvcc(self.nvcc, ["--list-gpu-code"]).stdout
        return [int(number) for number in re.findall(r"^sm_(\d+)$", listing, re.MULTILINE)]


def find_toolkit() -> Toolkit:
    chosen = [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    wheels = sorted(Path(sysconfig.get_path("platlib")).glob("nvidia/cu[0-9]*"), reverse=True)
    nvcc = _find_program("nvcc", before=chosen, after=[*STANDARD_HOMES, *wheels])
    if nvcc is None:
        raise MissingCompilerError("nvcc was not found: install the CUDA toolkit, or set CUDA_HOME to where it is")
    home = _home(nvcc)
    for folder in (home / "lib64", home / "lib", *home.glob("targets/*/lib"), *Path("/usr/lib").glob("*-linux-gnu")):
        if runtimes := sorted(folder.glob("libcudart.so.[0-9][0-9]")):
            return Toolkit(nvcc, home, runtimes[-1])
    raise MissingCompilerError(
        f"the CUDA toolkit in {home} has no libcudart: install it, or set CUDA_HOME to a whole toolkit"
    )


def find_host_compiler() -> Path:
    """`load_inline` links with $CXX, and has nvcc preprocess and compile with $CC."""
    for variable, default in (("CC", "gcc"), ("CXX", "c++")):
        name = os.environ.get(variable, default)
        found = shutil.which(name)
        if found is None:
            advice = f"install g++, or set {variable} to one program, with no arguments"
            raise MissingCompilerError(f"the host compiler {name!r} was not found: {advice}")
    return Path(str(found))


def find_ninja() -> Path:
    ninja = _find_program("ninja", before=[], after=[Path(site.getuserbase())])
    if ninja is None:
        raise MissingCompilerError("ninja was not found: run `pip install ninja`")
    return ninja


def timeout_seconds() -> int:
    seconds = os.environ.get("FX_FUSER_BUILD_TIMEOUT") or str(DEFAULT_TIMEOUT_SECONDS)
    if not seconds.isdecimal() or int(seconds) == 0:
        raise ToolchainError(f"FX_FUSER_BUILD_TIMEOUT must be a positive whole number of seconds, not {seconds!r}")
    return int(seconds)


def timed_out(program: object) -> ToolchainError:
    return ToolchainError(
        f"{program} did not finish in {timeout_seconds()} s and was stopped; FX_FUSER_BUILD_TIMEOUT sets that limit"
    )


def time_limited(program: Path) -> list[str]:
    """The command that runs a program until the limit, even if this process is killed first."""
    return ["timeout", "--kill-after=2", str(timeout_seconds()), str(program)]


def run_nvcc(nvcc: Path, arguments: list[str], folder: Path | None = None) -> subprocess.CompletedProcess[str]:
    command = [*time_limited(nvcc), *arguments]
    result = subprocess.run(
        command,
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )
    if result.returncode in TIMED_OUT:
        raise timed_out(nvcc)
    return result


def _find_program(name: str, before: list[Path], after: list[Path]) -> Path | None:
    """Look on PATH, then beside Python, since a virtualenv need not be activated."""
    folders = [
        *(home / "bin" for home in before),
        *os.get_exec_path(),
        sysconfig.get_path("scripts"),
        *(home / "bin" for home in after),
    ]
    found = shutil.which(name, path=os.pathsep.join(map(str, folders)))
    return Path(found).absolute() if found else None


def _home(nvcc: Path) -> Path:
    """Only running a wrapper script shows which nvcc it stands for, so the answer is kept in the cache."""
    if nvcc.resolve().with_name("nvcc.profile").exists():
        return nvcc.resolve().parent.parent
    key = cache.key("toolkit behind", _stamp(nvcc))
    known = cache.load(key)
    if known and (home := Path(os.fsdecode(known))).joinpath("bin", "nvcc").exists():
        return home
    output = run_nvcc(nvcc, ["--dryrun", "-E", "-x", "cu", os.devnull]).stdout
    here = re.search(r"^#\$ _HERE_=(.+)$", output, re.MULTILINE)
    if here is None or not Path(here[1], "nvcc").exists():
        raise ToolchainError(f"{nvcc} does not work as nvcc. It printed:\n{output}")
    home = Path(here[1]).absolute().parent
    cache.store([key], os.fsencode(home))
    return home


def _stamp(program: Path) -> str:
    """Changes when the program is replaced."""
    status = program.stat()
    return f"{program.resolve()}:{status.st_size}:{status.st_mtime_ns}"
