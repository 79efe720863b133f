"""Choosing how each part runs. A scheduler proposes schedules, its best guess first, or declines by proposing none."""

from collections.abc import Callable, Iterator

from fx_fuser.ir.loop.part import Part, extent
from fx_fuser.schedule.passes import suited, with_online_softmax
from fx_fuser.schedule.problem import Problem
from fx_fuser.schedule.resources import shared_bytes
from fx_fuser.schedule.schedule import Schedule
from fx_fuser.schedule.schedulers import inner_outer, normalization, pointwise, reduction, scan, transpose

Scheduler = Callable[[Problem], Iterator[Schedule]]

_BLOCK_BYTES_PER_LAUNCH = 128 << 10  # what one block reads in about the time of a launch


def proposals(problem: Problem) -> Iterator[Schedule]:
    streamed = _streamed(problem)
    offered = (schedule for propose in _schedulers(problem.part) for schedule in propose(streamed))
    room = problem.target.shared_bytes
    return (schedule for schedule in offered if shared_bytes(suited(problem.part, schedule), schedule) <= room)


def default_schedule(problem: Problem) -> Schedule:
    return next(proposals(problem))


def _streamed(problem: Problem) -> Problem:
    """The problem in the form that takes the fewest passes."""
    part = with_online_softmax(problem.part)
    return problem if part is problem.part else Problem(part, problem.target, problem.facts)


def accepts(problem: Problem) -> bool:
    """Whether a merged part would run better than its pieces."""
    part, facts = problem.part, problem.facts
    if not part.reduced:
        return not part.scanned or problem.stores_agree()
    if not problem.stores_agree() or (len(part.reduced) == 1 and reduction.is_crowded(problem)):
        return False
    if len(part.reduced) == 1 and _streamed(problem).passes == 1:
        return True
    chosen = next(proposals(problem), None)
    if chosen is None:
        return False
    # Rows that are walked twice cannot be split, so a few long ones would leave most of the card idle.
    blocks = max(1, facts.hint(chosen.blocks))
    block_bytes = facts.estimate(extent(part.axes), 1 << 24) * problem.loaded_bytes // blocks
    if len(part.reduced) == 1 and reduction.short_inner_run(problem):
        return False
    return blocks >= problem.target.sm_count // 2 or block_bytes <= _BLOCK_BYTES_PER_LAUNCH


def _schedulers(part: Part) -> tuple[Scheduler, ...]:
    if part.scanned:
        return (scan.propose,)
    if len(part.reduced) == 2:
        return (normalization.propose if part.group else inner_outer.propose,)
    return (normalization.propose, reduction.propose) if part.reduced else (transpose.propose, pointwise.propose)
