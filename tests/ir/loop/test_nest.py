"""Each level of a nest and each refusal, on a matrix of 8 rows by 4 columns."""

import pytest

from fx_fuser.ir.loop.nest import Refusal, Scanning, nest_of
from tests.support.parts import add, axes, load, over, part, running_total, store, total

i, j, k = axes(i=8, j=4, k=2)
x = load("in0", 4 * i + j)
grouped = load("in0", 8 * i + 2 * j + k)  # 8 rows, each of 4 groups of 2


def test_pointwise_work_has_no_level():
    copy = store("out0", 4 * i + j, x)
    nest = nest_of(part([i, j], copy))
    assert (nest.levels, nest.stores, nest.passes) == ([], (copy,), 1)


def test_a_row_sum_is_stored_after_the_loop_along_the_row():
    result = store("out0", i, total(x, j))
    nest = nest_of(part([i, j], result))
    assert (nest.rows.axes, nest.rows.stores, nest.stores, nest.passes) == (over(j), (result,), (), 1)


def test_each_use_of_a_result_on_its_own_row_takes_another_pass():
    once = add(x, total(x, j))
    twice = add(once, total(once, j))
    nests = [nest_of(part([i, j], store("out0", 4 * i + j, value))) for value in (once, twice)]
    assert [nest.passes for nest in nests] == [2, 3]
    assert [len(nests[1].filled_in(number)) for number in (1, 2, 3)] == [1, 1, 0]


def test_a_scan_stores_at_each_point():
    prefix = running_total(x, j)
    nest = nest_of(part([i, j], store("out0", 4 * i + j, prefix)))
    assert nest.levels == [Scanning(j.atom, (prefix,))] and len(nest.stores) == 1


def test_a_reduction_over_some_of_a_rows_axes_is_a_level_of_groups():
    per_row, per_group = store("out0", i, total(grouped, j, k)), store("out1", 4 * i + j, total(grouped, k))
    nest = nest_of(part([i, j, k], per_row, per_group))
    assert [(level.axes, level.stores) for level in nest.levels] == [(over(j, k), (per_row,)), (over(k), (per_group,))]
    assert nest.groups is nest.levels[1]


def test_of_two_unrelated_reductions_the_innermost_makes_the_rows():
    both = part([i, j], store("out0", i, total(x, j)), store("out1", j, total(x, i)))
    for inner, outer in ((j, i), (i, j)):
        nest = nest_of(both, inner.atom)
        assert (nest.rows.axes, nest.columns.axes) == (over(inner), over(outer))
        assert [state.over for state in nest.carried] == [over(outer)]


REFUSED = {
    "one kernel cannot both scan and reduce": (
        part([i, j], store("out0", 4 * i + j, running_total(x, j)), store("out1", i, total(x, j))),
        j,
    ),
    "a value stored once for each row would need the result of one group within it": (
        part([i, j, k], store("out0", i, add(total(grouped, j, k), total(load("in0", 8 * i + k), k)))),
        k,
    ),
    "a column's result is needed before all rows are seen": (
        part([i, j], store("out0", i, total(add(x, total(x, i)), j))),
        j,
    ),
    "a row's result is needed after the last row": (
        part([i, j], store("out0", j, add(total(x, i), total(load("in1", j), j)))),
        j,
    ),
    "it would reduce rows and columns, and neither runs along memory": (
        part([i, j, k], store("out0", 2 * i + k, total(grouped, j)), store("out1", 2 * j + k, total(grouped, i))),
        k,
    ),
    "the two reduce over sets of axes that overlap only in part": (
        part([i, j, k], store("out0", i, total(grouped, j, k)), store("out1", k, total(grouped, i, j))),
        k,
    ),
    "one kernel reduces over at most two sets of axes": (
        part([i, j], store("out0", i, total(x, j)), store("out1", j, total(x, i)), store("out2", 0, total(x, i, j))),
        j,
    ),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_part_with_no_nest_is_told_why(reason):
    refused, innermost = REFUSED[reason]
    assert nest_of(refused, innermost.atom) == Refusal(reason)
