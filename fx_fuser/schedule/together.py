"""Scheduling parts with an eye to each other: those of one wave, and each wave after the one before."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from fx_fuser.ir.loop.matmul import roles_of
from fx_fuser.ir.loop.nest import Scanning
from fx_fuser.ir.loop.part import extent
from fx_fuser.ir.loop.scalars import Buffer
from fx_fuser.plan.access import traffic
from fx_fuser.schedule.problem import Problem
from fx_fuser.schedule.schedule import Schedule
from fx_fuser.target import LINE_BYTES

Chooser = Callable[[Problem], Schedule]

_SHAREABLE_BLOCKS = (64, 128, 256)
_FILLED_SHARE = 0.015  # of a tensor. With less, taking turns costs more than it saves.


def choose_together(problems: Sequence[Problem], choose: Chooser) -> list[Schedule]:
    """A schedule for each part of a wave, with one block size where that costs little, so that they can share a launch.

    The part that cares most goes first, and tells the others its block size. Matmuls divide the SMs by the bytes of
    their weights, so that they end together.
    """

    def claim(place: int) -> tuple[bool, int]:
        return bool(problems[place].part.reductions), problems[place].moved_bytes

    weights = list(map(_weight_bytes, problems))
    chosen: dict[int, Schedule] = {}
    threads = None
    for place in sorted(range(len(problems)), key=claim, reverse=True):
        share = weights[place] / sum(weights) if weights[place] else 1
        is_alone = threads is None and share == 1
        chosen[place] = choose(
            problems[place] if is_alone else replace(problems[place], block_threads=threads, sm_share=share)
        )
        if threads is None and chosen[place].threads in _SHAREABLE_BLOCKS:
            threads = chosen[place].threads
    return [
        replace(chosen[place], interleaved=True) if _shares_bursts(problem, problems) else chosen[place]
        for place, problem in enumerate(problems)
    ]


def _shares_bursts(problem: Problem, wave: Sequence[Problem]) -> bool:
    """Whether it is one of several parts that write a large tensor in short stretches, as a scan and its padding do.

    One after the other, each would make DRAM read and rewrite the bursts at its ends. Together they meet in L2.
    """
    facts = problem.facts
    for buffer in problem.part.writes:
        writers = [other for other in wave if buffer in other.part.writes and other.order]
        fills = (x for x in writers if not x.part.reads)
        short = (x for x in fills if facts.hint(extent(x.order[-1:])) * buffer.dtype.itemsize < LINE_BYTES)
        size = facts.hint(buffer.span) * buffer.dtype.itemsize
        is_large = len(writers) > 1 and size > problem.target.l2_bytes // 2
        if is_large and any(fill.moved_bytes >= _FILLED_SHARE * size for fill in short):
            return True
    return False


class Directions:
    """Which way each large tensor was last walked. A kernel starts at the end that the one before left in L2."""

    def __init__(self) -> None:
        self._backwards: dict[Buffer, bool] = {}

    def turned(self, problems: Sequence[Problem], schedules: Sequence[Schedule]) -> list[Schedule]:
        """The schedules of a wave, each turned round if that meets the end of the last walk."""
        turned = [replace(s, backwards=True) if self._turns(p) else s for p, s in zip(problems, schedules, strict=True)]
        for problem, schedule in zip(problems, turned, strict=True):
            self._backwards |= dict.fromkeys(_streamed_buffers(problem), schedule.backwards)
        return turned

    def _turns(self, problem: Problem) -> bool:
        earlier = [self._backwards[buffer] for buffer in _streamed_buffers(problem) if buffer in self._backwards]
        return bool(earlier) and not earlier[0] and not isinstance(problem.nest.rows, Scanning)


def _weight_bytes(problem: Problem) -> int:
    roles = roles_of(problem.part)
    return sum(traffic(load, problem.facts) for load in roles.weight_loads) if roles else 0


def _streamed_buffers(problem: Problem) -> list[Buffer]:
    """The large tensors of a part that moves more than L2 keeps. A matmul is never turned, and has none."""
    if problem.part.products:
        return []
    is_large = problem.moved_bytes > problem.target.l2_bytes // 2 and not roles_of(problem.part)
    return [access.buffer for access in problem.major] if is_large else []
