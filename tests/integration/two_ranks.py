"""Trains under DDP or FSDP2 in two processes, and compares with one eager process that sees both batches."""

import copy
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.support.watching import Watch, assert_close

WIDTH = 512  # a weight then fills a bucket of 1 MiB


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + nn.functional.gelu(self.linear(self.norm(x)))


def with_ddp(model, watch, device):
    # Dynamo splits the graph at the buckets, to overlap the reductions with the backward.
    return watch.compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))


def with_fsdp(model, watch, device):
    mesh = init_device_mesh(device, (2,))
    for block in model:
        block.compile(backend=watch)
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(rank, strategy, device, rendezvous):
    dist.init_process_group("gloo", f"file://{rendezvous}", timedelta(seconds=200), world_size=2, rank=rank)
    torch.manual_seed(0)
    reference, watch = nn.Sequential(Block(), Block()).to(device), Watch()
    model = {"ddp": with_ddp, "fsdp": with_fsdp}[strategy](copy.deepcopy(reference), watch, device)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.5) for each in (model, reference)]
    for batches in torch.randn(3, 2, 6, WIDTH, device=device):
        model(batches[rank]).square().mean().backward()
        reference(batches).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for got, want in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(*((got.to_local(), want.chunk(2)[rank]) if strategy == "fsdp" else (got, want)))
    watch.assert_fused()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(train, tuple(sys.argv[1:]), nprocs=2)
