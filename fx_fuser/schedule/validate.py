"""What the lowering asks of a schedule. One that passes gives the right answer, however slowly."""

from fx_fuser.errors import FuserError
from fx_fuser.ir import index as ix
from fx_fuser.ir.facts import Facts
from fx_fuser.ir.index import Index, Symbol
from fx_fuser.ir.loop.part import Part
from fx_fuser.ir.loop.scalars import Accumulate, reachable, within_pass
from fx_fuser.schedule.passes import row_axes, suited
from fx_fuser.schedule.resources import shared_bytes, stages, team_slots, walks_again
from fx_fuser.schedule.schedule import Schedule, Tiling
from fx_fuser.schedule.split import unfinished
from fx_fuser.target import WARP, Target

_MAX_THREADS = 1024


class ScheduleError(FuserError, ValueError):
    """A schedule cannot run a part, or would give a wrong answer."""


def validate(part: Part, schedule: Schedule, target: Target, facts: Facts | None = None) -> None:
    """Raise a `ScheduleError` that says why the schedule cannot be right, if it cannot.

    What it needs of a symbolic size becomes a condition in `facts`. Without them it must hold for every size.
    """
    _check_counts(schedule)
    _check_axes(part, schedule)
    part = suited(part, schedule)
    for tiling, name in zip(schedule.tilings, schedule.names, strict=True):
        _check_coverage(tiling, name, facts)
    _check_peeling(part, schedule)
    _check_prefetch(part, schedule)
    if part.scanned:
        _check_scan(part.scanned, schedule)
    elif len(part.reduced) == 2:
        _check_two_sets(part, schedule)
    elif part.reduced:
        _check_reduction(part, schedule, target)
    for over in [frozenset({part.scanned})] if part.scanned else part.reduced:
        _check_team(over, schedule)
    needed = shared_bytes(part, schedule)
    _require(
        needed <= target.shared_bytes,
        f"a block would need {needed} bytes of shared memory, and the GPU has {target.shared_bytes}",
    )


def _require(condition: bool, reason: str) -> None:
    if not condition:
        raise ScheduleError(reason)


def _check_counts(schedule: Schedule) -> None:
    _require(bool(schedule.tilings), "a schedule needs at least one tiling")
    for tiling, name in zip(schedule.tilings, schedule.names, strict=True):
        for field in ("vector", "threads", "unroll", "blocks", "steps"):
            count = getattr(tiling, field)
            open_ended = count is None and field in ("blocks", "steps")
            _require(
                open_ended or (type(count) is int and count >= 1),
                f"{name}: {field} must be a positive integer, not {count!r}",
            )
    _require(schedule.occupancy >= 0, f"occupancy cannot be {schedule.occupancy}")
    threads = schedule.threads
    _require(threads <= _MAX_THREADS, f"a block has at most {_MAX_THREADS} threads, not {threads}")
    _require(threads % WARP == 0, f"a block of {threads} threads is not whole warps of {WARP}")


def _check_axes(part: Part, schedule: Schedule) -> None:
    tiled = [axis for tiling in schedule.tilings for axis in tiling.axes]
    for axis in dict.fromkeys((*part.axes, *tiled)):
        _require(axis in part.axes, f"the part has no axis {axis}")
        _require(
            tiled.count(axis) == 1,
            f"the axis of {axis.stop} elements must be in one tiling, and is in {tiled.count(axis)}",
        )


def _check_coverage(tiling: Tiling, name: str, facts: Facts | None) -> None:
    def at_most(a: Index, b: Index) -> bool:
        return ix.at_most(a, b) or (facts is not None and facts.at_most(a, b))

    if tiling.peel is None:
        _require(
            ix.divides(tiling.vector, tiling.extent),
            f"{name}: vectors of {tiling.vector} do not divide {tiling.extent} elements, so the edges must be peeled",
        )
    else:
        _require(
            at_most(2 * tiling.vector, tiling.extent),
            f"{name}: {tiling.extent} elements are too few to peel, which takes two vectors of {tiling.vector}",
        )
    if tiling.blocks and tiling.steps:
        capacity = tiling.steps * tiling.blocks * tiling.tile
        _require(
            at_most(tiling.extent, (capacity + 1) * tiling.vector - 1),
            f"{name}: its steps, blocks, unrolling and threads cover {capacity} of {tiling.vectors} vectors",
        )


def _check_peeling(part: Part, schedule: Schedule) -> None:
    """The edges are done once for each row, before the loop along it, with no state for each lane."""
    *others, last = schedule.tilings
    _require(all(tiling.peel is None for tiling in others), "only the last tiling can be peeled")
    if last.peel is None:
        return
    _require(not part.scanned and len(part.reduced) < 2, "a scan, or two sets of reductions, cannot be peeled")
    if part.reduced:
        (over,) = part.reduced
        _require(last.within(over), "in a reduction only reduced axes can be peeled")
        _require(
            not any(tiling.loops and tiling.within(over) for tiling in others),
            "where a reduced tiling is peeled, no other reduced tiling can loop",
        )
    else:
        _require(not last.loops, "a peeled tiling that is not reduced cannot loop, for it would repeat its edges")
    steady = {axis for tiling in others if tiling.unroll == tiling.vector == 1 for axis in tiling.axes}
    _require(
        all(symbol in steady or ix.is_size(symbol.expr) for symbol in ix.symbols(last.peel)),
        "where the vectors start can depend only on earlier tilings that have no unrolling and no vectors",
    )


