"""The few lines of Python that run an executable: check, allocate, launch."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NoReturn, assert_never

import torch

from fx_fuser import toolchain
from fx_fuser.compat.internals import reinterpret_tensor
from fx_fuser.errors import FuserError
from fx_fuser.runtime import executable as ex
from fx_fuser.runtime.devices import Device, Launcher, Runner
from fx_fuser.runtime.executable import Executable
from fx_fuser.runtime.guards import define, guard_lines, tuple_text
from fx_fuser.runtime.layouts import is_lazy
from fx_fuser.target import LINE_BYTES

_POOLED_BYTES = 2 << 20


def make_call(
    executable: Executable, launchers: Sequence[Launcher], device: Device, guarded: bool, otherwise: Runner
) -> Runner:
    """A function that runs the executable if the arguments fit it, and hands them to `otherwise` if not."""
    scope: dict[str, Any] = {"otherwise": otherwise, "divisor": divisor_fields, "fail": _fail, **device.functions}
    scope |= {"torch": torch, "device": device.device, "is_lazy": is_lazy, "view": reinterpret_tensor}
    for number, (kernel, launcher) in enumerate(zip(executable.kernels, launchers, strict=True)):
        scope[f"launch{number}"] = launcher
        scope[f"pack{number}"] = struct.Struct(kernel.launch_format).pack
    return define("call", _parameters(executable), call_lines(executable, device.device.index, guarded), scope)


def call_lines(executable: Executable, device_index: int | None, guarded: bool) -> list[str]:
    """The body of that function. It never waits for the GPU."""
    return [
        *guard_lines(executable.guards, device_index, guarded, f"return otherwise({_parameters(executable)})"),
        f"stream = current_stream({device_index})",
        *_work(executable, pool=device_index is not None),
    ]


def pack(launch: ex.LaunchKernel, names: Mapping[str, Any]) -> bytes:
    """One launch as its launcher takes it, given values for the names that a call would have."""
    values = eval(_launch_values(launch, {}), {"divisor": divisor_fields, "tensor_map": toolchain.tensor_map, **names})
    return struct.pack(launch.kernel.launch_format, *values)


def _parameters(executable: Executable) -> str:
    return ", ".join(f"a{position}" for position in range(executable.guards.arguments))


def _work(executable: Executable, pool: bool) -> Iterator[str]:
    """The lines of the steps. With `pool` small temporaries share an allocation, which the emulator could not check."""
    pooled, size = _pool(executable) if pool else ({}, 0)
    if pooled:
        yield f"pool = empty(({size},), (1,), torch.uint8)"
        yield "pool_start = pool.data_ptr()"
    launches = 0
    for step in executable.steps:
        match step:
            case ex.Allocate(tensor, dtype, shape, strides):
                if tensor not in pooled:
                    yield f"{tensor} = empty({tuple_text(shape)}, {tuple_text(strides)}, {dtype})"
            case ex.Free(tensor):
                if tensor not in pooled:
                    yield f"del {tensor}"
            case ex.LaunchKernel(kernel):
                yield f"if error := launch{launches}(pack{launches}({_launch_values(step, pooled)})):"
                yield f"    fail({kernel.name!r}, error)"
                launches += 1
            case ex.CallLibrary(function, operands, scalars, out):
                given = [*map(_view, operands), *(f"{name}={value!r}" for name, value in scalars)]
                yield f"library(torch.{function}, {', '.join(given)}, out={_view(out)})"
            case _:
                assert_never(step)
    yield f"return {tuple_text(map(_tensor, executable.results))}"


def _pool(executable: Executable) -> tuple[dict[str, int], int]:
    """Where in the pool each small temporary that only kernels use starts, and the pool's size."""
    calls = (step for step in executable.steps if isinstance(step, ex.CallLibrary))
    needed_whole = {*executable.results, *(view.tensor for call in calls for view in (*call.operands, call.out))}
    offsets: dict[str, int] = {}
    end = 0
    for step in executable.steps:
        match step:
            case ex.Allocate(tensor, dtype, (int(count),)) if tensor not in needed_whole:
                if (size := count * dtype.itemsize) <= _POOLED_BYTES:
                    offsets[tensor] = end
                    end += size + -size % LINE_BYTES
    return offsets, end


def _launch_values(launch: ex.LaunchKernel, pooled: Mapping[str, int]) -> str:
    return ", ".join([str(launch.blocks), "stream", *(_argument(x, pooled) for x in launch.arguments)])


def _argument(argument: ex.KernelArgument, pooled: Mapping[str, int]) -> str:
    match argument:
        case ex.Address(tensor):
            if tensor in pooled:
                return f"pool_start + {pooled[tensor]}"
            return tensor if tensor.startswith("in") else f"{tensor}.data_ptr()"  # the guards have read an input's
        case ex.HostScalar(position, kind):
            return f"{kind}(a{position})"
        case ex.Size(value):
            return str(value)
        case ex.Divisor(value):
            return f"*divisor({value})"
        case ex.TensorMap(tensor, offset, sizes, strides):
            start = _argument(ex.Address(tensor), pooled) + f" + {offset}" * (offset != 0)
            return f"tensor_map({', '.join(map(str, (start, *sizes, *strides)))})"
        case _:
            assert_never(argument)


def _tensor(name: str) -> str:
    return name.replace("in", "a")


def _view(view: ex.View) -> str:
    return f"view({_tensor(view.tensor)}, {tuple_text(view.shape)}, {tuple_text(view.strides)}, {view.offset})"


@lru_cache(maxsize=4096)
def divisor_fields(value: int) -> tuple[int, int, int]:
    """The fields of `Divisor` in index.cuh. They are exact for every dividend below 2^31."""
    value = max(1, value)
    shift = (value - 1).bit_length()
    return value, (((1 << shift) - value) << 32) // value + 1, shift


def _fail(kernel: str, code: int) -> NoReturn:
    raise FuserError(f"CUDA could not launch {kernel}: {toolchain.error_text(code)}")
