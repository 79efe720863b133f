"""A write to part of a tensor costs that part."""

import pytest
import torch

import fx_fuser
from fx_fuser.passes.convert.rules.regions import PUT_REGION
from tests.support.watching import assert_close, assert_like_eager


def flattened(cache, slots, rows):
    cache.view(-1, 16)[slots] = rows * 2
    cache[1].index_copy_(0, slots, rows)
    return rows @ cache[1, :16]


def transposed_and_strided(cache, slots, rows):
    cache.transpose(0, 2)[:, 1::2].chunk(2, 1)[1].index_fill_(1, slots, 7)
    cache.unbind(0)[2].t()[None].squeeze(0).diagonal(-1).index_add_(0, slots, rows[:, 0])
    cache[:, 9:].permute(1, 2, 0)[..., 0].scatter_(0, slots[:, None].expand(2, 16), rows)


def reading_what_it_writes(cache, slots, rows):
    cache[2][slots] += rows
    cache[0, slots + 1] = cache[1, slots]
    cache[1, :2] = cache[1, 1:3] * 2
    return cache[0, :8].sum(0)


def one_tensor_for_all_layers(cache, slots, rows):
    for layer in range(3):
        cache[layer, slots] = rows
        cache[layer, 20:22] = rows + 1
        rows = (rows @ cache[layer, 12:28]).tanh()
    return rows


def a_column(cache, slots, rows):
    cache[0, :, 3] = rows[0, 0]


def arguments(device, length=1024):
    cache = torch.randn(4, length, 16, device=device)[1:]
    return cache, torch.tensor([3, 13], device=device), torch.randn(2, 16, device=device)


def bytes_moved(fn, *args):
    report = fx_fuser.explain(fn, *args)
    assert not report.fallbacks
    return sum(kernel.bytes for kernel in report.kernels)


WRITES = [flattened, transposed_and_strided, reading_what_it_writes, one_tensor_for_all_layers, a_column]


@pytest.mark.parametrize("fn", WRITES)
def test_a_write_through_views_touches_only_what_it_writes(fn, device):
    assert_like_eager(lambda: (fn, [arguments(device)]), fullgraph=True)
    assert bytes_moved(fn, *arguments(device)) < arguments(device)[0].nbytes / 10


@pytest.mark.parametrize("fn", [flattened, one_tensor_for_all_layers])
def test_with_symbolic_sizes(fn, device):
    watch = assert_like_eager(lambda: (fn, [arguments(device, n) for n in (1024, 1100, 1200)]), fullgraph=True)
    written = [buffer for launch in watch.launches for body in launch.bodies for buffer in body.part.writes]
    assert watch.captures == 2 and all(x.role == "in" or x.span <= 64 for x in written)


def directly(cache, slots, rows):
    cache[:, slots] = rows
    return rows @ cache[1, :16]


def read_across_the_gaps(cache, slots, rows):
    cache[:, slots] = rows
    return cache.reshape(-1, 32)[:2] @ rows.repeat(1, 2).t()


@pytest.mark.parametrize("fn", [flattened, directly, read_across_the_gaps])
def test_an_input_with_gaps(fn, device, watch):
    _, slots, rows = arguments(device)
    pool = torch.randn(3, 1024, 2, 16, device=device)
    expected_pool = pool.clone()
    expected = fn(expected_pool[:, :, 1], slots, rows)
    assert_close((watch.compile(fn)(pool[:, :, 1], slots, rows), pool), (expected, expected_pool))
    assert fn is read_across_the_gaps or bytes_moved(fn, pool[:, :, 1], slots, rows) < pool.nbytes / 20


def test_a_complex_input_with_gaps(device, watch):
    def fn(cache, slots, rows):
        cache.view(-1, 16)[slots] = rows
        return rows @ cache[0]

    pool, rows = (torch.randn(shape, dtype=torch.complex64, device=device) for shape in ((3, 16, 2, 16), (2, 16)))
    expected_pool, slots = pool.clone(), arguments(device)[1]
    expected = fn(expected_pool[:, :, 1], slots, rows)
    assert_close((watch.compile(fn)(pool[:, :, 1], slots, rows), pool), (expected, expected_pool))


def test_an_augmented_assignment_writes_once(device):
    def layer(cache, slots, rows):
        cache[1] += rows[0]

    def stretch(cache, slots, rows):
        cache[:, 8:16] += rows[0]

    assert len(assert_like_eager(lambda: (layer, [arguments(device)])).launches) == 2
    assert bytes_moved(layer, *arguments(device)) < 4.1 * arguments(device)[0][1].nbytes
    assert len(assert_like_eager(lambda: (stretch, [arguments(device)])).launches) == 1


