"""What no kernel can do stays on ATen, and the work around it is still fused."""

import pytest
import torch

from tests.support.watching import assert_close, assert_like_eager


@torch.library.custom_op("fx_fuser_tests::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3


triple.register_fake(torch.empty_like)
triple.register_autograd(lambda context, grad: triple(grad))


@torch.library.custom_op("fx_fuser_tests::increment", mutates_args=["x"])
def increment(x: torch.Tensor) -> None:
    x.add_(1)


def incremented(x):
    y = x.detach().sin()
    before = y * 2
    increment(y)
    return before + y * x


PROGRAMS = {
    "complex": (lambda x: torch.complex(x.sin(), x).prod(0).real + 1, {"prod"}),
    "median": (lambda x: x.sinh().median(-1, keepdim=True).values * x, {"median"}),
    "custom": (lambda x: triple(x.sin()).cos(), {"triple"}),
    "mutating_custom": (incremented, {"increment"}),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_stays_on_aten_with_the_right_answer(name, device):
    fn, expected = PROGRAMS[name]

    def build():
        return fn, [((torch.randn(6, 10, device=device) + shift).requires_grad_(),) for shift in (-1, 1)]

    watch = assert_like_eager(build)
    assert watch.launches
    assert expected <= watch.fallbacks


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_tensors(device, watch):
    def fn(sparse, x):
        return (torch.sparse.mm(sparse * 2, x.sin()) + 1).relu()

    arguments = torch.randn(6, 6, device=device).relu().to_sparse(), torch.randn(6, 10, device=device)
    assert_close(watch.compile(fn)(*arguments), fn(*arguments))
