import math

import pytest
import torch
from torch.testing import assert_close

from fx_fuser.ir import index as ix
from fx_fuser.ir import reducers
from fx_fuser.ir.dtypes import C_NAMES, dtype_name
from fx_fuser.ir.layout import contiguous_strides
from fx_fuser.ir.tensor import build, views
from fx_fuser.ir.tensor.evaluator import bind_sizes, evaluate
from fx_fuser.ir.tensor.nodes import Fusion, Output
from fx_fuser.ir.tensor.printer import format_fusion
from fx_fuser.ir.tensor.verifier import verify


def inputs_like(*tensors):
    return tuple(build.tensor_input(k, x.shape, x.stride(), x.dtype) for k, x in enumerate(tensors))


def run(define, *arguments):
    inputs = inputs_like(*arguments)
    value = define(*inputs)
    fusion = Fusion(inputs, (Output(value, contiguous_strides(value.shape)),))
    verify(fusion)
    return evaluate(fusion, arguments)[0]


def test_sizes_come_from_shapes_then_strides_and_from_integer_arguments():
    n, pitch, count = map(ix.size_symbol, ("n", "pitch", "count"))
    x = build.tensor_input(1, [n.expr, 2 * n.expr], [pitch.expr, 1], torch.float32)
    fusion = Fusion((x,), (), ((count, 0),))
    assert bind_sizes(fusion, [7, torch.empty(3, 10)[:, :6]]) == {n: 3, pitch: 10, count: 7}


@pytest.mark.parametrize("scalar", [0.1, torch.tensor(0.1, dtype=torch.float64)])
def test_a_host_scalar_keeps_its_precision_and_a_result_has_its_strides(scalar, device):
    x = torch.randn(2, 3, dtype=torch.float64, device=device)
    (source,), scale = inputs_like(x), build.scalar_input(1, torch.float64)
    product = build.apply("mul", source, views.expand(scale, (2, 3)))
    (result,) = evaluate(Fusion((source, scale), (Output(product, (1, 2)),)), [x, scalar])
    assert torch.equal(result, x * 0.1)
    assert result.stride() == (1, 2)


def test_inputs_are_written_after_everything_is_read(device):
    x, y = torch.zeros(3, device=device), torch.ones(3, device=device)
    a, b = inputs_like(x, y)
    outputs = (Output(b, (1,), a), Output(a, (1,), b), Output(a, (1,)))
    results = evaluate(Fusion((a, b), outputs), [x, y])
    assert results[0] is x
    assert results[1] is y
    assert [result.tolist() for result in results] == [[1] * 3, [0] * 3, [0] * 3]


def test_an_argument_of_another_type_is_refused():
    (x,) = inputs_like(torch.empty(3))
    with pytest.raises(build.IllFormed, match=r"argument 0 is float32\[4\], not float32\[3\]"):
        evaluate(Fusion((x,), (Output(x, (1,)),)), [torch.empty(4)])


@pytest.mark.parametrize("dtype", C_NAMES, ids=dtype_name)
def test_every_dtype_can_be_moved(dtype, device):
    x = torch.tensor([0, 1, 2], device=device).to(dtype)

    def define(x):
        padded = views.pad(views.flip(x, 0), 0, 1, 0, 1)
        position = build.iota([4], lambda i: i[0])
        front = build.apply("lt", position, build.constant(3, torch.int64, [4]))
        chosen = build.where(front, padded, build.constant(2, dtype, [4]))
        return build.scatter(chosen, views.select(x, 0, 0), [build.constant(2, torch.int32)])

    assert run(define, x).float().tolist() == torch.tensor([1, 2, 0, 2]).to(dtype).float().tolist()


def test_casts_round_and_bitcasts_do_not(device):
    x = torch.randn(9, device=device)
    assert torch.equal(run(lambda x: build.cast(build.cast(x, torch.bfloat16), x.dtype), x), x.bfloat16().float())
    assert torch.equal(run(lambda x: build.bitcast(x, torch.int32), x), x.view(torch.int32))


