"""The file of a saved program: a zip of `manifest.json`, the images of its kernels, and any further parts.

The manifest has the `format`, the `options`, and under `images` the part that holds each key's image. Every later
release must go on reading each format, so a change to what is here or in `portable.py` takes a new number.
"""

import io
import json
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from fx_fuser.compile.segment import CompiledSegment
from fx_fuser.errors import FuserError
from fx_fuser.options import Options
from fx_fuser.toolchain import carried

FORMAT = 1


@dataclass(frozen=True, slots=True)
class Archive:
    options: Options
    manifest: Mapping[str, Any]
    parts: Mapping[str, bytes]


def write_archive(archive: Archive, segments: Iterable[CompiledSegment]) -> bytes:
    """The file, with every kernel that these segments have built."""
    variants = (variant for segment in segments for variant in segment.variants)
    images = carried.images_of(kernel for variant in variants for kernel in variant.executable.kernels)
    names = {image: f"images/{number}" for number, image in enumerate(dict.fromkeys(images.values()))}
    manifest = {
        **archive.manifest,
        "format": FORMAT,
        "options": asdict(archive.options),
        "images": {key: names[image] for key, image in images.items()},
    }
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as zipped:
        zipped.writestr("manifest.json", json.dumps(manifest))
        for name, data in (*archive.parts.items(), *((name, image) for image, name in names.items())):
            zipped.writestr(name, data)
    return file.getvalue()


def read_archive(data: bytes) -> Archive:
    """What `write_archive` was given. From now on its kernels need no build."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as zipped:
            parts = {name: zipped.read(name) for name in zipped.namelist()}
        manifest = json.loads(parts.pop("manifest.json"))
    except Exception as error:
        raise FuserError(f"this saved program is damaged: {error}") from error
    if manifest["format"] > FORMAT:
        raise FuserError(f"this program was saved in format {manifest['format']}, which needs a later fx_fuser")
    carried.receive({key: parts[name] for key, name in manifest["images"].items()})
    known = {field.name for field in fields(Options)}
    return Archive(Options(**{name: x for name, x in manifest["options"].items() if name in known}), manifest, parts)
