"""From a program to its `Executable`: when each tensor is allocated and freed, and what each launch is given."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import assert_never

import torch

from fx_fuser.codegen.assemble import Launch
from fx_fuser.codegen.library import LibraryLaunch
from fx_fuser.codegen.parameters import DivisorSource, MapSource, SizeSource, Source
from fx_fuser.compile.fusion import Program
from fx_fuser.ir.index import Index, Shape, Symbol
from fx_fuser.ir.loop.scalars import Argument, Buffer
from fx_fuser.ir.tensor.nodes import Fusion
from fx_fuser.runtime import executable as ex
from fx_fuser.runtime.arguments import argument_count, size_sources, tensor_inputs


def guards_for(
    original: Fusion,
    narrowed: Fusion,
    forms: Mapping[Symbol, Index],
    conditions: Sequence[Index],
    misaligned: Collection[int],
) -> ex.Guards:
    """The guards of a program for `narrowed`, which is `original` with each size symbol replaced by its form."""
    sizes = []
    for symbol, source in size_sources(original).items():
        form = forms[symbol]
        value, factor = (form, 1) if isinstance(form, int) else (None, form.terms[0][1])
        sizes.append(ex.SizeGuard(symbol.name, *source, value, factor))
    written = {output.into for output in narrowed.outputs}
    tensors = (
        ex.TensorGuard(
            x.position,
            x.dtype,
            _formulas(x.shape),
            _formulas(_usual_strides(x.shape, x.strides or ())),
            aligned=x.position not in misaligned,
            written=x in written,
        )
        for x in tensor_inputs(narrowed)
    )
    return ex.Guards(argument_count(original), tuple(sizes), tuple(tensors), _formulas(conditions))


def link(program: Program, guards: ex.Guards) -> ex.Executable:
    outputs = program.fusion.outputs
    results = [f"in{x.into.position}" if x.into else f"out{number}" for number, x in enumerate(outputs)]
    allocations = {
        name: ex.Allocate(name, x.value.dtype, _formulas(x.value.shape), _formulas(x.strides))
        for name, x in zip(results, outputs, strict=True)
        if not x.into
    }
    return ex.Executable(guards, tuple(_steps(program.steps, allocations)), tuple(results))


def _steps(launches: Sequence[Launch | LibraryLaunch], results: Mapping[str, ex.Allocate]) -> Iterator[ex.Step]:
    """A tensor is allocated before the first launch that uses it, and a temporary is freed after the last."""
    used = [list(dict.fromkeys(launch.buffers)) for launch in launches]
    last_use = {buffer: number for number, buffers in enumerate(used) for buffer in buffers if buffer.role == "tmp"}
    pending = {str(x): ex.Allocate(str(x), x.dtype, (_formula(x.span),), (1,)) for x in last_use} | dict(results)
    for number, (launch, buffers) in enumerate(zip(launches, used, strict=True)):
        yield from (pending.pop(str(buffer)) for buffer in buffers if str(buffer) in pending)
        yield launch_step(launch) if isinstance(launch, Launch) else _library_step(launch)
        yield from (ex.Free(str(buffer)) for buffer in buffers if last_use.get(buffer) == number)
    yield from pending.values()  # the results that have no elements


def _library_step(launch: LibraryLaunch) -> ex.CallLibrary:
    *operands, out = (
        ex.View(str(view.buffer), _formulas(view.shape), _formulas(view.strides), _formula(view.offset))
        for view in (*launch.operands, launch.out)
    )
    return ex.CallLibrary(launch.function, tuple(operands), launch.scalars, out)


def launch_step(launch: Launch) -> ex.LaunchKernel:
    return ex.LaunchKernel(launch.kernel, _formula(launch.blocks), tuple(map(_argument, launch.arguments)))


def _argument(source: Source) -> ex.KernelArgument:
    match source:
        case Buffer():
            return ex.Address(str(source))
        case Argument(dtype=dtype, position=position):
            return ex.HostScalar(
                position, "bool" if dtype == torch.bool else "float" if dtype.is_floating_point else "int"
            )
        case SizeSource(value):
            return ex.Size(_formula(value))
        case DivisorSource(value):
            return ex.Divisor(_formula(value))
        case MapSource(x):
            size = x.buffer.dtype.itemsize
            sizes, strides = (x.elements, x.lines, x.count), (x.line_stride * size, x.matrix_stride * size)
            return ex.TensorMap(str(x.buffer), _formula(x.offset * size), _formulas(sizes), _formulas(strides))
        case _:
            assert_never(source)


def _usual_strides(shape: Shape, strides: Shape) -> Shape:
    """The strides as torch most often gives them, so that one comparison of tuples settles most calls.

    The IR forgets the stride of an axis of one element. For shape [4, 1, 8] it has [8, 0, 1], and torch [8, 8, 1].
    """
    usual = list(strides)
    for axis in reversed(range(len(usual))):
        if shape[axis] == 1:
            usual[axis] = usual[axis + 1] * shape[axis + 1] if axis + 1 < len(usual) else 1
    return tuple(usual)


def _formula(x: Index) -> ex.Formula:
    return x if isinstance(x, int) else str(x)


def _formulas(xs: Sequence[Index]) -> ex.Formulas:
    return tuple(map(_formula, xs))
