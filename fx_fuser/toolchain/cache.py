"""The disk cache: built files, found again by a key.

A file is stored once, under the hash of its content, and each of its keys is a line that names that hash. So one
library can serve many kernels, and damage is seen on reading. Files appear by rename and nothing is locked: racing
processes at worst do the same work twice, and a killed one leaves nothing to wait for. A cache that cannot be used
costs time, never a result.

Listing a full cache takes longer than a store, so a tally says when to: a file that grows by a byte for each KiB
stored.
"""

import functools
import hashlib
import logging
import os
import re
import secrets
import stat
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fx_fuser.errors import FuserError

log = logging.getLogger(__name__)

DEFAULT_LIMIT_MB = 1024
TALLY = "tally"
ABANDONED_SECONDS = 24 * 3600  # an unfinished file of this age has no writer
OUR_FILES = re.compile(r"[0-9a-f]{64}\.(key|data|partial)")


@dataclass(frozen=True, slots=True)
class Usage:
    """How much the cache holds."""

    keys: int
    bytes: int


def root() -> Path:
    """The user may keep other things here, so entries go in a folder of their own."""
    if chosen := os.environ.get("FX_FUSER_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute() / "fx_fuser"


def directory() -> Path:
    return root() / f"kernels-{os.getuid()}"


def limit_bytes() -> int:
    megabytes = os.environ.get("FX_FUSER_CACHE_MB") or str(DEFAULT_LIMIT_MB)
    if not megabytes.isdecimal():
        raise FuserError(f"FX_FUSER_CACHE_MB must be a whole number of megabytes, not {megabytes!r}")
    return int(megabytes) << 20


def key(*parts: str) -> str:
    """A key for whatever these texts determine. Give everything that could change the file."""
    return _digest(b"".join(hashlib.sha256(part.encode(errors="surrogatepass")).digest() for part in parts))


def load(key: str) -> bytes | None:
    """What was stored under the key, unless it is missing or damaged, or others could have written it."""
    folder = directory()
    try:
        _require_private(folder, folder.stat())
        owner, _, digest = _read(folder / f"{key}.key").decode("ascii", errors="replace").partition(" ")
        path = folder / f"{digest}.data"
        data = _read(path) if owner == key and OUR_FILES.fullmatch(path.name) else None
    except FileNotFoundError:
        return None
    except OSError as error:
        _warn_once(f"fx_fuser is not reading its kernel cache: {error}")
        return None
    if data is None or _digest(data) != digest:
        log.info("cache entry %s is damaged and will be rebuilt", key)
        return None
    with suppress(OSError):
        os.utime(path)  # the least recently used file is the first to go
    return data


def store(keys: Iterable[str], data: bytes) -> None:
    """Keep one file under any number of keys."""
    digest, limit = _digest(data), limit_bytes()
    lines = {key: f"{key} {digest}".encode() for key in keys}
    try:
        folder = prepare()
        estimate = _count(len(data) + sum(map(len, lines.values())))  # first, so that a killed writer's file counts
        _write(folder / f"{digest}.data", data)
        for key, line in lines.items():
            _write(folder / f"{key}.key", line)
        if estimate is None or estimate > limit:
            _trim(limit)
    except OSError as error:
        _warn_once(f"fx_fuser cannot write to its kernel cache in {directory()}: {error.strerror or error}")


def prepare() -> Path:
    """Make the cache's folder, or raise the `OSError` that says why it cannot be used."""
    folder = directory()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    _require_private(folder, folder.stat())
    return folder


def usage() -> Usage:
    files = _files()
    return Usage(sum(path.suffix == ".key" for path in files), sum(status.st_size for status in files.values()))


def clear() -> None:
    """Remove every entry, and nothing else."""
    for path in _files():
        path.unlink(missing_ok=True)
    with suppress(FileNotFoundError, NotADirectoryError):
        (directory() / TALLY).unlink()


def _count(added: int) -> int | None:
    """Add so many bytes to the tally, and return its total. None if there is no tally yet.

    It errs upwards, as a file that is stored again counts again. Appending needs no lock.
    """
    try:
        descriptor = os.open(directory() / TALLY, os.O_WRONLY | os.O_APPEND)
    except FileNotFoundError:
        return None
    with open(descriptor, "ab", buffering=0) as tally:
        tally.write(bytes(_kibibytes(added)))
        return tally.tell() << 10


def _kibibytes(size: int) -> int:
    return -(-size >> 10)


def _trim(limit: int) -> None:
    """Measure the cache, make room if it is nearly full, and set the tally right."""
    files = _files()
    for path, status in list(files.items()):
        if path.suffix == ".partial" and time.time() - status.st_mtime > ABANDONED_SECONDS:
            path.unlink(missing_ok=True)
            del files[path]
    size = sum(status.st_size for status in files.values())
    if size > 0.9 * limit:
        size -= _evict(files, size - 0.8 * limit)  # leave room, so that the next listing is many stores away
    _write(directory() / TALLY, bytes(_kibibytes(size)))


def _evict(files: dict[Path, os.stat_result], wanted: float) -> int:
    """Drop the least recently used files, and then the keys that lead nowhere. Returns how many bytes that frees."""
    freed = 0
    for path in sorted(files, key=lambda path: files[path].st_mtime_ns):
        if path.suffix == ".data" and freed < wanted:
            path.unlink(missing_ok=True)
            freed += files[path].st_size
    for path in files:
        if path.suffix == ".key":
            with suppress(FileNotFoundError):
                digest = path.read_text("ascii", errors="replace").partition(" ")[2]
                if not os.path.exists(path.parent / f"{digest}.data"):
                    path.unlink()
                    freed += files[path].st_size
    return freed


def _files() -> dict[Path, os.stat_result]:
    files = {}
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(directory()) as entries:
        for entry in entries:
            if OUR_FILES.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                with suppress(FileNotFoundError):  # another process got there first
                    files[Path(entry.path)] = entry.stat()
    return files


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        _require_private(path, os.fstat(file.fileno()))  # of the open file, which nobody can swap
        return file.read()


def _write(path: Path, data: bytes) -> None:
    partial = path.with_name(f"{secrets.token_hex(32)}.partial")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _require_private(path: Path, status: os.stat_result) -> None:
    """Entries are code that this process will run."""
    if status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"other users can write to {path}")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s. Kernels will be built again in each process; FX_FUSER_CACHE_DIR chooses another place.", message)
