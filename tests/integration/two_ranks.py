"""Trains under DDP, FSDP2 or tensor parallelism in several processes, and compares with one eager process."""

import copy
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

from fx_fuser.passes.graph.library import is_collective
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


def train(rank, strategy, device):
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


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gate, self.up, self.down = nn.LayerNorm(16), *(nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        normed = self.norm(x)
        return x + self.down(nn.functional.silu(self.gate(normed)) * self.up(normed))


def train_split_blocks(rank, device, world_size):
    """Tensor parallelism alone, and then with the sequence split too and FSDP2 on top."""
    mesh = init_device_mesh(device, (world_size // 2, 2), mesh_dim_names=("data", "tensor"))
    for is_sharded in (False, True):
        torch.manual_seed(0)
        reference, watch = nn.Sequential(Gated(), Gated()).to(device), Watch()
        model, split = copy.deepcopy(reference), Shard(1) if is_sharded else None
        for block in model:
            plan = {name: ColwiseParallel(input_layouts=split) for name in ("gate", "up")}
            plan |= {"down": RowwiseParallel(output_layouts=split)} | ({"norm": SequenceParallel()} if split else {})
            parallelize_module(block, mesh["tensor"], plan).compile(backend=watch)
            if is_sharded:
                fully_shard(block, mesh=mesh["data"])
        batches = torch.randn(world_size // 2, 2, 6, 16, device=device)
        own = (lambda x: x[rank // 2].chunk(2, 1)[rank % 2]) if is_sharded else (lambda x: x)
        got, want = model(own(batches)), reference(batches)
        assert_close(got, own(want))
        (got.square().sum() * (world_size // 2 if is_sharded else 1)).backward()  # FSDP2 averages the gradients
        want.square().sum().backward()
        gradients = (p.grad.full_tensor() if isinstance(p.grad, DTensor) else p.grad for p in model.parameters())
        assert_close(list(gradients), [p.grad for p in reference.parameters()])
        watch.assert_fused()
        assert any(is_collective(op) for op in watch.unfused)


def main(rank, world_size, device, rendezvous, *strategies):
    dist.init_process_group("gloo", f"file://{rendezvous}", timedelta(seconds=200), world_size=world_size, rank=rank)
    for strategy in strategies:
        torch.compiler.reset()
        if strategy == "tensor_parallel":  # the only one that takes four ranks too
            train_split_blocks(rank, device, world_size)
        else:
            train(rank, strategy, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    ranks = int(sys.argv[1])
    torch.multiprocessing.spawn(main, (ranks, *sys.argv[2:]), nprocs=ranks)
