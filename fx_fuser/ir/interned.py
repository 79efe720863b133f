"""Immutable values that exist once, so that comparing two deep trees is comparing two pointers."""

import threading
from dataclasses import fields
from typing import Any
from weakref import WeakValueDictionary

_instances: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()
_lock = threading.Lock()


class _Interning(type):
    """The metaclass whose constructor returns the live instance with these fields, if there is one."""

    def __call__(cls, *values: Any) -> Any:
        # Python holds 0.0, -0.0 and 0 equal, and NaN unequal to itself. A compiler must not.
        key = (cls, *[repr(value) if type(value) is float else value for value in values])
        instance = _instances.get(key)
        if instance is None:
            with _lock:
                instance = _instances.setdefault(key, super().__call__(*values))
        return instance


class Interned(metaclass=_Interning):
    """The base of a `dataclass(frozen=True, eq=False)` that is built with every field, by position."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))  # type: ignore[arg-type]
