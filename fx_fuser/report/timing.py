"""Timing a report's kernels on the GPU, each in its place in the call and with the L2 that it finds there."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

import torch

from fx_fuser.errors import FuserError
from fx_fuser.options import is_emulating
from fx_fuser.report.recording import Invocation, recording
from fx_fuser.report.steps import GraphRun, KernelLaunch, Step, steps_of

_CALLS = 5
_COPY_BYTES = 256 << 20  # several times any L2
_SQUARE = 8192


def timed(invocation: Invocation, kernels: Sequence[KernelLaunch]) -> tuple[GraphRun, ...]:
    if not torch.cuda.is_available() or is_emulating():
        cause = "FX_FUSER_EMULATE is set" if torch.cuda.is_available() else "torch finds none here"
        raise FuserError(f"profile() times kernels on a GPU, and {cause}")
    if not kernels:
        raise FuserError("profile() has nothing to time: the call launched no generated kernel")
    with recording(invocation) as run:
        run()
        return timed_calls(run)


def timed_calls(run: Callable[[], tuple[GraphRun, ...]]) -> tuple[GraphRun, ...]:
    """What a recording's warm `run` gives, with a time for each kernel."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        calls = [run() for _ in range(_CALLS)]
        torch.cuda.synchronize()
    events = (event for event in trace.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    spans = [(event.time_range.start, event.time_range.end, event.name) for event in events]
    flop_rate = partial(_flops_per_microsecond, torch.cuda.current_device())
    return with_times(calls, durations_of(spans), _copy_bytes_per_microsecond(), flop_rate)


def durations_of(spans: Iterable[tuple[float, float, str]]) -> Iterator[tuple[str, float]]:
    """Each kernel's time, from its start, its end and its name. One that starts early is not charged for its wait."""
    busy_until = -math.inf
    for start, end, name in sorted(spans):
        yield name, end - (max(start, busy_until) if end > busy_until else start)
        busy_until = max(busy_until, end)


def with_times(
    calls: Sequence[Sequence[GraphRun]],
    durations: Iterable[tuple[str, float]],
    bandwidth: float,
    flop_rate: Callable[[], float],
) -> tuple[GraphRun, ...]:
    """The last call's graphs, with each launch's median time over the calls that launched the same kernels."""
    by_name: dict[str, list[float]] = defaultdict(list)
    for name, microseconds in durations:
        by_name[name].append(microseconds)
    names = [[kernel.name for kernel in steps_of(call, KernelLaunch)] for call in calls]
    samples = [_take(by_name, launched) for launched in names]
    alike = [sample for sample, launched in zip(samples, names, strict=True) if launched == names[-1]]
    medians = iter([statistics.median(times) for times in zip(*alike, strict=True)])

    def with_time(step: Step) -> Step:
        if not isinstance(step, KernelLaunch):
            return step
        time, floor = next(medians), max(step.bytes / bandwidth, step.flops and step.flops / flop_rate())
        return replace(step, microseconds=time, share_of_floor=floor / max(time, 1e-3))

    return tuple(replace(graph, steps=tuple(map(with_time, graph.steps))) for graph in calls[-1])


def median_microseconds(work: Callable[[], object], repeats: int = 20) -> float:
    """The time on the GPU's clock from the start of `work` to its end, once it is warm."""
    spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    work()
    work()
    for start, end in spans:
        start.record()
        work()
        end.record()
    torch.cuda.synchronize()
    return 1e3 * statistics.median(start.elapsed_time(end) for start, end in spans)


def _take(by_name: Mapping[str, list[float]], names: Sequence[str]) -> list[float]:
    times = []
    for name in names:
        if not by_name[name]:
            raise FuserError(f"torch.profiler missed a launch of {name}; is another profiler running?")
        times.append(by_name[name].pop(0))
    return times


def _copy_bytes_per_microsecond() -> float:
    source = torch.ones(_COPY_BYTES // 4, dtype=torch.float32, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / median_microseconds(lambda: target.copy_(source))


@cache
def _flops_per_microsecond(gpu: int) -> float:
    """On random numbers, which take more power than equal ones. They come from a generator of its own."""
    device = torch.device("cuda", gpu)
    square = torch.randn(_SQUARE, _SQUARE, dtype=torch.bfloat16, device=device, generator=torch.Generator(device))
    return 2 * _SQUARE**3 / median_microseconds(lambda: square @ square.T, repeats=5)
