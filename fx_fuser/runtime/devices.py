"""Where kernels run: on a GPU, or on the emulator in its place."""

import operator
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Protocol

import torch

from fx_fuser import emulator, toolchain
from fx_fuser.codegen.kernel import Kernel
from fx_fuser.compat.internals import cuda_functions
from fx_fuser.runtime.executable import TensorGuard
from fx_fuser.target import Target
from fx_fuser.toolchain import CompilerName

Runner = Callable[..., tuple[torch.Tensor, ...]]
Launcher = Callable[[bytes], int | None]


class Device(Protocol):
    """A place that builds kernels, and has the functions that a generated call needs to launch them."""

    device: torch.device
    target: Target
    # What a generated call uses: `empty(shape, strides, dtype)`, `current_stream(index)`, `current_device()`,
    # `library(function, *operands, out=...)` and `tensor_map(address, *sizes, *strides)`.
    functions: dict[str, Callable[..., Any]]

    def build(self, kernels: Sequence[Kernel], compiler: CompilerName) -> Sequence[Launcher]: ...

    def supervise(self, call: Runner, tensors: Sequence[TensorGuard]) -> Runner: ...


@cache
def device_of(device: torch.device) -> Device:
    return Gpu(device) if device.type == "cuda" else Emulated()


class Gpu:
    """A real GPU as a `Device`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        gpu = torch.cuda.get_device_properties(device)
        arch, shared_bytes = 10 * gpu.major + gpu.minor, gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]
        self.target = Target(
            arch=arch,
            sm_count=gpu.multi_processor_count,
            threads_per_sm=gpu.max_threads_per_multi_processor,
            shared_bytes=shared_bytes,
            l2_bytes=gpu.L2_cache_size,
            max_cluster=toolchain.largest_cluster(device, arch, shared_bytes),
        )
        self.functions: dict[str, Callable[..., Any]] = {
            **cuda_functions(),
            "library": operator.call,
            "tensor_map": toolchain.tensor_map,
        }

    def build(self, kernels: Sequence[Kernel], compiler: CompilerName) -> Sequence[Launcher]:
        return toolchain.build(kernels, self.target, compiler)

    def supervise(self, call: Runner, tensors: Sequence[TensorGuard]) -> Runner:
        return call


class Emulated:
    """Schedules for the default target, so that what runs here is what a GPU would get."""

    def __init__(self) -> None:
        self.device = torch.device("cpu")
        self.target = Target()
        self._thread = threading.local()
        self.functions: dict[str, Callable[..., Any]] = {
            "empty": self._empty,
            "current_stream": lambda index: 0,
            "current_device": lambda: None,
            "library": self._library,
            "tensor_map": emulator.tensor_map,
        }

    def build(self, kernels: Sequence[Kernel], compiler: CompilerName) -> Sequence[Launcher]:
        return emulator.build(kernels)

    def supervise(self, call: Runner, tensors: Sequence[TensorGuard]) -> Runner:
        """Let the kernels touch the arguments and nothing else, and insist that they write every output."""
        written = {tensor.argument for tensor in tensors if tensor.written}

        def supervised(*given: Any) -> tuple[torch.Tensor, ...]:
            arguments = [x if place in written else _on_element_boundary(x) for place, x in enumerate(given)]
            with emulator.Memory() as memory:
                self._thread.memory, self._thread.allocated = memory, (allocated := set[int]())
                for guard in tensors:
                    if isinstance(tensor := arguments[guard.argument], torch.Tensor):
                        memory.admit(tensor, guard.written)
                results = call(*arguments)
                for result in results:
                    if id(result) in allocated:
                        memory.require_written(result)
                return results

        return supervised

    def _empty(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        tensor = self._thread.memory.empty_strided(shape, strides, dtype)
        self._thread.allocated.add(id(tensor))
        return tensor

    def _library(
        self, function: Callable[..., Any], *operands: torch.Tensor, out: torch.Tensor, **scalars: Any
    ) -> None:
        for operand in operands:
            self._thread.memory.require_written(operand)
        self._thread.memory.mark_written(function(*operands, out=out, **scalars))


def _on_element_boundary(argument: Any) -> Any:
    """Weights that are mapped from a file can start at any byte. On a GPU they would have been copied."""
    if not isinstance(argument, torch.Tensor) or argument.data_ptr() % argument.itemsize == 0:
        return argument
    storage = argument.untyped_storage().clone()
    return argument.new_empty(0).set_(storage, argument.storage_offset(), argument.shape, argument.stride())
