"""Each family of rules against eager, forward and backward."""

import math

import pytest
import torch
import torch.nn.functional as F

from fx_fuser.ir.tensor.nodes import Gather, Iota, Scatter, Where
from tests.support.converting import Evaluated, assert_like_eager

aten = torch.ops.aten
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def labels(x, classes, *shape):
    return (torch.arange(math.prod(shape), device=x.device) * 5 % classes).view(shape)


# Each takes a tensor of shape [2, 4, 6, 7].
PROGRAMS = {
    "arithmetic": lambda x: (x.add(x[0], alpha=3), 2 - x / 3, x.addcmul(x, x, value=2), x.lerp(x[1], 0.7), x**3, 2**x),
    "activations": lambda x: (F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.mish(x), x.relu(), F.glu(x, 1)),
    "kinks": lambda x: (F.elu(x), F.softplus(x, 2, 1), F.softshrink(x), F.hardswish(x), F.logsigmoid(x), x.clamp(0, 1)),
    "views": lambda x: (x.permute(3, 0, 2, 1).reshape(21, -1)[1::2, -3:] * 2, x.diagonal(1, 3, 1) * 2, x[-1].flip(0)),
    "windows": lambda x: (x.unfold(2, 3, 2) * 2, F.fold(F.unfold(x, 2, 2, 1), (6, 7), 2, 2, 1)),
    "shuffles": lambda x: (F.pixel_unshuffle(F.pixel_shuffle(x, 2) * 2, 2), x.repeat(2, 1, 2, 1, 1), x.roll(-3)),
    "joins": lambda x: (torch.cat(x.split([1, 3], 1)[::-1], 1), torch.stack(x.unbind(2), -1), x.tril(1), x.triu(-2)),
    "overwrites": lambda x: (x.slice_scatter(x[..., :3], 3, 1, 6, 2), x.select_scatter(x[1], 0, -2), x.diag_embed(1)),
    "paddings": lambda x: [F.pad(x, (2, -1, 0, 3), mode) for mode in ("constant", "reflect", "replicate")],
    "reductions": lambda x: (x.sum((0, 2)), x.mean(), x.amax(1), *x.min(-1), x.argmax(), (x > 1).any(2), x.norm(3, 1)),
    "statistics": lambda x: (*torch.var_mean(x, (1, 3)), x.std(0, correction=0), x.logsumexp(2)),
    "scans": lambda x: (x.cumsum(1), x.detach().cumprod(-1), *x.round().cummax(2)),
    "softmax": lambda x: (x.softmax(1), x.log_softmax(-1)),
    "gathers": lambda x: (x[:, labels(x, 4, 3, 1) - 4, :, labels(x, 7, 2)], x.gather(1, labels(x, 4, 2, 9, 3, 7))),
    "embedding": lambda x: F.embedding(labels(x, 7, 3, 5), x.flatten(0, 2), padding_idx=3, scale_grad_by_freq=True),
    "scatters": lambda x: (x.index_add(2, labels(x, 4, 6), x), x.scatter_add(3, labels(x, 7, 2, 4, 6, 3), x[..., :3])),
    "pooling": lambda x: (F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.max_pool2d(x, 2, 1, 1, 2), F.avg_pool3d(x, 2)),
    "averages": lambda x: (F.avg_pool2d(x, 3, 2, 1, True, False), F.adaptive_avg_pool2d(x, (4, 9))),
    "upsampling": lambda x: (F.interpolate(x, scale_factor=2), F.interpolate(x, (9, 5), mode="bilinear")),
    "cross_entropy": lambda x: F.cross_entropy(x, labels(x, 4, 2, 6, 7), x.detach()[0, :, 0, 0].abs(), ignore_index=2),
    "losses": lambda x: (F.mse_loss(*x), F.huber_loss(*x), F.binary_cross_entropy(*x.sigmoid())),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_gradients(name, device):
    assert_like_eager(PROGRAMS[name], [torch.randn(2, 4, 6, 7, device=device, requires_grad=True)], device, **CLOSE)


@pytest.mark.parametrize("name", ["overwrites", "paddings", "statistics", "softmax"])
def test_symbolic_sizes(name, device):
    assert_like_eager(PROGRAMS[name], [torch.randn(2, 4, 6, 7, device=device)], device, dynamic=True, **CLOSE)


def test_each_op_rounds_where_eager_does(device):
    def fn(x, y, n):
        return (x * y + x) * 0.25 - y, x * n, x < 0.1, x < y[0, 0].double(), (x * 40).to(torch.int8) * 7 // 3

    x, y = torch.randn(2, 30, 40, device=device).bfloat16().clamp(-3, 3)
    assert_like_eager(fn, [x, y, torch.randint(999, (40,), device=device)], device, rtol=0, atol=0)


def test_casts_and_bits(device):
    def fn(x):
        bits = x.view(torch.int32)
        return x.to(torch.float8_e4m3fn).float(), (bits >> 3) ^ (bits << 1), x.half().nextafter(x.half().flip(0))

    assert_like_eager(fn, [torch.randn(64, device=device)], device, rtol=0, atol=0)


def test_foreach_ops_update_their_lists(device):
    def step(weights, grads, moments):
        torch._foreach_mul_(grads, torch.stack(torch._foreach_norm(grads)).sum())
        torch._foreach_lerp_(moments, grads, 0.1)
        torch._foreach_addcmul_(moments, grads, grads, 0.01)
        roots = torch._foreach_div(torch._foreach_sqrt(torch._foreach_abs(moments)), [3.0, 5.0])
        torch._foreach_addcdiv_(weights, moments, torch._foreach_add(roots, 1e-3), [-0.1, -0.2])
        return torch._foreach_max(weights), torch._foreach_pow(2.0, weights), torch._foreach_maximum(weights, grads)

    lists = [[torch.randn(shape, device=device) for shape in ((3, 5), (7,))] for _ in range(3)]
    assert_like_eager(step, lists, device, **CLOSE)


def test_max_pool_picks_eagers_places_among_ties_and_nans(device):
    x = torch.randint(2, (1, 3, 6, 6), device=device).float()
    x[0, 0], x[0, 1, 2:4] = -math.inf, math.nan
    assert_like_eager(lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), [x], device)


