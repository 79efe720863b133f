"""Declaring arguments and outputs, executing, looking inside, and being refused."""

import numpy as np
import pytest
import torch

from fx_fuser import DataType, FusionDefinition
from fx_fuser.definition.errors import DefinitionError, MissingFeature, ValidationError
from fx_fuser.ir.dtypes import C_NAMES
from fx_fuser.runtime.arguments import ArgumentError
from tests.support.defining import define, execute, run


def scaled_sum(fd, x, y):
    return [fd.ops.sum(x * y, [1])]


def test_one_kernel_serves_many_sizes(device):
    fd = define(scaled_sum, torch.empty(2, 2), torch.empty(2))
    sources = set()
    for rows in (40, 48, 57):
        x, y = torch.randn(rows, 64, device=device), torch.randn(64, device=device)
        torch.testing.assert_close(fd.execute([x, y]), [(x * y).sum(1)])
        sources.add(fd.last_cuda_code())
    assert len(sources) == 1


@pytest.mark.parametrize(
    "view",
    [lambda x: x.T, lambda x: x[1:, 3:9], lambda x: x[::2, ::3], lambda x: x[:1].expand(5, -1), lambda x: x[:0]],
    ids=["transposed", "sliced", "stepped", "expanded", "empty"],
)
def test_any_strides_are_taken_and_the_output_is_laid_out_as_in_eager(view, device):
    x = view(torch.randn(8, 12, device=device))
    fd = define(lambda fd, x: [x + 1.0], torch.empty(2, 2))
    (y,) = fd.execute([x])
    torch.testing.assert_close(y, x + 1)
    assert y.stride() == (x + 1).stride() or not x.numel()


def test_sizes_that_meet_constants_become_constants(device):
    fd = define(lambda fd, x: [fd.ops.reshape(x, [x.size(0), 4, 6])], torch.empty(2, 2, 2))
    x = torch.randn(5, 8, 3, device=device)
    torch.testing.assert_close(fd.execute([x]), [x.reshape(5, 4, 6)])
    assert "in0: float32[a0_size0, 8, 3]" in fd.fusion_ir()


def test_a_vector_argument_gives_a_shape(device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1], [True])
        fd.add_output(fd.ops.reshape(x, fd.define_vector(2)))
    x = torch.randn(24, device=device)
    for shape in ([4, 6], [3, -1], [24, 1]):
        torch.testing.assert_close(execute(fd, [x, shape]), [x.reshape(shape)])
    with pytest.raises(ArgumentError, match=r"arguments 0, 1, 2 do not fit .*cannot reshape \[24\] to \[5, 5\]"):
        fd.execute([x, [5, 5]])


def test_every_dtype_of_the_ir(device):
    inputs = [torch.arange(6, device=device).to(dtype) for dtype in C_NAMES]
    outputs = run(lambda fd, *xs: [y for x in xs for y in (fd.ops.set(x), fd.ops.cast(x, DataType.Float))], *inputs)
    assert [y.dtype for y in outputs[::2]] == list(C_NAMES)
    torch.testing.assert_close([y.float() for y in outputs], [x.float() for x in inputs for _ in range(2)])


def test_scalars_on_the_host(device):
    with FusionDefinition() as fd:
        x, on_cpu = fd.define_tensor(1), fd.define_tensor([], [], DataType.Float, is_cpu=True)
        scale, flag = fd.define_scalar(), fd.define_scalar(DataType.Bool)
        fd.add_output(fd.ops.where(flag, x * fd.ops.sqrt(scale), on_cpu + fd.define_constant(1)))
    x = torch.randn(5, device=device)
    torch.testing.assert_close(execute(fd, [x, torch.tensor(3.0), 4, True]), [x * 2])
    torch.testing.assert_close(execute(fd, [x, torch.tensor(3.0), 4.0, False]), [torch.full_like(x, 4)])


