"""Where in a thread's loops its loads are placed."""

import re

from fx_fuser.codegen.lower import lower
from fx_fuser.ir import index as ix
from fx_fuser.ir.facts import Facts
from fx_fuser.schedule.schedule import Residence, Schedule, Tiling
from tests.support.parts import add, axes, buffer, load, part, store


def test_a_run_that_unrolled_copies_share_is_read_from_its_patch_before_their_loop():
    i, j = axes(i=8, j=64)
    element = load("in0", 64 * i + j)
    doubling = part([i, j], store("out0", 64 * i + j, add(element, element)))
    tilings = Tiling((i.atom,)), Tiling((j.atom,), threads=64), Tiling((), unroll=3)
    schedule = Schedule("by hand", tilings, residences=((buffer("in0"), Residence.PATCH),))
    text = lower(doubling, schedule, Facts()).text
    assert text.count("read_patch") == 1 and text.index("sync_block") < text.index("read_patch") < text.index("< 3;")


def test_a_patch_that_spans_a_symbolic_extent_copies_only_the_rows_that_exist():
    rows = ix.size_symbol("rows", 2)
    i, j = axes(i=rows.expr, j=64)
    copy = part([i, j], store("out0", 64 * i + j, load("in0", 128 * i + j)))
    tilings = Tiling((i.atom,), threads=8, blocks=1), Tiling((j.atom,), threads=16, vector=4)
    schedule = Schedule("by hand", tilings, residences=((buffer("in0"), Residence.PATCH),))
    assert re.search(r"if \(.*size0.*\)\W*fill_piece", lower(copy, schedule, Facts({rows: 3})).text)


def test_a_run_that_is_read_before_a_loop_has_no_patch_in_it():
    (i,) = axes(i=64)
    copy = part([i], store("out0", i, load("in0", i)))
    tilings = Tiling((), blocks=1, steps=None), Tiling((i.atom,), threads=64)
    schedule = Schedule("by hand", tilings, residences=((buffer("in0"), Residence.PATCH),))
    assert "patch" not in lower(copy, schedule, Facts()).text
