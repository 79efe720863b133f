"""What a tile of a large matmul multiplies, and where its epilogue finds the results.

    panel    64 x 64 elements of an operand, in shared memory. One step along k takes one of each.
    tile     64 or 128 rows of the result by a few panels' columns. A warpgroup sums it in registers.
    strip    16 rows of a tile, which one warp passes through shared memory to get whole vectors along each row

The schedule's tilings are `batch`, `group`, `row` and `col`, and one of their blocks is a strip. The epilogue is
lowered as any part with blocks of one warp, so it may reduce along the rows or the columns.

The panels follow from what the epilogue loads. Over 64 points `j`, a gate that reads `y[j]` and `y[j + 4096]` takes
the panels at `j` and `j + 4096`. RoPE on heads of 64 reads `y[64 h + j]` and `y[64 h + j + 32]`, and over the 64 points
of two heads that is two neighbouring panels.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache

from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Index
from fx_fuser.ir.layout import flatten, unflatten
from fx_fuser.ir.loop import scalars as sc
from fx_fuser.ir.loop.nest import Refusal
from fx_fuser.ir.loop.part import Part, extent
from fx_fuser.ir.loop.product import Matrices, Product
from fx_fuser.ir.loop.scalars import Buffer, Load, Scalar
from fx_fuser.schedule.schedule import STRIP_ROWS, Feed, Schedule, Tiling
from fx_fuser.schedule.split import block_symbol
from fx_fuser.target import PANEL, VECTOR_BYTES, WARP

PANEL_BYTES = 2 * PANEL * PANEL
VECTOR = VECTOR_BYTES // 2  # elements

_WIDEST = 2  # panels in one multiplication, whose sums then take 128 registers
_MOST_PANELS = 4  # in a tile. Those that are done wait in 32 registers each.
_BARRIER_BYTES = 8


@dataclass(frozen=True, slots=True)
class Panel:
    """64 columns of a product, from `column` on."""

    product: Product
    column: Index


@dataclass(frozen=True, slots=True)
class Multiplication:
    """One loop along k. Its panels share the left operand's rows, from `row` on, and so share instructions."""

    matrix: Index
    row: Index
    panels: tuple[Panel, ...]

    @property
    def product(self) -> Product:
        return self.panels[0].product

    @property
    def steps(self) -> Index:
        return ix.ceil_div(self.product.depth, PANEL)

    @property
    def operands(self) -> list[tuple[Matrices, Index]]:
        """The left operand and each panel's, with where it starts across k."""
        return [(self.product.left, self.row), *((panel.product.right, panel.column) for panel in self.panels)]


@dataclass(frozen=True, slots=True)
class Tiled:
    """A part's products under a schedule. Positions are in terms of the tilings' blocks, and of `tile_row`."""

    feed: Feed
    multiplications: tuple[Multiplication, ...]
    strip: Buffer  # in each row, all the panels side by side
    epilogue: Part  # which loads from the strip in place of the results

    @property
    def pitch(self) -> int:
        return _pitch(sum(len(x.panels) for x in self.multiplications))

    @property
    def stage_panels(self) -> int:
        """How many panels one step takes, of both operands."""
        return self.feed.slabs + max(len(x.panels) for x in self.multiplications)

    @property
    def strip_bytes(self) -> int:
        """Of all the warps that finish strips."""
        return 4 * self.feed.slabs * STRIP_ROWS * self.pitch * 2

    def ring_bytes(self, stages: int) -> int:
        barriers = 2 * (stages + 1) * _BARRIER_BYTES if self.feed is Feed.TMA else 0
        return stages * self.stage_panels * PANEL_BYTES + barriers


def tile_row(schedule: Schedule) -> Index:
    """Which tile along the rows this is."""
    assert schedule.feed
    count = ix.ceil_div(schedule.tilings[-2].extent, schedule.feed.rows)
    return 0 if count == 1 else ix.axis_symbol("tile_row", count).expr


def result_loads(part: Part) -> list[tuple[Load, Product]]:
    by_result = {product.result: product for product in part.products}
    return [(load, by_result[load.buffer]) for load in part.find(Load) if load.buffer in by_result]


def copy_width(operand: Matrices, start: Index) -> int:
    """The most elements that one aligned access can take from each line of the panel at `start`."""
    places = [operand.offset, operand.matrix_stride, operand.line_stride, start if operand.is_mn_major else 0]
    widths = (VECTOR, 4, 2) if operand.buffer.aligned else ()
    return next((width for width in widths if all(ix.divides(width, place) for place in places)), 1)


