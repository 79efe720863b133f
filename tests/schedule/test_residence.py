"""Where the operands of 64 rows by 1024 columns wait: a matrix `in0`, and a weight `in1` for each column."""

from dataclasses import replace

from fx_fuser.ir.loop.nest import nest_of
from fx_fuser.schedule.residence import residences
from fx_fuser.schedule.schedule import Residence, Schedule, Tiling
from fx_fuser.schedule.tile import Tile, cursors_of
from tests.support.parts import add, axes, buffer, load, part, store, total

i, j = axes(i=64, j=1024)
weighted = add(load("in0", 1024 * i + j), load("in1", j))
ONE_PASS = part([i, j], store("out0", i, total(weighted, j)))
TWO_PASSES = part([i, j], store("out0", 1024 * i + j, add(weighted, total(weighted, j))))

ROWS = Tiling((i.atom,))
IN_ONE_STEP = Tiling((j.atom,), vector=4, threads=256, blocks=1)
IN_FOUR_STEPS = replace(IN_ONE_STEP, threads=64, steps=4)


def granted(part, *tilings, **wishes):
    schedule = Schedule("by hand", tilings, **wishes)
    tile = Tile(part, cursors_of(tilings, schedule.names))
    return {str(run.buffer): residence for run, residence in residences(nest_of(part), schedule, tile).items()}


def asking(residence):
    return ((buffer("in0"), residence),)


def test_operands_go_straight_to_registers_unless_the_schedule_asks():
    assert granted(TWO_PASSES, ROWS, IN_FOUR_STEPS) == {}


def test_the_row_is_staged_and_the_weight_is_not():
    assert granted(TWO_PASSES, ROWS, IN_FOUR_STEPS, staged=True) == {"in0": Residence.STAGED}


def test_a_row_that_is_walked_once_or_fits_one_step_is_not_staged():
    assert granted(ONE_PASS, ROWS, IN_FOUR_STEPS, staged=True) == {}
    assert granted(TWO_PASSES, ROWS, IN_ONE_STEP, staged=True) == {}


def test_the_next_row_is_loaded_ahead_only_where_a_block_has_one():
    looping = replace(ROWS, blocks=8, steps=8)
    assert granted(TWO_PASSES, looping, IN_ONE_STEP, prefetch=True) == {"in0": Residence.NEXT_ROW}
    assert granted(TWO_PASSES, ROWS, IN_ONE_STEP, prefetch=True) == {}


def test_with_several_stages_the_next_rows_wait_in_a_ring():
    looping = replace(ROWS, blocks=8, steps=8)
    assert granted(TWO_PASSES, looping, IN_ONE_STEP, prefetch=True, stages=3) == {"in0": Residence.NEXT_ROWS}


def test_what_a_prologue_leaves_in_shared_memory_is_neither_loaded_ahead_nor_staged():
    element = load("shared0", 1024 * i + j)
    reader = part([i, j], store("out0", 1024 * i + j, add(element, total(element, j))))
    assert granted(reader, replace(ROWS, blocks=8, steps=8), IN_ONE_STEP, prefetch=True) == {}
    assert granted(reader, ROWS, IN_FOUR_STEPS, staged=True) == {}


def test_a_wish_for_one_operand_overrides_the_flags():
    assert granted(TWO_PASSES, ROWS, IN_FOUR_STEPS, staged=True, residences=asking(Residence.REGISTERS)) == {}


def test_a_ring_streams_only_a_row_that_is_walked_once():
    assert granted(ONE_PASS, ROWS, IN_FOUR_STEPS, residences=asking(Residence.RING)) == {"in0": Residence.RING}
    assert granted(TWO_PASSES, ROWS, IN_FOUR_STEPS, residences=asking(Residence.RING)) == {}