def test_pooling_gradients_need_no_scatter(device):
    x = torch.randn(2, 4, 6, 7, device=device, requires_grad=True)
    assert not assert_like_eager(PROGRAMS["pooling"], [x], device, **CLOSE).nodes(Scatter)


def test_doubling_an_image_reads_no_index(device):
    x = torch.randn(1, 2, 3, 5, device=device)
    for mode in ("nearest", "nearest-exact"):
        compiler = assert_like_eager(lambda x, mode=mode: F.interpolate(x, scale_factor=2, mode=mode), [x], device)
        (gather,) = compiler.nodes(Gather)
        assert {type(coordinate) for coordinate in gather.operands[2:]} == {Iota}


def test_one_index_per_row_is_a_comparison(device):
    def fn(x, target):
        return F.cross_entropy(x, target), torch.zeros_like(x).scatter(1, target[:, None], 2.0)

    x = torch.randn(5, 9, device=device, requires_grad=True)
    compiler = assert_like_eager(fn, [x, labels(x, 9, 5)], device)
    assert compiler.nodes(Where) and not compiler.nodes(Scatter)


@pytest.mark.parametrize("bad", [9, -1])
@pytest.mark.parametrize(
    "fn",
    [
        F.nll_loss,
        lambda x, index: F.embedding(index, x.t()),
        lambda x, index: torch.zeros_like(x).scatter(1, index[:, None], 1.0),
        lambda x, index: F.binary_cross_entropy(index.float(), x[:, 0]),
    ],
)
def test_an_index_out_of_range_fails(fn, bad, device):
    with pytest.raises(IndexError, match="out of bounds"):
        Evaluated(device).compile(fn)(torch.rand(2, 9, device=device), torch.tensor([0, bad], device=device))


@pytest.mark.parametrize(
    ("dtype", "exact_math", "expected"),
    [
        (torch.bfloat16, False, {"fast_exp", "fast_gelu"}),
        (torch.float32, False, {"fast_exp"}),
        (torch.float64, False, set()),
        (torch.bfloat16, True, set()),
    ],
)
def test_what_may_be_approximate(dtype, exact_math, expected, device):
    compiler = Evaluated(device, exact_math)
    compiler.through_dynamo(lambda x: (F.gelu(x).softmax(0), x.exp()))(torch.randn(8, dtype=dtype, device=device))
    assert {name for name in compiler.op_names() if name.startswith("fast_")} == expected
    assert "exp" in compiler.op_names()