def test_outputs_take_their_stride_order(device):
    with FusionDefinition() as fd:
        x = fd.define_tensor(sizes=[2, 3, 4], strides=[12, 4, 1])
        fd.add_output(x, [0, 2, 1])
        fd.add_output(fd.ops.stride_order(x, [1, 0, 2]))
    x = torch.randn(2, 3, 4, device=device)
    outputs = execute(fd, [x])
    torch.testing.assert_close(outputs, [x, x])
    assert [y.stride() for y in outputs] == [(1, 8, 2), (3, 1, 6)]


def test_an_aliased_output_is_written_in_place_and_not_returned(device):
    with FusionDefinition() as fd:
        state, x = fd.define_tensor([-1, -1]), fd.define_tensor([-1, -1])
        fd.add_output(fd.ops.permute(state, [1, 0]) + x, alias_input=state)
        fd.add_output(state * 2.0)
    state, x = torch.randn(2, 9, 9, device=device).clone().unbind()
    before = state.clone()
    torch.testing.assert_close(fd.execute([state, x]), [before * 2])
    torch.testing.assert_close(state, before.T + x)
    with pytest.raises(ArgumentError, match="share memory"):
        fd.execute([state, state])
    with pytest.raises(ArgumentError, match="overlaps itself"):
        fd.execute([state[:1].expand(9, 9), x])


def test_a_subclass_may_hold_the_definition(device):
    class Increment(FusionDefinition):
        def definition(self):
            self.add_output(self.define_tensor(symbolic_sizes=[-1, -1], contiguous=[True, True]) + 1.0)

    x = torch.randn(8, 12, device=device).T
    torch.testing.assert_close(Increment().execute([x]), [x + 1])


def test_from_pytorch_describes_the_layout_as_nvfuser_does():
    fd = define(lambda fd, x: [], torch.empty(1, 8, 4, 16)[..., :8].transpose(1, 2))
    assert "shape=[1, -1, -1, -1], contiguity=[None, True, False, True]" in repr(fd)
    assert "stride_order=[3, 1, 2, 0]" in repr(fd)


def test_without_a_gpu_or_the_emulator_aten_runs_it(monkeypatch):
    monkeypatch.setenv("FX_FUSER_EMULATE", "0")
    x, y = torch.randn(3, 20), torch.randn(20)
    torch.testing.assert_close(run(scaled_sum, x, y), [(x * y).sum(1)])


