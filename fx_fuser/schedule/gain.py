"""The schedulers' say in taking a large matmul from the library. The plan asks it of each reader of one."""

from collections.abc import Callable, Sequence

from fx_fuser.ir.loop.nest import Refusal
from fx_fuser.ir.loop.part import Part
from fx_fuser.schedule import answers
from fx_fuser.schedule.matmul_times import apart_microseconds, tiled_microseconds
from fx_fuser.schedule.problem import Problem

_LEAST_GAIN = 3.5  # µs, and besides that a share of the time: less is within the error of the estimates
_LEAST_SHARE = 0.01

# The microseconds that a part with products saves over the parts that it would replace, or why it should not.
Judge = Callable[[Problem, Sequence[Part]], float | Refusal]


def estimated_gain(problem: Problem, apart: Sequence[Part]) -> float | Refusal:
    """The `Judge` that times nothing."""
    if isinstance(best := next(answers(problem)), Refusal):
        return best
    ours, theirs = tiled_microseconds(problem, best), sum(apart_microseconds(problem, part) for part in apart)
    if theirs - ours < _LEAST_GAIN + _LEAST_SHARE * theirs:
        return Refusal(f"a kernel of ours would take about {ours:.0f} µs, against {theirs:.0f} with the library")
    return theirs - ours
