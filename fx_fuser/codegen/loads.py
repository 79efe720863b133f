"""Loads. A tile's loads are all issued before any is used, so that their latencies overlap."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from fx_fuser.codegen.fragment import Fragment, Layout
from fx_fuser.codegen.statements import Assign, Call, Code, Collect, Declare, code, joined
from fx_fuser.codegen.values import Values
from fx_fuser.codegen.walk import Walk
from fx_fuser.ir.dtypes import C_NAMES
from fx_fuser.ir.loop import scalars as sc
from fx_fuser.ir.loop.scalars import Load, Scalar
from fx_fuser.schedule.reuse import fetched_for
from fx_fuser.schedule.tile import Run, Tile


def pack_type(run: Run) -> str:
    return f"Pack<{C_NAMES[run.buffer.dtype]}, {run.length}>"


def load_rounds(roots: Iterable[Scalar], tile: Tile, stashed: Collection[Scalar]) -> list[list[Run]]:
    """The runs that `roots` read, in rounds. `table[ids[i]]` takes two, as one address needs the other load."""
    depth: dict[Scalar, int] = {}
    rounds: dict[int, dict[Run, None]] = defaultdict(dict)
    for scalar in fetched_for(roots, stashed):
        depth[scalar] = max((depth.get(operand, 0) for operand in scalar.operands), default=0)
        if isinstance(scalar, Load):
            rounds[depth[scalar]][tile.place[scalar][0]] = None
            depth[scalar] += 1
    return [list(rounds[level]) for level in sorted(rounds)]


class Loads:
    """Brings runs into registers, as packs that `Values` then reads elements of."""

    def __init__(self, values: Values) -> None:
        self._values, self._builder = values, values.builder
        self.staged: dict[Run, Code] = {}  # the runs that wait in shared memory, each with its address there
        self.stashed: Collection[Scalar] = ()  # the values for which the current step needs no loads

    def fetch(self, roots: Iterable[Scalar], tile: Tile, walks: Sequence[Walk], patched: bool = True) -> list[Run]:
        """Load what `roots` read at the thread's positions along `walks`, each as far out as it can be; return that."""
        rounds = load_rounds(roots, tile, self.stashed)
        if not patched:  # one that several unrolled copies share is used outside their loop, so cannot wait for it
            copies = {walk.cursor.slot for walk in walks if walk.tiling.unroll > 1}
            later = {run for run in self._values.patched if copies <= run.needs}
            rounds = [[run for run in runs if run not in later] for runs in rounds]
        for runs in rounds:
            groups: dict[tuple[int, Layout], list[Run]] = defaultdict(list)
            for run in runs:
                layout = Layout.of(run.needs, walks)
                depth = layout.depth_for(run.needs, self._builder)
                if not self._values.packs.get(run, depth):
                    groups[depth, layout].append(run)
            for (depth, layout), group in groups.items():
                with self._builder.hoisted(depth):
                    self._fetch_group(group, tile, layout)
        return [run for runs in rounds for run in runs]

    def fetch_patched(self, roots: Iterable[Scalar], tile: Tile, walks: Sequence[Walk]) -> None:
        """Read the runs in patches for the current unrolled copy alone, which is soon enough and saves registers."""
        patched, groups = self._values.patched, defaultdict[Layout, list[Run]](list)
        for run in (run for runs in load_rounds(roots, tile, self.stashed) for run in runs) if patched else ():
            if run in patched and not self._values.packs.get(run):
                groups[Layout(elements=Layout.of(run.needs, walks).elements)].append(run)
        for layout, group in groups.items():
            self._fetch_group(group, tile, layout)

    def declare(self, run: Run, layout: Layout) -> Fragment:
        """Make registers for a run. A lone pack is declared only when `fill` gives it its value."""
        packs = self._values.packs[run] = Fragment(
            self._builder.fresh(self._values.parameters.name(run.buffer)), layout
        )
        if layout.sizes:
            self._builder.add(Declare(pack_type(run), packs.array, layout.sizes))
        return packs

    def fill(self, packs: Fragment, value: Code) -> None:
        self._builder.add(_filling(packs, value))

    def load(self, run: Run, tile: Tile) -> Code:
        """The call that reads a run from its buffer."""
        mask = [] if run.operands[0] is sc.TRUE else [self._values.of(run.operands[0], tile)]
        widths = f"{run.length}" if run.width == run.length else f"{run.length}, {run.width}"
        if run.buffer.role == "shared":
            array, index = self._values.place(run, tile)
            return code("read_shared<{}>({}, {})", widths, array, joined(", ", [index, *mask]))
        if patch := self._values.patched.get(run):
            guards = [joined(" && ", [*mask, *patch.guards])] if mask or patch.guards else []
            return code("read_patch<{}>({})", widths, joined(", ", [self._values.address(run, tile), *guards]))
        if run.buffer.role == "product":
            return code("read_patch<{}>({})", widths, self._values.address(run, tile))
        return code("load<{}>({})", widths, joined(", ", [self._values.address(run, tile), *mask]))

    def copy(self, run: Run, tile: Tile, destination: Code) -> None:
        """Start copying a run to shared memory."""
        source = self._values.address(run, tile)
        self._builder.add(Call(code("copy_async<{}, {}>({}, {})", run.length, run.width, destination, source)))

    def _fetch_group(self, runs: Sequence[Run], tile: Tile, layout: Layout) -> None:
        fragments = [self.declare(run, layout) for run in runs]
        with layout.each():
            for run, packs in zip(runs, fragments, strict=True):
                value = code("load_shared({})", self.staged[run]) if run in self.staged else self.load(run, tile)
                if array := self._values.shared_array(run):
                    self._builder.add(Collect(array, "block", _filling(packs, value)))
                else:
                    self.fill(packs, value)


def _filling(packs: Fragment, value: Code) -> Assign | Declare:
    return Assign(packs.entry, value) if packs.layout.sizes else Declare("auto", packs.array, value=value)
