"""Stores. A vector's values gather in an array while its elements are computed, and then leave together."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext

from fx_fuser.codegen.fragment import Fragment, Layout
from fx_fuser.codegen.narrow import before_rounding
from fx_fuser.codegen.parameters import register_type
from fx_fuser.codegen.statements import Assign, Call, Code, Declare, If, Publish, code, joined
from fx_fuser.codegen.sweep import Sink
from fx_fuser.codegen.values import Values
from fx_fuser.codegen.walk import Walk
from fx_fuser.ir.dtypes import C_NAMES, is_narrow_float
from fx_fuser.ir.loop.scalars import Scalar, Store
from fx_fuser.schedule.tile import Run, Tile

_ATOMICS = {"add": "atomic_add", "mul": "atomic_mul", "maximum": "atomic_max", "minimum": "atomic_min"}


class Writer(Sink):
    """Makes stores, in the threads that are live and for which the `guards` hold."""

    def __init__(
        self, values: Values, stores: Sequence[Store], tile: Tile, walks: Sequence[Walk], guards: Sequence[Code] = ()
    ) -> None:
        self.roots = stores
        self._values, self._builder, self._tile = values, values.builder, tile
        self._guards = [*(walk.live for walk in walks if walk.live), *guards]
        self._members: dict[Run, list[Store]] = defaultdict(list)
        for store in stores:
            self._members[tile.place[store][0]].append(store)
        # A run lies along at most one vector. Along any other, it is stored once for each element.
        self._layouts = {
            run: Layout(elements=tuple(w for w in walks if w.cursor.element not in (None, run.along)))
            for run in self._members
        }
        self._arrays: dict[Run, Code] = {}
        self._packs: dict[Run, Code] = {}  # the runs whose values are ready as they will lie in memory
        self._vector = Layout(elements=tuple(walk for walk in walks if walk.cursor.element))

    def open(self) -> None:
        for run, layout in self._layouts.items():
            store, *others = self._members[run]
            is_vector = run.length == self._vector.count and self._tile.place[store][1] == self._vector.place
            is_plain = is_vector and not others and (run.length > 1 or not store.combine)
            if is_plain and self._values.has_pack(store.value, self._tile):
                self._packs[run] = self._values.pack_of(store.value, self._tile)
            elif run.length > 1 or layout.sizes:  # one value needs no array
                gathered = Fragment(self._builder.fresh(self._values.parameters.name(run.buffer)), layout)
                self._builder.add(Declare(register_type(run.buffer.dtype), gathered.array, (*layout.sizes, run.length)))
                self._arrays[run] = gathered.entry

    def take(self) -> None:
        for run, stores in self._members.items():
            for store in stores if run not in self._packs else ():
                value = self._values.of(self._written(store), self._tile)
                if run in self._arrays:
                    element = self._values.index(self._tile.place[store][1])
                    self._builder.add(Assign(code("{}[{}]", self._arrays[run], element), value))

    def close(self) -> None:
        with self._builder.inside(If(joined(" && ", self._guards))) if self._guards else nullcontext():
            for run, stores in self._members.items():
                with self._layouts[run].each():
                    call, array = Call(self._store(run, stores)), self._values.shared_array(run)
                    self._builder.add(Publish(array, call) if array else call)

    def _store(self, run: Run, stores: Sequence[Store]) -> Code:
        address, array, dtype = self._values.address(run, self._tile), self._arrays.get(run), run.buffer.dtype
        is_rounded = is_narrow_float(dtype) and all(self._written(store) is store.value for store in stores)
        if run.length == 1 and run not in self._packs:
            value = code("{}[0]", array) if array else self._values.of(self._written(stores[0]), self._tile)
            if reducer := stores[0].combine:
                return code("{}({}, {})", _ATOMICS[str(reducer.combine)], address, value)
            if not array and not is_rounded and not self._values.shared_array(run):
                return code("store_one({}, {})", address, value)
            array = array or code("{{{}}}", value)
        if not (packed := self._packs.get(run)):
            assert array is not None
            packed = code("{}<{}>({})", "repack" if is_rounded else "pack", C_NAMES[dtype], array)
        if run.buffer.role == "shared":
            return code("write_shared<{}>({}, {}, {})", run.width, *self._values.place(run, self._tile), packed)
        function = "atomic_add" if stores[0].combine else "write_patch" if run in self._values.patched else "store"
        return code("{}<{}>({}, {})", function, run.width, address, packed)

    def _written(self, store: Store) -> Scalar:
        """The value to gather for a store."""
        is_final = store.combine or self._values.is_held(store.value, self._tile)
        return store.value if is_final else before_rounding(store.value)
