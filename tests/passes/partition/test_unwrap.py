"""Mutating custom ops and Triton kernels write the real tensor, unless its old value is still needed."""

import functorch.compile
import pytest
import torch
from torch._higher_order_ops import triton_kernel_wrap
from torch._inductor import config as inductor_config
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import fx_fuser
from fx_fuser.frontend.compiled import compile_graph
from fx_fuser.options import Options, Settings
from fx_fuser.passes.graph.aliases import written_places
from fx_fuser.passes.host.recordings import Piece
from fx_fuser.passes.pipeline import Context
from tests.support.watching import assert_close, assert_like_eager, needs_gpu
from tests.support.writing import add_into, addresses, double_all, negate, swap

aten = torch.ops.aten


def layer_by_layer(cache, x):
    for layer in range(3):
        add_into(cache[layer], x * layer)
        x = (cache[layer] @ x).tanh()
    return x


def between_readers(cache, x):
    before = cache.sum(0) * 2
    add_into(cache[1:3, :, ::2], x[:, ::2])
    return before + cache[1], (before @ x) * cache[2]


def between_kernels_writes(cache, x):
    cache[0, :, 2] = x[0]
    add_into(cache.transpose(1, 2), x)
    cache.view(-1, 8)[torch.arange(8, device=x.device) * 3] = x @ cache[0]
    old = negate(cache[3])
    cache.mul_(old)
    return cache[1] + 1


def several_views_at_once(cache, x):
    swap(cache[0], cache[2].t())
    add_into(cache[1], cache[0])
    before, after = double_all([cache[3, :4], cache[3, 4:]], None)
    return x * before + after, cache[1:, 2]


IN_PLACE = [layer_by_layer, between_readers, between_kernels_writes, several_views_at_once]


def arguments(device, skipped=0):
    return torch.randn(4 + skipped, 8, 8, device=device)[skipped:], torch.randn(8, 8, device=device)


def clones(watch):
    return [node for graph in watch.graphs for node in graph.steps[-1].graph.nodes if node.target is aten.clone.default]


def assert_written_inside(tensor):
    assert addresses and all(0 <= address - tensor.data_ptr() < tensor.nbytes for address in addresses)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fn", IN_PLACE)
def test_an_input_is_written_where_it_lies(fn, dynamic, device, watch):
    compiled = watch.compile(fn, fullgraph=True, dynamic=dynamic)
    for skipped in (1, 2, 0):  # no guard fixes where an input starts in its storage
        cache, x = arguments(device, skipped)
        expected_cache, version = cache.clone(), cache._version
        expected = fn(expected_cache, x)
        addresses.clear()
        assert_close((compiled(cache, x), cache), (expected, expected_cache))
        assert_written_inside(cache)
        assert cache._version > version


def test_the_older_wrapper(device, watch):
    cache, x = arguments(device)
    expected_cache = cache.clone()
    expected = layer_by_layer(expected_cache, x)
    addresses.clear()
    with inductor_config.patch(enable_auto_functionalized_v2=False):
        assert_close((watch.compile(layer_by_layer)(cache, x), cache), (expected, expected_cache))
    assert_written_inside(cache)


def test_a_fused_graph_writes_in_place(device):
    cache, x = arguments(device)
    fused, expected_cache = fx_fuser.fuse(make_fx(layer_by_layer)(cache, x), (cache, x)), cache.clone()
    expected = layer_by_layer(expected_cache, x)
    addresses.clear()
    assert_close((fused(cache, x), cache), (expected, expected_cache))
    assert_written_inside(cache)


def test_intermediates_are_not_cloned(device):
    def fn(cache, x):
        zeros, product = torch.zeros_like(x), x @ x
        early = (zeros + 1) * product
        add_into(zeros, early @ x)
        old = negate(product[2:])
        add_into(old, product[:6])
        return zeros, product, early + zeros, old * 2, torch.zeros_like(x)

    watch = assert_like_eager(lambda: (fn, [arguments(device), arguments(device)]))
    assert watch.fallbacks == {"add_into", "negate"} and not clones(watch)


def test_a_copy_of_an_input_stays_apart_from_it(device):
    def fn(cache, x):
        copy, snapshot = x.clone(), cache.clone()
        add_into(copy, cache[0])
        add_into(cache, snapshot.flip(0))
        kept = cache[1].clone()
        cache.copy_(snapshot * copy)
        return copy, snapshot, kept

    assert_like_eager(lambda: (fn, [arguments(device)]))


def test_values_that_training_merges_stay_apart(device):
    def fn(weight, x):
        a, b = x + 1, x + 1
        add_into(a, b.t())
        return (weight * a).sin() + b, a, b

    assert_like_eager(lambda: (fn, [(torch.randn(8, 8, device=device, requires_grad=True), arguments(device)[1])]))


def test_backward_sees_the_values_that_it_saved(device):
    def fn(weight, state, x):
        early = (weight * state.clone()).sin()
        add_into(state, x)
        middle = early @ state.clone()
        negate(state[2:])
        return middle * state.clone()

    def build():
        weight, (states, x) = torch.randn(8, 8, device=device, requires_grad=True), arguments(device)
        return fn, [(weight, states[0].clone(), x)] * 2

    assert_like_eager(build)


