"""What a definition has compiled, and a cache through which equal definitions share it."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

from fx_fuser.definition.execution import BoundDefinition, Segments


@dataclass
class Compiled:
    """nvFuser's `fd.fec`: a bound definition for each set of input layouts, and the segments that they share."""

    bindings: dict[Hashable, BoundDefinition] = field(default_factory=dict)
    segments: Segments = field(default_factory=dict)


class LRUCache:
    """After `fd.fec = cache.cache_compile(fd.fusion)`, a definition reuses the work of any with the same statements."""

    def __init__(self, max_fusions: int) -> None:
        self._limit, self._lookups, self._hits = max_fusions, 0, 0
        self._entries: OrderedDict[str, Compiled] = OrderedDict()
        self._lock = threading.Lock()

    def cache_compile(self, fusion: object) -> Compiled:
        statements = repr(fusion)
        with self._lock:
            self._lookups += 1
            self._hits += statements in self._entries
            compiled = self._entries.setdefault(statements, Compiled())
            self._entries.move_to_end(statements)
            if len(self._entries) > self._limit:
                self._entries.popitem(last=False)
        return compiled

    def num_fusions(self) -> int:
        return len(self._entries)

    def stats(self) -> str:
        return f"{len(self._entries)} of {self._limit} definitions, and {self._hits} hits in {self._lookups} lookups"


class LruFusionCache:
    """Decorates a function that returns a definition, and puts each that it returns through an `LRUCache`."""

    def __init__(self, max_fusions: int = 16384) -> None:
        self.cache = LRUCache(max_fusions)

    def __call__(self, define: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(define)
        def cached(*arguments: object, **keywords: object) -> Any:
            fd = define(*arguments, **keywords)
            fd.fec = self.cache.cache_compile(fd.fusion)
            return fd

        vars(cached).update(stats=self.cache.stats, num_fusions=self.cache.num_fusions)
        return cached
