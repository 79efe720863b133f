"""Replacing a part of torch for a while. Dynamo compiles under a lock, so no other compilation sees the replacement."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch


class MissingTarget(AttributeError):
    """This release of torch lacks something that we replace. Setting it anyway would silently have no effect."""


@contextmanager
def patched(owner: Any, name: str, replacement: object) -> Iterator[None]:
    """Replace an attribute of a module or a class, which must exist."""
    original, is_own = _existing(owner, name), name in vars(owner)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if is_own:
            setattr(owner, name, original)
        else:
            delattr(owner, name)


def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Replace a function by `wrapper`, which gets the original as its first argument."""
    _existing(owner, name)
    return patched(owner, name, partial(wrapper, getattr(owner, name)))


def _existing(owner: Any, name: str) -> object:
    try:
        return inspect.getattr_static(owner, name)
    except AttributeError:
        raise MissingTarget(f"torch {torch.__version__} has no {owner.__name__}.{name}") from None
