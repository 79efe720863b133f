"""`mode="max-autotune"`: time the schedules on offer for a part, and the library, and remember the times on disk."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import torch

from fx_fuser import toolchain
from fx_fuser.codegen.assemble import Launch
from fx_fuser.codegen.library import LibraryLaunch, library_launch
from fx_fuser.compat.internals import unset_fake_temporarily
from fx_fuser.compile.bench import Trial, microseconds, trial
from fx_fuser.ir.loop.nest import Refusal
from fx_fuser.ir.loop.part import Part
from fx_fuser.schedule import answers, default_schedule, proposals
from fx_fuser.schedule.gain import estimated_gain
from fx_fuser.schedule.problem import Problem
from fx_fuser.schedule.schedule import Schedule
from fx_fuser.toolchain import CompilerName, cache

_CANDIDATES = 12
_SMALLEST_BYTES = 1 << 20  # below this every schedule takes the time of a launch
_NOISE = 1.015  # a rival must beat the default by more than this


def fastest_schedule(problem: Problem, device: torch.device, compiler: CompilerName) -> Schedule:
    """The schedule that is timed fastest, or the default where timing is pointless or not allowed."""
    offered = proposals(problem)
    default = next(offered)
    if problem.moved_bytes < _SMALLEST_BYTES or not _may_time():
        return default
    schedules = list(dict.fromkeys([default, *islice(offered, _CANDIDATES - 1)]))
    times = _times([trial(problem, schedule) for schedule in schedules], problem, device, compiler)
    best = min(range(len(times)), key=times.__getitem__)
    return schedules[best] if times[best] * _NOISE < times[0] else default


def timed_gain(
    problem: Problem, apart: Sequence[Part], device: torch.device, compiler: CompilerName
) -> float | Refusal:
    """The `Judge` that times a large matmul both ways: in our tiles, and in the library with a kernel after it."""
    if not _may_time() or isinstance(ours := next(answers(problem)), Refusal):
        return estimated_gain(problem, apart)
    theirs: list[Launch | LibraryLaunch] = [library_launch(part) for part in apart if part.library]
    for own in (replace(problem, part=part) for part in apart if not part.library):
        theirs += trial(own, default_schedule(own))
    tiled, library = _times([trial(problem, ours), theirs], problem, device, compiler)
    if tiled * _NOISE < library:
        return library - tiled
    return Refusal(f"a kernel of ours took {tiled:.0f} µs, against {library:.0f} with the library")


def _may_time() -> bool:
    return not (torch.are_deterministic_algorithms_enabled() or torch.cuda.is_current_stream_capturing())


def _times(trials: Sequence[Trial], problem: Problem, device: torch.device, compiler: CompilerName) -> list[float]:
    """The microseconds of each trial, as they were first measured on this kind of GPU."""
    launches = [launch for launches in trials for launch in launches if isinstance(launch, Launch)]
    kernels = {launch.kernel.name: launch.kernel for launch in launches}
    sizes = str([problem.facts.hint(buffer.span) for buffer in problem.part.reads + problem.part.writes])
    key = cache.key("times", torch.cuda.get_device_name(device), sizes, str(list(map(len, trials))), *kernels)
    if remembered := cache.load(key):
        return json.loads(remembered)
    launchers = dict(zip(kernels, toolchain.build(list(kernels.values()), problem.target, compiler), strict=True))
    with unset_fake_temporarily():
        times = microseconds(trials, launchers.__getitem__, problem.facts, device)
    cache.store([key], json.dumps(times).encode())
    return times
