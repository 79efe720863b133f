"""Keeping compiled graphs for a later process, among the kernels, so that they are as private and as well checked.

There are two levels. A graph of Dynamo's that has a `CapturedKey` is found before it is traced. Any other is traced
each time, and what follows is found by the traced graph itself.
"""

import io
import logging
import pickle
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fx_fuser.compat import aot_cache
from fx_fuser.compat.internals import HigherOrderOperator, OpOverload
from fx_fuser.compat.modes import without_modes
from fx_fuser.compat.patches import MissingTarget
from fx_fuser.errors import ToolchainError
from fx_fuser.frontend.cache_key import CapturedKey
from fx_fuser.toolchain import cache as disk
from fx_fuser.toolchain import carried
from fx_fuser.toolchain.workspace import workspace

_log = logging.getLogger(__name__)


@contextmanager
def before_tracing(key: CapturedKey) -> Iterator[bool]:
    """While this lasts, AOTAutograd looks for its result under `key`, and saves it there. Gives False if it cannot.

    AOTAutograd keeps a folder for each key. That is unpacked from our cache, and packed again if it has grown.
    """
    unpacked: dict[str, dict[str, bytes]] = {}

    def folder_of(name: str) -> Path:
        if name not in unpacked:
            archive = _read(name)
            unpacked[name] = pickle.loads(archive) if archive else {}
            for file, content in unpacked[name].items():
                (folder / file).write_bytes(content)
        return folder

    with ExitStack() as stack:
        try:
            folder = stack.enter_context(workspace())
            stack.enter_context(aot_cache.redirected(key.with_inputs, folder_of))
        except (MissingTarget, ToolchainError) as error:
            _log.warning("fx_fuser traces a graph that it could have kept, because %s", error)
            yield False
            return
        yield True
        for name, before in unpacked.items():
            if (files := {path.name: path.read_bytes() for path in folder.iterdir()}) == before:
                continue
            if key.new_guards():
                _log.info("a graph will be traced again, because tracing fixed a float or the inputs' overlap")
            else:
                _write(name, pickle.dumps(files))


@contextmanager
def for_saving() -> Iterator[bool]:
    """While this lasts, AOTAutograd's wrapper keeps what `aot_compile` will save, and no cache is asked."""
    with workspace() as folder, aot_cache.for_saving(folder):
        yield True


def load(key: str) -> Any:
    """What `store` was given, or None."""
    try:
        return from_bytes(saved) if (saved := _read(key)) else None
    except (pickle.UnpicklingError, AttributeError, ImportError) as error:  # it names what this process lacks
        _log.info("a cached graph is compiled again, because %s", error)
        return None


def store(key: str, value: object) -> None:
    if (saved := to_bytes(value)) is not None:
        _write(key, saved)


def _read(key: str) -> bytes | None:
    if saved := disk.load(key) or carried.find(key):
        carried.offer({key: saved})
    return saved


def _write(key: str, saved: bytes) -> None:
    disk.store([key], saved)
    carried.offer({key: saved})


def to_bytes(value: object) -> bytes | None:
    """Compiled graphs with their planned kernels, or None if they hold something that only this process has."""
    file = io.BytesIO()
    try:
        with without_modes():
            _Pickler(file).dump(value)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
        _log.info("a graph is not cached, because %s", error)
        return None
    return file.getvalue()


def from_bytes(saved: bytes) -> Any:
    with without_modes():
        return pickle.loads(saved)


class _Pickler(pickle.Pickler):
    """Pickles ops by their names, and refuses what a later process could not rebuild."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, OpOverload):
            return _find_op, (str(value),)
        if isinstance(value, HigherOrderOperator):
            return _find_op, (f"higher_order.{value.name()}",)
        if isinstance(value, fx.GraphModule | torch.ScriptObject):
            raise pickle.PicklingError(f"it holds a {type(value).__name__}")
        return NotImplemented


def _find_op(name: str) -> Any:
    return reduce(getattr, name.split("."), torch.ops)
