"""What a compiled forward keeps for its backward, and that the gradients are still eager's."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fx_fuser
from fx_fuser.backend import backend, compile_module
from fx_fuser.options import Options

aten = torch.ops.aten


def large_saved(function, *inputs):
    """The saved tensors with at least a quarter of the first input's elements."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        result = torch.compile(function, backend=backend, fullgraph=True)(*inputs)
    return result, [t for t in saved if 4 * t.numel() >= inputs[0].numel()]


def assert_gradients_match(result, function, inputs):
    leaves, seed = [x for x in inputs if x.requires_grad], torch.randn_like(result)
    expected = torch.autograd.grad(function(*inputs), leaves, seed)
    torch.testing.assert_close(torch.autograd.grad(result, leaves, seed), expected, rtol=1e-4, atol=1e-4)


def batch_norm_relu(x, weight, bias):
    return F.batch_norm(x, None, None, weight, bias, training=True).relu()


def tensors(device, *shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]


def test_batch_norm_and_relu_save_only_their_input(device):
    inputs = tensors(device, (4, 8, 6, 6), (8,), (8,))
    result, saved = large_saved(batch_norm_relu, *inputs)
    assert [t.data_ptr() for t in saved] == [inputs[0].data_ptr()]
    assert_gradients_match(result, batch_norm_relu, inputs)


def test_a_relu_after_a_matmul_saves_its_result_and_not_its_input_too(device):
    x, weight = tensors(device, (64, 8), (8, 8))
    result, saved = large_saved(lambda x, weight: (x @ weight).relu(), x, weight)
    assert {t.data_ptr() for t in saved} == {x.data_ptr(), result.data_ptr()}


def test_a_mask_that_several_matmuls_share_makes_no_masked_copy(device):
    def fn(x, weight, keys):
        unused = (keys > 1)[:, None]
        for _ in range(3):
            x = (x @ weight).masked_fill(unused, 0).sin()
        return x

    inputs = *tensors(device, (40, 20), (20, 20)), torch.randn(40, device=device)
    forward, _ = fx_fuser.explain(fn, *inputs).graphs
    moved = sum(getattr(step, "bytes", 0) for step in forward.steps)
    assert moved < 6.5 * inputs[0].nbytes


def test_a_relu_that_a_convolution_saves_is_not_read_for_its_mask(device):
    graphs = {}
    compiled = torch.compile(
        lambda x, weight, bias, kernel: F.conv2d(batch_norm_relu(x, weight, bias), kernel),
        backend=lambda gm, inputs: compile_module(gm, inputs, Options(), graphs.__setitem__),
    )
    compiled(*tensors(device, (4, 8, 6, 6), (8,), (8,), (8, 8, 1, 1))).sum().backward()
    (relu,) = (step for step in graphs["backward"].steps if getattr(step, "name", "") == "relu")
    assert [user.target for user in relu.users] == [aten.convolution_backward.default]


def test_cross_entropy_saves_only_the_narrow_logits(device):
    (logits,) = tensors(device, (16, 100), dtype=torch.bfloat16)
    targets = torch.randint(100, (16,), device=device)
    _, saved = large_saved(lambda x, targets: F.cross_entropy(x.float(), targets), logits, targets)
    assert [t.data_ptr() for t in saved] == [logits.data_ptr()]


def test_a_wide_softmax_saves_only_the_narrow_scores(device):
    (scores,) = tensors(device, (16, 100), dtype=torch.bfloat16)
    _, saved = large_saved(lambda x: x.softmax(-1, dtype=torch.float32).to(x.dtype), scores)
    assert [t.data_ptr() for t in saved] == [scores.data_ptr()]


def test_dropout_add_and_layer_norm_save_one_narrow_activation(device):
    def function(x, skip, bias, weight):
        return F.layer_norm(F.dropout(x + bias, 0.1) + skip, (64,), weight)

    _, saved = large_saved(function, *tensors(device, (32, 64), (32, 64), (64,), (64,), dtype=torch.bfloat16))
    assert [t.dtype for t in saved] == [torch.bfloat16]


def test_cheap_ops_that_functorch_does_not_list_are_computed_again(device):
    def function(x):
        return F.pad(x.t().flip(0), (1, 1)).tril().sin() + x.cos().sum()

    inputs = tensors(device, (16, 16))
    result, saved = large_saved(function, *inputs)
    assert [t.data_ptr() for t in saved] == [inputs[0].data_ptr()]
    assert_gradients_match(result, function, inputs)


