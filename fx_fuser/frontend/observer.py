"""Watching a compilation and the runs of its graphs, without a way to change either."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from fx_fuser.compile.segment import CompiledSegment
from fx_fuser.frontend.graph import FusedGraph
from fx_fuser.passes.host.emit import Body, Boxed, Listing


@dataclass(frozen=True, slots=True)
class Observer:
    """Functions that are told what happens. The caches keep no graph to show, so an observed one is always traced."""

    compiled: Callable[[str, FusedGraph], None] | None = None  # the graph's role, and what became of it
    running: Callable[[str, FusedGraph], AbstractContextManager[None]] | None = None  # the same, around each run
    segment_ran: Callable[[Sequence[Any]], None] | None = None  # with its arguments, for each segment in turn
    ran_on_aten: Callable[[str, str], None] | None = None  # a graph's role, and why none of its kernels served a call

    def load(self, listing: Listing, role: str, fused: FusedGraph) -> Boxed:
        """The listing's function, which tells this observer of its runs, and of those of the bodies within it."""
        run, running = listing.with_names(self._observed).load(), self.running
        if not running:
            return run

        def observed(inputs: list[Any]) -> Any:
            with running(role, fused):
                return run(inputs)

        return observed

    def _observed(self, value: Any) -> Any:
        if isinstance(value, Body) and value.origin:
            run = self.load(value.listing, "body", value.origin)
            return lambda *inputs: run([*inputs])
        if isinstance(value, CompiledSegment) and self.segment_ran:
            return _ObservedSegment(value, self.segment_ran)
        return value


@dataclass(frozen=True, slots=True)
class _ObservedSegment:
    """A segment that tells the observer the arguments of each call."""

    segment: CompiledSegment
    tell: Callable[[Sequence[Any]], None]

    def run(self, *arguments: Any) -> Any:
        results = self.segment.run(*arguments)
        self.tell(arguments)
        return results
