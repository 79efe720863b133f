"""Timing a part alone under several schedules, on scratch data and with a cold L2."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import torch

from fx_fuser.codegen.assemble import Launch
from fx_fuser.codegen.library import LibraryLaunch
from fx_fuser.codegen.overlap import Overlap
from fx_fuser.compat.internals import spin_gpu
from fx_fuser.compile.fusion import launch_wave
from fx_fuser.compile.link import launch_step
from fx_fuser.ir.facts import Facts
from fx_fuser.ir.loop.scalars import Argument, Buffer
from fx_fuser.runtime.call import pack
from fx_fuser.runtime.devices import Launcher
from fx_fuser.schedule.problem import Problem
from fx_fuser.schedule.schedule import Schedule

_REPEATS = 7
_SPIN_CYCLES = 400_000  # long enough for the host to queue the launches behind it

Trial = Sequence[Launch | LibraryLaunch]


def trial(problem: Problem, schedule: Schedule) -> list[Launch]:
    """The launches of one part alone. Making them leaves no condition in the problem's facts."""
    first_free = 1 + max(buffer.number for buffer in problem.part.reads + problem.part.writes)
    scratch = replace(problem, facts=problem.facts.scratch())
    return launch_wave([scratch], [schedule], count(first_free), {}, Overlap())


def microseconds(
    trials: Sequence[Trial], launcher_of: Callable[[str], Launcher], facts: Facts, device: torch.device
) -> list[float]:
    """The median time of each trial, or infinity for one that the GPU cannot launch."""
    steps = [step for launches in trials for step in launches]
    sources = {source for step in steps if isinstance(step, Launch) for source in step.arguments}
    generator, hint = torch.Generator(device), facts.hint
    buffers = {buffer for step in steps for buffer in step.buffers}
    tensors = {buffer: _scratch(buffer, facts, generator) for buffer in buffers}
    names: dict[str, Any] = {symbol.name: value for symbol, value in facts.hints.items()}
    names |= {str(buffer): x.data_ptr() if buffer.role == "in" else x for buffer, x in tensors.items()}
    names |= {f"a{x.position}": x.dtype.is_floating_point for x in sources if isinstance(x, Argument)}
    evictor = torch.zeros(torch.cuda.get_device_properties(device).L2_cache_size, device=device)

    def as_call(step: Launch | LibraryLaunch) -> Callable[[], object]:
        """A function that makes the launch, and returns its error."""
        if isinstance(step, Launch):
            return partial(launcher_of(step.kernel.name), pack(launch_step(step), names))
        *operands, out = (
            tensors[x.buffer].as_strided([*map(hint, x.shape)], [*map(hint, x.strides)], hint(x.offset))
            for x in (*step.operands, step.out)
        )
        return lambda: getattr(torch, step.function)(*operands, **dict(step.scalars), out=out) is not out

    def once(calls: Sequence[Callable[[], object]]) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        evictor.sum()
        spin_gpu(_SPIN_CYCLES)
        start.record()
        failed = any(call() for call in calls)
        end.record()
        end.synchronize()
        return float("inf") if failed else start.elapsed_time(end) * 1e3

    with torch.cuda.device(device):
        names["stream"] = torch.cuda.current_stream().cuda_stream
        packed = [list(map(as_call, launches)) for launches in trials]
        return [statistics.median(once(calls) for _ in range(_REPEATS)) for calls in packed]


def _scratch(buffer: Buffer, facts: Facts, generator: torch.Generator) -> torch.Tensor:
    """Integers are zero, which is a valid index."""
    size, device = facts.hint(buffer.span), generator.device
    if not buffer.dtype.is_floating_point or buffer.dtype.itemsize == 1:
        return torch.zeros(size, dtype=buffer.dtype, device=device)
    return torch.rand(size, dtype=buffer.dtype, device=device, generator=generator)