@lru_cache(maxsize=256)
def tiled_under(part: Part, schedule: Schedule) -> Tiled | Refusal:
    """The part's products as the schedule multiplies them, or why it cannot."""
    feed, (_, _, row, col) = schedule.feed, schedule.tilings
    assert feed and schedule.threads == WARP and row.tile * row.vector == STRIP_ROWS
    points = col.tile * col.vector
    point, below = ix.axis_symbol("point", points), ix.axis_symbol("below", feed.rows)
    batch_at, group_at, _, col_at = (_block(t, name) for t, name in zip(schedule.tilings, schedule.names, strict=True))
    places = batch_at, group_at, tile_row(schedule) * feed.rows + below.expr, col_at * points + point.expr
    positions = {
        axis: value
        for tiling, place in zip(schedule.tilings, places, strict=True)
        for axis, value in zip(tiling.axes, unflatten(place, _extents(tiling)), strict=True)
    }

    # Loads that differ only by a constant column may fall in the same panels.
    alike: dict[tuple[Product, Index, Index, Index, Index], dict[int, Load]] = defaultdict(dict)
    for load, product in result_loads(part):
        matrix, top, column = (ix.substitute(x, positions) for x in product.coordinates(load.index))
        top, first = top - below.expr, ix.substitute(column, {point: 0})
        if {point, below} & (ix.symbols(matrix) | ix.symbols(top) | ix.symbols(first)) or ix.symbols(
            column - first
        ) != {point}:
            return Refusal("its reader does not take the result in whole tiles")
        shift = ix.constant_term(first)
        alike[product, matrix, top, first - shift, column - first][shift] = load

    panels: dict[Panel, tuple[Index, Index]] = {}  # each with its matrix and its row
    found: dict[Load, Index] = {}  # where in a row of the strip
    for (product, matrix, top, first, spread), loads in alike.items():
        taken = [ix.evaluate(spread, {point: place}) for place in range(points)]
        if min(taken) < 0:
            return Refusal("its reader takes the columns backwards")
        start = end = offset = min(loads)
        for shift in sorted(loads):
            if shift >= end:
                start = end = shift
                offset = PANEL * len(panels)
            while end <= shift + max(taken):
                if Panel(product, first + end) in panels:
                    return Refusal("its reader takes the same columns in several ways")
                panels[Panel(product, first + end)], end = (matrix, top), end + PANEL
            found[loads[shift]] = offset + shift - start + ix.substitute(spread, {point: _position(col) % points})
    if len(panels) > _MOST_PANELS or len({product.result.dtype for product in part.products}) > 1:
        return Refusal("the sums that its reader needs at once would not fit in registers")

    pitch = _pitch(len(panels))
    strip = Buffer("product", 0, part.products[0].result.dtype, STRIP_ROWS * pitch, True)
    line = _position(row) % STRIP_ROWS * pitch
    moved: dict[Scalar, Scalar] = {load: sc.load(strip, line + place) for load, place in found.items()}
    tiled = Tiled(feed, _multiplications(panels), strip, part.replacing(moved))
    if feed is Feed.TMA and any(copy_width(*y) < VECTOR for x in tiled.multiplications for y in x.operands):
        return Refusal("TMA takes only operands whose lines start at multiples of 16 bytes")
    return tiled


def _multiplications(panels: dict[Panel, tuple[Index, Index]]) -> tuple[Multiplication, ...]:
    """The panels in their order, with neighbours together where they have the same left operand."""

    def kind(panel: Panel) -> tuple[object, ...]:
        return panels[panel], panel.product.left, panel.product.right.is_mn_major

    runs: list[list[Panel]] = []
    for panel in panels:
        if runs and len(runs[-1]) < _WIDEST and kind(runs[-1][0]) == kind(panel):
            runs[-1].append(panel)
        else:
            runs.append([panel])
    return tuple(Multiplication(*panels[run[0]], tuple(run)) for run in runs)


def _pitch(panels: int) -> int:
    """The elements from one row of a strip to the next. A vector of padding spreads eight rows over all the banks."""
    return panels * PANEL + VECTOR


def _extents(tiling: Tiling) -> list[Index]:
    return [extent([axis]) for axis in tiling.axes]


def _position(tiling: Tiling) -> Index:
    return flatten([axis.expr for axis in tiling.axes], _extents(tiling))


def _block(tiling: Tiling, name: str) -> Index:
    return 0 if tiling.block_count == 1 else block_symbol(tiling, name).expr
