"""Choosing how each part runs.

A scheduler is a function that yields schedules for a problem, its best guess first. For a nest of another kind it
yields nothing. For one of its own kind that it cannot run well, it yields a `Refusal`, which `explain` shows.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from fx_fuser.ir.facts import Facts
from fx_fuser.ir.index import Symbol
from fx_fuser.ir.loop.nest import Nest, Refusal
from fx_fuser.ir.loop.part import Part
from fx_fuser.ir.loop.scalars import Store
from fx_fuser.schedule.cost import Estimator, floor_microseconds
from fx_fuser.schedule.problem import Problem
from fx_fuser.schedule.resources import shared_bytes
from fx_fuser.schedule.rewrites import suited, with_online_softmax
from fx_fuser.schedule.schedule import Schedule, nest_under
from fx_fuser.schedule.schedulers import (
    few_rows,
    inner_outer,
    normalization,
    one_block,
    pointwise,
    reduction,
    scan,
    sort,
    tiles,
    transpose,
)
from fx_fuser.schedule.search import Found, can_search, search
from fx_fuser.target import Target

_LARGE = 8  # a part that moves less than this fraction of L2 takes about the time of a launch, whatever its schedule
_CLEARLY = 0.9  # of the rules' time. They were fitted on a GPU, and the estimate errs by about the rest.
_VERY_CLEARLY = 0.8  # where the rules move everything once and in wide vectors
_RIVALS = 4

Scheduler = Callable[[Problem], Iterator[Schedule | Refusal]]

# In the order in which they are asked. The last four never decline, and every unmerged part suits one of them.
SCHEDULERS: tuple[Scheduler, ...] = (
    few_rows.propose,
    one_block.propose,
    transpose.propose,
    normalization.propose,
    inner_outer.propose,
    pointwise.propose,
    reduction.propose,
    scan.propose,
    sort.propose,
)


def proposals(problem: Problem) -> Iterator[Schedule]:
    """Every schedule on offer that fits the GPU, the default first."""
    return (answer for answer in answers(problem) if isinstance(answer, Schedule))


def default_schedule(problem: Problem) -> Schedule:
    return next(proposals(problem))


def answers(problem: Problem) -> Iterator[Schedule | Refusal]:
    """All that the schedulers say about a problem, in their order, after what a search has found to be quicker."""
    yield from (found.schedule for found in _ranked(problem) if found.schedule.scheduler == "search")
    yield from _by_rule(problem)


def least_microseconds(problem: Problem) -> float | None:
    """The estimated time of the default schedule, or None if the part is left to the schedulers' rules."""
    return next((found.microseconds for found in _ranked(problem)), None)


def _ranked(problem: Problem) -> Sequence[Found]:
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
    ruled = next((answer for answer in _by_rule(problem) if isinstance(answer, Schedule)), None)
    if ruled is None:
        return search(shortest, estimator, _RIVALS) if can_search(shortest) else ()
    is_streamlined = estimator.is_streamlined(ruled)
    # The rules for rows along memory were tuned on a GPU, and the estimate knows nothing of tables that stay in L2.
    if ruled.banded or (is_streamlined and problem.order[-1] in problem.nest.row_axes):
        return ()
    usual = Found(time := estimator.microseconds(ruled), ruled)
    to_beat = min(time * (_VERY_CLEARLY if is_streamlined else _CLEARLY), time - target.rates.launch)
    if to_beat <= floor_microseconds(problem.part, target, problem.facts) or not can_search(shortest):
        return [usual]
    return [*(found for found in search(shortest, estimator, _RIVALS) if found.microseconds < to_beat), usual]


def _by_rule(problem: Problem) -> Iterator[Schedule | Refusal]:
    shortest = in_fewest_passes(problem)
    if isinstance(shortest.outcome, Refusal):
        yield shortest.outcome
        return
    asked = (tiles.propose,) if problem.part.products else SCHEDULERS  # no other can run a product
    for answer in (answer for propose in asked for answer in propose(shortest)):
        yield fitted(problem, answer)


def fitted(problem: Problem, answer: Schedule | Refusal) -> Schedule | Refusal:
    """A scheduler's answer, or a refusal in place of a schedule that the part or the GPU cannot take."""
    if isinstance(answer, Refusal):
        return answer
    nest = nest_under(suited(problem.part, answer), answer)
    if isinstance(nest, Nest) and shared_bytes(nest, answer) > problem.target.shared_bytes:
        return Refusal("it would need more shared memory than a block can have")
    return answer if isinstance(nest, Nest) else nest


def in_fewest_passes(problem: Problem) -> Problem:
    """The problem in the form that walks its rows least often."""
    part = with_online_softmax(problem.part)
    return problem if part is problem.part else replace(problem, part=part)
