"""Watching a compilation and the runs of its graphs, without a way to change either."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fx_fuser.compile.segment import CompiledSegment
from fx_fuser.frontend.graph import FusedGraph
from fx_fuser.passes.host.emit import Boxed, Listing


@dataclass(frozen=True, slots=True)
class Observer:
    """Functions that are told what happens. The caches keep no graph to show, so an observed one is always traced."""

    compiled: Callable[[str, FusedGraph], None] | None = None  # the graph's role, and what became of it
    started: Callable[[str, FusedGraph], None] | None = None  # the same, as each run begins
    segment_ran: Callable[[Sequence[Any]], None] | None = None  # with its arguments, for each segment in turn
    ran_on_aten: Callable[[str, str], None] | None = None  # a graph's role, and why none of its kernels served a call

    def load(self, listing: Listing, role: str, fused: FusedGraph) -> Boxed:
        """The listing's function, which tells this observer of its runs."""
        names, started = dict(listing.names), self.started
        if self.segment_ran:
            segments = {name: value for name, value in names.items() if isinstance(value, CompiledSegment)}
            names |= {name: _ObservedSegment(segment, self.segment_ran) for name, segment in segments.items()}
        run = Listing(listing.source, names).load()
        if not started:
            return run

        def observed(inputs: list[Any]) -> Any:
            started(role, fused)
            return run(inputs)

        return observed


@dataclass(frozen=True, slots=True)
class _ObservedSegment:
    segment: CompiledSegment
    tell: Callable[[Sequence[Any]], None]

    def run(self, *arguments: Any) -> Any:
        results = self.segment.run(*arguments)
        self.tell(arguments)
        return results
