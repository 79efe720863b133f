"""The graph of which part must run before which, kept up to date while parts merge."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from fx_fuser.ir.loop.part import Part
from fx_fuser.ir.loop.scalars import Buffer
from fx_fuser.ir.traversal import postorder


class Dataflow:
    """Parts in numbered slots, with the order that they must keep.

    A part runs after those whose results it reads, and after any that `order` names. Parts are frozen, so the slot is
    what stays the same when a merge replaces one.
    """

    def __init__(self, parts: Iterable[Part]) -> None:
        self.parts: dict[int, Part] = {}
        self.before: dict[int, set[int]] = {}
        self.readers: dict[Buffer, set[int]] = defaultdict(set)
        self.writers: dict[Buffer, set[int]] = defaultdict(set)
        self._after: dict[int, set[int]] = defaultdict(set)
        self._next_slot = 0
        for part in parts:
            self.add(part)

    def add(self, part: Part) -> int:
        """Give the part a new slot, after the writers of what it reads or scatters into, and return the slot."""
        slot, self._next_slot = self._next_slot, self._next_slot + 1
        self.before[slot] = set()
        for buffer in part.needs:
            for writer in self.writers[buffer]:
                self.order(writer, slot)
        self.put(slot, part)
        return slot

    def put(self, slot: int, part: Part) -> None:
        """Replace the part in a slot. The slot keeps its place in the order."""
        self._forget(slot)
        self.parts[slot] = part
        for buffer in part.reads:
            self.readers[buffer].add(slot)
        for buffer in part.writes:
            self.writers[buffer].add(slot)

    def order(self, earlier: int, later: int) -> None:
        if earlier != later:
            self.before[later].add(earlier)
            self._after[earlier].add(later)

    def absorb(self, slot: int, other: int, part: Part) -> None:
        """Put `part`, which does the work of two slots, in the first of them."""
        for earlier in self.before.pop(other):
            self._after[earlier].discard(other)
            self.order(earlier, slot)
        for later in self._after.pop(other, ()):
            self.before[later].discard(other)
            self.order(slot, later)
        self._forget(other)
        del self.parts[other]
        self.put(slot, part)

    def dissolve(self, slot: int, heirs: Mapping[int, Part]) -> None:
        """Remove a slot whose work its readers now do. `heirs` has their new parts."""
        for heir, part in heirs.items():
            self.put(heir, part)
            for earlier in self.before[slot]:
                self.order(earlier, heir)
        self.put(slot, self.parts[slot].keeping(()))

    def ancestors(self, slots: Iterable[int]) -> set[int]:
        """These slots, and all that they wait for."""
        return set(postorder(slots, self.before.__getitem__))

    def waves(self) -> list[list[Part]]:
        """The parts in rounds, each as early as it can run.

        Those of one round are independent, so may share a launch.
        """
        depth: dict[int, int] = {}
        rounds: dict[int, list[int]] = defaultdict(list)
        for slot in postorder(self.parts, self.before.__getitem__):
            start = max((depth[earlier] for earlier in self.before[slot]), default=0)
            depth[slot] = start + bool(self.parts[slot].stores)
            if self.parts[slot].stores:
                rounds[start].append(slot)
        return [[self.parts[slot] for slot in sorted(rounds[start])] for start in sorted(rounds)]

    def _forget(self, slot: int) -> None:
        if part := self.parts.get(slot):
            for buffer in part.reads + part.writes:
                self.readers[buffer].discard(slot)
                self.writers[buffer].discard(slot)
