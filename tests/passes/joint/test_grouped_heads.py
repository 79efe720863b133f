"""A repeat of the KV heads is folded into attention, with eager's values, gradients and strides."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from fx_fuser.passes.graph.schemas import named_arguments
from tests.support.watching import Watch, needs_gpu, observe

BATCH, HEADS, KV_HEADS, LENGTH, WIDTH = 2, 6, 2, 24, 64


def expanded(x):
    batch, heads, length, width = x.shape
    return x[:, :, None].expand(batch, heads, HEADS // KV_HEADS, length, width).reshape(batch, -1, length, width)


def interleaved(x):
    return x.repeat_interleave(HEADS // KV_HEADS, dim=1)


def before_the_transpose(x):
    return x.transpose(1, 2).repeat_interleave(HEADS // KV_HEADS, dim=2).transpose(1, 2)


def in_float64(x):
    return expanded(x.double()).to(x.dtype)


def tiled(x):
    """Head 1 follows head 0, so this is no repeat of each head."""
    return x.repeat(1, HEADS // KV_HEADS, 1, 1)


def randn(heads, length, device, requires_grad=False):
    """Laid out as a projection leaves it."""
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    x = torch.randn(BATCH, length, heads, WIDTH, device=device, dtype=dtype)
    return x.transpose(1, 2).requires_grad_(requires_grad)


def heads_seen(fn, *calls, **settings):
    """Hold each call to eager. Returns the query's and the key's number of heads in each call of attention."""
    watch = Watch()
    compiled = watch.compile(fn, fullgraph=True, **settings)
    for build in calls:
        (got, layout), (want, expected_layout) = (observe(run, seeded(build)) for run in (compiled, fn))
        tolerance = 0.05 if got[0].is_cuda else 1e-4
        torch.testing.assert_close(got, want, atol=tolerance, rtol=tolerance)
        assert layout == expected_layout
    nodes = (step for graph in watch.graphs for step in graph.steps if isinstance(step, torch.fx.Node))
    given = [named_arguments(node) for node in nodes if "scaled_dot_product" in str(node.target)]
    return [tuple(int(call[name].meta["val"].shape[1]) for name in ("query", "key")) for call in given]


def seeded(build):
    torch.manual_seed(0)
    return build()


def training(device, length=LENGTH):
    return lambda: [randn(heads, length, device, requires_grad=True) for heads in (HEADS, KV_HEADS, KV_HEADS)]


@pytest.mark.parametrize(
    ("repeat", "heads"),
    [*((way, KV_HEADS) for way in (expanded, interleaved, before_the_transpose, in_float64)), (tiled, HEADS)],
)
def test_forward_and_backward_take_the_heads_as_they_are(repeat, heads, device):
    def fn(q, k, v):
        q = q.contiguous() if repeat is tiled else q  # see below, on cuDNN's backward plan
        return F.scaled_dot_product_attention(q, repeat(k.sin()), repeat(v), is_causal=True)

    assert heads_seen(fn, training(device)) == [(HEADS, heads)] * 2


def test_symbolic_lengths_are_folded(device):
    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, expanded(k), interleaved(v))

    assert heads_seen(fn, training(device), training(device, 40))[-2:] == [(HEADS, KV_HEADS)] * 2


def test_a_backward_whose_gradient_has_another_reader_keeps_the_repeat(device):
    def fn(q, k, v):
        # Torch 2.11 keeps cuDNN's backward plan by the operands' strides and not the gradient's, so give it one layout.
        keys = expanded(k)
        return F.scaled_dot_product_attention(q.contiguous(), keys, expanded(v)) + keys

    assert heads_seen(fn, training(device)) == [(HEADS, KV_HEADS), (HEADS, HEADS)]


def decode(q, k, v, keys, values, position, mask):
    keys.index_copy_(2, position, k)
    values.index_copy_(2, position, v)
    return F.scaled_dot_product_attention(q, expanded(keys), expanded(values), attn_mask=mask)


def decoding(device, mask_heads=1, offset=0):
    def build():
        fresh = [randn(heads, 1, device) for heads in (HEADS, KV_HEADS, KV_HEADS)]
        caches = [randn(KV_HEADS, LENGTH, device).contiguous() for _ in range(2)]
        caches = [torch.cat([x.new_zeros(offset), x.flatten()])[offset:].view(x.shape) for x in caches]
        mask = torch.rand(BATCH, mask_heads, 1, LENGTH, device=device) < 0.7
        return [*fresh, *caches, torch.tensor([5], device=device), mask]

    return build


@pytest.mark.parametrize(("mask_heads", "dynamic"), [(1, False), (HEADS, False), (1, True)])
def test_decoding_reads_the_cache_as_it_is(mask_heads, dynamic, device):
    assert [keys for _, keys in heads_seen(decode, decoding(device, mask_heads), dynamic=dynamic)] == [KV_HEADS]


def test_a_repeat_may_cover_only_part_of_a_group(device):
    def fn(q, k):
        return F.scaled_dot_product_attention(q, interleaved(k), interleaved(k), enable_gqa=True)

    assert heads_seen(fn, lambda: [randn(2 * HEADS, 1, device), randn(KV_HEADS, LENGTH, device)]) == [(12, KV_HEADS)]


def test_attention_reads_the_keys_from_before_a_later_write(device):
    def fn(q, k):
        keys = expanded(k)
        k.mul_(2)
        return F.scaled_dot_product_attention(q, keys, keys)

    assert heads_seen(fn, lambda: [randn(HEADS, 3, device), randn(KV_HEADS, LENGTH, device)]) == [(HEADS, KV_HEADS)]


def test_a_cache_may_turn_up_misaligned(device):
    assert [keys for _, keys in heads_seen(decode, decoding(device), decoding(device, offset=1))] == [KV_HEADS]


@needs_gpu
@pytest.mark.parametrize("kernel", ["CUDNN_ATTENTION", "EFFICIENT_ATTENTION", "FLASH_ATTENTION"])
def test_each_kernel_gets_what_it_takes(kernel):
    def fn(q, k, v, mask=None):
        return F.scaled_dot_product_attention(q, expanded(k), expanded(v), attn_mask=mask)

    def masks(length):
        return [] if kernel == "FLASH_ATTENTION" else [torch.rand(BATCH, 1, length, LENGTH, device="cuda") < 0.7]

    def one_position():
        return [randn(HEADS, 1, "cuda"), randn(KV_HEADS, LENGTH, "cuda"), randn(KV_HEADS, LENGTH, "cuda"), *masks(1)]

    with sdpa_kernel(getattr(SDPBackend, kernel)):
        heads = HEADS if kernel == "EFFICIENT_ATTENTION" else KV_HEADS
        assert heads_seen(fn, lambda: [*training("cuda")(), *masks(LENGTH)]) == [(HEADS, heads)] * 2
        queries = KV_HEADS if kernel == "EFFICIENT_ATTENTION" else HEADS  # it takes a group as positions
        assert heads_seen(fn, one_position, dynamic=False) == [(queries, KV_HEADS)]
