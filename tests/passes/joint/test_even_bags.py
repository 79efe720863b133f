import pytest
import torch
import torch.nn.functional as F

from tests.support.watching import assert_like_eager


def leaf(*shape, device):
    return torch.randn(shape, device=device, requires_grad=True)


@pytest.mark.parametrize(
    ("mode", "padding", "dynamic"), [("mean", None, False), ("mean", 2, True), ("sum", 2, False), ("sum", None, True)]
)
def test_bags_of_one_size_are_fused_with_their_gradients(mode, padding, dynamic, device):
    def fn(ids, table, weights):
        weights = weights if mode == "sum" and padding else None
        return F.embedding_bag(ids, table, mode=mode, padding_idx=padding, per_sample_weights=weights).tanh()

    def arguments(bags, size):
        ids = torch.randint(0, 7, (bags, size), device=device)
        ids[1] = 2  # all padding
        return ids, leaf(7, 10, device=device), leaf(bags, size, device=device)

    watch = assert_like_eager(lambda: (fn, [arguments(12, 8), arguments(5, 3)][: 1 + dynamic]), dynamic=dynamic)
    watch.assert_fused()


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("has_last_offset", [False, True])
def test_bags_of_any_sizes_have_a_fused_backward(mode, has_last_offset, device):
    def fn(ids, table, offsets):
        return F.embedding_bag(ids, table, offsets, mode=mode, include_last_offset=has_last_offset)

    def build():
        offsets = torch.tensor([0, 0, 4, 4, 5, 11], device=device)
        return fn, [(torch.randint(0, 7, (11,), device=device), leaf(7, 10, device=device), offsets)]

    assert_like_eager(build).assert_fused(fallbacks=["_embedding_bag"])


@pytest.mark.parametrize("size", [1, 3])
def test_a_backward_on_aten_gets_what_the_forward_would_have_left_it(size, device):
    def fn(ids, table):
        return F.embedding_bag(ids, table, mode="mean", scale_grad_by_freq=True, padding_idx=0)

    def build():
        return fn, [(torch.randint(0, 7, (6, size), device=device), leaf(7, 10, device=device))]

    assert_like_eager(build).assert_fused(fallbacks=["_embedding_bag_backward"])
