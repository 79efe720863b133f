"""The schedulers, one to a file, and the order in which they are asked.

A scheduler is a function that yields schedules for a problem, its best guess first. For a nest of another kind it
yields nothing. For one of its own kind that it cannot run well, it yields a `Refusal`, which `explain` shows.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from fx_fuser.ir.loop.nest import Nest, Refusal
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


def by_rule(problem: Problem) -> Iterator[Schedule | Refusal]:
    """All that the schedulers say about a problem, in their order."""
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
