"""The few lines of Python that call a variant: check, allocate, launch."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NoReturn

import torch

from fx_fuser import toolchain
from fx_fuser.codegen.parameters import Divisor, Size, Source
from fx_fuser.compile.variants import Variant
from fx_fuser.errors import FuserError
from fx_fuser.ir.dtypes import C_NAMES
from fx_fuser.ir.index import Index
from fx_fuser.ir.loop.scalars import Argument, Buffer
from fx_fuser.ir.tensor.nodes import Fusion, Input
from fx_fuser.runtime.arguments import argument_count, is_lazy, size_sources, tensor_inputs
from fx_fuser.runtime.devices import Device, Launcher, Runner
from fx_fuser.target import VECTOR_BYTES

_POOLED_BYTES = 2 << 20
_CACHE_LINE = 128


def make_call(
    fusion: Fusion, variant: Variant, launchers: Sequence[Launcher], device: Device, guarded: bool, otherwise: Runner
) -> Runner:
    """A function that runs the variant if the arguments fit it, and hands them to `otherwise` if not."""
    scope: dict[str, Any] = {"otherwise": otherwise, "divisor": divisor_fields, "fail": _fail, **device.functions}
    scope |= {_dtype(dtype): dtype for dtype in C_NAMES}
    scope |= {"device": device.device, "is_lazy": is_lazy}
    for number, (launch, launcher) in enumerate(zip(variant.program.launches, launchers, strict=True)):
        scope[f"launch{number}"] = launcher
        scope[f"pack{number}"] = struct.Struct("@QQ" + launch.kernel.signature).pack
    exec(compile(call_source(fusion, variant, device.device.index, guarded), "<fx_fuser segment>", "exec"), scope)
    return scope["call"]


def call_source(fusion: Fusion, variant: Variant, device_index: int | None, guarded: bool) -> str:
    """With `guarded`, the caller vouches for the dtypes, devices and shapes, as Dynamo's guards do."""
    arguments = ", ".join(f"a{position}" for position in range(argument_count(fusion)))
    give_up = f"    return otherwise({arguments})"
    lines = []
    if not guarded and (wrong := [test for node in tensor_inputs(fusion) for test in _type_tests(node)]):
        lines += [f"if {' or '.join(wrong)}:", give_up]
    tests = [f"current_device() != {device_index}"]
    for symbol, (position, kind, axis) in size_sources(fusion).items():
        given = f"a{position}" if kind == "value" else f"a{position}.{kind}({axis})"
        form = variant.sizes[symbol]
        if isinstance(form, int):
            tests.append(f"{given} != {form}")
        elif (factor := form.terms[0][1]) == 1:
            lines.append(f"{symbol} = {given}")
        else:
            lines.append(f"{symbol}, {symbol}_rest = divmod({given}, {factor})")
            tests.append(f"{symbol}_rest")
    tests += [f"{condition} < 0" for condition in variant.conditions]
    inputs = tensor_inputs(variant.program.fusion)
    lines += [f"in{node.position} = a{node.position}.data_ptr()" for node in inputs]
    if aligned := [f"in{node.position}" for node in inputs if node.position not in variant.misaligned]:
        tests.append(f"({' | '.join(aligned)}) % {VECTOR_BYTES}")
    if odd := [f"in{position} % {VECTOR_BYTES}" for position in sorted(variant.misaligned)]:
        tests.append(f"not ({(' and ' if variant.needs_all_misaligned else ' or ').join(odd)})")
    tests += [test for node in inputs for test in _layout_tests(node, guarded)]
    lines += [
        f"if {' or '.join(tests)}:",
        give_up,
        f"stream = current_stream({device_index})",
        *_work(variant, device_index is not None),
    ]
    return f"def call({arguments}):\n" + "".join(f"    {line}\n" for line in lines)


def _type_tests(node: Input) -> Iterator[str]:
    yield f"getattr(a{node.position}, 'dtype', None) is not {_dtype(node.dtype)}"
    yield f"a{node.position}.device != device or a{node.position}.dim() != {len(node.shape)}"
    yield f"is_lazy(a{node.position})"


