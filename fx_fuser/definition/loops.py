"""Scheduling by hand: a kernel's domain as a list of loops, which become a `Schedule`.

nvFuser schedules each tensor and then reconciles them. Here a kernel has one domain, so its loops are all there is.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Index, Symbol
from fx_fuser.ir.loop.part import extent
from fx_fuser.schedule import default_schedule
from fx_fuser.schedule.problem import Problem
from fx_fuser.schedule.schedule import Schedule, Tiling
from fx_fuser.schedule.validate import ScheduleError, validate

# The field of a tiling that each role fills, in the order in which the pieces of an axis must come.
_FIELDS = {
    "serial": "steps",
    "grid": "blocks",
    "cluster": "blocks",
    "unroll": "unroll",
    "threads": "threads",
    "vector": "vector",
}
_ORDER = list(dict.fromkeys(_FIELDS.values()))


@dataclass(frozen=True, slots=True)
class Loop:
    """One loop of a hand schedule: a piece of some axes, and what in the hardware runs along it."""

    axes: tuple[Symbol, ...]  # the merged axes that this is a piece of
    extent: Index
    role: str = "serial"
    path: tuple[int, ...] = ()  # the half that it came from in each split, with 0 for the outer


@dataclass(frozen=True, slots=True)
class Loops:
    """Each method returns new loops. A position may be negative, to count from the innermost."""

    problem: Problem
    loops: tuple[Loop, ...]

    @staticmethod
    def of(problem: Problem) -> Loops:
        """One loop for each axis, in the order in which they lie in memory."""
        return Loops(problem, tuple(Loop((axis,), extent([axis])) for axis in problem.order))

    @property
    def default(self) -> Schedule:
        """What the kernel gets if it is left alone."""
        return default_schedule(self.problem)

    @property
    def extents(self) -> list[Index]:
        return [loop.extent for loop in self.loops]

    @property
    def reduced(self) -> list[int]:
        """The positions of the loops that are reduced over."""
        return [place for place, loop in enumerate(self.loops) if self._reductions(loop)]

    def merge(self, position: int) -> Loops:
        """Join a loop and the next."""
        place = self._place(position)
        outer, inner = self.loops[place], self.loops[self._place(place + 1)]
        if any(loop.path or loop.role != "serial" for loop in (outer, inner)):
            raise ScheduleError("loops must be merged before they are split or bound")
        if self._reductions(outer) != self._reductions(inner):
            raise ScheduleError(f"loops {place} and {place + 1} cannot be merged, as only one of them is reduced")
        return self._replacing(place, 2, Loop(outer.axes + inner.axes, outer.extent * inner.extent))

    def split(self, position: int, factor: int, inner_split: bool = True) -> Loops:
        """Make two loops, of which the inner, or else the outer, has `factor` steps."""
        loop = self.loops[place := self._place(position)]
        if type(factor) is not int or factor < 1:
            raise ScheduleError(f"a loop is split by a positive integer, not {factor!r}")
        if loop.role != "serial":
            raise ScheduleError(f"loop {place} cannot be split, as it is already bound to {loop.role}")
        if any(loop.path) and not ix.divides(factor, loop.extent):
            raise ScheduleError(f"{factor} must divide loop {place} of {loop.extent}, which is inside another split")
        rest = ix.ceil_div(loop.extent, factor)
        extents = (rest, factor) if inner_split else (factor, rest)
        halves = (replace(loop, extent=size, path=(*loop.path, half)) for half, size in enumerate(extents))
        return self._replacing(place, 1, *halves)

    def reorder(self, *positions: int) -> Loops:
        """Put the loops in this order. Neighbouring threads walk the axes whose innermost piece comes last."""
        places = [self._place(position) for position in positions]
        if sorted(places) != list(range(len(self.loops))):
            raise ScheduleError(f"{list(positions)} does not name each of {len(self.loops)} loops once")
        return replace(self, loops=tuple(self.loops[place] for place in places))

    def vectorize(self, position: int) -> Loops:
        return self._giving(position, "vector")

    def unroll(self, position: int) -> Loops:
        return self._giving(position, "unroll")

    def bind(self, position: int, to: str) -> Loops:
        """Spread a loop over the `"grid"`, the blocks of a `"cluster"` or a block's `"threads"`."""
        if to not in ("grid", "cluster", "threads"):
            raise ScheduleError(f"a loop is bound to 'grid', 'cluster' or 'threads', not {to!r}")
        return self._giving(position, to)

    def schedule(self) -> Schedule:
        """A reduced loop needs no rFactor: each thread reduces its own elements, and the results are then combined."""
        spread = {loop.role for loop in self.loops if self._reductions(loop) and loop.extent != 1}
        if any(loop.role == "cluster" and not self._reductions(loop) for loop in self.loops):
            raise ScheduleError("only a reduced loop can be bound to a cluster")
        if {"cluster", "grid"} <= spread:
            raise ScheduleError("a reduction is spread over a cluster or over the grid, not both")
        groups = reversed(dict.fromkeys(loop.axes for loop in reversed(self.loops)))
        tilings = tuple(_tiling(axes, [loop for loop in self.loops if loop.axes == axes]) for axes in groups)
        return Schedule("by_hand", tilings, cluster="cluster" in spread)

    def __str__(self) -> str:
        kinds = ["reduced " if self._reductions(loop) else "" for loop in self.loops]
        return f"[{', '.join(f'{x.extent} {kind}{x.role}' for x, kind in zip(self.loops, kinds, strict=True))}]"

    def _reductions(self, loop: Loop) -> list[frozenset[Symbol]]:
        return [over for over in self.problem.part.reduced if loop.axes[0] in over]

    def _place(self, position: int) -> int:
        if not -len(self.loops) <= position < len(self.loops):
            raise ScheduleError(f"there is no loop {position} in {self}")
        return position % len(self.loops)

    def _replacing(self, place: int, count: int, *new: Loop) -> Loops:
        return replace(self, loops=(*self.loops[:place], *new, *self.loops[place + count :]))

    def _giving(self, position: int, role: str) -> Loops:
        place = self._place(position)
        return self._replacing(place, 1, replace(self.loops[place], role=role))


