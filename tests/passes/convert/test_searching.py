"""Searches, histograms, masked writes and grid sampling through the backend, on awkward inputs."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from tests.support.watching import Watch, assert_like_eager

on_the_emulator = pytest.mark.skipif(torch.cuda.is_available(), reason="a device-side assert ends the use of the GPU")


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_search_treats_ties_and_nans_as_eager_does(dynamic, device):
    def fn(edges, x):
        rows = torch.stack([edges, edges + 1])
        return torch.bucketize(x, edges), torch.searchsorted(rows, x, side="right"), torch.searchsorted(edges, 3)

    def build():
        x = torch.tensor([[-torch.inf, 0, 1, 2, 3], [4, 5, 6, torch.inf, torch.nan]], device=device)
        edges = ([1, 3, 3, 5, torch.inf, torch.nan], [1.0, 2, 2, 2, 3, 4, 4, 9, 9])
        return fn, [(torch.tensor(row, device=device), x) for row in edges]

    assert_like_eager(build, dynamic=dynamic).assert_fused()


@pytest.mark.parametrize(("count", "bins"), [(100, 7), (5000, 1024)], ids=["comparisons", "atomics"])
def test_a_histogram_leaves_out_what_lies_outside(count, bins, device):
    def fn(x):
        return torch.histc(x.where(x != 3, torch.nan), bins, -32, 32), torch.histc(x, bins), torch.histc(x * 0, bins)

    def build():
        x = torch.randint(-64, 65, (count,), device=device).float()
        x[:3] = torch.tensor([-64, 64, 32])
        return fn, [(x,)]

    assert_like_eager(build).assert_fused()


def counts_of_eight(x, weights=None):
    counts = torch.bincount(x, weights, minlength=8)
    torch._check(len(counts) == 8)
    return counts.cumsum(0)


def first_eight_counts(x, weights=None):
    return torch.bincount(x, weights, minlength=8)[:8] * 2


@pytest.mark.parametrize(("fn", "stop"), [(counts_of_eight, 7), (first_eight_counts, 12)])
def test_a_bincount_of_known_length_is_fused(fn, stop, device):
    def build():
        return fn, [(torch.randint(0, stop, (50,), device=device),)]

    assert_like_eager(build, fullgraph=True).assert_fused()


@pytest.mark.parametrize(
    ("fn", "on_aten"),
    [(counts_of_eight, []), (first_eight_counts, ["bincount"]), (lambda x, w: x.bincount(w).sin(), ["bincount"])],
)
def test_a_bincount_with_weights_has_their_dtype(fn, on_aten, device):
    def build():
        return fn, [(torch.randint(0, 7, (50,), device=device), torch.randn(50, device=device))]

    assert_like_eager(build, fullgraph=True).assert_fused(on_aten)


def assign(x, mask, rows):
    x = x.clone()
    x[:, mask] = rows
    return x


def test_a_mask_takes_one_value_for_each_element_or_one_for_all(device):
    def build():
        x, mask = torch.randn(2, 3, 4, 5, device=device), torch.arange(12, device=device).view(3, 4) % 5 == 1
        return assign, [(x, mask, torch.randn(shape, device=device)) for shape in ((2, 3, 5), (3, 1), (5,))]

    assert_like_eager(build, dynamic=False).assert_fused()


@on_the_emulator
@pytest.mark.parametrize(
    ("fn", "arguments"),
    [
        (lambda n: torch.repeat_interleave(n, output_size=4), [[1, 2]]),
        (lambda n: torch.repeat_interleave(n, output_size=4), [[5, -1]]),
        (counts_of_eight, [[1, 8]]),
        (first_eight_counts, [[1, -1]]),
        (torch.histc, [[1, torch.inf]]),
        (assign, [[[1, 2, 3]], [True, True, True], [4, 5]]),
    ],
)
def test_what_eager_refuses_is_an_assert(fn, arguments):
    with pytest.raises(Exception, match="out of range"):
        Watch().compile(fn, fullgraph=True)(*map(torch.tensor, arguments))


@pytest.mark.parametrize(("mode", "rank"), [("bilinear", 2), ("nearest", 2), ("bicubic", 2), ("bilinear", 3)])
def test_grid_sample_has_every_padding_with_its_gradients(mode, rank, device):
    def fn(image, grid):
        options = itertools.product(("zeros", "border", "reflection"), (False, True))
        return [F.grid_sample(image, grid, mode, padding, at_corners) for padding, at_corners in options]

    def build():
        image = torch.randn(2, 3, *(4, 5, 1)[:rank], device=device, requires_grad=True)
        return fn, [(image, (torch.randn(2, *(3, 2, 2)[:rank], rank, device=device) * 1.5).requires_grad_())]

    assert_like_eager(build).assert_fused()


@pytest.mark.parametrize("dim", [0, 2])
def test_weight_norm_is_fused_with_its_gradients(dim, device):
    def build():
        direction = torch.randn(4, 5, 6, device=device, requires_grad=True)
        length = torch.norm_except_dim(torch.randn_like(direction), 2, dim).requires_grad_()
        return (lambda v, g: torch._weight_norm(v, g, dim)), [(direction, length)]

    assert_like_eager(build).assert_fused()