REDUCTIONS = [
    (reducers.SUM, "value", lambda x: x.sum(-1)),
    (reducers.PROD, "value", lambda x: x.prod(-1)),
    (reducers.MAX, "value", lambda x: x.amax(-1)),
    (reducers.MIN, "value", lambda x: x.amin(-1)),
    (reducers.ARGMAX, "value", lambda x: x.amax(-1)),
    (reducers.ARGMAX, "position", lambda x: x.argmax(-1)),
    (reducers.ARGMIN, "position", lambda x: x.argmin(-1)),
    (reducers.WELFORD, "mean", lambda x: x.mean(-1)),
    (reducers.WELFORD, "m2", lambda x: x.var(-1, correction=0) * x.shape[-1]),
    (reducers.SOFTMAX, "max", lambda x: x.amax(-1)),
    (reducers.SOFTMAX, "sum", lambda x: 1 / x.softmax(-1).amax(-1)),
]


@pytest.mark.parametrize(("reducer", "member", "expected"), REDUCTIONS)
def test_reductions(reducer, member, expected, device):
    x = torch.randn(3, 4, 5, device=device).round()
    x[1, 2, 3] = math.nan
    actual = run(lambda x: build.reduce(reducer, x, [2, 0], member), x)
    assert_close(actual, expected(x.transpose(0, 1).flatten(1)), equal_nan=True)


@pytest.mark.parametrize(
    ("reducer", "values", "dtype", "expected"),
    [
        (reducers.SUM, [], torch.float32, 0),
        (reducers.PROD, [], torch.int32, 1),
        (reducers.MAX, [], torch.float32, -math.inf),
        (reducers.MIN, [], torch.int8, 127),
        (reducers.MAX, [], torch.bool, False),
        (reducers.MIN, [], torch.bool, True),
        (reducers.SUM, [100, 100], torch.int8, -56),
        (reducers.SUM, [True, True], torch.bool, True),
    ],
)
def test_a_reduction_starts_from_its_identity_and_stays_in_its_dtype(reducer, values, dtype, expected, device):
    result = run(lambda x: build.reduce(reducer, x, [0]), torch.tensor(values, dtype=dtype, device=device))
    assert (result.dtype, result.item()) == (dtype, expected)


@pytest.mark.parametrize(
    ("reducer", "scanned", "scattered"),
    [
        (reducers.SUM, [2, 5, 4], [3, 2, 5]),
        (reducers.PROD, [2, 6, -6], [-4, 2, 6]),
        (reducers.MAX, [2, 3, 3], [2, 2, 3]),
        (reducers.MIN, [2, 2, -1], [-1, 2, 2]),
    ],
)
def test_scans_and_combining_scatters(reducer, scanned, scattered, device):
    x, at = (torch.tensor(values, dtype=torch.int16, device=device) for values in ([2, 3, -1], [0, 2, 0]))
    assert run(lambda x: build.scan(reducer, x, 0), x).tolist() == scanned
    base = build.constant(2, torch.int16, [3])
    assert run(lambda x, at: build.scatter(base, x, [at], reducer), x, at).tolist() == scattered


def test_gather_takes_a_coordinate_for_each_axis(device):
    x, columns = torch.randn(3, 4, device=device), torch.tensor([3, 0, 1], device=device)
    picked = run(lambda x, at: build.gather(x, [build.iota([3], lambda i: i[0]), at]), x, columns)
    assert torch.equal(picked, x.gather(1, columns[:, None])[:, 0])


@pytest.mark.parametrize("index", [-1, 3])
@pytest.mark.parametrize("define", [lambda x, at: build.gather(x, [at]), lambda x, at: build.scatter(x, x, [at])])
def test_a_coordinate_out_of_range_is_an_error(define, index, device):
    with pytest.raises(IndexError, match=f"index {index} is out of bounds"):
        run(define, torch.zeros(3, device=device), torch.tensor([0, index, 1], device=device))


def test_a_long_chain_needs_no_recursion():
    (x,) = inputs_like(torch.zeros(()))
    value, one = x, build.constant(1.0, torch.float32)
    for _ in range(3000):
        value = build.apply("add", value, one)
    fusion = Fusion((x,), (Output(value, ()),))
    verify(fusion)
    assert len(format_fusion(fusion).splitlines()) == 3003
    assert evaluate(fusion, [torch.zeros(())])[0] == 3000
