"""Choosing how each part runs: by the schedulers' rules, or by a search where those are clearly slower."""

from collections.abc import Iterator

from fx_fuser.ir.loop.nest import Refusal
from fx_fuser.schedule.problem import Problem
from fx_fuser.schedule.ranking import ranked
from fx_fuser.schedule.schedule import Schedule
from fx_fuser.schedule.schedulers import by_rule


def proposals(problem: Problem) -> Iterator[Schedule]:
    """Every schedule on offer that fits the GPU, the default first."""
    return (answer for answer in answers(problem) if isinstance(answer, Schedule))


def default_schedule(problem: Problem) -> Schedule:
    return next(proposals(problem))


def answers(problem: Problem) -> Iterator[Schedule | Refusal]:
    """All that the schedulers say about a problem, in their order, after what a search has found to be quicker."""
    yield from (found.schedule for found in ranked(problem) if found.schedule.scheduler == "search")
    yield from by_rule(problem)
