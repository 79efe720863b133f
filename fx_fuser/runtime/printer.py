"""An executable as text, for people: its guards, and then a line for each step."""

from collections.abc import Iterable, Iterator
from typing import assert_never

from fx_fuser.ir.dtypes import dtype_name
from fx_fuser.runtime import executable as ex


def format_executable(executable: ex.Executable) -> str:
    """Its text. A launch is written as in CUDA: `kernel<<<blocks, threads, shared bytes>>>(arguments)`."""
    steps = map(_step, executable.steps)
    return "\n".join([*_guards(executable.guards), *steps, f"return {_joined(executable.results)}"])


def _guards(guards: ex.Guards) -> Iterator[str]:
    for size in guards.sizes:
        given = f"in{size.argument}" + ("" if size.kind == "value" else f".{size.kind}({size.axis})")
        form = size.name if size.factor == 1 else f"{size.factor} * {size.name}"
        yield f"guard {given} == {form if size.value is None else size.value}"
    for x in guards.tensors:
        notes = ["aligned" if x.aligned else "maybe misaligned", *["written"] * x.written]
        yield f"guard in{x.argument}: {dtype_name(x.dtype)}{_layout(x.shape, x.strides)}, {_joined(notes)}"
    if not all(x.aligned for x in guards.tensors):
        yield f"guard {guards.misalignment} of those misaligned"
    yield from (f"guard {condition} >= 0" for condition in guards.conditions)


def _step(step: ex.Step) -> str:
    match step:
        case ex.Allocate(tensor, dtype, shape, strides):
            return f"allocate {tensor}: {dtype_name(dtype)}{_layout(shape, strides)}"
        case ex.Free(tensor):
            return f"free {tensor}"
        case ex.LaunchKernel(kernel, blocks, arguments):
            grid = _joined([blocks, kernel.threads, kernel.shared_bytes])
            clusters = f" in clusters of {kernel.cluster}" * (kernel.cluster > 1)
            return f"launch {kernel.name}<<<{grid}>>>({_joined(map(_argument, arguments))}){clusters}"
        case ex.CallLibrary(function, operands, scalars, out):
            given = [*map(_view, operands), *(f"{name}={value!r}" for name, value in scalars), f"out={_view(out)}"]
            return f"call torch.{function}({_joined(given)})"
        case _:
            assert_never(step)


def _argument(argument: ex.KernelArgument) -> str:
    match argument:
        case ex.Address(tensor):
            return tensor
        case ex.HostScalar(position, kind):
            return f"{kind}(in{position})"
        case ex.Size(value):
            return str(value)
        case ex.Divisor(value):
            return f"divisor({value})"
        case ex.TensorMap(tensor, offset, sizes, strides):
            return f"tensor_map({tensor}, {_layout(sizes, strides)}, offset={offset})"
        case _:
            assert_never(argument)


def _view(view: ex.View) -> str:
    return f"view({view.tensor}, {_layout(view.shape, view.strides)}, offset={view.offset})"


def _layout(shape: ex.Formulas, strides: ex.Formulas) -> str:
    return f"[{_joined(shape)}], strides=[{_joined(strides)}]"


def _joined(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))
