import torch

from fx_fuser.codegen.kernel import Kernel
from fx_fuser.runtime import executable as ex
from fx_fuser.runtime.printer import format_executable


def test_every_kind_of_guard_step_and_argument_is_shown():
    sizes = ex.SizeGuard("n", 0, "size", 0, None, 8), ex.SizeGuard("k", 1, "value", 0, 3)
    tensor = ex.TensorGuard(0, torch.float32, ("8 * n",), (1,), aligned=False, written=True)
    arguments = ex.Address("in0"), ex.Address("tmp0"), ex.HostScalar(2, "float"), ex.Size("8 * n"), ex.Divisor("n")
    square = ex.View("tmp0", (2, 2), (2, 1), 0)
    steps = (
        ex.Allocate("tmp0", torch.float32, (4,), (1,)),
        ex.LaunchKernel(Kernel("scale", "", "", threads=128, shared_bytes=16, cluster=2), "2 * n", arguments),
        ex.CallLibrary("mm", (square, square), (), ex.View("in0", (2, 2), (2, 1), 4)),
        ex.Free("tmp0"),
    )
    executable = ex.Executable(ex.Guards(3, sizes, (tensor,), ("n - 1",)), steps, ("in0",))
    view = "view(tmp0, [2, 2], strides=[2, 1], offset=0)"
    assert format_executable(executable).splitlines() == [
        "guard in0.size(0) == 8 * n",
        "guard in1 == 3",
        "guard in0: float32[8 * n], strides=[1], maybe misaligned, written",
        "guard any of those misaligned",
        "guard n - 1 >= 0",
        "allocate tmp0: float32[4], strides=[1]",
        "launch scale<<<2 * n, 128, 16>>>(in0, tmp0, float(in2), 8 * n, divisor(n)) in clusters of 2",
        f"call torch.mm({view}, {view}, out=view(in0, [2, 2], strides=[2, 1], offset=4))",
        "free tmp0",
        "return in0",
    ]
