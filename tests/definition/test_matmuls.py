"""`matmul` and `linear`: in a kernel where a call has few rows, and in the library where it has many."""

import pytest
import torch
import torch.nn.functional as F

from fx_fuser import DataType, FusionDefinition
from tests.support.defining import define, execute

EAGER = {"matmul": torch.matmul, "linear": F.linear}


def whole(shape, device, dtype=torch.float32):
    """Small whole numbers, whose sums are the same in any order."""
    return torch.randint(-2, 3, shape, device=device).to(dtype)


def is_generated(fd, inputs):
    return any(schedule.scheduler == "few_rows" for schedule in fd.schedules_for(inputs))


@pytest.mark.parametrize(
    ("name", "shapes", "generated"),
    [
        ("matmul", [(4, 40), (40, 24)], True),
        ("matmul", [(24, 40), (40, 3)], True),
        ("matmul", [(17, 40), (40, 24)], False),
        ("matmul", [(40,), (40,)], False),  # a plain reduction
        ("matmul", [(40,), (3, 40, 24)], True),
        ("matmul", [(3, 24, 40), (40,)], True),
        ("matmul", [(2, 3, 40), (40, 24)], True),
        ("matmul", [(6, 3, 40), (40, 24)], False),
        ("matmul", [(2, 1, 4, 40), (3, 40, 24)], True),
        ("matmul", [(0, 40), (40, 24)], False),
        ("matmul", [(4, 0), (0, 24)], False),
        ("linear", [(40,), (24, 40), (24,)], True),
        ("linear", [(2, 1, 40), (24, 40), (24,)], True),
        ("linear", [(4, 40), (24, 40), (1,)], True),
        ("linear", [(20, 40), (24, 40), (24,)], False),
        ("linear", [(0, 40), (24, 40), (24,)], False),
    ],
    ids=str,
)
def test_vectors_batches_broadcasts_and_biases(name, shapes, generated, device):
    inputs = [whole(shape, device) for shape in shapes]
    fd = define(lambda fd, *xs: [fd.ops.relu(getattr(fd.ops, name)(*xs))], *inputs)
    torch.testing.assert_close(execute(fd, inputs), [EAGER[name](*inputs).relu()], rtol=0, atol=0)
    assert is_generated(fd, inputs) == generated


def test_each_call_chooses_by_its_own_rows_whatever_autograd_and_autocast_say(device):
    with FusionDefinition() as fd:
        x, weight, bias = (fd.define_tensor([-1] * rank, dtype=DataType.Half) for rank in (2, 2, 1))
        fd.add_output(fd.ops.relu(fd.ops.linear(x, weight, bias)))
    parameters = [whole(shape, device, torch.half).requires_grad_() for shape in ((24, 64), (24,))]
    for rows in (4, 100, 1, 16, 17, 4):
        inputs = [whole((rows, 64), device, torch.half), *parameters]
        with torch.autocast(device, torch.bfloat16):
            (got,) = fd.execute(inputs)
        assert torch.equal(got, F.linear(*inputs).relu().float()) and not got.requires_grad
        assert is_generated(fd, inputs) == (rows <= 16)
        assert len(fd.launches_for(inputs)) == 1


def test_doubles_stay_with_the_library(device):
    inputs = [whole(shape, device, torch.float64) for shape in ((2, 40), (40, 24))]
    fd = define(lambda fd, x, w: [fd.ops.matmul(x, w)], *inputs)
    assert torch.equal(execute(fd, inputs)[0], inputs[0] @ inputs[1]) and not is_generated(fd, inputs)
