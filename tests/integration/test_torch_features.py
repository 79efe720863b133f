"""The rest of PyTorch, around a compiled function."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.watching import assert_close, assert_like_eager, needs_gpu, observe


def centred(x):
    return (x - x.mean(-1, keepdim=True)).tanh() + x.sum(0)


def mlp(device):
    return nn.Sequential(nn.Linear(16, 40), nn.LayerNorm(40), nn.GELU(), nn.Linear(40, 8), nn.Softmax(-1)).to(device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(dtype, device, watch):
    model, x = mlp(device), torch.randn(12, 16, device=device, requires_grad=True)

    def run(forward):
        with torch.autocast(device, dtype):
            y = forward(x)
        return y, *torch.autograd.grad(y[:, 0].sum(), [x, *model.parameters()])

    for got, want in zip(run(watch.compile(model)), run(model), strict=True):
        assert got.dtype == want.dtype
        assert (got - want).norm() <= 2 * torch.finfo(dtype).eps * want.norm()
    watch.assert_fused()


def test_channels_last(device):
    def build():
        layers = nn.Conv2d(4, 8, 3, bias=False), nn.BatchNorm2d(8), nn.SiLU(), nn.MaxPool2d(2), nn.Upsample(None, 2)
        model = nn.Sequential(*layers).to(device, memory_format=torch.channels_last)
        return model, [(torch.randn(3, 10, 12, 4, device=device).permute(0, 3, 1, 2).requires_grad_(),)]

    assert_like_eager(build).assert_fused()


def test_inference_mode(device):
    def fn(x, total):
        return centred(x) + total.add_(x[0])

    with torch.inference_mode():
        watch = assert_like_eager(lambda: (fn, [(torch.randn(7, 20, device=device), torch.ones(20, device=device))]))
    watch.assert_fused()


def test_graph_breaks(device):
    def fn(x):
        y = x.exp()
        return centred(y) if y.mean() > 3 else y.cos() * x

    def build():
        return fn, [((torch.randn(7, 20, device=device) + shift).requires_grad_(),) for shift in (-1, 2)]

    watch = assert_like_eager(build)
    watch.assert_fused()
    assert watch.captures == 3


def test_activation_checkpointing(device):
    def fn(x, weight):
        return checkpoint(lambda x: F.gelu(centred(x) @ weight), x, use_reentrant=False).square()

    def build():
        return fn, [tuple(torch.randn(shape, device=device, requires_grad=True) for shape in ((7, 20), (20, 12)))]

    assert_like_eager(build, fullgraph=True).assert_fused()


def test_backward_twice_over_a_retained_graph(device, watch):
    x = torch.randn(7, 20, device=device, requires_grad=True)
    loss = watch.compile(centred)(x).square().sum()
    gradients = [torch.autograd.grad(loss, x, retain_graph=True) for _ in range(2)]
    assert_close(gradients, [torch.autograd.grad(centred(x).square().sum(), x)] * 2)


def test_threads_that_meet_new_sizes_together(device, watch):
    compiled = watch.compile(centred, dynamic=True)
    compiled(torch.randn(5, 16, device=device))
    inputs = [torch.randn(rows, width, device=device) for rows in (3, 70, 11) for width in (16, 24, 37, 200)] * 3
    # Each call sets this and puts it back. In torch 2.11 threads share it, and can leave it wrong for later tests.
    with torch._dynamo.config.patch(assume_static_by_default=True), ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(compiled, inputs)), [centred(x) for x in inputs])
    watch.assert_fused()


@needs_gpu
def test_side_streams(watch):
    compiled, source = watch.compile(centred), torch.randn(4096, 64, device="cuda")
    compiled(source)
    torch.cuda.synchronize()
    results = []
    for scale in (1, 2, 3):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.zeros_like(source)
            torch.cuda._sleep(20_000_000)  # a kernel on any other stream would read the zeros
            results.append((compiled(x.add_(source, alpha=scale)), x))
    torch.cuda.synchronize()
    for got, x in results:
        torch.testing.assert_close(got, centred(x), rtol=1e-4, atol=1e-3)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_other_than_the_current_one():
    with torch.cuda.device(0):
        watch = assert_like_eager(lambda: (centred, [(torch.randn(7, 20, device="cuda:1", requires_grad=True),)] * 2))
        assert torch.cuda.current_device() == 0
    watch.assert_fused()


@needs_gpu
def test_capture_in_the_callers_cuda_graph(watch):
    compiled, x = watch.compile(lambda x: (centred(x), F.dropout(x, 0.5))), torch.randn(300, 64, device="cuda")
    compiled(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result, dropped = compiled(x)
    masks = []
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert_close(result, centred(x))
        masks.append(dropped != 0)
        assert torch.equal(dropped, 2 * x * masks[-1])
    assert not torch.equal(*masks)


@needs_gpu
def test_running_out_of_memory_is_eagers_error_and_is_survived(watch):
    def outer(x):
        return (x[:, None] * x).tanh()

    compiled, small = watch.compile(outer, dynamic=True), torch.randn(64, device="cuda")
    compiled(small)
    with pytest.raises(torch.OutOfMemoryError):
        compiled(torch.randn(2**20, device="cuda"))
    assert_close(observe(compiled, (small,))[0], [outer(small), small])
    assert not any(segment.failure for segment in watch.segments)


def test_weights_that_start_at_any_byte(device):
    def build():
        mapped = torch.frombuffer(bytearray(1 + 7 * 20 * 4), dtype=torch.float32, offset=1).view(7, 20)
        return centred, [(mapped.copy_(torch.randn(7, 20)).to(device),)]

    assert_like_eager(build).assert_fused()