def test_a_position_that_changes(device, watch):
    def fn(cache, position, rows):
        cache[:, position : position + 2] = rows
        return rows @ cache[1, :16]

    (cache, _, rows), compiled = arguments(device), watch.compile(fn)
    expected_cache = cache.clone()
    for position in (2, 4, 9, 1022):
        assert_close((compiled(cache, position, rows), cache), (fn(expected_cache, position, rows), expected_cache))
    assert any(node.target is PUT_REGION for node in watch.graphs[-1].steps[-1].graph.nodes)


def test_old_values_are_read_before_they_go(device):
    def fn(cache, slots, rows):
        old, whole = cache[1, slots], cache.clone()
        cache[1].index_copy_(0, slots, rows)
        between = cache[1, :16] * 2
        product = rows @ cache[1, :16]
        cache.view(-1, 16)[slots + 1024] = product + old
        return old + cache[1, slots], between, whole

    assert_like_eager(lambda: (fn, [arguments(device)]))


TABLE = torch.arange(64.0).view(8, 8)


@torch.library.custom_op("updates::table", mutates_args=())
def table(like: torch.Tensor) -> torch.Tensor:
    return TABLE.to(like.device)


table.register_fake(torch.empty_like)


def test_a_tensor_that_a_custom_op_keeps_is_not_reused(device):
    def fn(x, slots):
        kept = table(x)
        return x @ kept.index_fill(0, slots, -1)

    assert_like_eager(lambda: (fn, [(torch.randn(8, 8, device=device), torch.tensor([2], device=device))]))
    assert TABLE.min() == 0


def test_a_new_tensor_is_updated_between_calls_to_aten(device):
    def fn(cache, slots, rows):
        state, seen = torch.zeros_like(cache[0]), []
        for step in range(3):
            state = state.index_add(0, slots + step, rows)
            seen.append(state[:20] * 2)
            rows = (rows @ state[:16]).tanh() + 1
        return rows, seen

    assert_like_eager(lambda: (fn, [arguments(device)]))
    assert bytes_moved(fn, *arguments(device)) < 1.5 * arguments(device)[0][0].nbytes


def test_an_index_is_checked_against_the_view(device, watch):
    if device == "cuda":
        pytest.skip("a device-side assert would end the process")
    cache, _, rows = arguments(device)
    with pytest.raises(IndexError):
        watch.compile(lambda slots: cache[0, :1].index_copy_(0, slots, rows[:1]).sum())(torch.tensor([1]))


def recurrence(a, b):
    out = a.clone()
    for k in range(1, 24):
        out[k] = out[k - 1] * b[k] + a[k]
    return out


def triangular(a, b):
    out = a.clone()
    for k in range(1, 24):
        out[k, :k] = out[k - 1, :k] * b[k, :k] + out[:k, 0].sum(0)
    return out


def through_matmuls(a, b):
    out = torch.zeros_like(a)
    for k in range(1, 24):
        out[:, k] = (out[:, k - 1] @ b[0, :20]).tanh() + a[:, k]
    return out


@pytest.mark.parametrize("fn", [recurrence, triangular, through_matmuls])
def test_filling_a_tensor_costs_its_pieces(fn, device):
    def build():
        return fn, [(torch.randn(24, 24, 20, device=device), torch.rand(24, 24, 20, device=device) / 2)]

    watch = assert_like_eager(build)
    a, b = build()[1][0]
    assert bytes_moved(fn, a, b) < 8 * a.nbytes
    assert fn is not recurrence or len(watch.launches) <= 3


def test_gradients_of_a_filled_tensor(device):
    def fn(a, weight):
        out = torch.zeros_like(a)
        for k in range(1, 4):
            out[k] = (out[k - 1].clone() @ weight + a[k]).tanh() @ weight
        return out

    shapes = (12, 32, 16), (16, 16)
    assert_like_eager(lambda: (fn, [[(torch.randn(x, device=device) / 4).requires_grad_() for x in shapes]]))


def test_put_region_on_aten():
    base, new = torch.randn(4, 8), torch.randn(4)
    expected = base.clone()
    expected[2, ::2] = new
    assert_close(PUT_REGION(base, None, new, [8, 1], [0, 1], [2], 16), expected)
