"""Private folders to build in and to load libraries from."""

import ctypes
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fx_fuser.errors import ToolchainError
from fx_fuser.toolchain import cache

PREFIX = "fx_fuser-build-"


@contextmanager
def workspace() -> Iterator[Path]:
    """A new folder that only this user can enter, removed afterwards. A full disk becomes a `ToolchainError`."""
    try:
        parent = Path(tempfile.gettempdir())
        if os.statvfs(parent).f_flag & os.ST_NOEXEC or {*str(parent)} & {*"$:"}:  # ninja reads these as syntax
            parent = cache.prepare()
        folder = Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent))
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    except OSError as error:
        raise ToolchainError(f"cannot work in a temporary folder (TMPDIR chooses where): {error}") from error


def remove_abandoned() -> None:
    """Remove the folders that killed processes left behind long ago."""
    for parent in (Path(tempfile.gettempdir()), cache.directory()):
        for folder in parent.glob(f"{PREFIX}*"):
            with suppress(OSError):
                status = folder.lstat()
                if status.st_uid == os.getuid() and time.time() - status.st_mtime > cache.ABANDONED_SECONDS:
                    shutil.rmtree(folder)


def open_library(image: bytes, loader: type[ctypes.CDLL] = ctypes.CDLL) -> ctypes.CDLL:
    """Load a shared library from a private copy, so that what later happens to the cache cannot reach it."""
    with workspace() as folder:
        path = folder / f"{hashlib.sha256(image).hexdigest()}.so"
        path.write_bytes(image)
        try:
            return loader(str(path))
        except OSError as error:
            raise ToolchainError(f"cannot load a library that was built: {error}") from error
