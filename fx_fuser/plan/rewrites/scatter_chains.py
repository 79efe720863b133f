"""One buffer for a run of scatters, each of which updates the result of the one before."""

from collections.abc import Sequence

from fx_fuser.ir.loop.scalars import Buffer
from fx_fuser.plan.dataflow import Dataflow
from fx_fuser.plan.inplace import retarget


def share_buffers(flow: Dataflow, copies: Sequence[tuple[Buffer, Buffer]]) -> None:
    """Drop the copy that a scatter starts with, wherever all that reads the earlier result can run before it.

    `copies` has each such copy's source and target, which are laid out alike, in the order of the scatters.
    """
    writers = {target: sorted(flow.writers[target]) for _, target in copies}
    shared: dict[Buffer, Buffer] = {}
    for source, target in reversed(copies):
        if source in shared or len(writers[target]) != 2:
            continue
        copy, scatter = writers[target]
        readers = flow.readers[source] - {copy}
        if scatter in flow.ancestors(readers):
            continue
        shared[source] = shared.get(target, target)
        flow.absorb(scatter, copy, flow.parts[scatter])
        for reader in readers:
            flow.order(reader, scatter)
        for slot in readers | flow.writers[source]:
            flow.put(slot, retarget(flow.parts[slot], source, shared[source]))
