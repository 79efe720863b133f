"""Programs that once went wrong, as the fuzzer shrank them. Each is compared with eager in all that a caller sees."""

import pytest
import torch

from tests.fuzz.program import Input, Program
from tests.fuzz.run import Way, check
from tests.support.watching import assert_like_eager


def agrees(inputs, *lines, outputs=None, **way):
    """The output is the last line's value, unless `outputs` says otherwise."""
    outputs = (lines[-1].split(" = ")[0],) if outputs is None else outputs
    check(Program(tuple(inputs), lines, outputs), Way(**way))


def tensor(name, *shape, **traits):
    return Input(name, (shape,), **traits)


def test_an_empty_reduction_over_symbolic_axes():
    agrees([tensor("x0", 2, 0, 5)], "v0 = x0.sum()", dynamic=True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="PyTorch's own trace of this program differs from eager on CUDA")
def test_a_result_that_overlaps_itself_stays_on_aten():
    inputs = [tensor("x0", 33), tensor("x1", 14, 3)]
    agrees(inputs, "v0 = torch.slice_scatter(x0.unfold(0, 3, 1), x1 * 2, 0, 2, -1, 2)")


def test_peeled_edges_do_not_take_the_vectors_masks():
    agrees([tensor("x0", 264), tensor("x1", 1)], "v0 = torch.cat([x0, x1]).log_softmax(0)")


def test_a_scan_of_a_repeated_value():
    agrees([tensor("x0", 5, 40, expanded=(1,), dtype=torch.bfloat16)], "v0 = x0.cumsum(1)")
    agrees([tensor("x0", 5, 40, expanded=(1,))], "v0 = x0.cumsum(1) - x0")


def test_idle_threads_do_not_check_indices_that_were_written_in_place():
    inputs = [tensor("x0", 9), tensor("x1", 45, dtype=torch.uint8)]
    agrees(inputs, "v0 = x0[x1.long()]", "x1.add_(100)", outputs=("v0",))


def test_inputs_that_grow_into_each_other_get_eagers_error(device):
    def add_to(x, y):
        x.add_(y)

    compiled, memory = torch.compile(add_to, backend="fx_fuser", dynamic=True), torch.ones(64, device=device)
    compiled(torch.ones(9, device=device), torch.ones(9, device=device))
    first, second = (memory.new_empty(0).set_(memory.untyped_storage(), start, [8]) for start in (0, 8))
    compiled(first, second)
    with pytest.raises(RuntimeError, match="refer to a single memory location"):
        compiled(first.resize_(12), second.resize_(12))


def test_a_peeled_head_that_is_a_sum():
    agrees([tensor("x0", 3, 5, 65), tensor("x1", 3, 4, 65)], "v0 = torch.cat([x0, x1, x0], 1)")


def test_refining_keeps_a_schedule_for_rows_and_columns():
    inputs = [tensor("x0", 24, 31, 3), tensor("x1", 31), tensor("x2", 31)]
    agrees(inputs, "v0 = F.batch_norm(x0, None, None, x1, x2, training=True).sum(1)")


def test_a_pooling_window_that_holds_only_padding(device):
    def pool(x):
        return torch.nn.functional.max_pool2d(x, 2, 1, 1, 3)

    x = torch.randn(1, 1, 2, 2, device=device)
    assert torch.equal(torch.compile(pool, backend="fx_fuser")(x), pool(x))


def test_a_scan_whose_results_are_indices():
    agrees([tensor("x0", 45, dtype=torch.bool), tensor("x1", 46)], "v0 = x1[x0.cumsum(0)]")


def test_a_column_reduction_whose_state_is_one_byte():
    agrees([tensor("x0", 25, 6, dtype=torch.int8)], "v0 = x0.amax(0)")


def test_the_result_of_a_reduction_is_an_index_in_every_thread(device):
    def fn(x, table):
        return table[x.amin(0)], table[x.amax(0) * 2 - 4], table[(x.flatten().sum() > 0).long() - 6]

    def build():
        return fn, [(torch.randint(0, 5, (200, 40), device=device), torch.randn(5, device=device))]

    assert_like_eager(build).assert_fused()


def test_an_infinite_weight_gives_a_batch_norm_infinite_gradients():
    inputs = (tensor("x0", 5, 2, grad=True), tensor("x1", 2, data="special"), tensor("x2", 2), tensor("x3", 5, 2))
    lines = ("v0 = F.batch_norm(x0, None, None, x1, x2, training=True)",)
    check(Program(inputs, lines, ("v0",), cotangents=(("v0", "x3"),)), Way())