def test_looking_inside(capsys):
    fd = define(scaled_sum, torch.empty(2, 2), torch.empty(2))
    for show, expected in [(fd.fusion.print_math, "by=sum, axes=[1]"), (fd.fusion.print_kernel, "__global__")]:
        assert expected in show() and expected in capsys.readouterr().out
    with pytest.raises(DefinitionError, match="has not been executed"):
        fd.last_cuda_code()


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda ops, x, i: ops.bitwise_and(x, i), "fd.ops.bitwise_and: it takes integers or bools, not float32"),
        (lambda ops, x, i: ops.add(x, i), r"fd.ops.add: shapes \[4, 6\] and \[5\] do not broadcast"),
        (lambda ops, x, i: ops.where(x, x, x), "fd.ops.where: .*bool condition, not float32"),
        (lambda ops, x, i: ops.reshape(x, [5, 5]), r"fd.ops.reshape: cannot reshape \[4, 6\] to \[5, 5\]"),
        (lambda ops, x, i: ops.reshape(x, [5, -1]), "fd.ops.reshape: cannot reshape"),
        (lambda ops, x, i: ops.reshape(x, [2.0, 12]), "each of new_shape must be an integer, not 2.0"),
        (lambda ops, x, i: ops.permute(x, [0, 0]), "names an axis twice"),
        (lambda ops, x, i: ops.sum(x, [2]), "fd.ops.sum: there is no axis 2 among 2"),
        (lambda ops, x, i: ops.sum(x, dimension=1), "unexpected keyword argument 'dimension'"),
        (lambda ops, x, i: ops.squeeze(x, [0]), "more than one element"),
        (lambda ops, x, i: ops.expand(x, [4, 12]), r"cannot broadcast shape \[4, 6\] to \[4, 12\]"),
        (lambda ops, x, i: ops.cat([x, i]), "do not join"),
        (lambda ops, x, i: ops.pad(x, [-4, -4]), "trim more than"),
        (lambda ops, x, i: ops.select(x, 4, 0), "index 4 is outside"),
        (lambda ops, x, i: ops.gather(x, x, 0), "fd.ops.gather: .*index of float32"),
        (lambda ops, x, i: ops.matmul(x, x), "cannot multiply shapes"),
        (lambda ops, x, i: ops.var(i, [0]), "it takes floats, not int64"),
        (lambda ops, x, i: ops.uniform(0, 1, [2], rng_seed=1), "must be given together"),
        (lambda ops, x, i: ops.cast(x, DataType.Float8_e8m0fnu), "DataType.Float8_e8m0fnu is not supported"),
        (lambda ops, x, i: ops.cast(i, DataType.UInt64), "only for attention's seed"),
        (lambda ops, x, i: ops.imag(x), "it takes complex numbers, not float32"),
        (lambda ops, x, i: ops.maximum(x, 1j), "fd.ops.maximum: it takes no complex numbers"),
        (lambda ops, x, i: ops.pad(x, [1, 1], 1j), "arg is real"),
        (lambda ops, x, i: ops.topk(x, 7), r"cannot take 7 elements along axis 1 of shape \[4, 6\]"),
        (lambda ops, x, i: ops.grouped_mm(x, x, i), "cannot multiply shapes .* in 5 groups"),
        (lambda ops, x, i: ops.cast(x, torch.float16), "cannot hold a torch.dtype"),
        (lambda ops, x, i: ops.add(x, torch.ones(1)), "cannot hold a torch.Tensor"),
        (lambda ops, x, i: 1 if x > 0 else 2, "cannot branch"),
    ],
)
def test_a_mistake_is_refused_at_its_line(write, message):
    with FusionDefinition() as fd:
        x, i = fd.define_tensor([4, 6]), fd.define_tensor([5], dtype=DataType.Int)
        with pytest.raises(DefinitionError, match=message):
            write(fd.ops, x, i)


def test_statements_stay_in_their_own_definition():
    with FusionDefinition() as first:
        x = first.define_tensor([4])
    with pytest.raises(DefinitionError, match="only inside its `with` block"):
        first.ops.neg(x)
    with FusionDefinition() as second, pytest.raises(DefinitionError, match="T0 belongs to another definition"):
        second.ops.neg(x)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([torch.ones(3, 4), torch.ones(3)], "takes 3 arguments, not 2"),
        ([torch.ones(3, 5), torch.ones(3), 1], r"argument 0 must be .* shape \[-1, 4\], not .* \[3, 5\]"),
        ([torch.ones(3, 4), torch.ones(3).half(), 1], "argument 1 must be a float32 .* not a float16"),
        ([torch.ones(3, 4), 2.0, 1], "argument 1 must be .* not a float"),
        ([torch.ones(3, 4), torch.ones(3), 1.5], "argument 2 must be an integer, not a float"),
        (
            [torch.ones(3, 4), torch.ones(2), 1],
            r"arguments 0, 1 do not fit `T4 = fd.ops.add\(T3, T1\)`.*\[3\] and \[2\]",
        ),
        ([torch.ones(3, 4, device="meta"), torch.ones(3), 1], "argument 0 is a meta tensor"),
    ],
)
def test_inputs_that_do_not_fit_are_named(inputs, message):
    with FusionDefinition() as fd:
        x, y, n = fd.define_tensor([-1, 4]), fd.define_tensor([-1]), fd.define_scalar(None, DataType.Int)
        fd.add_output((fd.ops.sum(x, [1]) + y) * n)
    with pytest.raises(ArgumentError, match=message):
        fd.execute(inputs)


