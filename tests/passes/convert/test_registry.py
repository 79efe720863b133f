import pytest
import torch

from fx_fuser.passes.convert.registry import is_cheap

aten = torch.ops.aten


@pytest.mark.parametrize(
    "op", [aten.neg.default, aten.gt.Scalar, aten.tanh.default, aten.rsqrt.default, aten.gelu.default], ids=str
)
def test_a_few_instructions_on_each_element_are_cheap(op):
    assert is_cheap(op)


@pytest.mark.parametrize(
    "op", [aten.cumsum.default, aten.sum.default, aten.lgamma.default, aten.copy_.default, aten.mm.default], ids=str
)
def test_reductions_special_functions_and_writes_are_not(op):
    assert not is_cheap(op)
