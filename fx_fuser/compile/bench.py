"""Timing a part alone under several schedules, on scratch data and with a cold L2."""

import statistics
import struct
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import torch

from fx_fuser.codegen.assemble import Launch
from fx_fuser.codegen.parameters import Divisor, Size, Source
from fx_fuser.compat.internals import spin_gpu
from fx_fuser.compile.fusion import launch_wave
from fx_fuser.ir.facts import Facts
from fx_fuser.ir.loop.scalars import Argument, Buffer
from fx_fuser.runtime.call import divisor_fields
from fx_fuser.runtime.devices import Launcher
from fx_fuser.schedule.problem import Problem
from fx_fuser.schedule.schedule import Schedule

_REPEATS = 7
_SPIN_CYCLES = 100_000  # long enough for the host to queue the launches behind it


def trial(problem: Problem, schedule: Schedule) -> list[Launch]:
    first_free = 1 + max(buffer.number for buffer in problem.part.reads + problem.part.writes)
    scratch = Problem(problem.part, problem.target, problem.facts.scratch())
    return launch_wave([scratch], [schedule], count(first_free), {})


def microseconds(
    trials: Sequence[Sequence[Launch]], launcher_of: Callable[[str], Launcher], facts: Facts, device: torch.device
) -> list[float]:
    """The median time of each trial, or infinity for one that the card cannot launch."""
    buffers = {s for launches in trials for launch in launches for s in launch.arguments if isinstance(s, Buffer)}
    generator = torch.Generator(device)
    tensors = {buffer: _scratch(buffer, facts, generator) for buffer in buffers}
    evictor = torch.zeros(torch.cuda.get_device_properties(device).L2_cache_size, device=device)

    def values(source: Source) -> tuple[Any, ...]:
        match source:
            case Buffer():
                return (tensors[source].data_ptr(),)
            case Argument(dtype=dtype):
                return (int(dtype.is_floating_point),)
            case Size(value=value):
                return (facts.hint(value),)
            case Divisor(value=value):
                return divisor_fields(facts.hint(value))

    def pack(launch: Launch) -> bytes:
        arguments = [value for source in launch.arguments for value in values(source)]
        head = facts.hint(launch.blocks), torch.cuda.current_stream().cuda_stream
        return struct.pack("@QQ" + launch.kernel.signature, *head, *arguments)

    def once(calls: Sequence[tuple[Launcher, bytes]]) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        evictor.sum()
        spin_gpu(_SPIN_CYCLES)
        start.record()
        failed = any(launcher(packed) for launcher, packed in calls)
        end.record()
        end.synchronize()
        return float("inf") if failed else start.elapsed_time(end) * 1e3

    with torch.cuda.device(device):
        packed = [[(launcher_of(launch.kernel.name), pack(launch)) for launch in launches] for launches in trials]
        return [statistics.median(once(calls) for _ in range(_REPEATS)) for calls in packed]


def _scratch(buffer: Buffer, facts: Facts, generator: torch.Generator) -> torch.Tensor:
    """Integers are zero, which is a valid index."""
    size, device = facts.hint(buffer.span), generator.device
    if not buffer.dtype.is_floating_point or buffer.dtype.itemsize == 1:
        return torch.zeros(size, dtype=buffer.dtype, device=device)
    return torch.rand(size, dtype=buffer.dtype, device=device, generator=generator)