class Product(torch.autograd.Function):
    """Fills buffers of its own in both directions, as a hand-written kernel's wrapper does."""

    @staticmethod
    def forward(context, x, weight):
        out = torch.zeros_like(x)
        add_into(out, x * weight)
        context.save_for_backward(x, weight)
        return out

    @staticmethod
    def backward(context, grad):
        x, weight = context.saved_tensors
        gradients = grad.new_zeros(2, *grad.shape)
        add_into(gradients[0], grad * weight)
        add_into(gradients[1], grad * x)
        return gradients[0], gradients[1]


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_training_through_ops_that_fill_buffers(is_checkpointed, device):
    def block(x, weight):
        return Product.apply(Product.apply(x.sin(), weight).tanh() @ weight, weight).cos()

    def fn(x, weight):
        return checkpoint(block, x, weight, use_reentrant=False) if is_checkpointed else block(x, weight)

    def build():
        return fn, [[torch.randn(8, 8, device=device, requires_grad=True) for _ in range(2)]] * 2

    assert assert_like_eager(build, fullgraph=True).fallbacks == {"add_into"}


def test_a_view_whose_size_depends_on_data(device):
    def fn(cache, x, count):
        n = count.item()
        torch._check(n >= 1)
        torch._check(n <= 6)
        add_into(cache[1, 2 : 2 + n], x[0])
        return cache[1] * 2

    def build():
        return fn, [(*arguments(device), torch.tensor(n, device=device)) for n in (3, 5)]

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert "add_into" in assert_like_eager(build, fullgraph=True).fallbacks


def test_a_graph_from_the_cache_writes_in_place(device, empty_graph_cache):
    for _ in range(2):
        torch.compiler.reset()
        cache, x = arguments(device)
        expected_cache = cache.clone()
        expected = between_kernels_writes(expected_cache, x)
        addresses.clear()
        compiled = torch.compile(between_kernels_writes, backend="fx_fuser")
        assert_close((compiled(cache, x), cache), (expected, expected_cache))
        assert_written_inside(cache)


def test_autograd_notices_the_write(device, watch):
    cache, x = arguments(device)
    loss = (cache * x.clone().requires_grad_()).sum()
    watch.compile(layer_by_layer)(cache, x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class AddKernel:
    """What torch needs of a Triton kernel, to launch it."""

    arg_names = ("target", "source")

    def __getitem__(self, grid):
        return add_into


def launch_add(target, source):
    table = triton_kernel_wrap.kernel_side_table
    triton_kernel_wrap.triton_kernel_wrapper_mutation(
        kernel_idx=table.add_kernel(AddKernel()),
        constant_args_idx=table.add_constant_args({}),
        grid=[(1, 1, 1)],
        tma_descriptor_metadata={},
        kwargs={"target": target, "source": source},
    )


def test_triton_launches_write_in_place(device, monkeypatch):
    def fn(cache, x):
        before, out = cache[1] * 2, torch.zeros_like(x)
        launch_add(cache[1].t()[2:], x[2:] + 1)
        launch_add(out, cache[1] @ x)
        launch_add(cache.view(-1, 8), x[0])
        return [out + before + cache[0]]

    def compiler(gm, inputs):
        compiled = compile_graph(gm, Context(Settings.resolve(Options(cuda_graphs=True)))).graph
        assert written_places(gm.graph) == {0} and not gm.graph.find_nodes(
            op="call_function", target=aten.clone.default
        )
        (piece,) = compiled.listing.find(Piece)
        assert piece.stretch.mutated == {0}
        run = compiled.listing.load()
        return functorch.compile.make_boxed_func(lambda *inputs: run(list(inputs)))

    monkeypatch.setattr(triton_kernel_wrap, "get_mutated_tensors", lambda *_: ["target"])
    cache, x = arguments(device)
    expected_cache = cache.clone()
    expected = fn(expected_cache, x)
    addresses.clear()
    with torch.no_grad():
        (result,) = functorch.compile.aot_function(fn, compiler, keep_inference_input_mutations=True)(cache, x)
    assert_close((result, cache), (expected, expected_cache))
    assert [addresses[0], addresses[2]] == [cache[1].t()[2:].data_ptr(), cache.data_ptr()]


@needs_gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_model_with_a_triton_kernel_and_a_custom_op_makes_no_clone(mode, caplog):
    pytest.importorskip("triton")
    from tests.support.triton_model import decode

    cache, total, weight = (torch.randn(shape, device="cuda") for shape in ((3, 8192, 64), (4, 64), (64, 64)))
    expected_cache, expected_total = cache.clone(), total.clone()
    compiled = torch.compile(decode, backend="fx_fuser", mode=mode, fullgraph=True)
    for step in range(5):
        x = torch.randn(4, 64, device="cuda")
        expected = decode(expected_cache, expected_total, weight, x)
        addresses.clear()
        assert_close((compiled(cache, total, weight, x), cache, total), (expected, expected_cache, expected_total))
        if mode == "reduce-overhead" and step > 2:
            assert not addresses, "the graph was run, not replayed"
        else:
            assert all(0 <= address - cache.data_ptr() < cache.nbytes for address in addresses)
    assert "CUDA graphs, because" not in caplog.text
    report = fx_fuser.explain(decode, cache, total, weight, x)
    calls = [str(fallback.op) for fallback in report.fallbacks]
    assert "writing.add_into.default" in calls and not any("functional" in call for call in calls)
    assert not any("clone" in kernel.ops for kernel in report.kernels)
    assert sum(kernel.bytes for kernel in report.kernels) < cache.nbytes / 20
