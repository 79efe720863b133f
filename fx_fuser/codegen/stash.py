"""The stash: what the first pass over a long row leaves in shared memory for the others.

For `softmax(silu(x) * y)` that is the product. It takes half the room of `x` and `y`, and is computed once. A thread
reads back only what it wrote, so no barrier is needed.
"""

from collections.abc import Iterator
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
from fx_fuser.schedule.resources import stash_bytes
from fx_fuser.schedule.reuse import stashed_values


class Stash(Sink):
    """Gathers a step's values in the first pass, and offers them in the same step of each later one."""

    def __init__(self, frame: Frame) -> None:
        self._frame, self._values, self._builder = frame, frame.values, frame.values.builder
        self._layout = Layout.whole(frame.walks)
        self._filling: dict[Scalar, str] = {}
        self._places: dict[Scalar, Code] = {}
        along = frame.along(frame.nest.row_axes)
        steps = [walk.tiling.steps or 1 for walk in along]
        for value in stashed_values(frame.nest) if frame.schedule.stashes else ():
            size = stash_bytes(value, frame.nest, frame.schedule)
            array = self._builder.shared_array("stash", "u32", size)
            offset = flatten([walk.step for walk in along], steps) * (size // 4 // prod(steps))
            self._places[value] = code("&{}[{}]", array, self._values.index(offset))

    @contextmanager
    def step(self, number: int) -> Iterator[None]:
        """Around one step of a pass."""
        count, threads = self._layout.count, self._frame.schedule.threads
        for value, place in self._places.items():
            name = self._builder.fresh("kept")
            if number == 1:
                self._builder.add(Declare(register_type(value.dtype), name, (count,)))
                self._filling[value] = name
            else:
                packed = code("read_stash<{}, {}, {}>({})", C_NAMES[value.dtype], count, threads, place)
                self._builder.add(Declare("auto", name, value=packed))
                self._values.hold(value, self._frame.tile, Code(f"{name}[{self._layout.place}]"))
        self._frame.loads.stashed = frozenset(self._places if number > 1 else ())
        yield
        for value, gathered in self._filling.items():
            packed = code("repack<{}>({})", C_NAMES[value.dtype], gathered)
            self._builder.add(Call(code("write_stash<{}>({}, {})", threads, self._places[value], packed)))
        self._filling, self._frame.loads.stashed = {}, frozenset()

    def take(self) -> None:
        for value, gathered in self._filling.items():
            entry = Code(f"{gathered}[{self._layout.place}]")
            self._builder.add(Assign(entry, self._values.of(value, self._frame.tile)))
