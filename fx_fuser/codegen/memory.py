"""Loads and stores. A tile's loads are all issued before any is used, so that their latencies overlap."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from fx_fuser.codegen.narrow import bf16_arithmetic
from fx_fuser.codegen.parameters import register_type
from fx_fuser.codegen.values import Values
from fx_fuser.codegen.walk import Walk
from fx_fuser.ir.dtypes import C_NAMES, is_narrow_float
from fx_fuser.ir.index import Symbol
from fx_fuser.ir.loop import scalars as sc
from fx_fuser.ir.loop.scalars import Load, Scalar, Store
from fx_fuser.schedule.tile import Run, Tile

_ATOMICS = {"add": "atomic_add", "mul": "atomic_mul", "maximum": "atomic_max", "minimum": "atomic_min"}


@contextmanager
def nest(copies: Iterable[Walk] = (), lanes: Iterable[Walk] = ()) -> Iterator[None]:
    with ExitStack() as stack:
        for loop in (*(walk.copies() for walk in copies), *(walk.lanes() for walk in lanes)):
            stack.enter_context(loop)
        yield


@contextmanager
def entries(copies: Iterable[Walk], lanes: Iterable[Walk]) -> Iterator[None]:
    """Loop over the entries of an array, which takes no position."""
    with ExitStack() as stack:
        for walk in copies:
            stack.enter_context(walk.copies(positioned=False))
        with nest(lanes=lanes):
            yield


def counters(needs: frozenset[Symbol], walks: Sequence[Walk]) -> tuple[list[Walk], list[Walk]]:
    """The walks along whose unrolled copies a value varies, and those along whose lanes it does."""
    copies = [walk for walk in walks if walk.tiling.unroll > 1 and walk.cursor.slot in needs]
    return copies, [walk for walk in walks if walk.cursor.lane in needs]


def array_shape(copies: Iterable[Walk], lanes: Iterable[Walk]) -> tuple[str, str]:
    """The sizes of an array with an entry for each unrolled copy and lane, and the subscripts of the current one."""
    counters = [(w.tiling.unroll, w.copy) for w in copies] + [(w.tiling.vector, w.lane) for w in lanes]
    sizes, subscripts = ("".join(f"[{pair[side]}]" for pair in counters if pair[0] > 1) for side in (0, 1))
    return sizes, subscripts


def pack_type(run: Run) -> str:
    return f"Pack<{C_NAMES[run.buffer.dtype]}, {run.length}>"


def load_runs(roots: Iterable[Scalar], tile: Tile) -> list[list[Run]]:
    """The runs that `roots` read, in rounds: a round's addresses need only the rounds before it."""
    depth: dict[Scalar, int] = {}
    rounds: dict[int, dict[Run, None]] = defaultdict(dict)
    for scalar in sc.within_pass(roots):
        depth[scalar] = max((depth.get(operand, 0) for operand in scalar.operands), default=0)
        if isinstance(scalar, Load):
            rounds[depth[scalar]][tile.place[scalar][0]] = None
            depth[scalar] += 1
    return [list(rounds[level]) for level in sorted(rounds)]