def _layout_tests(node: Input, guarded: bool) -> Iterator[str]:
    name, strides = f"a{node.position}", node.strides or ()
    if not guarded:
        yield f"{name}.shape != {_tuple(node.shape)}"
    if 0 in node.shape or all(size == 1 for size in node.shape):
        return
    # The stride of an axis with one element can be anything, so a quick mismatch is looked at again.
    exact = [
        f"{name}.stride({axis}) != {stride}" + ("" if isinstance(size, int) else f" and {size} != 1")
        for axis, (size, stride) in enumerate(zip(node.shape, strides, strict=True))
        if size != 1
    ]
    usual = list(strides)
    for axis in reversed(range(len(usual))):
        if node.shape[axis] == 1:
            usual[axis] = usual[axis + 1] * node.shape[axis + 1] if axis + 1 < len(usual) else 1
    yield f"{name}.stride() != {_tuple(usual)} and ({' or '.join(exact)})"


def _work(variant: Variant, pool: bool) -> Iterator[str]:
    """A temporary lives from the first launch that uses it to the last.

    With `pool`, the small ones share one allocation. The emulator keeps them apart, to check the bounds of each.
    """
    fusion, launches = variant.program.fusion, variant.program.launches
    results = []
    for number, output in enumerate(fusion.outputs):
        results.append(f"a{output.into.position}" if output.into else f"out{number}")
        if not output.into:
            value = output.value
            yield f"out{number} = empty({_tuple(value.shape)}, {_tuple(output.strides)}, {_dtype(value.dtype)})"
    temporaries = [
        list(dict.fromkeys(s for s in launch.arguments if isinstance(s, Buffer) and s.role == "tmp"))
        for launch in launches
    ]
    last_use = {buffer: number for number, buffers in enumerate(temporaries) for buffer in buffers}
    pooled, size = _offsets(last_use if pool else ())
    if pooled:
        yield f"pool = empty(({size},), (1,), {_dtype(torch.uint8)})"
        yield "pool_start = pool.data_ptr()"
    allocated = set(pooled)
    for number, launch in enumerate(launches):
        for buffer in temporaries[number]:
            if buffer not in allocated:
                allocated.add(buffer)
                yield f"{buffer} = empty(({buffer.span},), (1,), {_dtype(buffer.dtype)})"
        values = (f"pool_start + {pooled[s]}" if s in pooled else _value(s) for s in launch.arguments)
        yield f"if error := launch{number}(pack{number}({', '.join([str(launch.blocks), 'stream', *values])})):"
        yield f"    fail({launch.kernel.name!r}, error)"
        yield from (f"del {b}" for b in temporaries[number] if last_use[b] == number and b not in pooled)
    yield f"return {_tuple(results)}"


def _offsets(buffers: Iterable[Buffer]) -> tuple[dict[Source, int], int]:
    """Where in the pool each small buffer starts, and the pool's size."""
    offsets: dict[Source, int] = {}
    end = 0
    for buffer in buffers:
        if isinstance(buffer.span, int) and (size := buffer.span * buffer.dtype.itemsize) <= _POOLED_BYTES:
            offsets[buffer] = end
            end += size + -size % _CACHE_LINE
    return offsets, end


def _value(source: Source) -> str:
    match source:
        case Buffer(role=role):
            return str(source) if role == "in" else f"{source}.data_ptr()"
        case Argument(dtype=dtype, position=position):
            return f"{'bool' if dtype == torch.bool else 'float' if dtype.is_floating_point else 'int'}(a{position})"
        case Size(value=value):
            return str(value)
        case Divisor(value=value):
            return f"*divisor({value})"


def _tuple(items: Sequence[Index | str]) -> str:
    return "(" + "".join(f"{item}, " for item in items).rstrip() + ")"


def _dtype(dtype: torch.dtype) -> str:
    return str(dtype).replace(".", "_")


@lru_cache(maxsize=4096)
def divisor_fields(value: int) -> tuple[int, int, int]:
    """The fields of `Divisor` in index.cuh. They are exact for every dividend below 2^31."""
    value = max(1, value)
    shift = (value - 1).bit_length()
    return value, (((1 << shift) - value) << 32) // value + 1, shift


def _fail(kernel: str, code: int) -> NoReturn:
    raise FuserError(f"CUDA could not launch {kernel}: {toolchain.error_text(code)}")
