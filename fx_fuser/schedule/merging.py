"""The schedulers' say in merging. The plan asks it of each merged part, and `explain` shows its reasons."""

from collections.abc import Sequence
from dataclasses import replace

from fx_fuser.ir.loop.matmul import has_matmul, roles_of
from fx_fuser.ir.loop.nest import Refusal, Scanning, Sorting
from fx_fuser.ir.loop.part import Part, extent
from fx_fuser.schedule import answers, proposals
from fx_fuser.schedule.cost import bytes_of, floor_microseconds
from fx_fuser.schedule.problem import Problem
from fx_fuser.schedule.ranking import least_microseconds
from fx_fuser.schedule.schedulers import few_rows, fitted, in_fewest_passes, reduction

_SLOWER = Refusal("in one kernel they are estimated to take longer than in two")
_MERGED = 1.05  # times its estimate. A search finds the estimate's errors too, and has more room in a merged part.
_BLOCK_BYTES_PER_LAUNCH = 128 << 10  # what one block reads in about the time of a launch


def objection(problem: Problem, halves: Sequence[Part] = ()) -> Refusal | None:
    """Why a merged part would run worse than its pieces, or None if it would not."""
    if isinstance(nest := problem.outcome, Refusal):
        return nest
    if not nest.rows:
        return None
    if has_matmul(problem.part) and not _is_plain_sum(problem):
        best = fitted(problem, next(few_rows.propose(problem)))
        return best if isinstance(best, Refusal) else None
    is_simple = len(nest.levels) == in_fewest_passes(problem).nest.passes == 1 and problem.stores_agree()
    if halves and not is_simple and (time := least_microseconds(problem)) is not None:
        return _SLOWER if _is_quicker_apart(problem, time, halves) else None
    if not problem.stores_agree():
        return Refusal("its result would be stored along another axis than its rows are read")
    if isinstance(nest.rows, Scanning | Sorting):
        return None
    is_alone = len(nest.levels) == 1
    if is_alone and reduction.is_crowded(problem):
        return Refusal("the states of all the reductions would not fit in a thread's registers")
    if is_alone and in_fewest_passes(problem).nest.passes == 1:
        return None
    if (chosen := next(proposals(problem), None)) is None:
        return next(answer for answer in answers(problem) if isinstance(answer, Refusal))
    blocks = max(1, problem.facts.hint(chosen.blocks))
    block_bytes = problem.facts.estimate(extent(problem.part.axes), 1 << 24) * problem.loaded_bytes // blocks
    if not nest.columns and reduction.short_inner_run(problem):
        return Refusal("each row lies in short, distant runs, which a kernel that walks it twice reads slowly")
    if blocks < problem.target.sm_count // 2 and block_bytes > _BLOCK_BYTES_PER_LAUNCH:
        return Refusal("a row that is walked twice cannot be split, and so few long rows would leave most SMs idle")
    return None


def _is_quicker_apart(problem: Problem, together: float, halves: Sequence[Part]) -> bool:
    """Whether two kernels beat this time. The second finds in L2 some of what both touch."""
    target, (first, second) = problem.target, (bytes_of(half, problem.facts) for half in halves)
    again = sum(size for (_, buffer), size in second.items() if any(buffer is other for _, other in first))
    to_beat = _MERGED * together + min(again, target.rates.l2_share * target.l2_bytes) / target.rates.dram_bytes
    floors = [floor_microseconds(half, target, problem.facts) for half in halves]
    times = (
        least_microseconds(replace(problem, part=half)) or floor for half, floor in zip(halves, floors, strict=True)
    )
    return sum(floors) < to_beat and sum(times) < to_beat


def _is_plain_sum(problem: Problem) -> bool:
    """Whether a part's matmuls share no weight among rows, as in a dot product, and so run as any reduction does."""
    roles = roles_of(problem.part)
    return roles is not None and not roles.n
