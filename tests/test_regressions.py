"""Programs that once went wrong, as the fuzzer shrank them. Each is compared with eager in all that a caller sees."""

from tests.fuzz.program import Input, Program
from tests.fuzz.run import Way, check


def agrees(inputs, *lines, outputs=None, **way):
    """The output is the last line's value, unless `outputs` says otherwise."""
    outputs = (lines[-1].split(" = ")[0],) if outputs is None else outputs
    check(Program(tuple(inputs), lines, outputs), Way(**way))


def tensor(name, *shape, **traits):
    return Input(name, (shape,), **traits)


def test_an_empty_reduction_over_symbolic_axes():
    agrees([tensor("x0", 2, 0, 5)], "v0 = x0.sum()", dynamic=True)


def test_a_result_that_overlaps_itself_stays_on_aten():
    inputs = [tensor("x0", 33), tensor("x1", 14, 3)]
    agrees(inputs, "v0 = torch.slice_scatter(x0.unfold(0, 3, 1), x1 * 2, 0, 2, -1, 2)")


def test_peeled_edges_do_not_take_the_vectors_masks():
    agrees([tensor("x0", 264), tensor("x1", 1)], "v0 = torch.cat([x0, x1]).log_softmax(0)")