def test_what_is_missing_is_named():
    fd = define(lambda fd, x: [x], torch.empty(2))
    with pytest.raises(MissingFeature, match=r"fd\.ops\.scaled_mm"):
        fd.ops.scaled_mm()
    with pytest.raises(MissingFeature, match=r"FusionDefinition\.sched"):
        fd.sched.merge()
    with pytest.raises(MissingFeature, match="profile=True"):
        fd.execute([torch.empty(2)], profile=True)
    assert not hasattr(fd.ops, "nv_block_quantize")


@pytest.mark.parametrize("narrow", [DataType.BFloat16, DataType.Half])
def test_a_narrow_scalar_argument_is_rounded(narrow, device):
    with FusionDefinition() as fd:
        scalar = fd.define_scalar(None, narrow)
        for dtype in (narrow, DataType.Float):
            fd.add_output(fd.ops.full([1], scalar, dtype))
    assert [x.item() for x in execute(fd, [0.1])] == [torch.tensor(0.1, dtype=narrow.value).item()] * 2


def test_an_index_may_be_a_float_or_have_no_axes(device):
    def write(fd, x, labels, row):
        safe = fd.ops.where(fd.ops.ne(labels, -100), labels, fd.define_scalar(0.0, DataType.Float))
        return [fd.ops.take_along_axis(x, safe, 1), fd.ops.index_select(x, row, 0)]

    x, labels = torch.randn(3, 10, device=device), torch.tensor([[1], [-100], [9]], device=device)
    results = run(write, x, labels, torch.tensor(2, device=device))
    torch.testing.assert_close(results, [x.gather(1, labels.clamp(min=0)), x[2:]])


def test_an_argument_that_was_written_is_returned_with_its_new_value(device):
    x = torch.tensor([-1.0, 2.0], device=device)
    with FusionDefinition() as fd:
        handle = fd.from_pytorch(x)
        fd.add_output(fd.ops.relu(handle), handle)
        fd.add_output(handle)
    assert fd.execute([x])[0].tolist() == x.tolist() == [0, 2]


def test_what_is_written_into_an_argument_is_returned_as_that_argument_and_a_copy_is_not(device):
    x = torch.tensor([-1.0, 2.0], device=device)
    with FusionDefinition() as fd:
        handle = fd.from_pytorch(x)
        old, new = fd.ops.set(handle), fd.ops.relu(handle)
        fd.add_output(new)
        fd.add_output(new, handle)
        for output in (handle, fd.ops.set(new), old):
            fd.add_output(output)
    outputs = fd.execute([x])
    assert [y is x for y in outputs] == [True, True, False, False]
    assert [y.tolist() for y in outputs] == [[0, 2], [0, 2], [0, 2], [-1, 2]]


def test_a_tensor_on_the_cpu_that_is_only_passed_along_stays_there(device):
    with FusionDefinition() as fd:
        scale, x = fd.define_tensor([], is_cpu=True), fd.define_tensor([-1])
        fd.add_output(scale)
        fd.add_output(x * scale)
    inputs = [torch.tensor(3.0), torch.ones(2, device=device)]
    torch.testing.assert_close(execute(fd, inputs), [inputs[0], inputs[1] * 3])


def test_a_tensor_made_of_a_scalar_argument_is_on_the_device(device):
    outputs = run(lambda fd, number: [fd.ops.full([], number, DataType.Double)], 2.5)
    torch.testing.assert_close(outputs, [torch.tensor(2.5, dtype=torch.float64, device=device)])


def test_an_unsigned_argument_is_passed_along_and_never_taken_for_signed(device):
    bits = torch.tensor([-1, 5], device=device)
    with FusionDefinition() as fd:
        seed = fd.from_pytorch(bits.view(torch.uint64))
        fd.add_output(fd.ops.set(seed))
        fd.add_output(fd.ops.cast(seed, DataType.Int))
        for mistake in (lambda: seed < 3, lambda: fd.ops.cast(seed, DataType.Float)):
            with pytest.raises(DefinitionError, match="UInt64"):
                mistake()
    assert [y.tolist() for y in fd.execute([bits.view(torch.uint64)])] == [[2**64 - 1, 5], [-1, 5]]


