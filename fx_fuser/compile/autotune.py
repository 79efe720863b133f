"""`mode="max-autotune"`: time the schedules on offer for a part, and remember the winner on disk."""

from itertools import islice

import torch

from fx_fuser import toolchain
from fx_fuser.compat.internals import unset_fake_temporarily
from fx_fuser.compile.bench import microseconds, trial
from fx_fuser.schedule import proposals
from fx_fuser.schedule.problem import Problem
from fx_fuser.schedule.schedule import Schedule
from fx_fuser.toolchain import CompilerName, cache

_CANDIDATES = 12
_SMALLEST_BYTES = 1 << 20  # below this every schedule takes the time of a launch
_NOISE = 1.015  # a rival must beat the default by more than this


def fastest_schedule(problem: Problem, device: torch.device, compiler: CompilerName) -> Schedule:
    """The default, where timing is pointless or not allowed: under capture, or with deterministic algorithms on."""
    offered = proposals(problem)
    default = next(offered)
    small = problem.moved_bytes < _SMALLEST_BYTES
    if small or torch.are_deterministic_algorithms_enabled() or torch.cuda.is_current_stream_capturing():
        return default
    schedules = list(dict.fromkeys([default, *islice(offered, _CANDIDATES - 1)]))
    trials = [trial(problem, schedule) for schedule in schedules]
    kernels = {launch.kernel.name: launch.kernel for launches in trials for launch in launches}
    sizes = str([problem.facts.hint(launch.blocks) for launch in trials[0]])
    key = cache.key("fastest schedule", torch.cuda.get_device_name(device), sizes, *kernels)
    if remembered := cache.load(key):
        return schedules[int(remembered)]

    launchers = dict(zip(kernels, toolchain.build(list(kernels.values()), problem.target, compiler), strict=True))
    with unset_fake_temporarily():
        times = microseconds(trials, launchers.__getitem__, problem.facts, device)
    best = min(range(len(times)), key=times.__getitem__)
    winner = best if times[best] * _NOISE < times[0] else 0
    cache.store([key], str(winner).encode())
    return schedules[winner]
