"""Two parts on one domain. The first writes `tmp0`, unless the two only share a read."""

from fx_fuser.ir.loop.nest import Refusal
from fx_fuser.ir.loop.part import extent
from fx_fuser.ir.loop.scalars import Load
from fx_fuser.plan.domain import Axes
from fx_fuser.plan.unify import unify
from tests.support.parts import assert_prints, axes, load, part, running_total, store

i, j, a, b = axes(i=8, j=4, a=8, b=4)
(flat,) = axes(flat=32)
COPY_OF_32 = part([flat], store("tmp0", flat, load("in0", flat)))


def test_a_read_of_the_first_parts_result_becomes_its_value():
    first = part([i], store("tmp0", i, load("in0", i)))
    broadcast = part([a, b], store("out0", 4 * a + b, load("tmp0", a)))
    assert_prints(
        unify(first, broadcast, Axes()),
        """
        for i < 8, j < 4:
          v0: float32 = in0[i]
          tmp0[i] = v0
          out0[4 * i + j] = v0
        """,
    )


def test_a_long_axis_is_split_to_meet_two_short_ones():
    transpose = part([a, b], store("out0", 8 * b + a, load("tmp0", 4 * a + b)))
    assert_prints(
        unify(COPY_OF_32, transpose, Axes()),
        """
        for i < 4, j < 8:
          v0: float32 = in0[4 * j + i]
          tmp0[4 * j + i] = v0
          out0[8 * i + j] = v0
        """,
    )


def test_two_readers_of_one_tensor_share_its_load():
    first = part([i, j], store("out0", 4 * i + j, load("in0", 4 * i + j)))
    second = part([b, a], store("out1", 8 * b + a, load("in0", 4 * a + b)))
    merged = unify(first, second, Axes())
    assert (extent(merged.axes), len(merged.find(Load)), len(merged.stores)) == (32, 1, 2)


def test_a_read_of_another_points_result_is_refused():
    flip = part([flat], store("out0", flat, load("tmp0", 31 - flat)))
    assert unify(COPY_OF_32, flip, Axes()) == Refusal(
        "a later kernel reads its result at other indices than it is computed at"
    )


def test_parts_with_nothing_in_common_are_refused():
    other = part([a], store("out0", a, load("in1", a)))
    assert unify(COPY_OF_32, other, Axes()) == Refusal("their loops cannot be lined up")


def test_a_scanned_axis_is_never_split():
    scan = part([flat], store("tmp0", flat, running_total(load("in0", flat), flat)))
    transpose = part([a, b], store("out0", 8 * b + a, load("tmp0", 4 * a + b)))
    assert unify(scan, transpose, Axes()) == Refusal("a scan walks one axis, which the other would split")
