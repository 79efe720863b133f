"""Reduction states, and how the threads that share one bring theirs together."""

from collections.abc import Sequence
from math import gcd, prod

from fx_fuser.codegen.memory import Memory, entries
from fx_fuser.codegen.values import Values
from fx_fuser.codegen.walk import Walk
from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Index
from fx_fuser.ir.layout import flatten
from fx_fuser.ir.loop.scalars import Accumulate, Prefix
from fx_fuser.schedule.resources import state_bytes
from fx_fuser.schedule.schedule import Schedule
from fx_fuser.target import WARP


class Team:
    """The threads that differ only along the `reduced` walks. `Team` in reduce.cuh does the work."""

    def __init__(
        self, reduced: Sequence[Walk], walks: Sequence[Walk], schedule: Schedule, memory: Memory, values: Values
    ) -> None:
        self.reduced = reduced
        self.kept = [walk for walk in walks if walk not in reduced]
        self._memory, self._values, self._scopes = memory, values, values.scopes
        counts = [*(walk.tiling.unroll for walk in self.kept), *(walk.tiling.vector for walk in self.kept)]
        self._held = prod(counts)
        self._position = flatten([*(walk.copy for walk in self.kept), *(walk.lane for walk in self.kept)], counts)
        size = prod(walk.tiling.threads for walk in reduced)
        last = max((place for place, walk in enumerate(walks) if walk in reduced and walk.thread), default=len(walks))
        stride = prod(walk.tiling.threads for walk in walks[last + 1 :])
        self.blocks = prod(walk.tiling.blocks or 1 for walk in reduced) if schedule.cluster else 1
        squad = gcd(size, WARP // stride) if WARP % stride == 0 else 1
        self._alone, self._meets = size * self.blocks == 1, size > squad or self.blocks > 1
        self._slots = schedule.threads // squad
        cluster = f", {self.blocks}" if self.blocks > 1 else ""
        self._type = f"Team<{size}, {stride}, {schedule.threads}{cluster}>"

    @property
    def leads(self) -> list[str]:
        """The conditions that pick one member, to store the results."""
        places = [walk.thread for walk in self.reduced] + [walk.block for walk in self.reduced if self.blocks > 1]
        return [f"{self._values.index(place)} == 0" for place in places if place]

    def declare(self, state: Accumulate) -> None:
        """A thread has a state for each of the kept positions that it holds.

        The array is flat, because nvcc 13.0 gives the members their initial values only in the first row of a 2-D one.
        """
        name = self._scopes.fresh(state.reducer.name)
        size = f"[{self._held}]" if self._held > 1 else ""
        self._scopes.emit(f"{self._values.state_type(state)} {name}{size};")
        self._scopes.current.names[state] = f"{name}[{self._position}]" if size else name

    def combine(self, states: Sequence[Accumulate], for_all: bool, lap: Index = 0) -> None:
        """Leave the whole team's states with its first member, or with all.

        In a loop, whose count is `lap`, two sets of slots take turns, so that one barrier for each lap is enough.
        """
        if self._alone or not states:
            return
        names = [self._scopes.find(state) for state in states]
        if not self._meets:
            with entries(self.kept, self.kept):
                for name in names:
                    self._scopes.emit(f"{self._type}::combine({name});")
            return

        offset = (lap % 2 * self._held + self._position) * self._slots
        places = [self._shared_slots(state, self._held * (2 if lap else 1), offset) for state in states]
        with entries(self.kept, self.kept):
            for name, place in zip(names, places, strict=True):
                self._scopes.emit(f"{self._type}::publish({name}, {place});")
        self._scopes.emit("sync_cluster();" if self.blocks > 1 else "sync_block();")
        with entries(self.kept, self.kept):
            for name, place in zip(names, places, strict=True):
                self._scopes.emit(f"{name} = {self._type}::collect({place}, {str(for_all).lower()});")

    def start_scan(self, prefix: Prefix) -> str:
        """Declare the carry. Returns the expression, in terms of an element `{}`, for the result up to it."""
        carry = self._scopes.fresh("carry")
        self._scopes.emit(f"{self._values.state_type(prefix)} {carry};")
        return f"{self._type}::scan({carry}, {{}}, {self._shared_slots(prefix, 1, 0)}).value"

    def _shared_slots(self, state: Accumulate | Prefix, sets: int, offset: Index) -> str:
        name = self._memory.allocate_shared(
            "slots", self._values.state_type(state), sets * self._slots, state_bytes(state)
        )
        return f"{name} + {self._values.index(offset)}" if ix.terms(offset) else name
