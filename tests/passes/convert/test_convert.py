"""The converter's contract: what it refuses, what a segment's arguments are, and what becomes of sizes."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from fx_fuser.ir.tensor.evaluator import evaluate
from fx_fuser.ir.tensor.nodes import Constant, Elementwise, Input
from fx_fuser.passes.convert import Converter, has_rule, is_view, rule_targets
from tests.support.converting import Evaluated, assert_like_eager

aten = torch.ops.aten


def traced(fn, *arguments, mode="fake", device_type="cpu"):
    graph = make_fx(fn, tracing_mode=mode)(*arguments).graph
    converter = Converter(graph, exact_math=False, device_type=device_type)
    return converter, [
        n for n in graph.nodes if n.op == "call_function" and not isinstance(n.meta["val"], torch.SymInt)
    ]


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: x.median(0)[0], "no rule"),
        (lambda x: x.to(torch.uint16), "uint16 is not a supported dtype"),
        (lambda x: x.cfloat().prod(), "no rule for this op on complex numbers"),
        (lambda x: x.to("meta"), "its result is on meta"),
        (lambda x: x.view(torch.bool), "cannot view the bits"),
        (lambda x: x.as_strided((2,), (1,), 3), "where its operand lies"),
        (lambda x: x[:, :2].as_strided((4,), (1,)), "gaps or repeats"),
        (lambda x: x[0].as_strided((8,), (1,)), "outside its operand"),
        (lambda x: x.index_put((x[:, 0] > 0, x[:1, 0].long()), x[0, 0]), "a mask selects"),
        (lambda x: (x + 1).copy_(x), "not a graph input"),
    ],
)
def test_refusals_say_why(fn, reason):
    converter, nodes = traced(fn, torch.randn(3, 4))
    assert any(reason in (converter.refusal(node) or "") for node in nodes)


def test_deterministic_mode_refuses_float_atomics():
    torch.use_deterministic_algorithms(True)
    try:
        arguments = (torch.randn(4), torch.zeros(4, dtype=torch.int64))
        converter, (floats, integers) = traced(lambda x, i: (x.index_add(0, i, x), i.index_add(0, i, i)), *arguments)
    finally:
        torch.use_deterministic_algorithms(False)
    assert "deterministic" in converter.refusal(floats)
    assert converter.refusal(integers) is None


def test_segments_of_one_structure_are_equal():
    def fn(a, b, c, d):
        return (a * b).sum(0), (d * c).sum(0)

    shapes = [(3, 4), (4,), (6,), (5, 6)]
    converter, nodes = traced(fn, *map(torch.randn, shapes), mode="symbolic")
    first, second = converter.convert(nodes[:2], nodes[1:2]), converter.convert(nodes[2:], nodes[3:])
    assert first.fusion == second.fusion
    assert [argument.name for argument in second.arguments] == ["d_1", "c_1"]
    assert [second.origins[node] for node in second.fusion.nodes[-2:]] == nodes[2:]


def test_outputs_keep_their_traced_strides():
    converter, nodes = traced(torch.exp, torch.randn(3, 1, 4).permute(2, 1, 0))
    (output,) = converter.convert(nodes, nodes).fusion.outputs
    assert output.strides == nodes[0].meta["val"].stride()


def test_an_operand_that_gives_only_a_shape_is_replaced_by_its_sizes():
    converter, nodes = traced(lambda x, y: torch.ones_like(x) + y, torch.randn(3, 4), torch.randn(4), mode="symbolic")
    conversion = converter.convert(nodes, nodes[-1:])
    y, rows = conversion.arguments
    assert (y.name, rows.target) == ("y_1", aten.sym_size.int)
    assert evaluate(conversion.fusion, [torch.zeros(2), 5])[0].tolist() == [[1, 1]] * 5


def test_copy_into_an_input_is_written_in_place(device):
    def fn(cache, position, fresh):
        cache.index_copy_(0, position, fresh)
        return cache.sum()

    arguments = [torch.randn(5, 3, device=device), torch.tensor([2], device=device), torch.randn(1, 3, device=device)]
    (conversion,) = assert_like_eager(fn, arguments, device).conversions
    assert [output.into for output in conversion.fusion.outputs] == [None, conversion.fusion.inputs[0]]


def test_as_strided_follows_the_layout_of_an_intermediate(device):
    x = torch.randn(4, 6, device=device).t()
    assert_like_eager(lambda x: (x + 1).as_strided((3, 2), (5, 2), 1) * 2, [x], device)


def test_cuda_ops_take_cpu_scalars_by_value_at_full_precision():
    with FakeTensorMode():
        x, scale, vector = torch.empty(4, dtype=torch.bfloat16, device="cuda"), torch.empty(()), torch.empty(4)
        converter, nodes = traced(
            lambda x, s, v: (aten.div(aten.mul(x, s), 3), aten.exp(s), aten.copy(x, v)),
            *(x, scale, vector),
            device_type="cuda",
        )
    assert [converter.refusal(node) for node in nodes] == [
        None,
        None,
        "its result is on cpu, not on cuda",
        "it moves data from one device to another",
    ]
    fusion = converter.convert(nodes[:2], nodes[1:2]).fusion
    product, quotient = (node for node in fusion.nodes if isinstance(node, Elementwise))
    host = product.operands[1].operands[0]
    assert isinstance(host, Input) and (host.strides, host.dtype) == (None, torch.float32)
    assert quotient.op.name == "mul" and isinstance(quotient.operands[1], Constant)
    assert quotient.operands[1].value == torch.tensor(1 / 3).item()


def test_symbolic_sizes_serve_other_sizes_without_a_guard(device):
    def fn(x, shift):
        low, high = x.chunk(2, 1)
        ramp = torch.arange(shift, shift + x.shape[0], device=x.device)
        return torch.cat((high, low), 1).softmax(1) / x.shape[1], x.flatten().roll(shift), ramp * x.mean(1)

    compiler = Evaluated(device)
    compiled = compiler.through_dynamo(fn, dynamic=True)
    for rows, columns, shift in ((5, 8, 3), (7, 12, 9), (16, 6, 2)):
        x = torch.randn(rows, columns, device=device)
        torch.testing.assert_close(compiled(x, shift), fn(x, shift))
    assert len(compiler.graphs) == 1 and compiler.refusals == {}


def test_data_dependent_sizes(device):
    def fn(x):
        kept = x[x > 0]
        return torch.cat((kept.exp(), x)).cumsum(0), kept.sum()

    compiler = Evaluated(device)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = compiler.through_dynamo(fn)
        for x in (torch.randn(9, device=device), -torch.ones(9, device=device)):
            torch.testing.assert_close(compiled(x), fn(x))
    assert set(compiler.refusals) <= {"aten.index.Tensor", "aten._assert_scalar.default"}


def test_views_and_rules_are_known():
    _, nodes = traced(lambda x: (x.t().split(4)[0], x.clone()), torch.randn(3, 4))
    assert [is_view(node) for node in nodes] == [True, True, True, False]
    assert has_rule(aten.add.Tensor) and not has_rule(aten.convolution.default)
    assert [target for target in rule_targets() if target._schema.is_mutable] == [aten.copy_.default]
