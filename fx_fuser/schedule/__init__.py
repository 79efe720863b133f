"""Choosing how each part runs.

A scheduler is a function that yields schedules for a problem, its best guess first. For a nest of another kind it
yields nothing. For one of its own kind that it cannot run well, it yields a `Refusal`, which `explain` shows.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice

from fx_fuser.ir.loop.matmul import has_matmul, roles_of
from fx_fuser.ir.loop.nest import Nest, Refusal, Scanning, Sorting
from fx_fuser.ir.loop.part import extent
from fx_fuser.schedule.problem import Problem
from fx_fuser.schedule.resources import nest_under, shared_bytes
from fx_fuser.schedule.rewrites import suited, with_online_softmax
from fx_fuser.schedule.schedule import Schedule
from fx_fuser.schedule.schedulers import (
    few_rows,
    inner_outer,
    normalization,
    one_block,
    pointwise,
    reduction,
    scan,
    sort,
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

_BLOCK_BYTES_PER_LAUNCH = 128 << 10  # what one block reads in about the time of a launch


def proposals(problem: Problem) -> Iterator[Schedule]:
    """Every schedule on offer that fits the GPU, the default first."""
    return (answer for answer in _answers(problem) if isinstance(answer, Schedule))


def default_schedule(problem: Problem) -> Schedule:
    return next(proposals(problem))


def objection(problem: Problem) -> Refusal | None:
    """Why a merged part would run worse than its pieces, or None if it would not."""
    if isinstance(nest := problem.outcome, Refusal):
        return nest
    if not nest.rows:
        return None
    if has_matmul(problem.part) and not _is_plain_sum(problem):
        answers = [_fitted(problem, x) if isinstance(x, Schedule) else x for x in islice(few_rows.propose(problem), 1)]
        return next((answer for answer in answers if isinstance(answer, Refusal)), None)
    if not problem.stores_agree():
        return Refusal("its result would be stored along another axis than its rows are read")
    if isinstance(nest.rows, Scanning | Sorting):
        return None
    is_alone = len(nest.levels) == 1
    if is_alone and reduction.is_crowded(problem):
        return Refusal("the states of all the reductions would not fit in a thread's registers")
    if is_alone and _streamed(problem).nest.passes == 1:
        return None
    if (chosen := next(proposals(problem), None)) is None:
        return next(answer for answer in _answers(problem) if isinstance(answer, Refusal))
    blocks = max(1, problem.facts.hint(chosen.blocks))
    block_bytes = problem.facts.estimate(extent(problem.part.axes), 1 << 24) * problem.loaded_bytes // blocks
    if is_alone and reduction.short_inner_run(problem):
        return Refusal("each row lies in short, distant runs, which a kernel that walks it twice reads slowly")
    if blocks < problem.target.sm_count // 2 and block_bytes > _BLOCK_BYTES_PER_LAUNCH:
        return Refusal("a row that is walked twice cannot be split, and so few long rows would leave most SMs idle")
    return None


def _is_plain_sum(problem: Problem) -> bool:
    """Whether a part's matmuls share no weight among rows, as in a dot product, and so run as any reduction does."""
    roles = roles_of(problem.part)
    return roles is not None and not roles.n


def _answers(problem: Problem) -> Iterator[Schedule | Refusal]:
    streamed = _streamed(problem)
    if isinstance(streamed.outcome, Refusal):
        yield streamed.outcome
        return
    for answer in (answer for propose in SCHEDULERS for answer in propose(streamed)):
        yield answer if isinstance(answer, Refusal) else _fitted(problem, answer)


def _fitted(problem: Problem, schedule: Schedule) -> Schedule | Refusal:
    nest = nest_under(suited(problem.part, schedule), schedule)
    if isinstance(nest, Nest) and shared_bytes(nest, schedule) > problem.target.shared_bytes:
        return Refusal("it would need more shared memory than a block can have")
    return schedule if isinstance(nest, Nest) else nest


def _streamed(problem: Problem) -> Problem:
    """The problem in the form that takes the fewest passes."""
    part = with_online_softmax(problem.part)
    return problem if part is problem.part else replace(problem, part=part)
