"""The middle of the compiler in one place: a fusion goes in, and kernel launches come out."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from itertools import count

from fx_fuser.codegen.assemble import Launch, assemble
from fx_fuser.codegen.lower import lower
from fx_fuser.ir.facts import Facts
from fx_fuser.ir.nodes import Fusion, Node
from fx_fuser.plan import plan
from fx_fuser.plan.part import Part
from fx_fuser.plan.scalars import Buffer
from fx_fuser.schedule import accepts, default_schedule, suited
from fx_fuser.schedule.problem import Problem
from fx_fuser.schedule.schedule import Schedule
from fx_fuser.schedule.split import split_off_finish
from fx_fuser.target import Target

Chooser = Callable[[Problem], Schedule]


@dataclass(frozen=True, slots=True)
class Program:
    fusion: Fusion
    launches: tuple[Launch, ...]


def compile_fusion(
    fusion: Fusion,
    target: Target,
    facts: Facts,
    labels: Mapping[Node, str] | None = None,
    misaligned: Collection[int] = (),
    choose: Chooser = default_schedule,
) -> Program:
    """The program is right for all sizes that meet the conditions which this leaves in `facts`."""
    waves = plan(fusion, facts, lambda part: accepts(Problem(part, target, facts.scratch())), misaligned)
    temporaries = [buffer.number for wave in waves for part in wave for buffer in part.writes if buffer.role == "tmp"]
    numbers = count(max(temporaries, default=-1) + 1)
    launches: list[Launch] = []
    walked_backwards: dict[Buffer, bool] = {}
    for wave in waves:
        while wave:
            bodies, finishes = [], []
            for part in wave:
                problem = Problem(part, target, facts)
                schedule = _against_last_walk(problem, choose(problem), walked_backwards)
                first, finish = split_off_finish(suited(part, schedule), schedule, numbers)
                bodies.append(lower(first, schedule, facts))
                finishes += [finish] if finish else []
            launches += assemble(bodies, labels or {}, facts)
            wave = finishes
    return Program(fusion, tuple(launches))


def _against_last_walk(problem: Problem, schedule: Schedule, walked_backwards: dict[Buffer, bool]) -> Schedule:
    """A tensor too large for L2 is walked from the end at which the last kernel stopped."""
    part: Part = problem.part
    buffers = [access.buffer for access in problem.major]
    size = sum(problem.facts.hint(buffer.span) * buffer.dtype.itemsize for buffer in set(buffers))
    if size < problem.target.l2_bytes // 2:
        return schedule
    last = next((walked_backwards[buffer] for buffer in buffers if buffer in walked_backwards), True)
    backwards = not last and not part.scanned
    walked_backwards.update(dict.fromkeys(buffers, backwards))
    return replace(schedule, backwards=backwards)
