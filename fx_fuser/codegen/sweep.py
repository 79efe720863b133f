"""A sweep: one visit to each of a thread's positions in a tile.

    load every run that is needed from global memory, and compute what the copies share
    for each unrolled copy:
        read its runs from the patches; compute whole vectors, and open the sinks
        for each element of the vector:   each sink takes its values
        close the sinks

Stores, reductions and scans are all sinks, so one pair of loops serves any mixture of them.
"""

from collections.abc import Sequence

from fx_fuser.codegen.fragment import Layout
from fx_fuser.codegen.loads import Loads
from fx_fuser.codegen.values import Values
from fx_fuser.codegen.vectors import Vectors
from fx_fuser.codegen.walk import Walk
from fx_fuser.ir.loop.scalars import Scalar
from fx_fuser.schedule.tile import Tile


class Sink:
    """What becomes of some values at each position of a sweep."""

    roots: Sequence[Scalar] = ()  # all that it will ask for is computed from these
    packed: Sequence[Scalar] = ()  # those of the roots that it takes a vector at a time, as packs

    def open(self) -> None:
        """Write what comes before a vector's elements, such as an array to gather them in."""

    def take(self) -> None:
        """Write what is done for each element."""

    def close(self) -> None:
        """Write what comes after a vector's elements, such as its store."""


def sweep(values: Values, loads: Loads, tile: Tile, walks: Sequence[Walk], sinks: Sequence[Sink]) -> None:
    """Give the sinks each of the thread's positions along `walks`, in the current step."""
    roots = [root for sink in sinks for root in sink.roots]
    if not roots:
        return
    loads.fetch(roots, tile, walks, patched=False)
    vectors = Vectors(values, tile, walks, roots)
    vectors.hoist()
    with Layout(copies=tuple(walks)).each():
        loads.fetch_patched(roots, tile, walks)
        for sink in sinks:
            vectors.compute(sink.roots, sink.packed)
            sink.open()
        with Layout(elements=tuple(walks)).each():
            for sink in sinks:
                sink.take()
        for sink in sinks:
            sink.close()
