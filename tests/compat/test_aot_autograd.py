import pytest
import torch
from torch._functorch import config

from fx_fuser.backend import compile_module
from fx_fuser.options import Options


def test_a_gradient_is_expected_in_its_outputs_layout(device):
    graphs = {}

    def backend(gm, inputs):
        return compile_module(gm, inputs, Options(), graphs.__setitem__)

    x = torch.randn(3, 4, 5, device=device).permute(2, 0, 1).requires_grad_()
    with config.patch(guess_tangent_strides_as_outputs=False):
        result = torch.compile(lambda x: x * 2, backend=backend)(x)
        assert not config.guess_tangent_strides_as_outputs
    result.backward(x.detach())
    assert graphs["backward"].steps[0].meta["val"].stride() == x.stride()
    assert torch.equal(x.grad, 2 * x)


def test_an_expanded_output_takes_any_gradient(device):
    x, gradient = torch.randn(4, device=device, requires_grad=True), torch.randn(3, 4, device=device)
    torch.compile(lambda x: (x * 2).expand(3, 4), backend="fx_fuser")(x).backward(gradient)
    torch.testing.assert_close(x.grad, 2 * gradient.sum(0))


def test_a_graph_can_be_retained_after_one_that_was_not(device):
    def fn(x):
        return (x @ x).sin().sum()

    x = torch.randn(4, 4, device=device, requires_grad=True)
    compiled = torch.compile(fn, backend="fx_fuser")
    compiled(x).backward()
    loss = compiled(x)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(loss, x, retain_graph=True), torch.autograd.grad(fn(x), x))


LAZY = {"negated": torch._neg_view, "zero": lambda x: torch._efficientzerotensor(x.shape, device=x.device)}


@pytest.mark.parametrize("lazy", LAZY)
def test_a_lazy_gradient_is_read_by_its_value(device, lazy):
    x, gradient = torch.randn(8, device=device, requires_grad=True), LAZY[lazy](torch.randn(8, device=device))
    torch.compile(lambda x: x * 2, backend="fx_fuser")(x).backward(gradient)
    assert x.grad.tolist() == [2 * value for value in gradient.clone().tolist()]


@pytest.mark.parametrize("lazy", LAZY)
def test_a_lazy_input_is_read_by_its_value(device, lazy):
    def fn(x, weight):
        return x * 2 + 1, x.t()[1:] @ weight + 1, (x + weight).sin()

    x, weight = torch.randn(2, 4, 4, device=device)
    x, compiled = x.clone(), torch.compile(fn, backend="fx_fuser")
    for given in (x, LAZY[lazy](x)):
        torch.testing.assert_close(compiled(given, weight), fn(given, weight))


@pytest.mark.parametrize("repeat", [lambda row: row[:8].expand(4, 8), lambda row: row.unfold(0, 8, 1)])
def test_a_hook_may_copy_a_saved_tensor_that_overlaps_itself(device, repeat):
    x, scale = torch.randn(4, 8, device=device, requires_grad=True), repeat(torch.randn(11, device=device))
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        result = torch.compile(lambda x, scale: x * scale, backend="fx_fuser")(x, scale)
    result.sum().backward()
    assert torch.equal(x.grad, scale)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("pack", [torch.Tensor.contiguous, torch.Tensor.bfloat16], ids=["strides", "dtype"])
def test_a_hook_may_change_a_saved_tensor(device, pack, dynamic):
    x = torch.randint(9, (6, 20), device=device).float()[:, :9].t()
    weight = torch.ones(9, 6, device=device, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved):
        result = torch.compile(lambda x, weight: x * weight, backend="fx_fuser", dynamic=dynamic)(x, weight)
    assert torch.equal(torch.autograd.grad(result.sum(), weight)[0], x)
