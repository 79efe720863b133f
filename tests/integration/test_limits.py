"""Graphs far larger than a kernel can be are cut, with no recursion error."""

import struct

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fx_fuser import FusionDefinition
from fx_fuser.frontend.graph import FusedSegment, fuse_graph
from fx_fuser.options import Options

PARAMETER_BYTES = 4096  # what every CUDA driver takes


def check(fn, *inputs):
    gm = make_fx(fn, tracing_mode="fake")(*inputs)
    fused = fuse_graph(gm.graph, Options(), guarded=True)
    assert not fused.refusals
    segments = [step.compiled for step in fused.steps if isinstance(step, FusedSegment)]
    kernels = [launch.kernel for segment in segments for launch in segment.variants[0].program.launches]
    assert max(struct.calcsize(kernel.signature) for kernel in kernels) <= PARAMETER_BYTES
    assert torch.equal(torch.fx.GraphModule(gm, fused.graph)(*inputs), fn(*inputs))


def test_a_chain_of_5000_ops(device):
    def chain(x):
        for _ in range(2500):
            x = x * 3 + 1
        return x

    check(chain, torch.arange(64, device=device))


def test_a_chain_of_1500_views(device):
    def chain(x):
        for _ in range(1501):
            x = x.t()
        return x + 1

    check(chain, torch.randn(4, 8, device=device))


def test_a_cat_of_1000_tensors(device):
    check(lambda *pieces: torch.cat(pieces), *(torch.randn(2, 4, device=device) for _ in range(1000)))


def test_a_tensor_of_rank_24(device):
    x = torch.randint(9, [2, 1] * 12, device=device)
    check(lambda x: (x.permute(*reversed(range(24))) * 2).sum(tuple(range(1, 24, 4))), x)


@pytest.mark.parametrize("step", [lambda x: x, lambda x: x + 1], ids=["alone", "between ops"])
@pytest.mark.parametrize("start", [lambda x: x, lambda x: torch.arange(60, device=x.device)], ids=["input", "arange"])
def test_a_chain_of_reshapes_that_never_simplify(device, start, step):
    def chain(x):
        x = start(x).view(6, 10)
        for _ in range(60):
            x = step(x.t().reshape(6, 10))
        return x + 1

    check(chain, torch.randperm(60, device=device))


def test_a_definition_that_joins_1000_tensors_of_open_sizes():
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.cat([fd.define_tensor([-1, -1]) for _ in range(1000)], 0))
    launches = fd.launches_for([torch.empty(2 + piece % 5, 8, device="meta") for piece in range(1000)])
    assert sum(len(launch.bodies) for launch in launches) == 1000
