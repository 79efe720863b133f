"""Searching for a schedule by its estimated time, for a large part that the schedulers' rules serve badly.

That is a part whose operands run along different axes, or whose rows are short, odd or too tall for registers. The
search starts from a box of the domain in which every large operand has whole cache lines, and changes one choice at a
time for as long as the estimate falls.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, permutations
from math import gcd, prod
from typing import NamedTuple

from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Symbol
from fx_fuser.ir.loop.matmul import has_matmul
from fx_fuser.ir.loop.nest import Nest, Reducing
from fx_fuser.ir.loop.part import extent
from fx_fuser.ir.loop.scalars import Buffer, Load
from fx_fuser.plan.access import strides_of
from fx_fuser.schedule.cost import Estimator, floor_microseconds
from fx_fuser.schedule.patches import patchable
from fx_fuser.schedule.problem import Problem
from fx_fuser.schedule.schedule import Algorithm, Residence, Schedule, Tiling, power_of_two_at_least
from fx_fuser.schedule.teams import thread_digits
from fx_fuser.target import LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES, WARP

_THREADS = 256  # to start with
_BLOCKS = range(64, 512 + 1, WARP)  # the sizes worth trying
_POINTS = (16, 4)  # for each thread and step, to start with
_STRETCHES = (LINE_BYTES, SECTOR_BYTES)
_ROW_BYTES = 32 << 10  # of its rows that a block holds, to start with
_MAX_VECTOR = 32
_MAX_ODD_VECTOR = 16
_MAX_POINTS = 64
_MAX_COLUMNS = 24  # whose states one thread carries
_MAX_CODE = 3000  # scalars in a thread's unrolled step, which sets the time to build
_STAGES = (1, 2, 3)
_HINTED_THREADS = 1280  # on an SM, which leaves each 48 registers
_DESCENTS = 2
_MAX_AXES = 6
_LEAST_GAIN = 0.995  # for which a change is kept


class Found(NamedTuple):
    """A schedule, and its estimated time."""

    microseconds: float
    schedule: Schedule


class _Side(NamedTuple):
    """One side of a block's box. The rest of its tiling follows from these."""

    axes: tuple[Symbol, ...]
    length: int  # in one step
    vector: int = 1
    threads: int = 1
    blocks: int = 1  # that share a row


@dataclass(frozen=True, slots=True)
class _Choices:
    """A point of the search."""

    sides: tuple[_Side, ...]
    patched: frozenset[Buffer]
    recompute: bool = False
    stashes: bool = False
    crowd: int = 4  # blocks for each SM, where they loop down columns
    stages: int = 1  # rows that they then load ahead

    def changing(self, place: int, **counts: int) -> "_Choices":
        side = self.sides[place]._replace(**counts)  # type: ignore[arg-type]
        return replace(self, sides=(*self.sides[:place], side, *self.sides[place + 1 :]))


def can_search(problem: Problem) -> bool:
    """Whether the estimate knows this kind of part. A row that must stay on chip needs a constant length."""
    part, nest = problem.part, problem.outcome
    if not isinstance(nest, Nest) or nest.groups or part.sorts or part.scatters or part.prologue:
        return False
    if has_matmul(part) or part.products:
        return False
    if not any(map(part.covers, part.find(Load))):  # nothing streams through it, so memory does not set its time
        return False
    stays = nest.passes > 1 or nest.columns
    return 0 < len(part.axes) <= _MAX_AXES and (not stays or isinstance(extent(nest.row_axes), int))


def search(problem: Problem, estimator: Estimator, count: int) -> list[Found]:
    """The best few schedules that the search has met, quickest first."""
    return _Search(problem, estimator).run(count)


