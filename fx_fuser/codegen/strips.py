"""The grid of a part with products: it multiplies each tile, and then makes each of its strips the current block.

    fed by TMA                                          fed by the block's threads
      producer: for each tile and step, ask for panels    for each step, copy the panels and multiply them
      consumer: for every other tile, multiply            finish the warp's strip
                  for each of two slabs, finish the warp's strip

schedule/panels.py says what is multiplied, and device/tiles.cuh does it.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext

from fx_fuser.codegen.fragment import Layout
from fx_fuser.codegen.frame import Frame
from fx_fuser.codegen.grid import Grid
from fx_fuser.codegen.parameters import MapSource
from fx_fuser.codegen.prefetch import RegisterPrefetch, Viewpoint
from fx_fuser.codegen.statements import Call, Code, Comment, Declare, For, If, Scope, code, joined
from fx_fuser.ir import index as ix
from fx_fuser.ir.dtypes import C_NAMES
from fx_fuser.ir.index import Index
from fx_fuser.ir.loop.product import Matrices
from fx_fuser.ir.loop.scalars import TRUE, Load
from fx_fuser.schedule.panels import Multiplication, Panel, Tiled, copy_width, tile_row
from fx_fuser.schedule.schedule import STRIP_ROWS, Feed
from fx_fuser.schedule.tile import IN_TILE, Run
from fx_fuser.target import PANEL, WARP

_WARPS = 4  # of a warpgroup


class Strips(Grid):
    """A `Grid` whose blocks are strips, and whose threads are one warp's lanes."""

    def __init__(self, frame: Frame, tiled: Tiled, ahead: Mapping[Run, Viewpoint]) -> None:
        schedule, values, self._frame = frame.schedule, frame.values, frame
        super().__init__(schedule, frame.walks, values.index, frozenset())
        self.lap = 0  # no team of a strip meets in shared memory, so nothing needs to take turns there
        self._tiled, self._parameters, self._type = tiled, values.parameters, C_NAMES[tiled.strip.dtype]
        self._steps = ix.total(multiplication.steps for multiplication in tiled.multiplications)
        self._panels = self._builder.shared_array("panels", "Panel", tiled.ring_bytes(schedule.stages))
        self._ahead, self._next_strip = ahead, RegisterPrefetch(ahead, self._at_slab, frame.loads, values)
        self._has_producer = tiled.feed is Feed.TMA

    def locate(self) -> None:
        builder, tiled = self._builder, self._tiled
        strips = builder.shared_array("strips", self._type, tiled.strip_bytes)
        if self._has_producer:
            pipeline = f"Pipeline<{self._schedule.stages}, {tiled.stage_panels}>({self._panels})"
            builder.add(Declare("auto", "pipeline", value=Code(pipeline)))
            self._produce()
            self._call("pipeline.start_consuming({})", self._index(self._steps))
        builder.let("int", "thread", Code(f"thread_index() % {WARP}"))
        self._take_apart_thread()
        own = f"{strips} + thread_index() / {WARP} % {_WARPS * tiled.feed.slabs} * {STRIP_ROWS * tiled.pitch}"
        builder.add(Declare("auto*", "strip", value=Code(own)))
        self._parameters.shared[tiled.strip] = "strip"

    @contextmanager
    def tiles(self) -> Iterator[None]:
        with self._each_tile(consumers=2) if self._has_producer else self._only_tile():
            self._next_strip.start()
            if self._schedule.prefetch:
                self._prefetch()
            results = self._multiply()
            self._builder.add(Comment("The epilogue"))
            with self._each_slab() as slab:
                self._call("sync_warp()")
                for place, result in enumerate(results):
                    self._call("{}.pop_into<{}>(strip + {})", result, self._tiled.pitch, place * PANEL)
                self._call("sync_warp()")
                with self._at_slab(slab):
                    self._next_strip.advance(slab)
                    yield

    def _prefetch(self) -> None:
        """Ask L2 for what the epilogue loads at each point, where no registers are free to hold it meanwhile."""
        part, tile = self._frame.nest.part, self._frame.tile
        loads = (x for x in part.find(Load) if part.covers(x) and x.operands == (TRUE,) and not x.buffer.is_on_chip)
        if runs := [run for run in dict.fromkeys(tile.place[load][0] for load in loads) if run not in self._ahead]:
            with self._each_slab() as slab, self._at_slab(slab):
                for run in runs:
                    with Layout.of(run.needs, self._walks).each():
                        self._call("prefetch({})", self._frame.values.address(run, tile))

    @contextmanager
    def _each_slab(self) -> Iterator[Index]:
        if (slabs := self._tiled.feed.slabs) == 1:
            yield 0
            return
        with self._builder.inside(For("int", "slab", Code("0"), Code(f"slab < {slabs}"), unrolled=False)):
            yield ix.axis_symbol("slab", slabs).expr

    @contextmanager
    def _at_slab(self, slab: Index) -> Iterator[None]:
        """A block in which the warp stands on its strip of a slab. It is skipped past the last slab or row."""
        feed, row, index = self._tiled.feed, self._walks[-2], self._index
        first = (tile_row(self._schedule) * feed.slabs + slab) * _WARPS
        own = joined(" + ", [index(first)] * (first != 0) + [Code("warp_in_group()")])
        checks = [] if ix.at_most(slab, feed.slabs - 1) else [index.nonnegative(feed.slabs - 1 - slab)]
        checks += (
            [] if ix.divides(feed.rows, row.tiling.extent) else [code("{} < {}", own, index(row.tiling.block_count))]
        )
        with self._builder.inside(If(joined(" && ", checks)) if checks else Scope(), [IN_TILE, *ix.symbols(row.block)]):
            self._builder.let(index.type, f"{row.name}_block", own)
            self._open(self._walks)
            yield

    def _produce(self) -> None:
        with self._builder.inside(If(Code("pipeline.is_producer()"))):
            with self._builder.inside(If(Code("pipeline.start_producing()"))), self._each_tile(consumers=1):
                for multiplication in self._tiled.multiplications:
                    with self._along_k(multiplication) as k:
                        self._call("pipeline.begin_step({})", self._tiled.feed.slabs + len(multiplication.panels))
                        for place, (operand, *where) in enumerate(self._copies(multiplication, k)):
                            source = self._parameters.name(MapSource(operand))
                            self._call(
                                "pipeline.copy({}, {}, {})", place, source, joined(", ", map(self._index, where))
                            )
            self._call("return")

    def _multiply(self) -> list[str]:
        """Write the tile's multiplications, and return the name of each panel's rounded result."""
        builder, multiplications, results = self._builder, self._tiled.multiplications, []
        biases = {panel: self._bias(panel) for multiplication in multiplications for panel in multiplication.panels}
        if self._has_producer:
            self._call("pipeline.take_turn()")
        for multiplication in multiplications:
            product, sums = multiplication.product, builder.fresh("sums")
            majors = ", ".join("MN_MAJOR" if x.is_mn_major else "K_MAJOR" for x in (product.left, product.right))
            builder.add(
                Declare(f"Sums<{self._type}, {self._tiled.feed.slabs}, {len(multiplication.panels)}, {majors}>", sums)
            )
            if self._has_producer:
                self._call("pipeline.multiply({}, {})", sums, self._index(multiplication.steps))
                if multiplication is multiplications[-1]:
                    self._call("pipeline.pass_turn({})", self._index(self._steps))
                self._call("pipeline.finish({})", sums)
            else:
                self._copy_and_multiply(multiplication, sums)
            for place, panel in enumerate(multiplication.panels):
                results.append(builder.fresh("result"))
                rounded = code("rounded<{}>({})", place, joined(", ", [Code(sums), *biases[panel]]))
                builder.add(Declare("auto", results[-1], value=rounded))
        return results

    def _copy_and_multiply(self, multiplication: Multiplication, sums: str) -> None:
        index = self._index
        with self._along_k(multiplication) as k:
            copies = []
            for place, (operand, matrix, line, element) in enumerate(self._copies(multiplication, k)):
                width = copy_width(operand, element)
                while not ix.divides(width, operand.elements):
                    width //= 2
                first = operand.offset + matrix * operand.matrix_stride + line * operand.line_stride + element
                sizes = joined(
                    ", ", map(index, (operand.line_stride, operand.lines - line, operand.elements - element))
                )
                source = code("&{}[{}]", self._parameters.name(operand.buffer), index(first))
                copy = code(
                    "copy_panel<{}, {}>({} + {}, {}, {})", width, index.type, self._panels, place, source, sizes
                )
                copies.append((width == 1, copy))
            for _, copy in sorted(
                copies, key=lambda pair: pair[0]
            ):  # one that goes through registers waits, so is last
                self._builder.add(Call(copy))
            self._call("multiply_copied({}, {}, {})", sums, self._panels, "step > 0" if k else "false")

    def _copies(self, multiplication: Multiplication, k: Index) -> Iterator[tuple[Matrices, Index, Index, Index]]:
        """The panels of one step, each as its operand and the matrix, the line and the element at which it starts."""
        rows = [multiplication.row + PANEL * slab for slab in range(self._tiled.feed.slabs)]
        panels = [(multiplication.product.left, row) for row in rows]
        for operand, start in panels + [(panel.product.right, panel.column) for panel in multiplication.panels]:
            matrix = 0 if operand.count == 1 else multiplication.matrix
            yield (operand, matrix, k, start) if operand.is_mn_major else (operand, matrix, start, k)

    def _bias(self, panel: Panel) -> list[Code]:
        if not panel.product.bias:
            return []
        (buffer, offset), index = panel.product.bias, self._index
        first = code("&{}[{}]", self._parameters.name(buffer), index(offset + panel.column))
        loaded = code("load_bias({}, {})", first, index(panel.product.columns - panel.column))
        return [self._builder.let("auto", self._builder.fresh("bias"), loaded)]

    @contextmanager
    def _along_k(self, multiplication: Multiplication) -> Iterator[Index]:
        if multiplication.steps == 1:
            yield 0
            return
        step = ix.axis_symbol("step", multiplication.steps)
        loop = For("int", step.name, Code("0"), code("step < {}", self._index(multiplication.steps)), unrolled=False)
        with self._builder.inside(loop, [step]):
            yield step.expr * PANEL

    @contextmanager
    def _each_tile(self, consumers: int) -> Iterator[None]:
        """The loop over the block's tiles, of which each of two consumers takes every other."""
        blocks = self._schedule.persistent_blocks or 0
        first = Code(f"block + pipeline.consumer() * {blocks}" if consumers > 1 else "block")
        exists = code("tile < {}", self._index(self._schedule.tiles))
        with self._builder.inside(For(self._index.type, "tile", first, exists, False, consumers * blocks)):
            self._place("tile")
            yield

    def _only_tile(self) -> AbstractContextManager[None]:
        self._place("block")
        return nullcontext()

    def _place(self, tile: str) -> None:
        """Give the digits of a tile their values."""
        (batch, group, _, col), index, row = self._walks, self._index, tile_row(self._schedule)
        across = [group.tiling.block_count, col.tiling.block_count]
        counts = ix.ceil_div(self._walks[-2].tiling.extent, self._tiled.feed.rows), ix.product(across)
        found = code("place_tile<{}, {}>({}, {}, {})", index.type, self._schedule.band, tile, *map(index, counts))
        place = self._builder.let("auto", "place", found)
        self._builder.bind(*ix.symbols(row), *ix.symbols(batch.block), ix.axis_symbol("tile_column", counts[1]))
        for name, field in ((f"{batch.name}_block", "matrix"), ("tile_row", "row"), ("tile_column", "column")):
            self._builder.let(index.type, name, code("{}.{}", place, field))
        self._take_apart("tile_column", [group.block, col.block], across)

    def _call(self, template: str, *parts: Code | str | int) -> None:
        self._builder.add(Call(code(template, *parts)))
