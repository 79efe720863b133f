"""A sweep: one visit to each of a thread's positions in a tile.

    load every run that is needed from global memory
    for each unrolled copy:
        read its runs from the patches, and open the sinks
        for each element of the vector:   each sink takes its values
        close the sinks

Stores, reductions and scans are all sinks, so one pair of loops serves any mixture of them.
"""

from collections.abc import Sequence

import torch

from fx_fuser.codegen.fragment import Layout
from fx_fuser.codegen.loads import Loads
from fx_fuser.codegen.narrow import needed_by
from fx_fuser.codegen.statements import Assign, Call, Declare, code
from fx_fuser.codegen.values import Values
from fx_fuser.codegen.walk import Walk
from fx_fuser.ir.loop.scalars import Accumulate, Apply, Scalar
from fx_fuser.ir.traversal import postorder
from fx_fuser.schedule.tile import Tile


class Sink:
    """What becomes of some values at each position of a sweep."""

    roots: Sequence[Scalar] = ()  # all that it will ask for is computed from these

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
    with Layout(copies=tuple(walks)).each():
        loads.fetch_patched(roots, tile, walks)
        _divide_together(values, roots, tile, walks)
        for sink in reversed(sinks):
            sink.open()
        with Layout(elements=tuple(walks)).each():
            for sink in sinks:
                sink.take()
        for sink in sinks:
            sink.close()


def _divide_together(values: Values, roots: Sequence[Scalar], tile: Tile, walks: Sequence[Walk]) -> None:
    """Do at once the divisions of a vector by one number. They share its reciprocal and one test for the hard cases."""
    vectors = [walk for walk in walks if walk.cursor.element]
    if len(vectors) != 1 or vectors[0].tiling.vector < 4 or tile.part.scanned:
        return
    element, layout = vectors[0].cursor.element, Layout(elements=tuple(vectors))

    def pending(scalar: Scalar) -> tuple[Scalar, ...]:
        is_done = isinstance(scalar, Accumulate) or element not in tile.needs[scalar] or values.is_held(scalar, tile)
        return () if is_done else needed_by(scalar)

    for scalar in postorder(roots, pending):
        if isinstance(scalar, Apply) and scalar.op.name == "div" and scalar.dtype == torch.float32:
            numerator, denominator = scalar.operands
            if pending(scalar) and element not in tile.needs[denominator]:
                values.builder.add(Declare("float", name := values.builder.fresh("div"), layout.sizes))
                with layout.each():
                    values.builder.add(Assign(layout.entry(name), values.of(numerator, tile)))
                values.builder.add(Call(code("divide_all({}, {})", name, values.of(denominator, tile))))
                values.hold(scalar, tile, layout.entry(name))
