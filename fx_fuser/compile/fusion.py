"""The middle of the compiler in one place: a fusion goes in, and kernel launches come out."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count

from fx_fuser.codegen.assemble import Launch, assemble
from fx_fuser.codegen.lower import lower
from fx_fuser.ir.facts import Facts
from fx_fuser.ir.loop.nest import Scanning
from fx_fuser.ir.loop.scalars import Buffer
from fx_fuser.ir.tensor.nodes import Fusion, Node
from fx_fuser.plan import Plan, plan
from fx_fuser.plan.access import traffic
from fx_fuser.schedule import default_schedule, objection
from fx_fuser.schedule.problem import Problem
from fx_fuser.schedule.rewrites import suited
from fx_fuser.schedule.schedule import Schedule
from fx_fuser.schedule.split import split_off_finish
from fx_fuser.target import Target

Chooser = Callable[[Problem], Schedule]

_SHAREABLE_BLOCKS = (64, 128, 256)


@dataclass(frozen=True, slots=True)
class Program:
    """A fusion at each later stage: its plan, and the launches, whose bodies have the nests and the schedules."""

    fusion: Fusion
    plan: Plan
    launches: tuple[Launch, ...]


def compile_fusion(
    fusion: Fusion,
    target: Target,
    facts: Facts,
    labels: Mapping[Node, str] | None = None,
    misaligned: Collection[int] = (),
    choose: Chooser = default_schedule,
) -> Program:
    """Plan, schedule and lower a fusion. The result is right for all sizes that meet the conditions left in `facts`."""
    planned = plan(fusion, facts, lambda part: objection(Problem(part, target, facts.scratch())), misaligned)
    waves = planned.waves
    temporaries = [buffer.number for wave in waves for part in wave for buffer in part.writes if buffer.role == "tmp"]
    numbers = count(max(temporaries, default=-1) + 1)
    launches: list[Launch] = []
    walked_backwards: dict[Buffer, bool] = {}
    for wave in waves:
        problems = [Problem(part, target, facts) for part in wave]
        schedules = [
            _against_last_walk(problem, schedule, walked_backwards)
            for problem, schedule in zip(problems, _choose_together(problems, choose), strict=True)
        ]
        for problem, schedule in zip(problems, schedules, strict=True):
            walked_backwards |= dict.fromkeys(_streamed_buffers(problem), schedule.backwards)
        launches += launch_wave(problems, schedules, numbers, labels or {})
    return Program(fusion, planned, tuple(launches))


def launch_wave(
    problems: Sequence[Problem], schedules: Sequence[Schedule], numbers: Iterator[int], labels: Mapping[Node, str]
) -> list[Launch]:
    """The launches of independent parts, and those that finish their reductions. `numbers` names new temporaries."""
    launches: list[Launch] = []
    while problems:
        bodies, finishes = [], []
        for problem, schedule in zip(problems, schedules, strict=True):
            first, finish = split_off_finish(suited(problem.part, schedule), schedule, numbers)
            bodies.append(lower(first, schedule, problem.facts))
            finishes += [replace(problem, part=finish)] if finish else []
        launches += assemble(bodies, labels, problems[0].facts)
        problems, schedules = finishes, [default_schedule(finish) for finish in finishes]
    return launches


def _choose_together(problems: Sequence[Problem], choose: Chooser) -> list[Schedule]:
    """A schedule for each part of a wave, with one block size where that costs little, so that they can share a launch.

    A part with no reduction runs about as well in blocks of another size, so it follows the part that cares most.
    """

    def claim(place: int) -> tuple[bool, int]:
        problem = problems[place]
        return bool(problem.part.reductions), sum(traffic(access, problem.facts) for access in problem.major)

    chosen: dict[int, Schedule] = {}
    threads = None
    for place in sorted(range(len(problems)), key=claim, reverse=True):
        problem = problems[place]
        chosen[place] = choose(problem if problem.part.reductions else replace(problem, block_threads=threads))
        if threads is None and chosen[place].threads in _SHAREABLE_BLOCKS:
            threads = chosen[place].threads
    return [chosen[place] for place in range(len(problems))]


def _streamed_buffers(problem: Problem) -> list[Buffer]:
    """The large tensors of a part that moves more than L2 keeps."""
    moved = sum(traffic(access, problem.facts) for access in problem.major)
    return [access.buffer for access in problem.major] if moved > problem.target.l2_bytes // 2 else []


def _against_last_walk(problem: Problem, schedule: Schedule, walked_backwards: Mapping[Buffer, bool]) -> Schedule:
    """The schedule, turned round if the last kernel stopped at the end of one of its tensors, which is still in L2."""
    earlier = [walked_backwards[buffer] for buffer in _streamed_buffers(problem) if buffer in walked_backwards]
    return (
        replace(schedule, backwards=True)
        if earlier and not earlier[0] and not isinstance(problem.nest.rows, Scanning)
        else schedule
    )
