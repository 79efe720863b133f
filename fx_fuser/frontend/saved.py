"""What `torch.compile(...).aot_compile` gets for a graph, and how that is saved and loaded.

A saved graph holds Dynamo's graph as JSON and the images of its kernels, which is all that any release needs. It also
holds what tracing and compiling made of the graph, which only the same software on the same kind of GPU will read.
Anywhere else the graph is compiled again on its first call, and the kernels that come out the same are not built.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import fx

from fx_fuser.compat import aot_cache
from fx_fuser.compat.dynamo_cache import with_own_cache
from fx_fuser.compile.segment import CompiledSegment
from fx_fuser.errors import FuserError
from fx_fuser.frontend import cache as graph_cache
from fx_fuser.frontend.archive import Archive, read_archive, write_archive
from fx_fuser.frontend.cache_key import machine, shared_layouts
from fx_fuser.frontend.captured import compile_captured, entry
from fx_fuser.frontend.portable import NotPortable, read_graph, write_graph
from fx_fuser.frontend.streams import uses_streams
from fx_fuser.frontend.tracing import Traced, load_traced
from fx_fuser.options import Settings

_log = logging.getLogger("fx_fuser")


class SavedGraph(aot_cache.SerializableCallable):
    """A compiled graph that torch can save. Its files name this class, so it must stay where it is."""

    def __init__(self, call: Callable[..., Any], save: Callable[[], bytes]) -> None:
        self._call, self._save = call, save

    def __call__(self, *inputs: Any) -> Any:
        return self._call(*inputs)

    @classmethod
    def serialize_compile_artifacts(cls, fn: "SavedGraph") -> bytes:
        return fn._save()

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> "SavedGraph":
        return cls(_load(read_archive(data)), lambda: data)


def compile_to_save(gm: fx.GraphModule, examples: Sequence[Any], settings: Settings) -> SavedGraph:
    values = (node.meta.get("example_value") for node in gm.graph.nodes)
    devices = sorted({str(x.device) for x in values if isinstance(x, torch.Tensor)})
    manifest: dict[str, Any] = {"devices": devices, "compiled_for": _machine(settings, devices)}
    if uses_streams(gm):
        raise FuserError("a function that uses streams cannot be saved, since they exist only in this process")
    try:
        manifest["graph"] = write_graph(gm)
    except NotPortable as reason:
        manifest["no_graph"] = str(reason)
    kept: list[Traced] = []
    overlaps = shared_layouts(examples)
    call = compile_captured(gm, examples, settings, keep=kept.append)

    def save() -> bytes:
        parts = {}
        if kept and (traced := aot_cache.saved_wrapper(kept[0].call)):
            parts = {"traced": traced, "overlaps": graph_cache.to_bytes(overlaps) or b""}
        if "graph" not in manifest:
            if not parts:
                raise FuserError(f"this graph cannot be saved, because {manifest['no_graph']}")
            _log.warning("only this fx_fuser on this kind of GPU will load a graph, because %s", manifest["no_graph"])
        listings = (runnable.graph.listing for traced in kept for runnable in traced.graphs)
        segments = [segment for listing in listings for segment in listing.find(CompiledSegment)]
        return write_archive(Archive(settings.options, manifest, parts), segments)

    return SavedGraph(call, save)


def _load(archive: Archive) -> Callable[..., Any]:
    manifest, settings = archive.manifest, Settings.resolve(archive.options)

    @cache
    def module() -> fx.GraphModule:
        try:
            if "graph" not in manifest:
                raise NotPortable(manifest["no_graph"])
            return read_graph(manifest["graph"])
        except (NotPortable, ImportError) as reason:
            raise FuserError(
                f"this graph was saved by another fx_fuser, or for another GPU or other inputs. Save it again here: "
                f"it cannot be rebuilt, because {reason}"
            ) from None

    if "traced" in archive.parts and manifest["compiled_for"] == _machine(settings, manifest["devices"]):
        traced, overlaps = load_traced(archive.parts["traced"], settings), archive.parts["overlaps"]
        return entry(traced, graph_cache.from_bytes(overlaps), True, lambda reason, *inputs: module()(*inputs))
    _log.info("a saved graph will be compiled again, for this fx_fuser and this GPU")
    return _compiled_again(module(), settings)


def _compiled_again(gm: fx.GraphModule, settings: Settings) -> Callable[..., Any]:
    """Dynamo guards the inputs and finds the sizes that vary. It cannot trace all that it writes, so it stays out."""
    whole = torch.compiler.allow_in_graph(lambda *inputs: gm.forward(*inputs))

    def call(*inputs: Any) -> Any:
        return whole(*inputs)

    return torch.compile(with_own_cache(call), backend=partial(compile_captured, settings=settings))


def _machine(settings: Settings, devices: Sequence[str]) -> str:
    used = [torch.device(name) for name in devices]
    if missing := [x for x in used if x.type == "cuda" and x.index >= torch.cuda.device_count()]:
        raise FuserError(f"this graph was saved for {missing[0]}, which this machine lacks")
    return machine(replace(settings, strict=False), used)
