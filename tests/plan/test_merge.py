"""Which parts become one, and the reason for each cut."""

import pytest

from fx_fuser.ir.loop.nest import Refusal
from fx_fuser.plan.dataflow import Dataflow
from fx_fuser.plan.domain import Axes
from fx_fuser.plan.merge import merge
from tests.support.parts import add, assert_prints, axes, buffer, load, part, running_total, store, total

i, j, a, b, n = axes(i=8, j=4, a=8, b=4, n=8)
COPY = part([n], store("tmp0", n, load("in0", n)))
ROW_SUMS = part([i, j], store("tmp0", i, total(load("in0", 4 * i + j), j)))
ADD_THEM_BACK = part([a, b], store("out0", 4 * a + b, add(load("in0", 4 * a + b), load("tmp0", a))))


def merged(*parts, kept=(), objection=lambda *parts: None):
    """The parts that are left, and the reason for the cut at each buffer."""
    flow = Dataflow(parts)
    cuts = merge(flow, [buffer(name) for name in kept], objection, Axes())
    return [part for wave in flow.waves() for part in wave], {str(x): cut.reason for x, cut in cuts.items()}


def test_a_consumer_joins_its_producer_and_the_temporary_vanishes():
    (whole,), cuts = merged(ROW_SUMS, ADD_THEM_BACK)
    assert not cuts
    assert_prints(
        whole,
        """
        for i < 8:
          for j < 4:  # pass 1 of 2
            v0: float32 = in0[4 * i + j]
            sum0.add(v0)
          for j < 4:  # pass 2 of 2
            v1: float32 = in0[4 * i + j]
            v2: float32 = add(v1, sum0.value)
            out0[4 * i + j] = v2
        """,
    )


def test_a_kept_temporary_is_still_written():
    (whole,), _ = merged(ROW_SUMS, ADD_THEM_BACK, kept=["tmp0"])
    assert list(map(str, whole.writes)) == ["tmp0", "out0"]


@pytest.mark.parametrize(("start", "count"), [(0, 1), (8, 2)])
def test_readers_of_one_tensor_merge_only_if_they_read_the_same_elements(start, count):
    parts, _ = merged(part([i], store("out0", i, load("in0", i))), part([a], store("out1", a, load("in0", start + a))))
    assert len(parts) == count


def test_a_schedulers_objection_is_the_reason_for_the_cut():
    parts, cuts = merged(ROW_SUMS, ADD_THEM_BACK, objection=lambda *parts: Refusal("too slow"))
    assert (parts, cuts) == ([ROW_SUMS, ADD_THEM_BACK], {"tmp0": "too slow"})


CUTS = {
    "at other indices": [COPY, part([a], store("out0", a, load("tmp0", 3 * a % 8)))],
    "a scatter can write anywhere": [COPY, part([b], store("tmp0", 2 * b, load("in1", b)), scatters=True)],
    "a scan shares its kernel only": [COPY, part([a], store("out0", a, running_total(load("tmp0", a), a)))],
    "computed again and again": [COPY, part([a, b], store("out0", 4 * a + b, load("tmp0", a)))],
    "too large for one kernel": [COPY, part([a], store("out0", a, add(*[load("tmp0", a)] * 400)))],
    "another kernel has to run between": [
        COPY,
        part([i], store("tmp1", i, running_total(load("tmp0", i), i))),
        part([a], store("out0", a, add(load("tmp0", a), load("tmp1", 3 * a % 8)))),
    ],
}


@pytest.mark.parametrize("reason", CUTS)
def test_a_cut_has_the_reason_that_refused_the_merge(reason):
    parts, cuts = merged(*CUTS[reason])
    assert parts == CUTS[reason] and reason in cuts["tmp0"]