def _tiling(axes: tuple[Symbol, ...], loops: Sequence[Loop]) -> Tiling:
    pieces = sorted((loop for loop in loops if loop.extent != 1), key=lambda loop: loop.path)
    fields = [_FIELDS[piece.role] for piece in pieces]
    if fields != sorted(fields, key=_ORDER.index):
        raise ScheduleError(
            "from the outside in, the pieces of an axis must be serial, grid or cluster, unroll, threads and vector, "
            f"not {', '.join(piece.role for piece in pieces)}"
        )
    counts: dict[str, Any] = dict.fromkeys(_ORDER, 1)
    for field, piece in zip(fields, pieces, strict=True):
        counts[field] *= piece.extent
    return Tiling(axes, **counts)


Scheduler = Callable[[Loops], Loops | Schedule | None]


def by_hand(scheduler: Scheduler, problem: Problem) -> Schedule:
    """The schedule that the user's function gives a kernel, once it is known to be right."""
    chosen = scheduler(Loops.of(problem))
    if chosen is None:
        return default_schedule(problem)
    if not isinstance(chosen, Loops | Schedule):
        raise ScheduleError(f"a scheduling function returns loops, a Schedule or None, not a {type(chosen).__name__}")
    schedule = chosen.schedule() if isinstance(chosen, Loops) else chosen
    if (schedule.stashes or schedule.has_patches) and schedule != default_schedule(problem):
        schedule = replace(schedule, stashes=False, residences=())  # the compiler's own, which suit only its tilings
    validate(problem.part, schedule, problem.target, problem.facts)
    return schedule
