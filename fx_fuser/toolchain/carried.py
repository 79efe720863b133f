"""Files that travel to another machine: in a saved program, or among torch's cache artifacts.

A kernel's image is found by all that decides what it does, and not by the compiler that built it, which the other
machine may lack. So an image that does not fit is never found, and the kernel is built again.
"""

import hashlib
import os
import platform
import stat
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from fx_fuser.codegen.kernel import Kernel
from fx_fuser.compat import cache_artifacts
from fx_fuser.toolchain import cache

_PREFIX = "fx_fuser-1-"  # of our keys among torch's artifacts, with the version of this layout

_images = defaultdict[Kernel | None, dict[str, bytes]](dict)  # of each kernel that is loaded, by key. None: of all.
_received: dict[str, bytes] = {}


def image_key(*parts: str) -> str:
    return cache.key("image", platform.machine(), *parts)


def note_image(kernel: Kernel | None, key: str, image: bytes) -> None:
    """Remember what a kernel was loaded from. With None, it is something that every kernel needs."""
    _images[kernel][key] = image


def images_of(kernels: Iterable[Kernel]) -> dict[str, bytes]:
    return {key: image for kernel in (None, *kernels) for key, image in _images[kernel].items()}


def receive(images: Mapping[str, bytes]) -> None:
    """Have `find` give what `images_of` gave in another process."""
    _received.update(images)


def offer(files: Mapping[str, bytes]) -> None:
    """Add these to torch's cache artifacts. As in our own cache, a key names a digest, and that names the bytes."""
    for key, data in files.items():
        cache_artifacts.record(_PREFIX + key, _digest(data).encode())
        cache_artifacts.record(_PREFIX + _digest(data), data)


def find(key: str) -> bytes | None:
    """What came under this key. Of several versions it is the longest, since a graph's entry only grows."""
    if key in _received:
        return _received[key]
    digests = [line.decode() for line in _loaded(key) if line.isalnum()]
    found = (data for digest in digests for data in _loaded(digest) if _digest(data) == digest)
    return max(found, key=len, default=None)


@lru_cache(maxsize=8)  # one library holds many kernels
def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _loaded(key: str) -> list[bytes]:
    contents = []
    for path in cache_artifacts.loaded_files(_PREFIX + key):
        with suppress(OSError):
            contents += [path.read_bytes()] if _is_ours(path) and _is_ours(path.parent) else []
    return contents


def _is_ours(path: Path) -> bool:
    """These are code that this process will run, and torch's folder is under /tmp."""
    status = path.stat()
    return status.st_uid == os.getuid() and not status.st_mode & stat.S_IWOTH
