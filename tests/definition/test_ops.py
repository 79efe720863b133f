"""Every entry of `fd.ops` against PyTorch. Cases share a definition, so that they share a build."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from fx_fuser import DataType, FusionDefinition
from tests.support.defining import define, execute, run

Half, Int, Int32 = DataType.Half, DataType.Int, DataType.Int32


def same_name(names, arity=1):
    """Cases for ops that PyTorch calls what nvFuser does."""
    return [
        (
            lambda ops, *xs, name=name: getattr(ops, name)(*xs[:arity]),
            lambda *xs, name=name: getattr(torch, name)(*xs[:arity]),
        )
        for name in names.split()
    ]


def unit_interval(device):
    return [torch.rand(3, 5, device=device) * 0.9 + 0.05]


def special_floats(device):
    x = torch.tensor([-math.inf, -2.5, -0.5, -0.0, 0.0, 0.5, 1.5, 7.25, math.inf, math.nan], device=device)
    return [x, x.flip(0).roll(3)]


def floats(device):
    return [torch.randn(4, 6, device=device), torch.rand(6, device=device) + 0.5, torch.rand(4, 1, device=device)]


def integers(device):
    a = torch.tensor([-9, -4, -1, 0, 3, 8, 2**30, -(2**31)], dtype=torch.int32, device=device)
    return [a, torch.tensor([2, 3, 31, 5, 1, 4, 7, 3], dtype=torch.int32, device=device)]


def halves(device):
    return [
        torch.randn(3, 8, device=device).half(),
        torch.arange(8, device=device),
        torch.tensor(1.5, dtype=torch.float64, device=device),
    ]


def cube(device):
    return [torch.randn(4, 6, 20, device=device), torch.randn(4, 1, 20, device=device), 3, 0.25]


def indices(device):
    order = torch.rand(5, 7, device=device).argsort(1)[:, :3]
    rows = torch.tensor([4, 0, 4, 2], device=device)
    return [torch.randn(5, 7, device=device), order, rows, torch.randint(9, (4, 7), device=device).float()]


def matrices(device):
    return [torch.randn(shape, dtype=torch.float64, device=device) for shape in ((2, 3, 8), (8, 5), (8,), (5,))]


def welford(x):
    return x.mean((0, 2)), x.var((0, 2), correction=0) * 80, torch.full((6,), 80, device=x.device)


GROUPS = {
    unit_interval: [
        *same_name("acos asin asinh atan atanh cos cosh sin sinh tan tanh erf erfc erfinv lgamma"),
        *same_name("exp exp2 expm1 log log10 log1p log2 reciprocal rsqrt sqrt sigmoid real"),
        (lambda ops, x: ops.acosh(x + 1.0), lambda x: torch.acosh(x + 1)),
        (lambda ops, x: ops.erfcinv(x), lambda x: torch.erfinv(1 - x)),
        (lambda ops, x: ops.silu(x), F.silu),
        (lambda ops, x: ops.set(x), torch.clone),
    ],
    special_floats: [
        *same_name("abs neg ceil floor round trunc frac relu sign signbit logical_not"),
        *same_name("isfinite isinf isnan isneginf isposinf isreal"),
        *same_name("eq ne lt le gt ge minimum maximum nextafter logical_and logical_or", 2),
    ],
    floats: [
        *same_name("add sub mul div fmod remainder atan2", 2),
        *same_name("lerp", 3),
        (lambda ops, a, b, c: ops.truediv(a, b), lambda a, b, c: a / b),
        (lambda ops, a, b, c: (ops.pow(b, a), a**2), lambda a, b, c: (b**a, a**2)),
        (lambda ops, a, b, c: ops.add_alpha(a, b, 3.0), lambda a, b, c: a.add(b, alpha=3)),
        (lambda ops, a, b, c: ops.sub_alpha(a, b, 3.0), lambda a, b, c: a.sub(b, alpha=3)),
        (lambda ops, a, b, c: ops.addcmul(a, b, c, 0.5), lambda a, b, c: a.addcmul(b, c, value=0.5)),
        (lambda ops, a, b, c: ops.threshold(a, 0.1, 9.0), lambda a, b, c: F.threshold(a, 0.1, 9)),
        (lambda ops, a, b, c: ops.clamp(a, -0.5, 0.5), lambda a, b, c: a.clamp(-0.5, 0.5)),
        (lambda ops, a, b, c: ops.clamp(a, None, 0.5), lambda a, b, c: a.clamp(None, 0.5)),
        (lambda ops, a, b, c: ops.where(a > c, b, -math.inf), lambda a, b, c: torch.where(a > c, b, -math.inf)),
        (lambda ops, a, b, c: abs(1 - a) * 2 / -b, lambda a, b, c: abs(1 - a) * 2 / -b),
    ],
    integers: [
        *same_name("bitwise_not floor sign isnan sqrt"),
        *same_name("bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift gcd remainder", 2),
        (lambda ops, a, b: ops.div(a, b), lambda a, b: a.div(b, rounding_mode="trunc")),
        (lambda ops, a, b: ops.truediv(a, b), torch.true_divide),
        (lambda ops, a, b: ops.mod(a, b), torch.fmod),
        (lambda ops, a, b: ops.logical_right_shift(a, b), lambda a, b: ((a.long() & 0xFFFFFFFF) >> b).int()),
        (lambda ops, a, b: (ops.sum(a), ops.max(a), ops.cumsum(a, 0)), lambda a, b: (a.sum(), a.max(), a.cumsum(0))),
    ],
    halves: [
        (lambda ops, h, i, d: (h + h, h * i, h * d, -h), lambda h, i, d: [(f := h.float()) + f, f * i, f * d, -f]),
        (lambda ops, h, i, d: (ops.abs(h), ops.where(h > 0, h, 2.0)), lambda h, i, d: (h.abs(), h.where(h > 0, 2))),
        (lambda ops, h, i, d: (i + 1, i * 0.5, i * d), lambda h, i, d: (i + 1, i.double() * 0.5, i * d)),
        (lambda ops, h, i, d: ops.sum(h, [1]), lambda h, i, d: h.sum(1)),
        (lambda ops, h, i, d: ops.sum(h, axes=[0], dtype=DataType.Float), lambda h, i, d: h.float().sum(0)),
        (lambda ops, h, i, d: (ops.cast(h, Int32), ops.cast(i, Half)), lambda h, i, d: (h.int(), i.half())),
    ],
    cube: [
        (lambda ops, x, y, n, s: ops.permute(x, [2, 0, -2]), lambda x, y, n, s: x.permute(2, 0, 1)),
        (lambda ops, x, y, n, s: ops.reshape(x, [x.size(0), n, -1]), lambda x, y, n, s: x.reshape(4, n, -1)),
        (lambda ops, x, y, n, s: ops.squeeze(y, dims=[1]), lambda x, y, n, s: y[:, 0]),
        (lambda ops, x, y, n, s: ops.expand(y, ops.shape(x)), lambda x, y, n, s: y.expand_as(x)),
        (lambda ops, x, y, n, s: ops.expand(y, [-1, n * 2, -1]), lambda x, y, n, s: y.expand(-1, n * 2, -1)),
        (lambda ops, x, y, n, s: ops.broadcast(y, [False, True, False, False]), lambda x, y, n, s: y[:, None]),
        (
            lambda ops, x, y, n, s: ops.broadcast_in_dim(y, [2, *ops.tensor_sizes(x)], [1, 2, 3]),
            lambda x, y, n, s: y.expand(2, *x.shape),
        ),
        (
            lambda ops, x, y, n, s: ops.slice(x, [1, -4, n], [99, -1, 19], [1, 1, 3]),
            lambda x, y, n, s: x[1:99, -4:-1, n:19:3],
        ),
        (lambda ops, x, y, n, s: ops.slice(x, [3, 0, 0], [2, 6, 20]), lambda x, y, n, s: x[3:2]),
        (lambda ops, x, y, n, s: ops.select(x, n, dim=1), lambda x, y, n, s: x[:, n]),
        (lambda ops, x, y, n, s: ops.pad(x, [n, -2, 0, 1], s), lambda x, y, n, s: F.pad(x, [n, -2, 0, 1], value=s)),
        (lambda ops, x, y, n, s: ops.cat([x, y, x], dim=-2), lambda x, y, n, s: torch.cat([x, y, x], 1)),
        (lambda ops, x, y, n, s: ops.triu(x, 1), lambda x, y, n, s: x.triu(1)),
        (lambda ops, x, y, n, s: ops.stride_order(x, [0, 2, 1]), lambda x, y, n, s: x),
        (lambda ops, x, y, n, s: ops.segment_set(x + y) * s, lambda x, y, n, s: (x + y) * s),
        (lambda ops, x, y, n, s: x * ops.at(x.shape(), -1) / ops.size(x, 1), lambda x, y, n, s: x * 20 / 6),
        (lambda ops, x, y, n, s: ops.full([n, 2], s, Half), lambda x, y, n, s: x.new_full((n, 2), s).half()),
        (lambda ops, x, y, n, s: ops.iota(n, 5, -2, Int), lambda x, y, n, s: torch.arange(5, 0, -2).to(x.device)),
        (lambda ops, x, y, n, s: ops.sum(x, dims=[0, 2], keepdim=True), lambda x, y, n, s: x.sum((0, 2), True)),
        (lambda ops, x, y, n, s: ops.prod(x, dim=1), lambda x, y, n, s: x.prod(1)),
        (lambda ops, x, y, n, s: (ops.max(x, [-1]), ops.min(x)), lambda x, y, n, s: (x.amax(-1), x.min())),
        (lambda ops, x, y, n, s: ops.var(x, [2], 0), lambda x, y, n, s: x.var(2, correction=0)),
        (lambda ops, x, y, n, s: ops.var_mean(x, [2], keepdim=True), lambda x, *_: torch.var_mean(x, 2, keepdim=True)),
        (lambda ops, x, y, n, s: ops.welford(x, [0, 2]), lambda x, y, n, s: welford(x)),
        (lambda ops, x, y, n, s: ops.cumsum(x, -1), lambda x, y, n, s: x.cumsum(-1)),
        (lambda ops, x, y, n, s: ops.cumprod(x, -1), lambda x, y, n, s: x.cumprod(-1)),
    ],
    indices: [
        (lambda ops, x, i, r, v: ops.index_select(x, r, 1), lambda x, i, r, v: x.index_select(1, r)),
        (lambda ops, x, i, r, v: ops.gather(x, i, dim=1), lambda x, i, r, v: x.gather(1, i)),
        (lambda ops, x, i, r, v: ops.take_along_axis(x, i, -1), lambda x, i, r, v: x.take_along_dim(i, -1)),
        (lambda ops, x, i, r, v: ops.scatter(x, i, -x, 1), lambda x, i, r, v: x.scatter(1, i, -x)),
        (lambda ops, x, i, r, v: ops.scatter(x, i, 7.0, 1), lambda x, i, r, v: x.scatter(1, i, 7.0)),
        (
            lambda ops, x, i, r, v: ops.index_put_accumulate(ops.round(x), r, v),
            lambda x, i, r, v: x.round().index_put([r], v, accumulate=True),
        ),
        (lambda ops, x, i, r, v: ops.embedding_fwd(r, x), lambda x, i, r, v: F.embedding(r, x)),
        (
            lambda ops, x, i, r, v: ops.embedding_fwd(r, x, None, 2.5, 2.0, None, None),
            lambda x, i, r, v: F.embedding(r, x.clone(), max_norm=2.5),
        ),
    ],
    matrices: [
        (lambda ops, x, w, v, b: ops.relu(ops.matmul(x * 2, w)), lambda x, w, v, b: (x * 2 @ w).relu()),
        (lambda ops, x, w, v, b: (ops.matmul(x, v), ops.matmul(v, w)), lambda x, w, v, b: (x @ v, v @ w)),
        (lambda ops, x, w, v, b: ops.linear(x, ops.permute(w, [1, 0]), b), lambda x, w, v, b: F.linear(x, w.T, b)),
        (
            lambda ops, x, w, v, b: ops.matmul(ops.slice(w, [1, 2], [8, 5]), ops.slice(v, [1], [7], [2])),
            lambda x, w, v, b: w[1:, 2:] @ v[1:7:2],
        ),
    ],
}


def listed(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def definition_of(make_inputs, inputs):
    return define(lambda fd, *xs: [y for ours, _ in GROUPS[make_inputs] for y in listed(ours(fd.ops, *xs))], *inputs)


@pytest.mark.parametrize("make_inputs", GROUPS, ids=lambda make: make.__name__)
def test_ops_match_pytorch(make_inputs, device):
    inputs = make_inputs(device)
    expected = [y for _, theirs in GROUPS[make_inputs] for y in listed(theirs(*inputs))]
    torch.testing.assert_close(execute(definition_of(make_inputs, inputs), inputs), expected, equal_nan=True)


def attention(fd, q, k, v, grad):
    output, log_sum, seed, offset = fd.ops.sdpfa_fwd(q, k, v, 0.0, True, 0.3)
    return output, log_sum, *fd.ops.sdpfa_bwd(grad, q, k, v, output, log_sum, 0.0, True, seed, offset, 0.3)


def test_attention_and_its_backward(device):
    *qkv, grad = inputs = [torch.randn(2, 3, 16, 8, device=device).half() for _ in range(4)]
    q, k, v = leaves = [x.float().requires_grad_() for x in qkv]
    scores = (q @ k.mT * 0.3).masked_fill(torch.ones(16, 16, device=device).triu(1).bool(), -math.inf)
    output = scores.softmax(-1) @ v
    gradients = [x.half() for x in torch.autograd.grad(output, leaves, grad.float())]
    expected = [output.half(), scores.logsumexp(-1), *gradients]
    torch.testing.assert_close(run(attention, *inputs), expected, atol=1e-2, rtol=1e-2)


def distributions(fd, x, seed, offset):
    state, double = {"rng_seed": seed, "rng_offset": offset}, DataType.Double
    uniform = [fd.ops.uniform(2.0, 5.0, x.shape(), dtype=dtype, **state) for dtype in (DataType.Float, double, Half)]
    normal = [fd.ops.normal(1.0, 3.0, x.shape(), dtype=dtype, **state) for dtype in (DataType.Float, double)]
    return *uniform, *normal, fd.ops.rand_like(x), fd.ops.rand_like(x), fd.ops.randn_like(x)


def test_random_ops_have_pytorchs_distributions_and_follow_their_seeds(device):
    x = torch.empty(64, 128, device=device)
    fd = define(distributions, x, 7, 0)
    samples = execute(fd, [x, 7, 0])
    laws = [torch.distributions.Uniform(2.0, 5.0)] * 3 + [torch.distributions.Normal(1.0, 3.0)] * 2
    laws += [torch.distributions.Uniform(0.0, 1.0)] * 2 + [torch.distributions.Normal(0.0, 1.0)]
    for sample, law in zip(samples, laws, strict=True):
        ranks = law.cdf(sample.cpu().double().flatten())
        assert (ranks.sort().values - torch.linspace(0, 1, len(ranks))).abs().max() < 0.025  # Kolmogorov's test
        for lag in (1, 2, 4):
            assert torch.corrcoef(torch.stack([ranks[lag:], ranks[:-lag]]))[0, 1].abs() < 0.05
    assert samples[2].max() < 5
    assert not torch.equal(samples[5], samples[6])

    again = fd.execute([x, 7, 0])
    assert [torch.equal(a, b) for a, b in zip(samples, again, strict=True)] == [True] * 5 + [False] * 3
    assert not any(torch.equal(fd.execute([x, *state])[0], samples[0]) for state in ((8, 0), (7, 1)))


def test_attentions_seed_goes_from_one_definition_to_the_next(device):
    *qkv, grad = [torch.randn(2, 16, 3, 8, device=device).half().transpose(1, 2) for _ in range(4)]
    dropout = 0.0 if device == "cpu" else 0.2
    output, log_sum, *state = run(lambda fd, *xs: fd.ops.sdpfa_fwd(*xs, dropout), *qkv)
    assert [x.dtype for x in state] == [torch.uint64] * 2 and output.stride() == qkv[0].stride()
    leaves = [x.detach().requires_grad_() for x in qkv]
    torch.manual_seed(1)  # as `run` does
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        expected = torch.autograd.grad(F.scaled_dot_product_attention(*leaves, dropout_p=dropout), leaves, grad)
    inputs = [grad, *qkv, output, log_sum]
    for declared in (state, [x.view(torch.int64) for x in state]):
        fd = define(lambda fd, *xs: fd.ops.sdpfa_bwd(*xs[:6], dropout, False, *xs[6:]), *inputs, *declared)
        torch.testing.assert_close(fd.execute(inputs + state), expected, atol=2e-3, rtol=2e-3)


def test_attention_with_a_bias_and_a_mask(device):
    q, k, v, bias = (
        torch.randn(shape, device=device) for shape in [(2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 4), (3, 5, 7)]
    )
    mask = torch.tensor([[[[1, 0, 1, 1, 0, 1, 1]]], [[[1, 1, 0, 0, 1, 1, 0]]]], device=device).bool()

    def write(fd, q, k, v, bias, mask):
        return *fd.ops.sdpfa_fwd(q, k, v, bias, mask, None, True, 0.3)[:2], fd.ops.sdpfa_fwd(q, k, v, mask=mask)[0]

    scores = (q @ k.mT * 0.3 + bias).masked_fill(~mask.expand(2, 1, 5, 7).tril(), -math.inf)
    expected = [scores.softmax(-1) @ v, scores.logsumexp(-1), F.scaled_dot_product_attention(q, k, v, mask)]
    torch.testing.assert_close(run(write, q, k, v, bias, mask), expected, atol=1e-4, rtol=1e-4)


def sorts_and_scans(fd, x, k):
    ops, rounded = fd.ops, fd.ops.round(x)
    sorts = ops.argsort(rounded, 0, True, True), ops.argsort(ops.sum(x), 0), *ops.topk(x * 2.0, k, 1, False, True)
    scans = ops.cummax(x, 1), ops.cummin(ops.cast(x, DataType.Int32), 0), ops.cumsum(x, 1, 5.0)
    return *sorts, *scans, ops.prod(x, DataType.Double)


def test_sorts_and_running_extremes(device):
    fd = define(sorts_and_scans, torch.empty(2, 2), 0)
    for shape, k in [((5, 40), 3), ((5, 40), 7), ((3, 9), 9)]:
        x = torch.randn(shape, device=device) * 2
        sorts = x.round().argsort(dim=0, descending=True, stable=True), x.sum().argsort(), *(x * 2).topk(k, 1, False)
        scans = x.cummax(1).values, x.int().cummin(0).values, x.cumsum(1) + 5
        torch.testing.assert_close(execute(fd, [x, k]), [*sorts, *scans, x.double().prod()])


def grouped_products(fd, a, b, many, ends):
    narrow = fd.ops.slice(a, [0, 1], [16, 14])
    return fd.ops.grouped_mm(narrow, many, ends), fd.ops.grouped_mm(b, a, ends)


def test_grouped_products_of_any_width(device):
    a, b, many = (torch.randn(shape, device=device).bfloat16() for shape in [(16, 24), (24, 16), (2, 13, 5)])
    ends = torch.tensor([8, 16], device=device)

    groups = slice(0, 8), slice(8, 16)
    by_rows = torch.cat([a[rows, 1:14] @ weight for rows, weight in zip(groups, many, strict=True)])
    by_depth = torch.stack([b[:, depth] @ a[depth] for depth in groups])
    torch.testing.assert_close(run(grouped_products, a, b, many, ends), [by_rows, by_depth])


def batch_norm(fd, x, weight, bias, mean, variance, training=True, channels_last=False):
    wide = fd.ops.cast(variance, DataType.Float)
    return fd.ops.batch_norm(x, weight, bias, mean, wide, 0.1, 1e-5, training, channels_last)


@pytest.mark.parametrize(("training", "channels_last"), [(True, False), (True, True), (False, False)])
def test_batch_norm(training, channels_last, device):
    x, (weight, bias, mean) = torch.randn(6, 4, 5, device=device), (torch.randn(4, device=device) for _ in range(3))
    variance, last = torch.rand(4, device=device).half() + 1, -1 if channels_last else 1
    running = mean.clone(), variance.float()
    used = torch.var_mean(x, (0, 2), correction=0) if training else (variance.float(), mean.clone())
    expected = F.batch_norm(x, *running, weight, bias, training).movedim(1, last), used[1], (used[0] + 1e-5).rsqrt()
    inputs = [x.movedim(1, last), weight, bias, mean, variance]
    torch.testing.assert_close(
        define(partial(batch_norm, training=training, channels_last=channels_last), *inputs).execute(inputs), expected
    )
    torch.testing.assert_close([mean, variance], [running[0], running[1].half()])


def round_trip(fd, x):
    return [fd.ops.imag(fd.ops.complex(1.0, x))]


def test_a_complex_number_gives_its_part_back(device):
    x = torch.randn(5, device=device)
    torch.testing.assert_close(run(round_trip, x), [x])


def test_every_op_has_a_case():
    texts = [repr(definition_of(make, make("cpu"))) for make in GROUPS]
    texts.append(repr(define(attention, *[torch.empty(2, 3, 16, 8)] * 4)))
    texts.append(repr(define(distributions, torch.empty(4), 7, 0)))
    matrix, vector = torch.empty(2, 2), torch.empty(2)
    texts.append(repr(define(sorts_and_scans, matrix, 1)))
    texts.append(repr(define(grouped_products, matrix, matrix, torch.empty(2, 2, 2), vector.int())))
    texts.append(repr(define(batch_norm, matrix, *[vector] * 4)))
    texts.append(repr(define(round_trip, vector)))
    assert [name for name in dir(FusionDefinition().ops) if f"fd.ops.{name}(" not in "".join(texts)] == []


def test_sorts_that_fit_need_no_library(device, monkeypatch):
    x = (torch.randn(5, 40, device=device) * 2).round()
    values, places = x.sort(descending=True, stable=True)
    with FusionDefinition() as fd:
        given = fd.define_tensor([-1, 40], contiguity=True, dtype=DataType.Float)
        for result in (*fd.ops.topk(given, 3), fd.ops.argsort(given, 1, True)):
            fd.add_output(result)
    for name in ("topk", "argsort"):
        monkeypatch.setattr(torch.Tensor, name, None)
    torch.testing.assert_close(execute(fd, [x]), [values[:, :3], places[:, :3], places])