class _Search:
    """Descends from the best few starts, and remembers every schedule that it meets."""

    def __init__(self, problem: Problem, estimator: Estimator) -> None:
        self._problem, self._estimator, self._nest = problem, estimator, problem.nest
        self._buffers = list(dict.fromkeys(group[0].buffer for group in patchable(problem.part)))
        self._tried: dict[Schedule, float] = {}
        self._times: dict[_Choices, float] = {}

    def run(self, count: int) -> list[Found]:
        problem = self._problem
        good_enough = floor_microseconds(problem.part, problem.target, problem.facts)
        for choices in self._starts()[:_DESCENTS]:
            if self._descend(choices) <= good_enough:
                break
        found = [Found(time, schedule) for schedule, time in self._tried.items() if time < float("inf")]
        found.sort(key=lambda x: x.microseconds)
        return [Found(time, self._with_early_loads(schedule)) for time, schedule in found[:count]]

    def _with_early_loads(self, schedule: Schedule) -> Schedule:
        """The schedule with what keeps a loop's loads in flight, which the estimate takes for granted.

        A scan with patches waits at a barrier in each step, so it loads a step ahead. With no patches ptxas is told how
        many blocks the estimate counts on, lest it save registers by loading singly. Each gains 6% on an H200.
        """
        if not any(tiling.loops for tiling in schedule.tilings):
            return schedule
        if schedule.has_patches:
            return replace(schedule, prefetch=bool(self._nest.part.scanned))
        resident = self._estimator.usage(schedule).resident
        return replace(schedule, occupancy=resident) if resident * schedule.threads <= _HINTED_THREADS else schedule

    def _descend(self, choices: _Choices) -> float:
        while True:
            best = min(self._neighbours(choices), key=self._time)
            if not self._time(best) < self._time(choices) * _LEAST_GAIN:
                return self._time(choices)
            choices = best

    def _time(self, choices: _Choices) -> float:
        if choices not in self._times:
            if (schedule := self._schedule(choices)) and schedule not in self._tried:
                self._tried[schedule] = self._estimator.microseconds(schedule)
            self._times[choices] = self._tried[schedule] if schedule else float("inf")
        return self._times[choices]

    def _length(self, axes: Iterable[Symbol]) -> int:
        return prod(self._estimator.extents[axis] for axis in axes)

    def _starts(self) -> list[_Choices]:
        """The best start for each axis that a warp's lanes could run along, the most promising first."""
        problem = self._problem
        leads = [*map(problem.innermost, problem.major), *problem.among(self._nest.row_axes)[-1:]]
        boxes = [self._box(stretch, points) for stretch in _STRETCHES for points in _POINTS]
        best = (
            min((start for box in boxes for start in self._starts_along(lead, box)), key=self._time)
            for lead in dict.fromkeys(leads)
            if lead
        )
        return sorted(best, key=self._time)

    def _box(self, stretch: int, points: int) -> dict[Symbol, int]:
        """A box in which each large operand has stretches of so many bytes, and each thread so many points."""
        problem, rows, extents = self._problem, self._nest.row_axes, self._estimator.extents
        box = {axis: extents[axis] if axis in rows and self._nest.columns else 1 for axis in problem.order}
        for access in problem.major:
            wanted, strides = stretch // access.dtype.itemsize, strides_of(access, problem.facts)
            for axis in (axis for axis in strides if 0 < strides[axis] < wanted):
                side = power_of_two_at_least(int(wanted / strides[axis]))
                box[axis] = max(box[axis], extents[axis] if 2 * side > extents[axis] else side)
        for axis in reversed((*problem.apart_from(rows), *problem.among(rows))):
            while prod(box.values()) * 2 <= _THREADS * points and box[axis] < extents[axis]:
                box[axis] = min(extents[axis], 2 * box[axis])
        return box

    def _starts_along(self, lead: Symbol, box: dict[Symbol, int]) -> Iterator[_Choices]:
        """Ways to run a box with the lanes along `lead`."""
        problem, rows = self._problem, self._nest.row_axes
        rows_last = lead in rows or bool(self._nest.columns)
        order = sorted(problem.order, key=lambda axis: ((axis in rows) == rows_last, axis is lead))
        # The axes along which the box is flat need only one tiling among them.
        runs = groupby(order, key=lambda axis: None if box[axis] == 1 and not self._is_level(axis) else axis)
        groups = [tuple(axes) for _, axes in runs]
        first = next(place for place, axes in enumerate(groups) if lead in axes)
        crossing = frozenset(x.buffer for x in problem.major if problem.innermost(x) is not lead)
        widest = gcd(VECTOR_BYTES // problem.major[0].dtype.itemsize, *(k for _, k in ix.terms(extent([lead]))))
        # Neighbours in one thread share its work, even where only a patch can bring them: 7 for a row of 49.
        longest = _MAX_VECTOR if lead is problem.part.scanned else _MAX_ODD_VECTOR * (widest < 4)
        odd = [n for n in range(3, longest, 2) if ix.divides(n, extent([lead]))]
        for vector in dict.fromkeys((widest, min(2, widest), *odd[-1:])):
            sides = [_Side(axes, box[axes[-1]], vector if axes[-1] is lead else 1) for axes in groups]
            for doubling in range(_THREADS.bit_length() - 1):
                shares = [side.length / (side.vector * side.threads) for side in sides]
                place = first if 2**doubling < WARP // 4 and shares[first] > 1 else shares.index(max(shares))
                sides[place] = sides[place]._replace(threads=2 * sides[place].threads)
            for patched in (crossing.intersection(self._buffers), frozenset(self._buffers)):
                yield from self._on_chip(_Choices(tuple(sides), patched))

    def _on_chip(self, start: _Choices) -> Iterator[_Choices]:
        """The start as it is, and where its rows are walked again, with a stash and with a cluster that has room."""
        yield start
        rows = self._nest.row_axes
        if self._nest.passes == 1 or self._nest.columns:
            return
        place = max(range(len(start.sides)), key=lambda n: self._length(rows.intersection(start.sides[n].axes)))
        points = prod(self._length(x.axes) if x.axes[-1] in rows else x.length for x in start.sides)
        for stashes, size in ((False, self._problem.loaded_bytes), (True, self._problem.major[0].dtype.itemsize)):
            blocks = min(self._problem.target.max_cluster, power_of_two_at_least(points * size // _ROW_BYTES))
            yield replace(start, stashes=stashes).changing(place, blocks=blocks)

    def _is_level(self, axis: Symbol) -> bool:
        return any(axis in level.axes for level in self._nest.levels)

    def _neighbours(self, choices: _Choices) -> Iterator[_Choices]:
        sides, change = choices.sides, choices.changing
        yield replace(choices, recompute=not choices.recompute)
        yield replace(choices, stashes=not choices.stashes)
        crowds = (choices.crowd + 1, choices.crowd - 1, 2 * choices.crowd) if self._nest.columns else ()
        yield from (replace(choices, crowd=crowd) for crowd in crowds if crowd)
        yield from (replace(choices, stages=count) for count in _STAGES if self._nest.columns)
        yield from (replace(choices, patched=choices.patched ^ {buffer}) for buffer in self._buffers)
        for place, (axes, length, vector, threads, blocks) in enumerate(sides):
            yield change(place, length=self._length(axes))
            yield change(place, length=2 * length)
            yield change(place, length=-(-length // 2))
            yield change(place, length=2 * length, threads=2 * threads)
            yield change(place, length=-(-length // 2), threads=threads // 2)
            yield change(place, threads=2 * threads)
            yield change(place, threads=threads // 2)
            yield change(place, vector=2 * vector)
            yield change(place, vector=vector // 2)
            if isinstance(self._nest.rows, Reducing) and axes[-1] in self._nest.row_axes:
                yield from (change(place, blocks=count) for count in (2 * blocks, 8 * blocks, blocks // 2))
            yield replace(choices, sides=(*sides[:place], *sides[place + 1 :], sides[place]))
        for (more, a), (fewer, b) in permutations(enumerate(sides), 2):
            if b.threads > 1:
                moved = change(more, threads=2 * a.threads).changing(fewer, threads=b.threads // 2)
                yield moved
                yield moved.changing(more, length=2 * a.length).changing(fewer, length=-(-b.length // 2))
            yield from self._across_whole(choices, more, fewer)
            if b.length > 1:
                yield change(more, length=2 * a.length).changing(fewer, length=-(-b.length // 2))

    def _across_whole(self, choices: _Choices, place: int, other: int) -> Iterator[_Choices]:
        """With a thread for each vector of one side, such as 18, and along another as many as fill whole warps."""
        side, beside = choices.sides[place], choices.sides[other]
        count = self._length(side.axes) // side.vector
        if count.bit_count() > 1 and count < 2 * WARP and count != side.threads and side.blocks == 1:
            rest = count * prod(x.threads for x in choices.sides) // (side.threads * beside.threads)
            unroll = -(-beside.length // beside.threads) * -(-side.length // (side.vector * side.threads))
            whole = choices.changing(place, length=count * side.vector, threads=count)
            for threads in (WARP // gcd(WARP, rest) * times for times in (1, 2, 4)):
                yield whole.changing(other, length=threads * unroll, threads=threads)

    def _schedule(self, choices: _Choices) -> Schedule | None:
        """The schedule that the choices stand for, or None if they are not valid or not sensible."""
        nest, sides, target = self._nest, choices.sides, self._problem.target
        if prod(side.threads for side in sides) not in _BLOCKS or not all(map(self._is_sensible, sides)):
            return None
        tilings = [self._tiling(side) for side in sides]
        along = [tiling for tiling in tilings if tiling.within(nest.row_axes)]
        points, shared_by = prod(t.unroll * t.vector for t in tilings), prod(side.blocks for side in sides)
        in_registers = shared_by == 1 and not any(tiling.loops for tiling in along)
        if points > _MAX_POINTS or (points > VECTOR_BYTES and points * len(nest.part.scalars) > _MAX_CODE):
            return None
        if nest.passes > 1 and shared_by > target.max_cluster:
            return None
        if nest.columns:
            if not in_registers or tilings[-1] not in along or prod(t.unroll * t.vector for t in along) > _MAX_COLUMNS:
                return None
            tilings = self._over_columns(tilings, nest.columns.axes, choices.crowd)
        schedule = Schedule(
            "search",
            tuple(tilings),
            cluster=nest.passes > 1 and shared_by > 1,
            recompute=choices.recompute and in_registers and nest.passes > 1,
            stashes=choices.stashes and nest.passes > 1 and any(tiling.loops for tiling in along),
            prefetch=bool(nest.columns) and not choices.patched,
            stages=1 if choices.patched else choices.stages,
            algorithm=Algorithm.LEAST_ARITHMETIC if in_registers and nest.passes > 1 else Algorithm.FEWEST_PASSES,
            residences=tuple((buffer, Residence.PATCH) for buffer in self._buffers if buffer in choices.patched),
        )
        for level in nest.levels:
            if sum(is_member for is_member, _ in groupby(x for _, x in thread_digits(schedule, level.axes))) > 1:
                return None
        return schedule if self._estimator.nest(schedule) else None

    def _is_sensible(self, side: _Side) -> bool:
        if (
            not (side.vector and side.blocks)
            or side.vector > _MAX_VECTOR
            or not ix.divides(side.vector, extent(side.axes))
        ):
            return False
        return side.threads * side.blocks * side.vector < 2 * self._length(side.axes)

    def _tiling(self, side: _Side) -> Tiling:
        """The side's tiling, unrolled no further than its number of tiles needs."""
        is_static = isinstance(extent(side.axes), int)
        turns = -(-self._length(side.axes) // (side.vector * side.threads * side.blocks))
        unroll = -(-side.length // (side.vector * side.threads))
        tiles = -(-turns // unroll)
        tiling = Tiling(side.axes, side.vector, side.threads, -(-turns // tiles) if is_static else unroll)
        if not tiling.within(self._nest.row_axes):
            return tiling
        return replace(tiling, blocks=side.blocks, steps=tiles if is_static else None)

    def _over_columns(self, tilings: Sequence[Tiling], over: frozenset[Symbol], crowd: int) -> list[Tiling]:
        """The tilings with a loop down the columns: along their longest, in blocks enough to fill the GPU."""
        facts, target = self._problem.facts, self._problem.target
        looping = max((t for t in tilings if t.within(over)), key=lambda tiling: facts.hint(tiling.block_count))
        others = prod(facts.hint(tiling.block_count) for tiling in tilings if tiling is not looping)
        blocks = max(1, min(facts.hint(looping.block_count), target.sm_count * crowd // max(1, others)))
        return [replace(t, blocks=blocks, steps=None) if t is looping else t for t in tilings]
