"""The complex formulas, run by the evaluator, against ATen in complex128."""

import pytest
import torch

from fx_fuser.ir.layout import contiguous_strides
from fx_fuser.ir.tensor import build
from fx_fuser.ir.tensor import complex as cx
from fx_fuser.ir.tensor.evaluator import evaluate
from fx_fuser.ir.tensor.nodes import Fusion, Output
from fx_fuser.ir.tensor.value import Value


def run(formula, *tensors):
    pairs = [torch.view_as_real(x) for x in tensors]
    inputs = tuple(build.tensor_input(place, x.shape, x.stride(), x.dtype) for place, x in enumerate(pairs))
    result = formula(*(cx.from_pairs(Value(node)) for node in inputs)).pairs().node
    fusion = Fusion(inputs, (Output(result, contiguous_strides(result.shape)),))
    return torch.view_as_complex(evaluate(fusion, pairs, "cpu")[0])


def grid(dtype):
    """Both sides of every branch cut, and every quadrant."""
    sizes = torch.tensor([0.0, 1e-9, 1e-3, 0.3, 0.9, 1.25, 2.5, 7, 30], dtype=dtype)
    parts = torch.cat([sizes, -sizes])
    return torch.view_as_complex(torch.cartesian_prod(parts, parts))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", cx.FUNCTIONS)
def test_a_function_is_accurate_on_both_sides_of_its_cuts(name, dtype):
    z = grid(dtype)
    z = z[z != 0]
    expected = torch.stack([getattr(torch, name)(x) for x in z.cdouble()])
    tolerance = 20 * torch.finfo(dtype).eps
    torch.testing.assert_close(run(cx.FUNCTIONS[name], z).cdouble(), expected, rtol=tolerance, atol=tolerance / 10)


def test_division_overflows_only_where_its_result_does():
    a = torch.tensor([3e30 + 4e30j, 1e-30j, 1 + 0j, 2 - 1j])
    b = torch.tensor([1e30 - 2e30j, 1e-30 + 1e-31j, 1e-20j, 0j])
    torch.testing.assert_close(run(lambda a, b: a / b, a, b), (a.cdouble() / b.cdouble()).cfloat(), atol=0, rtol=1e-6)
