import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from fx_fuser.backend import compile_module
from fx_fuser.options import Options
from fx_fuser.passes.joint import library
from fx_fuser.passes.joint.library import rewrite_library_calls

aten = torch.ops.aten


@pytest.fixture
def any_size_pays(monkeypatch):
    monkeypatch.setattr(library, "_OPERATIONS_PER_BYTE", 0)
    monkeypatch.setattr(library, "_LEAST_OPERATIONS", 0)


def with_gradients(fn):
    def joint(*inputs):
        result = fn(*inputs)
        return result, *torch.autograd.grad(result, inputs, result.detach() + 1)

    return joint


def rewritten(fn, *inputs):
    gm = make_fx(fn, tracing_mode="fake")(*inputs)
    rewrite_library_calls(gm.graph, inputs[0].device.type)
    gm.graph.lint()
    gm.recompile()
    return gm


def calls(gm, op):
    return gm.graph.find_nodes(op="call_function", target=op)


def integers(*shape, device="cpu", dtype=torch.float16):
    """Small enough that every sum is exact, in any order."""
    return torch.randint(-1, 2, shape, device=device).to(dtype).requires_grad_()


def test_an_output_layer_is_padded_forward_and_backward_with_one_copy_of_each_operand():
    x, weight = (torch.empty(n, 768, dtype=torch.bfloat16, device="meta", requires_grad=True) for n in (8192, 50257))
    gm = rewritten(with_gradients(F.linear), x, weight)
    matmuls = calls(gm, aten.mm.default)
    assert len(matmuls) == 3
    assert all(max(x.meta["val"].stride()) % 8 == 0 for node in matmuls for x in (node, *node.args))
    pads = [tuple(node.meta["val"].shape) for node in calls(gm, aten.constant_pad_nd.default)]
    assert pads == [(50304, 768), (8192, 50304)]


@pytest.mark.parametrize(
    ("rows", "width", "dtype"),
    [(1, 50257, torch.bfloat16), (64, 1001, torch.bfloat16), (8192, 50304, torch.bfloat16), (8192, 50257, torch.float)],
)
def test_padding_that_would_not_pay_is_left_out(rows, width, dtype):
    x, weight = (torch.empty(n, 768, dtype=dtype, device="meta") for n in (rows, width))
    assert not calls(rewritten(lambda x, weight: F.linear(x, weight), x, weight), aten.constant_pad_nd.default)


@pytest.mark.parametrize("sizes", [(5, 8, 11), (5, 7, 8), (9, 7, 11), (1, 7, 3), (3, 1, 5)])
@pytest.mark.parametrize("bias", ["row", "column", "matrix", "scalar"])
@pytest.mark.parametrize("transposed", [False, True])
def test_padding_keeps_values_and_strides(any_size_pays, sizes, bias, transposed):
    m, k, n = sizes

    def fn(addend, a, b):
        return torch.addmm(addend, *((a.t(), b.t()) if transposed else (a, b)), beta=2, alpha=-1)

    shapes = [(k, m), (n, k)] if transposed else [(m, k), (k, n)]
    addend = {"row": (n,), "column": (m, 1), "matrix": (m, n), "scalar": ()}[bias]
    inputs = [integers(*shape) for shape in (addend, *shapes)]
    gm = rewritten(with_gradients(fn), *inputs)
    assert calls(gm, aten.constant_pad_nd.default)
    torch.testing.assert_close(gm(*inputs), with_gradients(fn)(*inputs), rtol=0, atol=0, check_stride=min(sizes) > 1)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_padded_layer_trains(any_size_pays, device, dynamic):
    inputs = [integers(*shape, device=device) for shape in ((2, 3, 16), (13, 16), (13,))]
    for parameter in inputs[1:]:
        torch._dynamo.mark_static(parameter)

    def fn(x, weight, bias):
        return F.linear(x, weight, bias).relu()

    compiled = torch.compile(fn, backend="fx_fuser", dynamic=dynamic)
    torch.testing.assert_close(with_gradients(compiled)(*inputs), with_gradients(fn)(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize("convolve", [F.conv2d, F.conv_transpose2d])
def test_a_convolution_leaves_its_bias_to_the_kernels(device, convolve):
    x, weight, bias = (integers(*s, device=device, dtype=torch.float) for s in ((2, 4, 5, 5), (4, 4, 3, 3), (4,)))
    x = x.detach().to(memory_format=torch.channels_last).requires_grad_()
    graphs = []

    def backend(gm, inputs):
        return compile_module(gm, inputs, Options(), lambda role, fused: graphs.append(fused))

    def fn(x, weight, bias):
        return convolve(x, weight, bias).relu()

    found = with_gradients(torch.compile(fn, backend=backend))(x, weight, bias)
    torch.testing.assert_close(found, with_gradients(fn)(x, weight, bias), atol=1e-3, rtol=1e-3)
    (forward,), (backward,) = ([n for n in fused.refusals if "convolution" in str(n.target)] for fused in graphs)
    assert forward.args[2] is None
    assert backward.args[-1] == [True, True, False]
    assert [sum(not isinstance(step, torch.fx.Node) for step in fused.steps) for fused in graphs] == [1, 1]


def test_a_padded_matmul_may_be_scaled_by_a_size(device, any_size_pays):
    def fn(bias, x, weight):
        return torch.addmm(bias, x, weight, alpha=x.shape[0])

    inputs = integers(8, device=device), integers(3, 13, device=device), integers(13, 8, device=device)
    torch._dynamo.mark_dynamic(inputs[1], 0)
    assert torch.equal(torch.compile(fn, backend="fx_fuser")(*inputs), fn(*inputs))
