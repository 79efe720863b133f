"""Calls that differ from the traced one in a way that Dynamo does not guard."""

import logging

import pytest
import torch
from torch.autograd import forward_ad
from torch.autograd.graph import saved_tensors_hooks
from torch.testing import assert_close

import fx_fuser
from fx_fuser.runtime.checks import WrongFakeError


def compiled(fn, **settings):
    return torch.compile(fn, backend="fx_fuser", **settings)


def test_a_backward_under_autocast_runs_as_it_was_traced(device):
    def fn(x, w):
        return x.sin() @ w

    x, w = torch.randn(6, 8, device=device, requires_grad=True), torch.randn(8, 8, device=device)
    y, expected = compiled(fn)(x, w), torch.autograd.grad(fn(x, w).sum(), x)
    with torch.autocast(device, torch.bfloat16):
        assert_close(torch.autograd.grad(y.sum(), x), expected)


def test_a_backward_runs_under_the_default_dtype_that_it_was_traced_with(device):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient * torch.hann_window(8, device=gradient.device)  # an op on ATen, of the default dtype

    x = torch.randn(8, device=device, requires_grad=True)
    y, expected = compiled(Scale.apply)(x), torch.autograd.grad(Scale.apply(x).sum(), x)
    torch.set_default_dtype(torch.float64)
    try:
        assert_close(torch.autograd.grad(y.sum(), x), expected)
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_overlapping_views_of_another_base(device):
    def fn(a, b):
        a.mul_(3)
        b.add_(a.flip(0))
        return b * 2

    fast = compiled(fn)
    for shape, start in (((4096,), 0), ((12,), 0), ((4, 4), 0), ((4096,), 8)):
        base = torch.randn(shape, device=device)
        twin = base.clone()
        got, want = (f(t.view(-1)[start:][:8], t.view(-1)[start:][4:12]) for f, t in ((fast, base), (fn, twin)))
        assert_close((got, base), (want, twin))


@pytest.mark.parametrize("route", ["compile", "fuse"])
def test_forward_mode_tangents(device, route):
    def fn(x):
        return x.sin() * 2

    x = torch.randn(8, device=device)
    fast = compiled(fn) if route == "compile" else fx_fuser.fuse(torch.fx.symbolic_trace(fn), [x])
    fast(x)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x + 1)
        assert_close(*(tuple(forward_ad.unpack_dual(f(dual))) for f in (fast, fn)))


def test_a_gradient_that_carries_a_tangent(device):
    def fn(x):
        return x.sin() * 2

    x = torch.randn(8, device=device, requires_grad=True)
    results = compiled(fn)(x), fn(x)
    with forward_ad.dual_level():
        seed = forward_ad.make_dual(x.detach() * 2, x.detach() + 1)
        assert_close(*(tuple(forward_ad.unpack_dual(torch.autograd.grad(y, x, seed)[0])) for y in results))


def test_batched_gradients(device):
    def fn(x):
        return (x.sin() @ x).cos()

    x = torch.randn(4, 4, device=device, requires_grad=True)
    fast = compiled(fn)
    fast(x).sum().backward()
    assert_close(*(torch.autograd.functional.jacobian(f, x, vectorize=True) for f in (fast, fn)))


def test_a_hook_that_returns_a_lazy_tensor(device):
    x, square = torch.randn(8, device=device, requires_grad=True), compiled(lambda x: x * x)
    square(x).sum().backward()
    with saved_tensors_hooks(torch.neg, torch._neg_view):
        y = square(x)
    assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * x)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_hook_that_returns_another_shape_reaches_no_kernel(device, dynamic):
    x, fast = torch.randn(6, 8, device=device, requires_grad=True), compiled(torch.sin, dynamic=dynamic)
    fast(x).sum().backward()
    with saved_tensors_hooks(lambda x: x[:1].clone(), lambda row: row):  # which broadcasts
        assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (fast, torch.sin)))
    with saved_tensors_hooks(lambda x: x[:3].clone(), lambda rows: rows), pytest.raises(RuntimeError, match="size"):
        fast(x).sum().backward()


def test_an_ordinary_backward_stays_on_its_kernels(device, caplog):
    fast = compiled(lambda x: torch.cat([x, x]).sin().flatten()[1:].cumsum(0), dynamic=True)
    with caplog.at_level(logging.INFO, "fx_fuser"):
        for rows in (3, 5, 5):
            fast(torch.randn(rows, 4, device=device, requires_grad=True)).sum().backward()
    assert "runs on ATen" not in caplog.text


