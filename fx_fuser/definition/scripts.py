"""Running a script that was written for nvFuser, or a saved reproducer."""

import re
import runpy
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fx_fuser import third_party
from fx_fuser.errors import FuserError
from fx_fuser.script.text import FORMAT, FORMAT_LINE


class ScriptError(FuserError):
    """A script could not be started."""


def run_script(path: Path, arguments: Sequence[str] = ()) -> dict[str, Any]:
    """Run it as `python` would, with the stand-ins ahead of any real nvFuser, and give its globals."""
    try:
        source = path.read_bytes()
    except OSError as error:
        raise ScriptError(f"cannot read {path}: {error.strerror}") from None
    stated = re.match(FORMAT_LINE.encode() + rb"(\d+)", source)
    if stated and int(stated[1]) > FORMAT:
        raise ScriptError(f"{path} is a reproducer of format {int(stated[1])}, and this release reads up to {FORMAT}")
    with _as_main(path, arguments):
        return runpy.run_path(str(path), run_name="__main__")


@contextmanager
def _as_main(path: Path, arguments: Sequence[str]) -> Iterator[None]:
    saved_path, saved_arguments, hidden = sys.path[:], sys.argv, _take_modules()
    sys.path[:0] = [str(third_party.FOLDER), str(path.resolve().parent)]
    sys.argv = [str(path), *arguments]
    try:
        yield
    finally:
        sys.path[:], sys.argv = saved_path, saved_arguments
        _take_modules()
        sys.modules.update(hidden)


def _take_modules() -> dict[str, Any]:
    return {
        name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in third_party.STOOD_IN_FOR
    }