class Memory:
    def __init__(self, values: Values) -> None:
        self._values, self._scopes = values, values.scopes
        self.shared_bytes = 0
        self.staged: dict[Run, str] = {}  # the runs that wait in shared memory, each with its address there
        self._packs: dict[Run, tuple[str, list[Walk], list[Walk]]] = {}

    def allocate_shared(self, stem: str, c_type: str, count: int, item_bytes: int) -> str:
        name = self._scopes.fresh(stem)
        with self._scopes.hoisted(1):
            self._scopes.emit(f"auto* {name} = shared_memory<{c_type}>({self.shared_bytes});")
        self.shared_bytes += -(-count * item_bytes // 16) * 16
        return name

    def fetch(self, rounds: Iterable[Sequence[Run]], tile: Tile, walks: Sequence[Walk]) -> None:
        """Load runs into registers: an array for the copies and lanes of `walks`, as far out as each can be."""
        for runs in rounds:
            groups: dict[tuple[int, tuple[Walk, ...], tuple[Walk, ...]], list[Run]] = defaultdict(list)
            for run in runs:
                if not self._scopes.find(run):
                    copies, lanes = map(tuple, counters(run.needs, walks))
                    inner = {w.cursor.slot for w in copies} | {w.cursor.lane for w in lanes}
                    depth = self._scopes.depth_of((run.needs - inner) | {w.opened for w in copies})
                    groups[depth, copies, lanes].append(run)
            for (depth, copies, lanes), group in groups.items():
                with self._scopes.hoisted(depth):
                    self._fetch_group(group, tile, copies, lanes)

    def pin(self, runs: Iterable[Run]) -> None:
        """Make the compiler forget what it computed from these runs, which frees the registers that held it."""
        for run in runs:
            name, copies, lanes = self._packs[run]
            with entries(copies, lanes):
                self._scopes.emit(f"{name}.pin();")

    def address(self, run: Run, tile: Tile) -> str:
        for operand in run.operands:
            self._values.of(operand, tile)
        return f"&{self._values.parameters.name(run.buffer)}[{self._values.index(run.start)}]"

    def declare(self, run: Run, copies: Sequence[Walk], lanes: Sequence[Walk]) -> str:
        """Make registers for a run, and return what to assign it to."""
        sizes, subscripts = array_shape(copies, lanes)
        name = self._scopes.fresh(self._values.parameters.name(run.buffer))
        self._scopes.current.names[run] = name + subscripts
        self._packs[run] = name + subscripts, list(copies), list(lanes)
        if sizes:
            self._scopes.emit(f"{pack_type(run)} {name}{sizes};")
        return name + subscripts if sizes else f"auto {name}"

    def load(self, run: Run, tile: Tile) -> str:
        mask = "" if run.operands[0] is sc.TRUE else f", {self._values.of(run.operands[0], tile)}"
        widths = f"{run.length}" if run.width == run.length else f"{run.length}, {run.width}"
        return f"load<{widths}>({self.address(run, tile)}{mask})"

    def _fetch_group(self, runs: Sequence[Run], tile: Tile, copies: Sequence[Walk], lanes: Sequence[Walk]) -> None:
        targets = [self.declare(run, copies, lanes) for run in runs]
        with nest(copies, lanes):
            for run, target in zip(runs, targets, strict=True):
                source = f"load_shared({self.staged[run]})" if run in self.staged else self.load(run, tile)
                self._scopes.emit(f"{target} = {source};")


class Writer:
    """The stores of one tile. Values gather in arrays while the lanes are computed, and then leave together."""

    def __init__(self, memory: Memory, values: Values, stores: Sequence[Store], tile: Tile, walks: Sequence[Walk]):
        self._memory, self._values, self._tile = memory, values, tile
        self._members: dict[Run, list[Store]] = defaultdict(list)
        for store in stores:
            self._members[tile.place[store][0]].append(store)
        self._lanes = {run: [w for w in walks if w.cursor.lane not in (None, run.lane)] for run in self._members}
        self._arrays: dict[Run, str] = {}
        for run, lanes in self._lanes.items():
            if run.length == 1 and not lanes:
                continue  # its one value needs no array
            name = values.scopes.fresh(values.parameters.name(run.buffer))
            sizes, subscripts = array_shape((), lanes)
            values.scopes.emit(f"{register_type(run.buffer.dtype)} {name}{sizes}[{run.length}];")
            self._arrays[run] = name + subscripts

    def gather(self) -> None:
        """Called inside the lanes."""
        for run, stores in self._members.items():
            for store in stores:
                value = self._values.of(self._written(store), self._tile)
                if run in self._arrays:
                    element = self._values.index(self._tile.place[store][1])
                    self._values.scopes.emit(f"{self._arrays[run]}[{element}] = {value};")

    def write(self, guards: Sequence[str]) -> None:
        with ExitStack() as stack:
            if guards:
                stack.enter_context(self._values.scopes.block(f"if ({' && '.join(guards)})"))
            for run, stores in self._members.items():
                with nest(lanes=self._lanes[run]):
                    self._values.scopes.emit(self._statement(run, stores))

    def _statement(self, run: Run, stores: Sequence[Store]) -> str:
        address, array, reducer = self._memory.address(run, self._tile), self._arrays.get(run), stores[0].combine
        rounds = any(self._written(store) is not store.value for store in stores)
        if run.length == 1:
            value = f"{array}[0]" if array else self._values.of(self._written(stores[0]), self._tile)
            if reducer:
                return f"{_ATOMICS[str(reducer.combine)]}({address}, {value});"
            if not array and (rounds or not is_narrow_float(run.buffer.dtype)):
                return f"store_one({address}, {value});"
            array = array or f"{{{value}}}"
        packed = (
            f"{'repack' if is_narrow_float(run.buffer.dtype) and not rounds else 'pack'}<{C_NAMES[run.buffer.dtype]}>"
        )
        return f"store<{run.width}>({address}, {packed}({array}));"

    def _written(self, store: Store) -> Scalar:
        """Packing rounds two values in one instruction, so a plain store takes its value from before the rounding."""
        match store.value:
            case sc.Convert(bitwise=False, operands=(source,)) if is_narrow_float(store.dtype) and not store.combine:
                is_rounded = bf16_arithmetic(store.value) or self._values.scopes.find((self._tile, store.value))
                if register_type(source.dtype) == "float" and not is_rounded:
                    return source
        return store.value