@pytest.mark.parametrize(("width", "dtype"), [(12, torch.uint8), (140, torch.int16)])
def test_a_max_pool_saves_narrow_indices(width, dtype, device):
    def function(x):
        return F.max_pool2d(x, 3, stride=2, padding=1)

    inputs = tensors(device, (2, 3, 9, width))
    result, saved = large_saved(function, *inputs)
    assert [t.dtype for t in saved if not t.is_floating_point()] == [dtype]
    assert_gradients_match(result, function, inputs)


def count_then_divide(x, state, weight):
    state.add_(1)
    return (x / state) @ weight


def decay_then_scale(x, state, weight):
    state.mul_(0.5).add_(1)
    return (x * state).sin() @ weight


def scale_then_count(x, state, weight):
    result = (x * state.clone()).sin() @ weight
    state.add_(1)
    return result


def shift_by_a_view_then_count(x, state, weight):
    result = (x + state[::2].view(4, 1)).sin() @ weight
    state[1:].add_(1)
    return result


@pytest.mark.parametrize("differentiable", [False, True])
@pytest.mark.parametrize(
    "function", [count_then_divide, decay_then_scale, scale_then_count, shift_by_a_view_then_count]
)
def test_backward_does_not_read_what_forward_overwrote(function, differentiable, device):
    x, weight = tensors(device, (4, 8), (8, 8))
    start = torch.rand(8, device=device, requires_grad=differentiable)

    def run(function):
        state = start.clone()
        result = function(x, state, weight)
        return result, state, torch.autograd.grad(result.sum(), (x, weight))

    torch.testing.assert_close(run(torch.compile(function, backend=backend, fullgraph=True)), run(function))


def test_running_statistics_cause_nothing_large_to_be_saved(device):
    layer = torch.nn.Sequential(torch.nn.BatchNorm2d(8), torch.nn.ReLU()).to(device)
    inputs = tensors(device, (4, 8, 6, 6))
    result, saved = large_saved(layer, *inputs)
    assert [t.data_ptr() for t in saved] == [inputs[0].data_ptr()]
    assert_gradients_match(result, layer, inputs)


def test_a_large_buffer_is_not_copied_for_the_sake_of_one_row(device):
    table = torch.nn.Module()
    table.register_buffer("rows", torch.randn(64, 8, device=device))

    def function(like_table, x):
        result = (x + table.rows[3]).sin()
        table.rows.add_(1)
        return result

    (x,), row = tensors(device, (8,)), table.rows[3].clone()
    result, saved = large_saved(function, torch.empty(64, 8), x)
    assert not saved
    torch.testing.assert_close(torch.autograd.grad(result.sum(), x)[0], (x + row).cos())


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_checkpoint_computes_again_from_the_value_that_forward_read(dynamic, device):
    def function(x, state):
        result = checkpoint(lambda x, state: (x + state).sin(), x, state, use_reentrant=False)
        state.add_(1)
        return result

    (x,), state = tensors(device, (4, 8)), torch.rand(8, device=device)
    expected = (x + state).cos()
    torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)(x, state).sum().backward()
    torch.testing.assert_close(x.grad, expected)


def test_both_passes_may_write_to_one_buffer(device):
    class Counted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, state):
            ctx.state = state
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            ctx.state.add_(1)
            return gradient * 2, None

    def function(x, state):
        result = Counted.apply((x + state).sin(), state)
        state.mul_(3)
        return result

    (x,), state = tensors(device, (4, 8)), torch.ones(8, device=device)
    torch.compile(function, backend=backend, fullgraph=True)(x, state).sum().backward()
    torch.testing.assert_close((x.grad, state), (2 * (x + 1).cos(), torch.full_like(state, 4)))


def test_a_loss_for_each_element_is_computed_again(device):
    def function(x, target):
        return (F.binary_cross_entropy_with_logits(x, target, reduction="none") * x.sigmoid()).mean()

    inputs = [*tensors(device, (16, 80)), torch.rand(16, 80, device=device)]
    result, saved = large_saved(function, *inputs)
    assert {t.data_ptr() for t in saved} == {x.data_ptr() for x in inputs}
    assert_gradients_match(result, function, inputs)
