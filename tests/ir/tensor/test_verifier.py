import pytest
import torch

from fx_fuser.ir import index as ix
from fx_fuser.ir import reducers
from fx_fuser.ir.layout import contiguous_strides
from fx_fuser.ir.ops import OPS
from fx_fuser.ir.tensor import build, views
from fx_fuser.ir.tensor.nodes import Cast, Constant, Elementwise, Fusion, Output, Reduce, Reindex, Where
from fx_fuser.ir.tensor.verifier import verify

n, stray = ix.size_symbol("n", 2).expr, ix.size_symbol("stray").expr
x = build.tensor_input(0, (n, 4), (4, 1), torch.float32)
half = build.cast(x, torch.float16)


def returning(value):
    return Output(value, contiguous_strides(value.shape))


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (returning(Elementwise(x.shape, torch.bool, (x, x), OPS["add"])), r"claims to be bool\[n, 4\]"),
        (returning(Elementwise(x.shape, x.dtype, (x, half), OPS["add"])), "add got float32 and float16"),
        (returning(Elementwise(x.shape, half.dtype, (half,), OPS["exp"])), "exp does not take float16"),
        (returning(Where(x.shape, x.dtype, (x, x))), "Where cannot have 2 operands"),
        (returning(Cast((4,), torch.int8, (x,), False)), r"but is int8\[n, 4\]"),
        (returning(Constant((), torch.int32, (), 1.5)), "1.5 is not a value of int32"),
        (returning(Reduce((4,), x.dtype, (x,), reducers.SUM, (1,), "value")), r"but is float32\[n\]"),
        (returning(build.constant(0, x.dtype, (-1,))), "cannot have the type"),
        (returning(build.constant(0, x.dtype, (stray,))), "nothing gives a value to stray"),
        (returning(build.iota((3,), lambda i: i[0] + stray)), "nothing gives a value to stray"),
        (returning(Reindex((3,), x.dtype, (x,), (0, ix.axis_symbol("d0", 4).expr))), "nothing gives a value to d0"),
        (returning(build.tensor_input(1, (), (), x.dtype)), "input 1 is read"),
        (returning(views.narrow(x, 0, 1, n)), "reaches n, outside an axis of n"),
        (returning(views.narrow(x, 1, 2, 4, -1)), "reaches -1"),
        (returning(views.select(x, 1, 4)), "reaches 4"),
        (returning(build.reindex(x, (3, 3), lambda i: (0, i[0] - i[1] + 2))), "reaches 4"),
        (Output(x, (1,)), "1 strides for 2 axes"),
        (Output(x, (stray, 1)), "nothing gives a value to stray"),
        (Output(x, (0, 1)), "overlaps itself"),
        (Output(x, (3, 1)), "overlaps itself"),
        (Output(x, (n, n)), "overlaps itself"),
        (Output(half, (4, 1), x), r"is float16\[n, 4\], but input 0 is float32"),
        (Output(x, (1, n), x), "has strides"),
        (Output(x, (4, 1), build.tensor_input(1, x.shape, (4, 1), x.dtype)), "not one of the fusion's tensors"),
    ],
)
def test_a_fault_is_named(output, message):
    with pytest.raises(build.IllFormed, match=message):
        verify(Fusion((x,), (output,)))


def test_an_input_is_declared_once_and_written_once():
    with pytest.raises(build.IllFormed, match="share a position"):
        verify(Fusion((x, build.scalar_input(0, x.dtype)), ()))
    with pytest.raises(build.IllFormed, match="same input"):
        verify(Fusion((x,), (Output(x, (4, 1), x),) * 2))


@pytest.mark.parametrize(
    "output",
    [
        Output(x, (1, n)),
        Output(x, (16, 2)),
        Output(x, (4, 1), x),
        Output(views.narrow(x, 0, 0, 1), (0, 1)),
        Output(build.constant(0, x.dtype, (0, 4)), (0, 0)),
        Output(build.constant(0, x.dtype, (3, 2)), (2, 3)),
        returning(views.narrow(x, 0, 0, 3)),  # the caller may know more of `n`
        returning(build.reindex(x, (2,), lambda i: (0, 4 * i[0] % 8 // 2 + 1))),
    ],
)
def test_what_may_be_right_passes(output):
    assert verify(Fusion((x,), (output,))) is None