def test_a_size_may_be_computed_through_floats(device):
    def write(fd, x, rows, share):
        columns = x.size(0) * fd.ops.reciprocal(rows) - fd.ops.cast(fd.ops.signbit(rows), DataType.Int)
        return [
            fd.ops.reshape(x, [rows, columns]),
            fd.ops.slice(x, [0], [fd.ops.cast(x.size(0) * share, DataType.Int)]),
        ]

    fd = define(write, torch.empty(2), 0, 0.0)
    for length, rows, share in [(41, 41, 0.5), (82, 41, 0.5), (82, 2, 0.5), (82, 2, 0.1)]:
        x = torch.randn(length, device=device)
        torch.testing.assert_close(fd.execute([x, rows, share]), [x.view(rows, -1), x[: int(length * share)]])
    with pytest.raises(ArgumentError, match="a size must be finite"):
        fd.execute([x, 0, 0.5])


def test_errors_are_of_nvfusers_classes_too():
    with FusionDefinition() as fd:
        x = fd.define_tensor([4])
        assert x.is_tensor() and not x.size(0).is_tensor()
        for mistake in (lambda: fd.define_tensor([4.0]), lambda: fd.define_tensor([2**63]), lambda: fd.ops.add(x)):
            with pytest.raises(TypeError) as raised:
                mistake()
            assert isinstance(raised.value, DefinitionError)
        with pytest.raises(RuntimeError):
            fd.ops.sum(x, [1])
    with pytest.raises(NotImplementedError, match="nothing is defined"):
        FusionDefinition().execute([])


def test_validating(device, monkeypatch):
    inputs = x, y = torch.randn(3, 20, device=device), torch.randn(20, device=device)
    fd, right = define(scaled_sum, *inputs), (x * y).sum(1)
    torch.testing.assert_close([fd.validate(inputs), fd.validate(inputs, [right])], [[right], [right]])
    with pytest.raises(ValidationError, match="output 0 differs from its reference in 3 of 3"):
        fd.validate(inputs, [right + 1])
    with pytest.raises(AssertionError, match=r"shapes \[\[3\]\], not \[\]"):
        fd.validate(inputs, [])
    monkeypatch.setattr("fx_fuser.compile.check_results.evaluate", lambda *arguments: [right + 1])
    with pytest.raises(RuntimeError, match="differs from ATen"):
        fd.validate(inputs)


def test_nvfusers_switches(device):
    inputs = [torch.randn(20, 3, device=device).T, torch.randn(20, device=device)]
    fd = define(scaled_sum, *inputs)
    with pytest.raises(DefinitionError, match="save_repro_inputs"):
        fd.last_repro_script()
    outputs = fd.execute(inputs, save_repro_inputs=True, _enable_options=["id_model"], _disable_options=["fma"])
    torch.testing.assert_close(outputs, fd.execute(inputs))
    assert fd.last_repro_script() == fd.repro_script_for(inputs)


def test_a_definition_that_failed_never_runs_in_part(device):
    class Broken(FusionDefinition):
        def definition(self):
            x = self.define_tensor([-1])
            self.add_output(x)
            self.add_output(self.ops.bitwise_and(x, x))

    fd = Broken()
    for _ in range(2):
        with pytest.raises(DefinitionError, match="bitwise_and"):
            fd.execute([torch.ones(2, device=device)])


def test_numpy_numbers_are_numbers_and_one_out_of_range_is_named(device):
    x = torch.ones(2, 3, dtype=torch.int64, device=device)
    fd = define(lambda fd, x, n: [fd.ops.reshape(x + n, [np.prod([2, 3])])], x, 0)
    assert fd.execute([x, np.int64(4)])[0].tolist() == [5] * 6
    with pytest.raises(ArgumentError, match=r"argument 1 is \d+, which DataType.Int cannot hold"):
        fd.execute([x, 2**63])
