"""Sorts and top-k through `torch.compile`. The reference is eager's stable sort on the CPU, which settles every tie."""

import pytest
import torch
from torch.testing import assert_close

import fx_fuser
from tests.support import programs
from tests.support.watching import Watch, assert_like_eager

DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def awkward(shape, dtype=torch.float32, spread=3):
    """Many ties, and the ends of the dtype's range."""
    x = (torch.randn(shape) * spread).round().long().to(dtype)
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        special = [torch.nan, -torch.nan, torch.inf, -torch.inf, -0.0, info.max, info.min, info.tiny * info.eps]
    else:
        special = [0, 1] if dtype == torch.bool else [torch.iinfo(dtype).min, torch.iinfo(dtype).max]
    places = torch.randint(x.numel(), (3, len(special)))
    x.view(-1)[places] = torch.tensor(special, dtype=dtype)
    return x


def assert_first_in_order(result, x, dim, descending):
    values, places = (whole.narrow(dim, 0, result[0].shape[dim]) for whole in _reference(x, dim, descending))
    assert_close([tensor.cpu() for tensor in result], [values, places], rtol=0, atol=0, equal_nan=True)
    assert torch.equal(result[0].cpu().signbit()[values == 0], values.signbit()[values == 0])


def _reference(x, dim, descending):
    return x.cpu().sort(dim=dim, descending=descending, stable=True)


def run(fn, *args):
    watch = Watch()
    result = watch.compile(fn, fullgraph=True)(*args)
    assert not watch.unfused
    return result, watch


def test_every_dtype_in_both_directions(device):
    xs = [awkward((3, 37), dtype).to(device) for dtype in DTYPES]
    results, _ = run(lambda xs: [(x.sort(), x.sort(stable=True, descending=True)) for x in xs], xs)
    for x, (up, down) in zip(xs, results, strict=True):
        assert_first_in_order(up, x, -1, False)
        assert_first_in_order(down, x, -1, True)


@pytest.mark.parametrize(
    ("shape", "dim", "dtype", "descending"),
    [
        ((70, 2), 1, torch.float32, False),
        ((5, 100, 9), 1, torch.float32, True),
        ((2, 4096), 1, torch.float64, False),
        ((1500, 3), 0, torch.int32, True),
        ((8192,), 0, torch.int64, False),
        ((14, 5000), 1, torch.float32, False),
        ((4100, 2), 0, torch.bfloat16, True),
    ],
    ids=str,
)
def test_a_sort_is_stable_along_any_axis(shape, dim, dtype, descending, device):
    x = awkward(shape, dtype).to(device)
    assert_first_in_order(run(lambda x: x.sort(dim=dim, descending=descending, stable=True), x)[0], x, dim, descending)


@pytest.mark.parametrize(
    ("shape", "k", "dim", "dtype", "largest", "launches"),
    [
        ((1, 64), 8, 1, torch.bfloat16, True, 1),
        ((9, 61), 1, 1, torch.float32, False, 1),
        ((9, 61), 1, 1, torch.float32, True, 1),
        ((300, 11), 5, 0, torch.int64, True, 1),
        ((3, 1000), 300, 1, torch.float32, True, 1),
        ((2, 9001), 50, 1, torch.float32, False, 2),
        ((5000, 2), 3, 0, torch.int8, True, 2),
        ((1, 150001), 64, 1, torch.float32, False, 3),
        ((70, 4100), 7, 1, torch.float16, True, 3),
    ],
    ids=str,
)
def test_top_k_takes_the_earlier_of_equal_elements(shape, k, dim, dtype, largest, launches, device):
    x, watch = awkward(shape, dtype, spread=30).to(device), Watch()
    compiled = watch.compile(lambda x: x.topk(k, dim, largest))
    last = torch.full_like(x, (-torch.inf if largest else torch.nan) if dtype.is_floating_point else -128)
    for case in (x, last):  # the second ties with whatever fills a row up
        assert_first_in_order(compiled(case), case, dim, largest)
    assert not watch.unfused and len(watch.launches) == launches