def overwritten_gradient(fn, x, w):
    y, total = fn(x, w)
    return torch.autograd.grad(y.mul_(-3).sum() + total.sum(), x)


def test_a_piece_that_counts_its_writes_apart_may_be_overwritten_before_backward(device):
    def fn(x, w):
        y = x @ w
        return y.unsafe_chunk(2, -1)[0], y.sigmoid().sum(-1)

    x, w = torch.randn(2, 5, 8, device=device, requires_grad=True), torch.randn(8, 8, device=device)
    assert_close(overwritten_gradient(compiled(fn), x, w), overwritten_gradient(fn, x, w))


def test_autograd_notices_a_write_to_a_result_that_backward_reads(device):
    def fn(x, w):
        y = x @ w  # an `_unsafe_view` of a product of matrices
        return y, y.sigmoid().sum(-1)

    x, w = torch.randn(2, 5, 8, device=device, requires_grad=True), torch.randn(8, 8, device=device)
    fast = compiled(fn)
    assert_close(*(torch.autograd.grad(f(x, w)[1].sum(), x) for f in (fast, fn)))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        overwritten_gradient(fast, x, w)


RESULTS = {
    "shorter": lambda x: x[:4] * 2,
    "narrower": lambda x: x.half(),
    "flatter": lambda x: x.flatten() * 2,
    "sparse": lambda x: x.to_sparse(),
    "transposed": lambda x: x.t().contiguous().t(),
    "negated": lambda x: torch._neg_view(x * 2),
}


@torch.library.custom_op("fx_fuser_tests::careless", mutates_args=())
def careless(x: torch.Tensor, kind: str) -> torch.Tensor:
    return RESULTS[kind](x)


@torch.library.custom_op("fx_fuser_tests::careless_writer", mutates_args=["x"])
def careless_writer(x: torch.Tensor, kind: str) -> tuple[torch.Tensor, torch.Tensor]:
    return x.add_(1) * 2, RESULTS[kind](x)


careless.register_fake(lambda x, kind: torch.empty_like(x))
careless_writer.register_fake(lambda x, kind: (torch.empty_like(x), torch.empty_like(x)))

USES = {
    "careless": lambda x, kind: careless(x, kind).t() + 1,
    "careless_writer": lambda x, kind: careless_writer(x * 2, kind)[1] + 1,
    "cond": lambda x, kind: torch.cond(x.sum() < 1e9, lambda x: careless(x, kind), torch.sin, (x,)) + 1,
}


@pytest.mark.parametrize(
    ("op", "kind", "dynamic"),
    [
        *(("careless", kind, False) for kind in ("shorter", "narrower", "flatter", "sparse")),
        ("careless", "shorter", True),
        ("careless_writer", "shorter", False),
        ("cond", "shorter", False),
    ],
)
def test_a_wrong_fake_is_an_error_that_names_the_op(device, op, kind, dynamic):
    with pytest.raises(WrongFakeError, match=f"{op}.* returned .*, but its fake implementation promised float32.8, 16"):
        compiled(USES[op], dynamic=dynamic)(torch.randn(8, 16, device=device), kind)


def test_fuse_checks_a_custom_op_too(device):
    x = torch.randn(8, 16, device=device)
    fused = fx_fuser.fuse(torch.fx.symbolic_trace(lambda x: torch.ops.fx_fuser_tests.careless(x, "shorter") + 1), [x])
    with pytest.raises(WrongFakeError, match="careless"):
        fused(x)


@pytest.mark.parametrize("kind", ["transposed", "negated"])
def test_a_custom_op_may_return_other_strides_or_a_lazy_tensor(device, kind):
    x = torch.randn(8, 16, device=device)
    assert_close(compiled(USES["careless"])(x, kind), USES["careless"](x, kind))


def test_training_with_dropout_of_a_misaligned_input_runs_on_aten(device, caplog):
    fast, memory = compiled(lambda x: torch.native_dropout(x, 0.5, True)[0].sin()), torch.randn(40, device=device)
    with caplog.at_level(logging.INFO, "fx_fuser"):
        for start in (0, 4, 1):
            fast(memory[start : start + 32].requires_grad_())
    assert caplog.text.count("dropout's input is misaligned") == 1
