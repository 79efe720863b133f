import torch
from torch import fx

from fx_fuser.passes.partition import Segment
from tests.support.compiling import steps_of, tensor


def outline(fn, *args):
    """Each step: the name of a call to ATen, or the ops whose values a segment writes."""

    def name(node):
        return node.target.overloadpacket.__name__

    steps = steps_of(fn, *args)[1]
    calls = [step for step in steps if not isinstance(step, fx.Node) or step.op == "call_function"]
    return [[name(output) for output in step.outputs] if isinstance(step, Segment) else name(step) for step in calls]


def test_a_path_through_a_library_call_cuts_a_segment():
    def fn(x, w):
        y = x.sin() + x.cos().flip(0)
        return y + (y @ w).relu()

    assert outline(fn, tensor(64, 64), tensor(64, 64)) == [["add"], "mm", ["add"]]


def test_unconnected_work_for_one_call_shares_a_segment():
    assert outline(lambda a, b: a.exp() @ b.log(), tensor(64, 64), tensor(64, 64)) == [["exp", "log"], "mm"]


def test_a_view_that_feeds_a_library_call_stays_a_view():
    assert outline(lambda a, b: a.t() @ b.view(64, 64), tensor(64, 64), tensor(4096)) == ["mm"]


def test_a_cheap_value_is_made_again_and_not_stored():
    def fn(x, w):
        wide = x.float()
        return (wide.sin().to(x.dtype) @ w) * wide

    assert outline(fn, tensor(4096, 4096), tensor(4096, 4096)) == [["_to_copy"], ["mul"]]  # the mm leads the second


def test_a_bias_gradient_rides_with_the_kernel_that_makes_its_operand():
    def fn(grad, x, w):
        inner = grad * x
        return inner @ w, inner.sum(0)

    assert outline(fn, *(tensor(4096, 4096) for _ in range(3))) == [["mul", "sum"], "mm"]


def test_a_large_result_is_not_made_long_before_its_use():
    def fn(x, w, late):
        for _ in range(8):
            x = x.relu() @ w
        return x @ late.exp()

    assert outline(fn, *(tensor(4096, 4096) for _ in range(3)))[-2:] == [["exp"], "mm"]


def test_a_write_waits_for_the_readers_of_the_old_value():
    def fn(state, w):
        old = state @ w
        state.add_(1)
        return old

    assert outline(fn, tensor(64, 64), tensor(64, 64)) == ["mm", ["copy_"]]


def test_attention_reads_the_updated_cache_and_no_copy_of_it():
    def fn(cache, place, new, query):
        cache.index_copy_(0, place, new)
        return query @ cache.t()

    arguments = tensor(512, 64), tensor(1, dtype=torch.int64), tensor(1, 64)
    assert outline(fn, *arguments, tensor(32, 64)) == [["copy_"], "mm"]
    assert outline(fn, *arguments, tensor(1, 64)) == [["copy_", "mm"]]


def test_a_chunked_loss_frees_each_chunks_logits():
    def fn(hidden, weight):
        return sum((chunk @ weight).float().logsumexp(-1).sum() for chunk in hidden.chunk(3))

    def arguments(dtype):
        return tensor(3 * 4096, 512, dtype=dtype), tensor(512, 32000, dtype=dtype)

    assert [step == "mm" for step in outline(fn, *arguments(torch.float32))] == [True, False] * 3
    # A matmul that can be tiled leads the segment of its own chunk, and its result does not leave that segment.
    segments = [step for step in steps_of(fn, *arguments(torch.bfloat16))[1] if isinstance(step, Segment)]
    matmuls = [[node for node in segment.nodes if node.target is torch.ops.aten.mm.default] for segment in segments]
    assert [len(own) for own in matmuls] == [1, 1, 1]
    assert not any(own[0] in segment.outputs for own, segment in zip(matmuls, segments, strict=True))


def test_a_long_sum_of_products_does_not_hold_every_term():
    steps = outline(
        lambda x, g: sum(a.t() @ b for a, b in zip(x, g, strict=True)), tensor(16, 8, 4096), tensor(16, 8, 4096)
    )
    assert "m" * 5 not in "".join("m" if step == "mm" else "-" for step in steps)
