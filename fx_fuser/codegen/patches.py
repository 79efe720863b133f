"""Copying patches between global and shared memory, and finding a thread's runs in them. See schedule/patches.py."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

from fx_fuser.codegen.frame import Frame
from fx_fuser.codegen.statements import Barrier, Call, Code, Collect, For, If, Publish, code, joined
from fx_fuser.codegen.values import InPatch
from fx_fuser.ir import index as ix
from fx_fuser.ir.dtypes import C_NAMES
from fx_fuser.ir.index import Index, Symbol
from fx_fuser.ir.layout import unflatten
from fx_fuser.ir.loop.part import extent
from fx_fuser.ir.loop.scalars import TRUE, Access, Load, Scalar
from fx_fuser.schedule.patches import Patch, has_edges, holds_whole_row, patches_of, serve_all_passes
from fx_fuser.schedule.reuse import fetched_for

_UNROLLED_TURNS = 8


class _Stretch(NamedTuple):
    """One stretch of a patch, as the thread that copies some of it sees it."""

    start: Index  # in the tensor
    in_patch: Index  # of its first piece
    shift: Index  # how far into that piece it starts
    begin: Index  # with `end`, the elements that lie within the part
    end: Index


class Patches:
    """A part's patches. All threads copy each of them, piece by piece in the order of the tensor."""

    def __init__(self, frame: Frame) -> None:
        self._frame, self._values, self._walks = frame, frame.values, frame.walks
        self._builder, self._index = frame.values.builder, frame.values.index
        self._whole = [holds_whole_row(frame.nest, frame.schedule, walk.tiling) for walk in frame.walks]
        self._arrays: dict[Patch, str] = {}
        for patch in filter(self._holds_its_runs, patches_of(frame.nest, frame.schedule)):
            array = self._builder.shared_array("patch", C_NAMES[patch.accesses[0].dtype], patch.bytes)
            self._arrays[patch] = array
            for access in patch.accesses:
                self._values.patched[frame.tile.place[access][0]] = self._place(patch, access, array)

    def around_passes(self) -> AbstractContextManager[None]:
        """Around all the passes over a row."""
        is_now = self._arrays and serve_all_passes(self._frame.nest, self._frame.schedule)
        return self._around(self._frame.nest.part.scalars) if is_now else nullcontext()

    def around_step(self, roots: Sequence[Scalar]) -> AbstractContextManager[None]:
        """Around one step of a pass, which needs these `roots`."""
        nest, stashed = self._frame.nest, self._frame.loads.stashed
        if not self._arrays or serve_all_passes(nest, self._frame.schedule):
            return nullcontext()
        return self._around(fetched_for(roots, stashed) if nest.passes > 1 else nest.part.scalars)

    @contextmanager
    def _around(self, needed: Sequence[Scalar]) -> Iterator[None]:
        """Copy in the patches that are needed, and afterwards copy out."""
        frame, used = self._frame, [patch for patch in self._arrays if not set(patch.accesses).isdisjoint(needed)]
        loaded = [patch for patch in used if not patch.is_stored]
        for patch in loaded:
            self._copy(patch)
        if loaded and not any(self._whole):  # the other large loads are on their way during the wait
            large = (x for x in needed if isinstance(x, Load) and x.operands == (TRUE,) and frame.nest.part.covers(x))
            direct = [x for x in large if frame.tile.place[x][0] not in self._values.patched]
            frame.loads.fetch(direct, frame.tile, self._walks)
        if loaded:
            self._builder.add(Call(Code("wait_for_copies()")))
        yield
        for patch in (patch for patch in used if patch.is_stored):
            self._copy(patch)
        if used and any(walk.tiling.loops and not whole for walk, whole in zip(self._walks, self._whole, strict=True)):
            self._builder.add(Barrier("block", "the next step overwrites the patches"))

    def _holds_its_runs(self, patch: Patch) -> bool:
        """Whether each run lies within a stretch, and moves with every loop.

        Overlapping windows can have runs that go from one stretch to the next. A run that a loop does not move is read
        before that loop, in which the patch is filled.
        """
        tile = self._frame.tile
        runs = {tile.place[access][0] for access in patch.accesses}
        inside = {None, *(tile.cursors[place].element for place, _ in patch.along)}
        members = sum(run in runs for run, _ in tile.place.values())
        loops = {walk.cursor.slot for walk in self._walks if walk.tiling.loops}
        return members == len(patch.accesses) and all(run.along in inside and loops <= run.needs for run in runs)

    def _place(self, patch: Patch, access: Access, array: str) -> InPatch:
        """Where the access's run lies, in terms of the thread's digits, so that unrolled copies differ by constants."""
        tile, tilings = self._frame.tile, self._frame.schedule.tilings
        run, element = tile.place[access]
        at: list[Index] = []
        slots, overhangs = {}, []
        for walk, whole, side in zip(self._walks, self._whole, patch.sides, strict=True):
            tiling, moves = walk.tiling, walk.cursor.slot in run.needs
            vectors = walk.in_tile + (walk.step * tiling.tile if whole else 0) if moves else 0
            at.append(vectors * tiling.vector + walk.element)
            slots[walk.cursor.slot] = walk.first(walk.step) + walk.in_tile
            if moves and walk.live and not ix.at_most(at[-1], side - 1):
                overhangs.append(walk.live)
        offset = patch.within_stretch(access, at)
        shift = _into_piece(ix.substitute(tile.index[access], slots) - offset, patch)
        index = patch.stretch_at(at, tilings) + shift + offset - element
        return InPatch(array, ix.substitute(index, {run.along: 0}) if run.along else index, tuple(overhangs))

    def _copy(self, patch: Patch) -> None:
        index, array, span = self._index, self._arrays[patch], patch.accesses[0].buffer.span
        with self._each(patch, patch.pieces) as (stretch, piece):
            first = piece * patch.piece - stretch.shift  # of the piece's elements, counted along the stretch
            in_tensor, in_patch = self._pointers(patch, stretch, first)
            if patch.is_stored:
                with self._where([first - stretch.begin, stretch.end - first - patch.piece]):
                    self._builder.add(Collect(array, "block", Call(code("drain_piece({}, {})", in_tensor, in_patch))))
            else:
                tests = [stretch.end - 1 - first, first + patch.piece - 1 - stretch.begin]
                if any(isinstance(access, Load) and access.mask is not TRUE for access in patch.accesses):
                    tests += [stretch.start + first, span - 1 - stretch.start - first]
                with self._where(tests):
                    rest = [] if ix.divides(patch.piece, span) else [index(span - stretch.start - first)]
                    arguments = joined(", ", [in_patch, in_tensor, *rest])
                    self._builder.add(Publish(array, Call(code("fill_piece({})", arguments))))
        if patch.is_stored and has_edges(patch, self._frame.schedule.tilings):
            with self._each(patch, 2 * patch.piece) as (stretch, element):
                counts = map(index, (stretch.shift, stretch.begin, stretch.end, element))
                arguments = joined(", ", [*self._pointers(patch, stretch, 0), *counts])
                self._builder.add(Collect(array, "block", Call(code("drain_edge({})", arguments))))

    def _pointers(self, patch: Patch, stretch: _Stretch, element: Index) -> tuple[Code, Code]:
        """Where an element of a stretch lies in the tensor, and in the patch."""
        tensor = self._values.parameters.name(patch.accesses[0].buffer)
        return (
            code("&{}[{}]", tensor, self._index(stretch.start + element)),
            code("&{}[{}]", self._arrays[patch], self._index(stretch.in_patch + stretch.shift + element)),
        )

    @contextmanager
    def _each(self, patch: Patch, jobs: int) -> Iterator[tuple[_Stretch, Index]]:
        """A loop in which the block's threads share so many `jobs` for each stretch that lies within the part."""
        walks, threads, count = self._walks, self._frame.schedule.threads, patch.stretches * jobs
        turns = -(-count // threads)
        turn, thread = ix.axis_symbol("turn", turns), ix.axis_symbol("thread", threads)
        number = (turn.expr * threads if turns > 1 else 0) + thread.expr
        outside = [step.place for step in reversed(patch.across)]
        *digits, job = unflatten(number, [*(patch.sides[place] for place in outside), jobs])
        at = [dict(zip(outside, digits, strict=True)).get(place, 0) for place in range(len(walks))]
        corner = [
            w.first(0 if whole else w.step) * w.tiling.vector for w, whole in zip(walks, self._whole, strict=True)
        ]
        positions = [start + offset for start, offset in zip(corner, at, strict=True)]
        # A patch at the part's corner still overhangs it where a side is longer than a symbolic extent.
        room = [
            walk.tiling.extent - 1 - position
            for walk, start, side, position in zip(walks, corner, patch.sides, positions, strict=True)
            if start or not ix.at_most(side, walk.tiling.extent)
        ]
        loop = For(self._index.type, "turn", Code("0"), Code(f"turn < {turns}"), unrolled=turns <= _UNROLLED_TURNS)
        with self._builder.inside(loop, [turn, thread]), self._where([count - 1 - number, *room]):
            yield self._stretch(patch, at, positions), job

    def _stretch(self, patch: Patch, at: Sequence[Index], positions: Sequence[Index]) -> _Stretch:
        """The stretch that lies `at` these positions in the patch, and at `positions` in the part."""
        leader, tilings = patch.accesses[0], self._frame.schedule.tilings
        self._look_up(leader, positions)
        axes: dict[Symbol, Index] = {}
        for tiling, position in zip(tilings, positions, strict=True):
            axes |= dict(zip(tiling.axes, unflatten(position, [extent([axis]) for axis in tiling.axes]), strict=True))
        start = ix.substitute(leader.index, axes) - patch.within_stretch(leader, [0] * len(at))
        place, stride = patch.along[-1]
        missing = ix.maximum(0, positions[place] + patch.sides[place] - tilings[place].extent) * abs(stride)
        begin, end = (0, patch.length - missing) if stride > 0 else (missing, patch.length)
        return _Stretch(start, patch.stretch_at(at, tilings), _into_piece(start, patch), begin, end)

    def _look_up(self, access: Access, positions: Sequence[Index]) -> None:
        """Read the indices that an address needs, as a thread would that stood at these positions."""
        tile, lookups = self._frame.tile, access.operands[1:]
        for walk, position in zip(self._walks, positions, strict=True):
            moves = walk.tiling.tile > 1 or walk.tiling.loops
            if moves and any(walk.cursor.slot in tile.needs[lookup] for lookup in lookups):
                self._builder.let(self._index.type, walk.name, self._index(position))
                self._builder.bind(walk.cursor.slot)
        self._frame.loads.fetch(lookups, tile, ())
        for lookup in lookups:
            self._values.of(lookup, tile)

    @contextmanager
    def _where(self, tests: Sequence[Index]) -> Iterator[None]:
        """A block that runs where none of these is negative."""
        doubtful = [self._index.nonnegative(test) for test in tests if not ix.at_most(0, test)]
        with self._builder.inside(If(joined(" && ", doubtful))) if doubtful else nullcontext():
            yield


def _into_piece(address: Index, patch: Patch) -> Index:
    """How far into its piece an address lies. Its factors are reduced first, so that it cannot overflow."""
    terms = (ix.product((factor % patch.piece, *(x.expr for x in atoms))) for atoms, factor in ix.terms(address))
    return ix.total(terms) % patch.piece