def _check_prefetch(part: Part, schedule: Schedule) -> None:
    """The next rows are loaded at the top of the loop over them, before any loop along them, or any edge."""
    row = row_axes(part, schedule)
    kept = [tiling for tiling in schedule.tilings if not tiling.within(row)]
    if schedule.prefetch and kept and kept[-1].loops and kept[-1].unroll == 1:
        looped = any(tiling.loops for tiling in schedule.tilings if tiling.within(row))
        _require(not looped, "to be prefetched, a row must fit in one step")
        _require(schedule.tilings[-1].peel is None, "a prefetched row cannot be peeled")


def _check_scan(axis: Symbol, schedule: Schedule) -> None:
    """A thread has one carry, and the elements must reach it in order."""
    (along,) = (tiling for tiling in schedule.tilings if axis in tiling.axes)
    _require(along.axes == (axis,), "the scanned axis needs a tiling of its own")
    _require(along.block_count == 1, "the scanned axis cannot be split among blocks")
    _require(along.vector == 1 or along.threads == 1, "the scanned axis can have vectors or threads, but not both")
    _require(
        all(tiling.unroll == tiling.vector == 1 for tiling in schedule.tilings if tiling is not along),
        "a thread scans one row at a time, so the other tilings can have no unrolling and no vectors",
    )
    _require(not schedule.backwards, "a scan cannot walk backwards")


def _check_reduction(part: Part, schedule: Schedule, target: Target) -> None:
    (over,) = part.reduced
    if schedule.cluster:
        counts = [tiling.block_count for tiling in schedule.tilings if tiling.within(over)]
        blocks = ix.product(counts)
        stated = all(t.blocks or t.block_count == 1 for t in schedule.tilings if t.within(over))
        _require(stated, "in a cluster, each reduced tiling must say how many blocks it has")
        _require(
            ix.at_most(blocks, target.max_cluster),
            f"a cluster on sm_{target.arch} has at most {target.max_cluster} blocks, not {blocks}",
        )
    _require(
        not (walks_again(part, over) and unfinished(schedule, over)),
        "the part uses a reduction's result along the same rows, so a row must stay in one block or cluster, "
        "in tilings that hold only reduced axes",
    )
    if stages(part, schedule, over):
        *others, last = schedule.tilings
        _require(
            last.within(over) and last.loops and last.steps is not None,
            "to be staged, the last tiling must be reduced and have a fixed number of steps",
        )
        _require(
            all(t.unroll == t.vector == 1 and not (t.loops and t.within(over)) for t in others),
            "a thread stages one row, so the other tilings can have no unrolling, no vectors and no reduced loop",
        )


def _check_two_sets(part: Part, schedule: Schedule) -> None:
    _require(not schedule.cluster, "two sets of reductions cannot use a cluster")
    _require(
        all(t.within(over) or over.isdisjoint(t.axes) for t in schedule.tilings for over in part.reduced),
        "with two sets of reductions, each tiling must hold axes of one set alone",
    )
    rows = row_axes(part, schedule)
    _require(schedule.tilings[-1].within(rows), "with two sets of reductions, the last tiling must be in one")
    _require(
        all(tiling.block_count == 1 and not tiling.loops for tiling in schedule.tilings if tiling.within(rows)),
        "with two sets of reductions, a row must fit in one step of one block",
    )
    if not part.group:
        _check_columns(part, schedule, rows)


def _check_columns(part: Part, schedule: Schedule, rows: frozenset[Symbol]) -> None:
    """A thread keeps its columns' states in registers while it loops over the rows."""
    (columns,) = (over for over in part.reduced if over != rows)
    _require(
        all(t.within(rows) or t.within(columns) or not t.loops for t in schedule.tilings),
        "with two sets of reductions, a tiling that is in neither cannot loop",
    )
    row_terms = (term for state in part.reductions for term in state.operands)
    in_loop = reachable([*(store for store in part.stores if store.axes & columns), *row_terms])
    _require(
        not any(isinstance(scalar, Accumulate) and scalar.over == columns for scalar in in_loop),
        "the last tiling makes rows of the wrong axes: a column's result is needed before all rows are seen",
    )
    at_end = within_pass(store for store in part.stores if not store.axes & columns)
    _require(
        not any(isinstance(scalar, Accumulate) and scalar.over == rows for scalar in at_end),
        "the last tiling makes rows of the wrong axes: a row's result is needed after the last row",
    )


def _check_team(over: frozenset[Symbol], schedule: Schedule) -> None:
    threaded = "".join("r" if tiling.within(over) else " " for tiling in schedule.tilings if tiling.threads > 1)
    _require(
        len(threaded.split()) <= 1,
        "the threads that share a reduction must be evenly spaced, so no other tiling's threads can come between",
    )
    # Two sets of slots take turns by the parity of one loop's counter.
    laps = sum(tiling.loops for tiling in schedule.tilings if not tiling.within(over))
    _require(
        laps <= 1 or not team_slots(schedule, over),
        "where a team meets in shared memory, only one of the kept tilings can loop",
    )
