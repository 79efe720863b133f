"""Complex tensors and scalars in a definition. The formulas themselves are tested with the IR's."""

import math

import pytest
import torch
import torch.nn.functional as F

from fx_fuser import DataType, FusionDefinition
from fx_fuser.runtime.arguments import ArgumentError
from tests.support.defining import define, execute, run


@pytest.fixture
def randn(device):
    return lambda *shape, dtype=torch.complex64: torch.randn(shape, dtype=dtype, device=device)


def test_arithmetic_and_promotion(randn):
    def write(fd, z, w, x, number):
        ops = fd.ops
        arithmetic = (z * w - x) / w, ops.exp(z) + number, x * fd.define_scalar(2j), z**2, ops.lerp(z, w, x)
        parts = ops.real(z), ops.imag(z), abs(z), ops.complex(x, 2.0), ops.isfinite(z + complex(0, math.inf)), z == z
        return *arithmetic, *parts, *(ops.cast(z, to) for to in (DataType.ComplexDouble, DataType.Half, DataType.Bool))

    z, w, x = randn(5, 6), randn(6, dtype=torch.complex128), randn(5, 1, dtype=torch.float32)
    arithmetic = (z * w - x) / w, z.exp() + (1 - 2j), x * 2j, z**2, z + x * (w - z)
    parts = z.real, z.imag, z.abs(), x + 2j, z != z, z == z
    expected = [*arithmetic, *parts, z.to(torch.complex128), z.real.half(), z != 0]
    torch.testing.assert_close(run(write, z, w, x, 1 - 2j), expected)


def test_views_reductions_and_products(randn):
    def write(fd, z, x, rows):
        ops, turned = fd.ops, fd.ops.permute(z, [1, 0])
        views = ops.reshape(turned, [z.size(0), -1]), ops.cat([z, x]), ops.pad(z, [1, 0], 1j), ops.where(x > 0.0, z, x)
        made = ops.index_select(z, rows, 0), ops.full([2], 3.0, DataType.ComplexFloat)
        totals = ops.sum(z, [0]), ops.cumsum(z, 1), *ops.var_mean(z, [1]), ops.prod(z, [0]), ops.cumprod(z, 1)
        return *views, *made, *totals, ops.matmul(z, turned)

    z, x = randn(4, 6), randn(4, 6, dtype=torch.float32)
    rows = torch.tensor([3, 0], device=z.device)
    padded = torch.complex(F.pad(z.real, (1, 0)), F.pad(z.imag, (1, 0), value=1))
    views = z.T.reshape(4, -1), torch.cat([z, x]), padded, torch.where(x > 0, z, x)
    totals = z.sum(0), z.cumsum(1), *torch.var_mean(z, 1), z.prod(0), z.cumprod(1)
    torch.testing.assert_close(run(write, z, x, rows), [*views, z[rows], z.new_full([2], 3), *totals, z @ z.T])


def test_one_kernel_reads_any_layout_and_keeps_it(randn):
    fd = define(lambda fd, z: [z * z], randn(2, 2))
    for z in (randn(8, 12).T, randn(8, 12).conj(), randn(8, 12)[1:, ::3], randn(0, 3)):
        (result,) = fd.execute([z])
        torch.testing.assert_close(result, z * z, check_stride=z.numel() > 0)
    assert len(fd.launches_for([randn(8, 12)])) == 1
    assert "__global__" in define(lambda fd, z: [z * z], randn(2, 2)).fusion.print_kernel()


def test_scalars_on_the_host_and_writes_in_place(randn):
    with FusionDefinition() as fd:
        on_cpu = fd.define_tensor([], dtype=DataType.ComplexFloat, is_cpu=True)
        number, z = fd.define_scalar(DataType.ComplexDouble), fd.define_tensor([-1], dtype=DataType.ComplexFloat)
        assert (z * number).dtype() == DataType.ComplexFloat and not (number * number).is_tensor()
        fd.add_output(z * number + on_cpu, z)
        fd.add_output(z)
    z = randn(5)
    expected = z * 3 + 1j
    torch.testing.assert_close([*fd.execute([torch.tensor(1j), 3, z]), z], [expected, expected])
    for inputs, message in [
        ([torch.tensor(1j), 3, z.conj()], "written in place"),
        ([torch.tensor(1j), 3, z.real], r"must be a complex64 tensor of shape \[-1\], not a float32"),
        ([torch.tensor(1j), "3", z], "must be a number, not a str"),
        ([torch.tensor(1j), z], "takes 3 arguments, not 2"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            fd.execute(inputs)


def test_a_reproducer_makes_complex_inputs(randn):
    inputs, scope = [randn(3, 4).T, 2j], {}
    fd = define(lambda fd, z, number: [z * number], *inputs)
    exec(fd.repro_script_for(inputs), scope)
    torch.testing.assert_close(scope["outputs"], execute(fd, scope["inputs"]))
    assert scope["inputs"][0].stride() == (1, 4) and scope["outputs"][0].imag.any()
