"""Writing a mutated input where it lies, with no temporary and no copy."""

from collections.abc import Sequence

from fx_fuser.ir.loop import scalars as sc
from fx_fuser.ir.loop.part import Part
from fx_fuser.ir.loop.scalars import Buffer, Load, Scalar, Store
from fx_fuser.plan.dataflow import Dataflow


def write_in_place(flow: Dataflow, write_backs: Sequence[Part]) -> None:
    """Have the producers of each write-back write the input itself, or else put it after the input's readers."""
    old_readers = [set(flow.readers[copy.writes[0]]) for copy in write_backs]
    for copy, readers in zip(write_backs, old_readers, strict=True):
        (temporary,), (target,) = copy.reads, copy.writes
        writers = set(flow.writers[temporary])
        if _is_safe(flow, readers, writers, temporary, target):
            for slot in writers | flow.readers[temporary]:
                flow.put(slot, retarget(flow.parts[slot], temporary, target))
        else:
            writers = {flow.add(copy)}
        for reader in readers:
            for writer in writers:
                flow.order(reader, writer)


def without_idle_stores(part: Part) -> Part:
    """Drop the stores that put back what is there, such as all but the new row of a cache."""

    def is_idle(store: Store) -> bool:
        return store.combine is None and store.value is sc.load(store.buffer, store.index)

    return part.keeping(store for store in part.stores if not is_idle(store))


def _is_safe(flow: Dataflow, readers: set[int], writers: set[int], temporary: Buffer, target: Buffer) -> bool:
    """Every old element is read before the part that replaces it starts, or by the thread that replaces it."""
    both = readers & writers
    if len(both) > 1 or any(writer in flow.ancestors(readers - {writer}) for writer in writers):
        return False
    return all(_reads_only_its_own(flow.parts[slot], temporary, target) for slot in both)


def _reads_only_its_own(part: Part, temporary: Buffer, target: Buffer) -> bool:
    stores = [store for store in part.stores if store.buffer is temporary]
    old = {load for load in part.find(Load) if load.buffer is target}
    if part.scatters or not {load.index for load in old} <= {store.index for store in stores}:
        return False
    # A thread past the end repeats the last element, and would check an index that has been overwritten.
    if not old.isdisjoint(sc.reachable(part.find(sc.Checked))):
        return False
    if all(part.covers(store) for store in stores):
        return True
    # A reduction's result is stored by one of the threads that share it. The others must not need the old value.
    shared: list[Scalar] = [*part.reductions, *(store for store in part.stores if store.axes != stores[0].axes)]
    return old.isdisjoint(sc.reachable(shared))


def retarget(part: Part, temporary: Buffer, target: Buffer) -> Part:
    class Retarget(sc.Rewriter):
        def rebuild(self, scalar: Scalar, operands: Sequence[Scalar]) -> Scalar:
            match new := super().rebuild(scalar, operands):
                case Load(buffer=buffer) if buffer is temporary:
                    return sc.load(target, new.index, new.mask)
                case Store(buffer=buffer) if buffer is temporary:
                    return sc.store(target, new.index, new.value, new.combine)
            return new

    return without_idle_stores(part.keeping(map(Retarget(), part.stores)))
