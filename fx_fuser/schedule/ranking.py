"""Weighing the schedulers' choice against what a search finds. The rules keep a part unless they clearly lose."""

from collections.abc import Sequence
from functools import lru_cache

from fx_fuser.ir.facts import Facts
from fx_fuser.ir.index import Symbol
from fx_fuser.ir.loop.part import Part
from fx_fuser.ir.loop.scalars import Store
from fx_fuser.schedule.cost import Estimator, floor_microseconds
from fx_fuser.schedule.problem import Problem
from fx_fuser.schedule.schedule import Schedule
from fx_fuser.schedule.schedulers import by_rule, in_fewest_passes
from fx_fuser.schedule.search import Found, can_search, search
from fx_fuser.target import Target

_LARGE = 8  # a part that moves less than this fraction of L2 takes about the time of a launch, whatever its schedule
_CLEARLY = 0.95  # of the rules' time. They were fitted on a GPU, and the estimate errs.
_VERY_CLEARLY = 0.85  # where the rules move everything once and in wide vectors
_WORTH_A_SEARCH = 1.17  # times the floor. Nearer to it, searching gained under 1% on an H200.
_RIVALS = 4


def least_microseconds(problem: Problem) -> float | None:
    """The estimated time of the default schedule, or None if the part is left to the schedulers' rules."""
    return next((found.microseconds for found in ranked(problem)), None)


def ranked(problem: Problem) -> Sequence[Found]:
    """The rules' schedule with its time, after any that are clearly quicker. Merging asks first, so it is cached."""
    if not problem.part.axes or problem.moved_bytes < problem.target.l2_bytes // _LARGE or not can_search(problem):
        return ()
    part, facts = problem.part, problem.facts
    return _ranked_once(part.axes, part.stores, problem.target, tuple(facts.hints.items()), facts.general)


@lru_cache(maxsize=256)
def _ranked_once(
    axes: tuple[Symbol, ...],
    stores: tuple[Store, ...],
    target: Target,
    hints: tuple[tuple[Symbol, int], ...],
    general: bool,
) -> Sequence[Found]:
    problem = Problem(Part(axes, stores), target, Facts(dict(hints), general))
    estimator, shortest = Estimator(problem.part, target, problem.facts), in_fewest_passes(problem)
    ruled = next((answer for answer in by_rule(problem) if isinstance(answer, Schedule)), None)
    if ruled is None:
        return search(shortest, estimator, _RIVALS) if can_search(shortest) else ()
    is_streamlined = estimator.is_streamlined(ruled)
    # The rules for rows along memory were tuned on a GPU, and the estimate knows nothing of tables that stay in L2.
    if ruled.banded or (is_streamlined and problem.order[-1] in problem.nest.row_axes):
        return ()
    usual = Found(time := estimator.microseconds(ruled), ruled)
    to_beat = min(time * (_VERY_CLEARLY if is_streamlined else _CLEARLY), time - target.rates.launch / 2)
    if to_beat <= _WORTH_A_SEARCH * floor_microseconds(problem.part, target, problem.facts) or not can_search(shortest):
        return [usual]
    return [*(found for found in search(shortest, estimator, _RIVALS) if found.microseconds < to_beat), usual]
