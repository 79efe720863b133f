"""Values that are computed a vector at a time: pairs of 16-bit floats, and what a thread's rows share."""

import pytest
import torch

from tests.support.compiling import bodies_of, program_of, tensor
from tests.support.watching import Watch

HALVES = [torch.bfloat16, torch.float16]


def paired_ops(a, b):
    both = a + b, a - b, a * b, torch.maximum(a, b), torch.minimum(a, b)
    return *both, -a * b.abs(), a.relu() * 0.5 + 3, a * b + a, a * b[..., :1]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:, 1:], lambda x: x[:, ::2]], ids=["whole", "odd", "apart"])
def test_pairs_round_as_eager_does(view, dtype, device):
    """Every pattern meets a random one and one of about its size."""
    a = torch.arange(2**16, device=device).repeat(2)
    b = torch.cat([torch.randperm(2**16, device=device), a[: 2**16] ^ torch.randint(1024, (2**16,), device=device)])
    a, b = (view(x.to(torch.int16).view(dtype).view(-1, 64)) for x in (a, b))
    watch = Watch()
    torch.testing.assert_close(watch.compile(paired_ops)(a, b), paired_ops(a, b), rtol=0, atol=0, equal_nan=True)
    watch.assert_fused()


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_arithmetic_on_16_bit_floats_alone_unpacks_nothing(dtype):
    (body,) = bodies_of(program_of(lambda a, b: (a * b + a).relu(), *[tensor(4096, 512, dtype=dtype)] * 2))
    assert "float" not in body.text


def test_a_value_that_pairs_and_floats_both_need_is_computed_once():
    def fn(x, y):
        gate = x.float().sigmoid()
        return gate.to(y.dtype) * y, gate * 3

    (body,) = bodies_of(program_of(fn, tensor(4096, 512), tensor(4096, 512)))
    assert body.text.count(" = sigmoid(") == 1


def test_a_columns_costly_value_is_computed_before_the_loop_over_a_threads_rows():
    (body,) = bodies_of(program_of(lambda x: x * x.mean(0).sigmoid(), tensor(64, 1 << 16)))
    last_pass = body.text[body.text.index("Pass 2 of 2") :]
    assert last_pass.index("sigmoid(") < last_pass.index("row_u")
