"""The stash: what the first pass over a long row leaves in shared memory for the others.

For `softmax(silu(x) * y)` that is the product. It takes half the room of `x` and `y`, and is computed once. A thread
reads back only what it wrote, so no barrier is needed. In a staged row the product overwrites `x`.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from math import prod

from fx_fuser.codegen.fragment import Layout
from fx_fuser.codegen.frame import Frame
from fx_fuser.codegen.parameters import register_type
from fx_fuser.codegen.statements import Assign, Call, Code, Declare, code
from fx_fuser.codegen.sweep import Sink
from fx_fuser.ir.dtypes import C_NAMES
from fx_fuser.ir.layout import flatten
from fx_fuser.ir.loop.scalars import Scalar
from fx_fuser.schedule.pairing import fills_a_pack
from fx_fuser.schedule.residence import overwritten
from fx_fuser.schedule.resources import stash_bytes
from fx_fuser.schedule.reuse import stashed_values
from fx_fuser.schedule.tile import Run


class Stash(Sink):
    """Gathers a step's values in the first pass, and offers them in the same step of each later one."""

    def __init__(self, frame: Frame) -> None:
        self._frame, self._values, self._builder = frame, frame.values, frame.values.builder
        self._layout = Layout.whole(frame.walks)
        self._copies, self._elements = Layout(copies=self._layout.copies), Layout(elements=self._layout.elements)
        self._filling: dict[Scalar, str] = {}
        self._places: dict[Scalar, Code] = {}
        self._in_packs: set[Scalar] = set()
        self._replaced: dict[Scalar, Run] = {}

    def begin_row(self, staged: Mapping[Run, str]) -> None:
        """Find each value a place: an array of its own, or that of a `staged` run which it replaces."""
        frame = self._frame
        replaced = self._replaced = overwritten(frame.nest, frame.tile, staged)
        along = frame.along(frame.nest.row_axes)
        steps = [walk.tiling.steps or 1 for walk in along]
        for value in stashed_values(frame.nest) if frame.schedule.stashes else replaced:
            size = stash_bytes(value, frame.nest, frame.schedule)
            offset = self._values.index(flatten([walk.step for walk in along], steps) * (size // 4 // prod(steps)))
            if value in replaced:
                self._places[value] = code("reinterpret_cast<u32*>({}) + {}", staged[replaced[value]], offset)
            else:
                self._places[value] = code("&{}[{}]", self._builder.shared_array("stash", "u32", size), offset)
            if self._elements.count % 2 == 0 and fills_a_pack(value, frame.tile, frame.tile.cursors):
                self._in_packs.add(value)

    def known_in(self, number: int) -> Collection[Scalar]:
        """The values that a pass reads from the stash."""
        return self._places if number > 1 else ()

    @contextmanager
    def step(self, number: int) -> Iterator[None]:
        """Around one step of a pass."""
        self.roots = list(self._places) if number == 1 else []
        self.packed = [value for value in self.roots if value in self._in_packs]
        self._filling = {value: self._declare(value) for value in self.roots}
        for value in self.known_in(number):
            self._offer(value)
        self._frame.loads.stashed = frozenset(self.known_in(number))
        yield
        for value, name in self._filling.items():
            packed = name if value in self.packed else code("repack<{}>({})", C_NAMES[value.dtype], name)
            threads = self._frame.schedule.threads
            self._builder.add(Call(code("write_stash<{}>({}, {})", threads, self._places[value], packed)))
        self._frame.loads.stashed = frozenset()
        for run in self._replaced.values():
            self._frame.loads.staged.pop(run, None)

    def take(self) -> None:
        for value, name in self._filling.items():
            if value not in self.packed:
                entry = Code(f"{name}[{self._layout.place}]")
                self._builder.add(Assign(entry, self._values.of(value, self._frame.tile)))

    def close(self) -> None:
        for value in self.packed:
            pack = self._values.pack_of(value, self._frame.tile)
            self._builder.add(Call(code("put_vector({}, {}, {})", self._filling[value], str(self._copies.place), pack)))

    def _declare(self, value: Scalar) -> str:
        name, count = self._builder.fresh("kept"), self._layout.count
        if value in self.packed:
            self._builder.add(Declare(f"Pack<{C_NAMES[value.dtype]}, {count}>", name))
        else:
            self._builder.add(Declare(register_type(value.dtype), name, (count,)))
        return name

    def _offer(self, value: Scalar) -> None:
        """Read a value's step back, and hold it."""
        frame, name, count = self._frame, self._builder.fresh("kept"), self._layout.count
        arguments = C_NAMES[value.dtype], count, frame.schedule.threads, self._places[value]
        self._builder.add(Declare("auto", name, value=code("read_stash<{}, {}, {}>({})", *arguments)))
        if value in self._in_packs:
            vector = Code(f"vector_at<{self._elements.count}>({name}, {self._copies.place})")
            self._values.hold_pack(value, frame.tile, vector, self._elements.place)
        else:
            self._values.hold(value, frame.tile, Code(f"{name}[{self._layout.place}]"))
