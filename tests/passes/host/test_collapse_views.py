import pytest
import torch
import torch.nn.functional as F

from fx_fuser.backend import compile_module
from fx_fuser.options import Options
from fx_fuser.passes.graph.aliases import is_alias
from fx_fuser.runtime.layouts import with_strides


def compile_keeping_graphs(fn, **settings):
    graphs = []

    def backend(gm, inputs):
        return compile_module(gm, inputs, Options(), lambda role, fused: graphs.append(fused.graph))

    return torch.compile(fn, backend=backend, **settings), graphs


def names(graph):
    return [getattr(node.target, "__name__", node.target) for node in graph.nodes]


def projections(x, weight):
    q, k = F.linear(x[:, 1:], weight).chunk(2, dim=-1)
    return q @ k.transpose(1, 2) + 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_no_view_is_dispatched_on_the_way_to_a_matmul(device, dynamic):
    compiled, graphs = compile_keeping_graphs(projections, dynamic=dynamic)
    weight = torch.randn(140, 8, device=device) / 4  # these sizes leave both matmuls to the library
    for start in (0, 1):  # no guard covers the storage offset
        x = torch.randn(4, 70, 8, device=device)[start : start + 3]
        torch.testing.assert_close(compiled(x, weight), projections(x, weight), atol=1e-4, rtol=1e-4)
    (graph,) = graphs
    assert "_reinterpret_tensor" in names(graph)
    assert not any(is_alias(node) for node in graph.nodes)


def test_the_caller_gets_real_views(device):
    def fn(a, b):
        product = a @ b
        return product, product.t(), product.t() @ a

    a, b = torch.randn(2, 4, 4, device=device)
    product, transposed, _ = torch.compile(fn, backend="fx_fuser")(a, b)
    assert transposed._base is product


def test_a_write_to_a_saved_weight_is_noticed(device):
    x, weight = (torch.randn(4, 4, device=device, requires_grad=True) for _ in range(2))
    result = torch.compile(lambda x, weight: F.linear(x, weight), backend="fx_fuser")(x, weight)
    with torch.no_grad():
        weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_an_unforeseen_layout_is_copied():
    x = torch.randn(3, 1, 4)
    assert with_strides(x, (4, 99, 1)) is x
    copied = with_strides(x, (1, 3, 3))
    assert copied.stride() == (1, 3, 3)
    assert torch.equal(copied, x)
