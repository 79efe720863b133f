"""Splitting, joining and unrolling the axes of a part."""

from fx_fuser.plan.domain import Axes, simplify, split, unroll
from tests.support.parts import assert_prints, axes, load, part, store, total

n, a, b, half = axes(n=12, a=3, b=4, half=2)


def test_an_extent_of_one_gets_no_axis():
    (rows, columns), index = Axes().over([3, 1, 4])
    assert (rows.stop, columns.stop, index) == (3, 4, (rows.expr, 0, columns.expr))


def test_a_split_makes_an_outer_and_an_inner_axis():
    halves, outer, inner = split(part([n], store("out0", n, load("in0", n))), n.atom, 4, Axes())
    assert (outer.stop, inner.stop, halves.axes) == (3, 4, (outer, inner))
    assert halves.indices == [4 * outer.expr + inner.expr]


def test_an_axis_is_split_where_an_index_divides_it():
    assert_prints(
        simplify(part([n], store("out0", n, load("in0", n // 4))), Axes()),
        """
        for i < 3, j < 4:
          v0: float32 = in0[i]
          out0[4 * i + j] = v0
        """,
    )


def test_a_division_that_leaves_a_remainder_stays():
    repeat = part([n], store("out0", n, load("in0", n // 5)))
    assert simplify(repeat, Axes()) is repeat


def test_axes_that_every_index_walks_as_one_are_joined():
    assert_prints(
        simplify(part([a, b], store("out0", 4 * a + b, load("in0", 8 * a + 2 * b))), Axes()),
        """
        for i < 12:
          v0: float32 = in0[2 * i]
          out0[i] = v0
        """,
    )


def test_a_gap_between_rows_keeps_their_axes_apart():
    sliced = part([a, b], store("out0", 4 * a + b, load("in0", 5 * a + b)))
    assert simplify(sliced, Axes()) is sliced


def test_unrolled_copies_share_what_they_have_in_common():
    assert_prints(
        unroll(part([a, half], store("out0", 2 * a + half, load("in0", a))), half.atom),
        """
        for i < 3:
          v0: float32 = in0[i]
          out0[2 * i] = v0
          out0[2 * i + 1] = v0
        """,
    )


def test_an_unrolled_reduction_takes_all_its_terms_at_once():
    assert_prints(
        unroll(part([a, half], store("out0", a, total(load("in0", 2 * a + half), half))), half.atom),
        """
        for i < 3:
          v0: float32 = in0[2 * i]
          v1: float32 = in0[2 * i + 1]
          v2: float32 = sum(v0, v1)
          out0[i] = v2.value
        """,
    )
