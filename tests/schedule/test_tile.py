"""One thread's view of 8 rows by 64 float32 columns, which it takes in vectors of 4."""

import pytest

from fx_fuser.ir import index as ix
from fx_fuser.ir.loop.scalars import Load
from fx_fuser.schedule.schedule import Tiling
from fx_fuser.schedule.tile import IN_TILE, Tile, cursors_of
from tests.support.parts import add, axes, load, part, store, total

i, j = axes(i=8, j=64)
ROWS, COLUMNS = cursors_of([Tiling((i.atom,)), Tiling((j.atom,), vector=4, threads=16)], ["row", "col"])
row, col, cv = ROWS.slot.expr, COLUMNS.slot.expr, COLUMNS.element.expr


def tile_of(value):
    return Tile(part([i, j], store("out0", 64 * i + j, value)), [ROWS, COLUMNS])


def test_a_cursor_counts_vectors_and_the_elements_in_one():
    assert (COLUMNS.slot.stop, COLUMNS.element.stop, ROWS.element) == (16, 4, None)
    assert COLUMNS.positions == {j.atom: 4 * col + cv}


def test_a_tiling_of_two_axes_walks_them_as_one():
    (cursor,) = cursors_of([Tiling((i.atom, j.atom), vector=4)], ["item"])
    at = {cursor.slot: 17, cursor.element: 2}  # position 70
    assert [ix.evaluate(place, at) for place in cursor.positions.values()] == [1, 6]


@pytest.mark.parametrize(
    ("access", "start", "length", "width", "element"),
    [
        (load("in0", 64 * i + j), 64 * row + 4 * col, 4, 4, cv),
        (load("in0", 64 * i + 63 - j), 64 * row - 4 * col + 60, 4, 4, 3 - cv),
        (load("in0", 66 * i + j), 66 * row + 4 * col, 4, 2, cv),
        (load("in0", 64 * i + j + 1), 64 * row + 4 * col + 1, 4, 1, cv),
        (load("in0", 64 * i + j, aligned=False), 64 * row + 4 * col, 4, 1, cv),
        (load("in0", i + 8 * j), row + 32 * col + 8 * cv, 1, 1, 0),
        (load("in0", i), row, 1, 1, 0),
    ],
    ids=["contiguous", "flipped", "rows of 66", "shifted", "misaligned", "transposed", "broadcast"],
)
def test_each_operand_gets_the_widest_access_that_its_address_allows(access, start, length, width, element):
    run, place = tile_of(access).place[access]
    assert (run.start, run.length, run.width, place) == (start, length, width, element)


def test_even_and_odd_elements_are_one_run():
    tile = tile_of(add(load("in0", 128 * i + 2 * j), load("in0", 128 * i + 2 * j + 1)))
    (run, even), (same, odd) = (tile.place[access] for access in tile.part.find(Load))
    assert run is same and (run.length, run.width, even, odd) == (8, 4, 2 * cv, 2 * cv + 1)


def test_a_value_needs_only_the_counters_that_it_varies_with():
    scale, weight, row_sum = load("in1", i), load("in2", j), total(load("in0", 64 * i + j), j)
    needs = tile_of(add(scale, weight, row_sum)).needs
    assert (needs[scale], needs[weight], needs[row_sum]) == ({ROWS.slot}, COLUMNS.symbols, {ROWS.slot, IN_TILE})