@pytest.mark.parametrize("shape", [(), (1,), (0, 5), (5, 0), (4, 1)], ids=str)
def test_empty_and_single_element_rows(shape, device):
    def fn(x):
        return *x.sort(), *x.topk(min([1, *shape[-1:]]), largest=False), x.argsort(0, descending=True), x.msort()

    x = torch.randn(shape, device=device)
    assert_close(run(fn, x)[0], fn(x))


def biased_router(scores):
    weights = scores.sigmoid()
    experts = (weights + torch.arange(scores.shape[-1], device=scores.device) / 100).topk(6).indices
    chosen = weights.gather(-1, experts)
    return chosen / (chosen.sum(-1, keepdim=True) + 1e-20), experts


def router_with_its_odds(scores):
    odds = scores.softmax(-1)
    return odds, *odds.topk(2)


def best_of_the_best(x):
    return x.topk(20).values.log_softmax(-1).argmin(-1), x.topk(20).values.var(-1)


@pytest.mark.parametrize(
    "fn", [programs.router, programs.likeliest, biased_router, router_with_its_odds, best_of_the_best]
)
def test_work_before_and_after_shares_the_kernel(fn, device):
    x = torch.randn(37, 128, device=device)
    result, watch = run(fn, x)
    assert_close(result, fn(x))
    assert [len(launch.bodies) for launch in watch.launches] == [1]


def below_the_kth(x):
    return x.masked_fill(x < x.topk(5).values[:, -1:], 0), x - x.topk(1, largest=False).values


def nucleus(x):
    ordered, places = x.sort(descending=True)
    return ordered.softmax(-1).cumsum(-1).gather(-1, places.argsort())


def sorted_in_place(x):
    y = x.detach()
    return y.copy_(y.sort().values + y.flip(-1)) * 2


def weighted_rows(x):
    weights, rows = x[:, :7].topk(3)
    return (weights[..., None] * x[rows]).sum(1), x.topk(4).values.sum(0), x.t().sort(0).values


@pytest.mark.parametrize("fn", [programs.router, below_the_kth, nucleus, sorted_in_place, weighted_rows])
def test_results_gradients_and_layouts_are_eagers(fn, device):
    watch = assert_like_eager(lambda: (fn, [(torch.randn(7, 48, device=device, requires_grad=True),)]))
    assert not watch.unfused


def test_top_k_of_rows_whose_length_varies(device):
    watch = Watch()
    compiled = watch.compile(lambda x: (x * 2).topk(10), dynamic=True)
    for shape in ((3, 40), (5, 300), (2, 5000), (4, 1030), (2, 10), (3, 7001), (2, 300001)):
        x = awkward(shape, spread=30).to(device)
        assert_first_in_order(compiled(x), x * 2, 1, True)
    assert watch.captures == 1 and not watch.unfused


def test_many_rows_whose_length_varies_keep_their_best_groups(device):
    watch = Watch()
    compiled = watch.compile(lambda x: x.topk(5, largest=False), dynamic=True)
    for shape in ((130, 4100), (131, 4099), (2, 3000), (3, 6)):
        x = awkward(shape, spread=30).to(device)
        assert_first_in_order(compiled(x), x, 1, False)


def test_a_k_that_varies(device):
    watch, x = Watch(), awkward((3, 90)).to(device)
    compiled = watch.compile(lambda x, k: x.topk(k))
    for k in (3, 70, 9):
        assert_first_in_order(compiled(x, k), x, 1, True)
    assert not watch.unfused


@pytest.mark.parametrize("fn", [lambda x: x.sin().sort().values, lambda x: x.sin().topk(65).values])
def test_what_does_not_fit_is_a_library_call(fn, device):
    report = fx_fuser.explain(fn, torch.randn(40000, device=device))
    assert len(report.library_calls) == 1 and not report.fallbacks
