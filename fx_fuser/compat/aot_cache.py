"""Reusing compiled graphs in a later process, through AOTAutogradCache.

That cache knows when two graphs are the same, and how to rebuild autograd's wrappers. We give it the final graph's
text and its planned kernels, so a warm start neither traces nor plans, and we keep its files among our own.
"""

import io
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, partial, reduce
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import fx
from torch._functorch import config
from torch._functorch._aot_autograd import autograd_cache
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache, BypassAOTAutogradCache
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
from torch._inductor import codecache
from torch._inductor.output_code import OutputCode
from torch.utils._python_dispatch import _disable_current_modes

from fx_fuser.compat.aot_autograd import BackwardInputs
from fx_fuser.compat.internals import OpOverload, has_storage
from fx_fuser.compile.segment import CompiledSegment, restore
from fx_fuser.options import Options, is_emulating, is_strict
from fx_fuser.passes.host.emit import Boxed, Listing
from fx_fuser.toolchain import cache as disk
from fx_fuser.toolchain.workspace import workspace

_loaded: ContextVar[list["CompiledGraph"]] = ContextVar("loaded")


class CompiledGraph(OutputCode):
    """What AOTAutograd gets for a graph. It is all that is known of the graph after a hit in the cache."""

    def __init__(
        self,
        listing: Listing,
        run: Boxed,
        aligned: frozenset[int],
        written: tuple[int, ...] | None,
        unguarded: BackwardInputs | None,
    ) -> None:
        self.run = run
        self.aligned = aligned  # the inputs whose addresses decide eager's random numbers
        self.written = written  # the inputs that it changes, or None if it cannot run without AOTAutograd's wrapper
        self._unguarded = unguarded
        self._listing: Listing | bytes = listing
        self._boxed_call = True
        self._fx_graph_cache_key = "fx_fuser"

    def __call__(self, inputs: Any) -> Any:
        if self._unguarded:
            self._unguarded.conform(inputs)
        return self.run(inputs)

    def prepare_for_serialization(self) -> None:
        file = io.BytesIO()
        try:
            with _disable_current_modes():
                _Pickler(file).dump(self._listing)
        except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
            raise BypassAOTAutogradCache(str(error)) from error
        self._listing = file.getvalue()
        del self.run

    def post_compile(self, *unused: Any) -> None:  # type: ignore[override]
        assert isinstance(self._listing, bytes)
        with _disable_current_modes():
            self._listing = listing = pickle.loads(self._listing)
        restore([value for value in listing.names.values() if isinstance(value, CompiledSegment)])
        self.run = listing.load()
        _loaded.get([]).append(self)


def reusable(compiler: Callable[..., CompiledGraph]) -> Callable[..., Any]:
    """AOTAutograd consults its cache only for a compiler of this type."""
    return SerializableAOTDispatchCompiler(CompiledGraph, compiler)


@contextmanager
def reusing(options: Options, examples: Sequence[Any], loaded: list[CompiledGraph]) -> Iterator[None]:
    """Graphs that come from the cache are added to `loaded`."""
    with ExitStack() as stack:
        stack.callback(_loaded.reset, _loaded.set(loaded))
        stack.enter_context(config.patch(bundled_autograd_cache=True, enable_remote_autograd_cache=False))
        salt = _salt(options, examples)
        stack.enter_context(torch.compiler.config.patch(cache_key_tag=salt))  # type: ignore[attr-defined]
        stack.enter_context(_in_our_cache())
        stack.enter_context(_wrapping(autograd_cache, "autograd_cache_key", _quick_key))
        stack.enter_context(_wrapping(AOTAutogradCache, "save", _save_untraced))
        yield


def _wrapping(owner: object, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[Any]:
    return patch.object(owner, name, partial(wrapper, getattr(owner, name)))


def _quick_key(make_key: Callable[..., Any], *arguments: Any, **settings: Any) -> Any:
    """AOTAutograd's key, without what only Inductor's code depends on.

    Loading its back ends, and hashing Triton and all of torch's source, would be most of our share of a warm start.
    """
    build = f"{torch.__version__} {torch.version.git_version} {Path(torch.__file__).stat().st_mtime_ns}".encode()
    stand_ins: dict[str, Any] = {
        "torch_key": lambda: build,
        "init_backend_registration": lambda: None,
        "custom_backend_passes": {},
        "custom_backend_codegen_configs": {},
    }
    with (
        patch.multiple(codecache, create=True, **stand_ins),
        patch.object(codecache.CacheBase, "get_system", dict),
    ):
        return make_key(*arguments, **settings)


def _save_untraced(save: Callable[..., None], *arguments: Any, **settings: Any) -> None:
    """An entry is saved while tensors are still faked, and then a constant cannot be copied off the GPU."""
    with _disable_current_modes():
        save(*arguments, **settings)


def _salt(options: Options, examples: Sequence[Any]) -> str:
    """What decides the result and is not in AOTAutograd's key."""
    cards = [] if is_emulating() else [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    cuda = torch.backends.cuda
    attentions = cuda.flash_sdp_enabled, cuda.mem_efficient_sdp_enabled, cuda.cudnn_sdp_enabled, cuda.math_sdp_enabled
    libraries = torch.backends.cudnn.enabled, *(is_enabled() for is_enabled in attentions)
    facts = options, is_strict(), cards, libraries, _sharing(examples)
    return disk.key(torch.compiler.config.cache_key_tag, _source_digest(), repr(facts))


def _sharing(examples: Sequence[Any]) -> list[list[tuple[int, str]]]:
    """The inputs that share a storage, each with its offset. A write to one is traced as a write to them all."""
    users = defaultdict[torch.UntypedStorage, list[tuple[int, str]]](list)
    for place, x in enumerate(examples):
        if isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.is_nested and has_storage(x):
            users[x.untyped_storage()].append((place, str(x.storage_offset())))
    return [group for group in users.values() if len(group) > 1]


@cache
def _source_digest() -> str:
    package = Path(__file__).parents[1]
    files = {path.resolve() for folder in (package, package / "passes") for path in folder.rglob("*.py")}
    return disk.key(*(path.read_text(encoding="utf-8") for path in sorted(files)))


@contextmanager
def _in_our_cache() -> Iterator[None]:
    """AOTAutogradCache keeps a folder for each key. Unpack that from our cache, and pack it again if it has grown.

    So the entries, which are code, are as private, as well checked and as limited in size as the kernels are.
    """
    unpacked: dict[str, tuple[Path, dict[str, bytes]]] = {}
    with ExitStack() as stack:

        def folder_for(key: str) -> str:
            if key not in unpacked:
                archive = disk.load(disk.key("graphs", key))
                folder, files = stack.enter_context(workspace()), pickle.loads(archive) if archive else {}
                unpacked[key] = folder, files
                for name, content in files.items():
                    (folder / name).write_bytes(content)
            return str(unpacked[key][0])

        with patch.object(AOTAutogradCache, "_get_tmp_dir_for_key", folder_for):
            yield
        for key, (folder, before) in unpacked.items():
            if (files := {path.name: path.read_bytes() for path in folder.iterdir()}) != before:
                disk.store([disk.key("graphs", key)], pickle.dumps(files))


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, OpOverload):
            return _find_op, (str(value),)
        if isinstance(value, fx.GraphModule | torch.ScriptObject):
            raise pickle.PicklingError(f"the graph holds a {type(value).__name__}")
        return getattr(value, "recipe", NotImplemented) if callable(value) else NotImplemented


def _find_op(name: str) -> Any:
    return reduce(getattr, name.split("."), torch.ops)
