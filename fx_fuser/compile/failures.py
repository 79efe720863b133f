"""What happens when the compiler fails on a valid program."""

import os
import shlex
import tempfile
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path

from fx_fuser.errors import MissingCompilerError
from fx_fuser.ir.index import Symbol
from fx_fuser.ir.tensor.nodes import Fusion
from fx_fuser.options import is_strict
from fx_fuser.script.reproducer import as_script
from fx_fuser.toolchain import cache


def report_failure(
    error: Exception,
    fusion: Fusion | None,
    sizes: Mapping[Symbol, int] | None = None,
    misaligned: Collection[int] = (),
    what: str = "a segment",
) -> None:
    """Raise in strict mode. Otherwise warn, and the caller leaves the work to ATen."""
    if is_strict() or isinstance(error, MissingCompilerError):
        raise error
    message = f"fx_fuser left {what} to ATen after {type(error).__name__}: {error}"
    if fusion is not None:
        try:
            path = save_reproducer(fusion, sizes, misaligned)
            message += f"\nTo reproduce it without your data: FX_FUSER_STRICT=1 fx-fuser run {shlex.quote(str(path))}"
        except Exception as second:  # whatever broke the compiler may break the printer, and the call must go on
            message += f"\nNo reproducer could be saved: {type(second).__name__}: {second}"
    warnings.warn(message, stacklevel=2)


def save_reproducer(
    fusion: Fusion, sizes: Mapping[Symbol, int] | None = None, misaligned: Collection[int] = ()
) -> Path:
    """Write a script that runs the fusion on made-up data. `sizes` gives its symbols the values of the call."""
    script = as_script(fusion, sizes, misaligned)
    try:
        folder = cache.prepare() / "reproducers"  # only its owner can write there, which matters for a script
        folder.mkdir(exist_ok=True)
    except OSError:
        folder = Path(tempfile.mkdtemp(prefix="fx_fuser-"))
    path = folder / f"reproducer_{cache.key(script)[:12]}.py"
    with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as draft:
        draft.write(script)
    os.replace(draft.name, path)
    return path
