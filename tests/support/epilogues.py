"""Large matmuls with the work that follows them, as plain PyTorch, and a way to have small ones tiled too."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
import torch.nn.functional as F

from fx_fuser.passes.convert import matmuls
from fx_fuser.schedule import gain
from fx_fuser.schedule.schedulers import tiles
from tests.support.programs import rms_norm, rope


@contextmanager
def always_tiled(*feeds):
    """Every large matmul that a kernel of ours can run gets one, with one of these feeds, however little it gains."""
    with (
        patch.object(matmuls, "LEAST_TILED", 1),
        patch("fx_fuser.passes.partition.matmuls.is_awkward", lambda node: True),
        patch.object(gain, "apart_microseconds", lambda problem, part: 1e6),
        patch.object(tiles, "FEEDS", feeds or tiles.FEEDS),
    ):
        yield


def linear_gelu(x, weight, bias):
    return F.gelu(F.linear(x, weight, bias))


def gate(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def interleaved_gate(x, weight):
    both = x @ weight
    return both[:, ::2].sigmoid() * both[:, 1::2]


def rotated_heads(x, weight, cos, sin):
    return rope(F.linear(x, weight).unflatten(-1, (-1, cos.shape[-1])).transpose(1, 2), cos, sin)


def normed_heads(x, weight, gain):
    return rms_norm(F.linear(x, weight).unflatten(-1, (-1, len(gain))), gain)


def low_rank_branch(x, weight, narrow, wide):
    return F.linear(x, weight) + F.linear(narrow, wide) * 2


def gelu_gradient(gradient, weight, saved):
    inner = torch.ops.aten.gelu_backward(gradient @ weight, saved)
    return inner, inner.sum(0)


def nearest(x, centroids, offsets):
    return (x @ centroids.T - offsets).max(1)


def logits_and_normalizer(x, weight):
    logits = F.linear(x, weight)
    return logits, logits.float().logsumexp(1)


def window_odds(q, k, bias):
    return (q @ k.mT + bias).softmax(-1)
