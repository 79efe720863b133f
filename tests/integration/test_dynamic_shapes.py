"""Sizes that change from call to call, and sizes past 32 bits."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from tests.support.watching import assert_close, assert_like_eager, needs_gpu


def normalize(x, gain):
    return (F.layer_norm(x, x.shape[-1:]) * gain).softmax(-1).sum(0)


def calls(shapes, device):
    return [tuple(torch.randn(s, device=device, requires_grad=True) for s in (shape, shape[-1:])) for shape in shapes]


@pytest.mark.parametrize(("dynamic", "captures"), [(None, 2), (True, 1)], ids=["automatic", "from_the_start"])
def test_one_graph_serves_all_sizes(dynamic, captures, device):
    shapes = [(6, 32), (9, 40), (130, 40), (7, 33)]
    watch = assert_like_eager(lambda: (normalize, calls(shapes, device)), dynamic=dynamic)
    watch.assert_fused()
    assert watch.captures == captures


def test_mark_dynamic(device):
    def build():
        arguments = calls([(6, 32), (9, 32), (300, 32)], device)
        torch._dynamo.mark_dynamic(arguments[0][0], 0)
        return normalize, arguments

    watch = assert_like_eager(build)
    watch.assert_fused()
    assert watch.captures == 1


def test_python_numbers_that_change(device):
    def build():
        x = torch.randn(5, 12, device=device)
        return lambda x, scale, k: (x * scale)[:, :k] + k, [(x, 0.1 * k, k) for k in (2, 3, 4, 7, 11)]

    watch = assert_like_eager(build)
    assert watch.launches and watch.captures == 2


def test_sizes_that_depend_on_data(device):
    def fn(x, limit):
        rows = x[(x[:, 0] > limit).nonzero()[:, 0]]
        return rows.exp() * 2, rows.sum(0)

    def build():
        x = torch.randn(40, 8, device=device)
        x[7, 0] = 50
        return fn, [(x, torch.tensor(limit, device=device)) for limit in (0.0, 99.0, 20.0, -99.0)]

    watch = assert_like_eager(build, fullgraph=True)
    watch.assert_fused(["nonzero"])
    assert watch.captures == 1


class Block(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.norm, self.qkv = nn.RMSNorm(width), nn.Linear(width, 3 * width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        place = torch.arange(x.shape[1], device=x.device)
        weights = (q @ k.mT / 3).masked_fill(place[:, None] < place, -torch.inf).softmax(-1)
        x = x + (weights @ v).transpose(1, 2).flatten(2)
        gate, value = self.up(self.norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * value)


@torch.no_grad()
def test_many_sequence_lengths_need_few_variants(device, watch):
    block = Block().to(device)
    inputs = [torch.randn(1, length, 16, device=device) for length in (torch.randperm(200) + 1).tolist()]
    counter = CompileCounterWithBackend("aot_eager")
    baseline = torch.compile(block, backend=counter)
    for x in inputs:
        baseline(x)
    torch.compiler.reset()

    compiled = watch.compile(block)
    for x in inputs:
        assert_close(compiled(x), block(x))
    watch.assert_fused()
    assert watch.captures <= counter.frame_count
    assert max(len(segment.variants) for segment in watch.segments) <= 6


HUGE = {
    "pointwise": lambda x: x * 3 + 1,
    "transpose": lambda x: x.t().contiguous(),
    "rows": lambda x: x.amax(1) - x[:, -1],
    "columns": lambda x: x.sum(0, dtype=torch.int8),
    "position": lambda x: x.argmax(),
    "gather": lambda x: x[torch.arange(x.shape[0] - 3, x.shape[0], device=x.device)] + 1,
}


@needs_gpu
@pytest.mark.parametrize("name", HUGE)
def test_more_than_two_to_the_31_elements(name, watch):
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of free GPU memory")
    compiled = watch.compile(HUGE[name], dynamic=True)
    for rows in (100, 2**16 + 3):  # a variant with 32-bit indices comes first, and must not serve the second call
        x = torch.randint(-100, 100, (rows, 2**15), dtype=torch.int8, device="cuda")
        x[-1, -5] = 127
        assert torch.equal(compiled(x), HUGE[name](x))
    watch.assert_fused()
    del x
    torch.cuda.empty_cache()
