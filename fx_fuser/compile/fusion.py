"""The middle of the compiler in one place: a fusion goes in, and kernel launches come out."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count

from fx_fuser.codegen.assemble import Launch, assemble
from fx_fuser.codegen.library import LibraryLaunch, library_launch
from fx_fuser.codegen.lower import lower
from fx_fuser.codegen.overlap import Overlap
from fx_fuser.ir.facts import Facts
from fx_fuser.ir.loop.part import Part
from fx_fuser.ir.tensor.nodes import Fusion, Node
from fx_fuser.plan import Plan, plan
from fx_fuser.schedule import default_schedule
from fx_fuser.schedule.gain import Judge, estimated_gain
from fx_fuser.schedule.merging import objection
from fx_fuser.schedule.problem import Problem
from fx_fuser.schedule.rewrites import suited
from fx_fuser.schedule.schedule import Schedule
from fx_fuser.schedule.split import split_off_finish
from fx_fuser.schedule.together import Chooser, Directions, choose_together
from fx_fuser.target import Target


@dataclass(frozen=True, slots=True)
class Program:
    """A fusion at each later stage: its plan, and the steps, whose bodies have the nests and the schedules."""

    fusion: Fusion
    plan: Plan
    steps: tuple[Launch | LibraryLaunch, ...]

    @property
    def launches(self) -> list[Launch]:
        """The steps that are kernels of ours."""
        return [step for step in self.steps if isinstance(step, Launch)]


def compile_fusion(
    fusion: Fusion,
    target: Target,
    facts: Facts,
    labels: Mapping[Node, str] | None = None,
    misaligned: Collection[int] = (),
    choose: Chooser = default_schedule,
    overlap: Overlap = Overlap(),  # noqa: B008
    judge: Judge = estimated_gain,
) -> Program:
    """Plan, schedule and lower a fusion. The result is right for all sizes that meet the conditions left in `facts`."""

    def trial(part: Part) -> Problem:
        return Problem(part, target, facts.scratch())

    planned = plan(
        fusion,
        facts,
        lambda x, *halves: objection(trial(x), halves),
        misaligned,
        lambda x, apart: judge(trial(x), apart),
    )
    waves = planned.waves
    temporaries = [buffer.number for wave in waves for part in wave for buffer in part.writes if buffer.role == "tmp"]
    numbers = count(max(temporaries, default=-1) + 1)
    steps: list[Launch | LibraryLaunch] = []
    directions = Directions()
    for wave in waves:
        steps += [library_launch(part) for part in wave if part.library]
        problems = [Problem(part, target, facts) for part in wave if not part.library]
        schedules = directions.turned(problems, choose_together(problems, choose))
        around = overlap.within(any(isinstance(step, Launch) for step in steps), is_last=wave is waves[-1])
        steps += launch_wave(problems, schedules, numbers, labels or {}, around)
    return Program(fusion, planned, tuple(steps))


def launch_wave(
    problems: Sequence[Problem],
    schedules: Sequence[Schedule],
    numbers: Iterator[int],
    labels: Mapping[Node, str],
    overlap: Overlap,
) -> list[Launch]:
    """The launches of independent parts, and those that finish their reductions. `numbers` names new temporaries."""
    launches: list[Launch] = []
    while problems:
        bodies, finishes = [], []
        for problem, schedule in zip(problems, schedules, strict=True):
            first, finish = split_off_finish(suited(problem.part, schedule), schedule, numbers)
            bodies.append(lower(first, schedule, problem.facts, overlap))
            finishes += [replace(problem, part=finish)] if finish else []
        launches += assemble(bodies, labels, problems[0].facts, overlap.releases or bool(finishes))
        problems, schedules = finishes, [default_schedule(finish) for finish in finishes]
    return launches
