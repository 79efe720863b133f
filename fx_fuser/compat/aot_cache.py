"""AOTAutogradCache, under our key and in our folder.

That cache knows how to rebuild autograd's wrappers around a saved graph, and how to restore guards on sizes. Its own
key serves graphs whose tracing reads more than the key names, so we replace the key.
"""

import pickle
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable, SerializableCallable
from torch._functorch import config
from torch._functorch._aot_autograd import autograd_cache
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache, BypassAOTAutogradCache
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
from torch._inductor.output_code import OutputCode
from torch.compiler._cache import CacheArtifactManager

from fx_fuser.compat.modes import without_modes
from fx_fuser.compat.patches import patched, wrapped

__all__ = ["SerializableCallable"]

Boxed = Callable[[list[Any]], Any]


class SavableGraph(OutputCode):
    """What AOTAutograd gets for a graph.

    `save` gives bytes, or None where it cannot. `load` makes `run` from them again, and is itself saved by its name.
    """

    def __init__(self, run: Boxed, save: Callable[[], bytes | None], load: Callable[[bytes], Boxed]) -> None:
        self._run, self._save, self._load = run, save, load
        self._boxed_call = True
        self._fx_graph_cache_key = "fx_fuser"

    def __call__(self, inputs: Any) -> Any:
        return self._run(inputs)

    def prepare_for_serialization(self) -> None:
        if (saved := self._save()) is None:
            raise BypassAOTAutogradCache("the graph holds something that cannot be saved")
        self._saved = saved
        del self._run, self._save

    def post_compile(self, *unused: Any) -> None:  # type: ignore[override]
        self._run = self._load(self._saved)


def is_enabled() -> bool:
    """False where the user has turned torch's own cache of graphs off."""
    return autograd_cache.should_use_local_autograd_cache()


def is_compiling_ahead() -> bool:
    """Whether the caller is `aot_compile`, which wants a result that it can save."""
    return config.force_autograd_cache and config.bypass_autograd_cache_key


@contextmanager
def for_saving(folder: Path) -> Iterator[None]:
    """While this lasts the cache finds nothing, and each wrapper keeps its entry if it can have one."""
    with (
        redirected(lambda inputs: secrets.token_hex(), lambda key: folder / key),
        config.patch(enable_autograd_cache=True, strict_autograd_cache=False),
        CacheArtifactManager.with_fresh_cache(),
    ):
        yield


def saved_wrapper(wrapper: Any) -> bytes | None:
    """AOTAutograd's wrapper with the graphs within it, if it was made `for_saving` and all of them could be saved."""
    bundle = BundledAOTAutogradSerializableCallable
    try:
        return bundle.serialize_compile_artifacts(bundle(wrapper)) if getattr(wrapper, "serialize", None) else None
    except (BypassAOTAutogradCache, pickle.PicklingError, TypeError, AttributeError):
        return None


def loaded_wrapper(saved: bytes) -> Callable[..., Any]:
    return BundledAOTAutogradSerializableCallable.deserialize_compile_artifacts(saved).compiled_fn


def savable(compiler: Callable[..., SavableGraph]) -> Callable[..., Any]:
    """AOTAutograd consults its cache only for a compiler of this type."""
    return SerializableAOTDispatchCompiler(SavableGraph, compiler)


@contextmanager
def redirected(key_of: Callable[[Sequence[Any]], str], folder_of: Callable[[str], Path]) -> Iterator[None]:
    """While this lasts, the cache keeps its entries in `folder_of(key)`.

    `key_of` gets the graph's inputs as tracing will see them, and then the positions of the parameters among them.
    """

    def key(graph: Any, inputs: Sequence[Any], settings: Any, *unused: Any) -> tuple[str, list[str]]:
        return key_of([*inputs, settings.static_input_indices]), []

    with ExitStack() as stack:
        stack.enter_context(patched(autograd_cache, "autograd_cache_key", key))
        stack.enter_context(patched(AOTAutogradCache, "_get_tmp_dir_for_key", lambda key: str(folder_of(key))))
        stack.enter_context(wrapped(AOTAutogradCache, "save", _outside_modes))
        stack.enter_context(config.patch(bundled_autograd_cache=True, enable_remote_autograd_cache=False))
        yield


def _outside_modes(save: Callable[..., None], *arguments: Any, **settings: Any) -> None:
    """An entry is saved while tensors are still faked, and then a constant cannot be copied off the GPU."""
    with without_modes():
        save(*arguments, **settings)
