"""A reduction's states, and how the threads that share them bring theirs together."""

from collections.abc import Sequence

from fx_fuser.codegen.collectives.base import team_type
from fx_fuser.codegen.fragment import Layout
from fx_fuser.codegen.frame import Frame
from fx_fuser.codegen.statements import Assign, Call, Code, Collect, Declare, Publish, code
from fx_fuser.codegen.stores import Writer
from fx_fuser.codegen.walk import Walk
from fx_fuser.ir.index import Index
from fx_fuser.ir.loop.nest import Reducing
from fx_fuser.ir.loop.scalars import Accumulate, Checked, reachable
from fx_fuser.schedule.resources import state_bytes
from fx_fuser.schedule.teams import team_shape


class Team:
    """The threads that differ only along a level's axes. `Team` in reduce.cuh does the work.

    Each has a state for every position that it holds along the other walks, which are `kept`.
    """

    def __init__(self, frame: Frame, level: Reducing, kept: Sequence[Walk]) -> None:
        self._frame, self._level, self._kept = frame, level, kept
        self._values, self._builder = frame.values, frame.values.builder
        self._layout = Layout.whole(kept)
        # Every thread checks an index, so in `table[x.amin(0)]` none may be left with a partial result.
        self._checks_results = any(isinstance(x, Accumulate) for x in reachable(frame.nest.part.find(Checked)))
        self._shape, self._type = team_shape(frame.schedule, level.axes), team_type(frame, level.axes)

    def declare(self, state: Accumulate) -> None:
        """Make a thread's states. The array is flat, since nvcc 13.0 initializes only the first row of a 2-D one."""
        name, held = self._builder.fresh(state.reducer.name), self._layout.count
        self._builder.add(Declare(self._values.state_type(state), name, (held,) if held > 1 else ()))
        self._values.provide(state, Code(f"{name}[{self._layout.place}]" if held > 1 else name))

    def combine(self, states: Sequence[Accumulate], for_all: bool, lap: Index) -> None:
        """Leave the whole team's states with its first member, or with all.

        In a loop, whose count is `lap`, two sets of slots take turns, so that one barrier for each lap is enough.
        """
        shape, layout = self._shape, self._layout
        if shape.size * shape.blocks == 1:
            return
        entries = [self._values.of(state, self._frame.tile) for state in states]
        if not shape.slots:
            with layout.each(positioned=False):
                for entry in entries:
                    self._builder.add(Call(code("{}::combine({})", self._type, entry)))
            return

        first = lap % 2 * layout.count * shape.slots
        count = (2 if lap else 1) * layout.count * shape.slots
        arrays = [
            self._builder.shared_array("slots", self._values.state_type(x), count * state_bytes(x)) for x in states
        ]
        places = [self._within(array, first + layout.place * shape.slots) for array in arrays]
        with layout.each(positioned=False):
            for entry, array, place in zip(entries, arrays, places, strict=True):
                self._builder.add(Publish(array, Call(code("{}::publish({}, {})", self._type, entry, place))))
        if shape.adds_up(layout.count):
            wholes = [self._add_up(state, array, first) for state, array in zip(states, arrays, strict=True)]
        else:
            to_all = str(for_all or self._checks_results).lower()
            calls = (code("{}::collect({}, {})", self._type, place, to_all) for place in places)
            wholes = list(zip(arrays, calls, strict=True))
        with layout.each(positioned=False):
            for entry, (array, whole) in zip(entries, wholes, strict=True):
                self._builder.add(Collect(array, "block", Assign(entry, whole)))

    def store_results(self, first: Sequence[Index]) -> None:
        """Make the level's stores, in the one member in which all the digits `first` are zero."""
        leads = [code("{} == 0", self._values.index(digit)) for digit in first if digit]
        writer = Writer(self._values, self._level.stores, self._frame.tile, self._kept, leads)
        self._frame.sweep(self._frame.tile, self._kept, [writer])

    def _add_up(self, state: Accumulate, slots: str, first: Index) -> tuple[str, Code]:
        """Make the totals of a state's slots. Return their array, and the code that reads the current one."""
        shape, held = self._shape, self._layout.count
        size = shape.totals(held) * state_bytes(state)
        totals = self._builder.shared_array("totals", self._values.state_type(state), size)
        call = Call(code("{}::add_up<{}>({}, {})", self._type, held, self._within(slots, first), totals))
        self._builder.add(Publish(totals, Collect(slots, "cluster" if shape.blocks > 1 else "block", call)))
        return totals, code("{}::total({}, {})", self._type, totals, self._values.index(self._layout.place))

    def _within(self, array: str, offset: Index) -> Code:
        return code("{} + {}", array, self._values.index(offset)) if offset else Code(array)
