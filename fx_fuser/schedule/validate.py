"""What the lowering asks of a schedule. One that passes gives the right answer, however slowly."""

from math import prod
from typing import assert_never

import torch

from fx_fuser.errors import FuserError
from fx_fuser.ir import index as ix
from fx_fuser.ir.facts import Facts
from fx_fuser.ir.index import Index, Symbol
from fx_fuser.ir.loop.matmul import roles_of
from fx_fuser.ir.loop.nest import Nest, Reducing, Refusal, Scanning, Sorting, nest_of
from fx_fuser.ir.loop.part import Part
from fx_fuser.schedule.fragments import LANES_ALONG_K, LANES_ALONG_N
from fx_fuser.schedule.panels import tiled_under
from fx_fuser.schedule.patches import holds_whole_row
from fx_fuser.schedule.residence import loops_along_rows, rows_tiling
from fx_fuser.schedule.resources import shared_bytes
from fx_fuser.schedule.rewrites import suited
from fx_fuser.schedule.schedule import STRIP_ROWS, Feed, Residence, Schedule, Tiling, nest_under
from fx_fuser.schedule.split import unfinished
from fx_fuser.schedule.teams import team_shape, thread_digits
from fx_fuser.target import HOPPER, WARP, Target

_MAX_THREADS = 1024


class ScheduleError(FuserError, ValueError):
    """A schedule cannot run a part, or would give a wrong answer."""


def validate(part: Part, schedule: Schedule, target: Target, facts: Facts | None = None) -> None:
    """Raise a `ScheduleError` that says why the schedule cannot be right, if it cannot.

    What it needs of a symbolic size becomes a condition in `facts`. Without them it must hold for every size.
    """
    _check_counts(schedule)
    _check_axes(part, schedule)
    for tiling, name in zip(schedule.tilings, schedule.names, strict=True):
        _check_coverage(tiling, name, facts)
    if isinstance(nest := nest_under(suited(part, schedule), schedule), Refusal):
        raise ScheduleError(f"the last tiling makes rows of the wrong axes: {nest.reason}")
    _check_prologues(part, schedule, target, facts)
    if schedule.tensor_cores:
        _check_tensor_cores(nest, schedule)
    if schedule.feed or part.products:
        _check_products(part, schedule, target)
    _check_peeling(nest, schedule)
    _check_residences(nest, schedule)
    if schedule.has_patches:
        _check_patches(nest, schedule)
    if schedule.stashes:
        _check_stash(nest, schedule)
    match nest.rows:
        case None:
            pass
        case Scanning(axis=axis):
            _check_scan(axis, schedule)
        case Sorting(axes=axes):
            _check_sort(axes, schedule)
        case Reducing() if len(nest.levels) == 1:
            _check_reduction(nest, schedule, target)
        case Reducing():
            _check_two_levels(nest, schedule)
        case _:
            assert_never(nest.rows)
    for level in nest.levels:
        _check_team(level.axes, schedule)
    needed = shared_bytes(nest, schedule)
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
        for field in ("vector", "threads", "unroll", "warps", "blocks", "steps"):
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
    lanes = prod(tiling.threads for tiling in schedule.tilings)
    _require(lanes in (threads, WARP), f"where tilings count warps, their threads are the {WARP} lanes, not {lanes}")
    _require(schedule.stages >= 1, f"a ring cannot have {schedule.stages} stages")
    _require(schedule.band >= 1, f"a band cannot have {schedule.band} rows of tiles")
    if schedule.persistent_blocks is not None:
        _require(
            schedule.persistent_blocks >= 1, f"a launch cannot have {schedule.persistent_blocks} persistent blocks"
        )
        _require(not schedule.cluster, "persistent blocks cannot form clusters")


def _check_axes(part: Part, schedule: Schedule) -> None:
    tiled = [axis for tiling in schedule.tilings for axis in tiling.axes]
    ranks = nest.ranks if isinstance(nest := nest_of(part), Nest) else frozenset()
    axes = [axis for axis in part.axes if axis not in ranks]
    for axis in dict.fromkeys((*axes, *tiled)):
        _require(axis in axes, f"the part has no axis {axis}")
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


def _check_prologues(part: Part, schedule: Schedule, target: Target, facts: Facts | None) -> None:
    _require(len(schedule.prologues) == len(part.prologue), f"the part has {len(part.prologue)} prologues to schedule")
    for first, own in zip(part.prologue, schedule.prologues, strict=True):
        validate(first, own, target, facts)
        is_one_block = own.tiles == 1 and own.threads == schedule.threads and not own.persistent_blocks
        _require(is_one_block, f"a prologue is run by one block of {schedule.threads} threads")


def _check_tensor_cores(nest: Nest, schedule: Schedule) -> None:
    roles = roles_of(nest.part)
    dtypes = {operand.dtype for state in nest.part.reductions for operand in state.operands}
    if roles is None or nest.stores or dtypes not in ({torch.bfloat16}, {torch.float16}) or len(schedule.tilings) < 3:
        raise ScheduleError("tensor cores take matmuls of one 16-bit type, in tilings that end with m, n and k")
    *batch, m, n, k = schedule.tilings
    _require(
        set(m.axes) <= roles.m and set(n.axes) <= roles.n and set(k.axes) == roles.k,
        "for tensor cores the last three tilings must be those of the rows, of the weight's columns, and of the sum",
    )
    _require(
        (n.threads, k.threads) == (LANES_ALONG_N, LANES_ALONG_K), "a tensor core's lanes are 8 along n by 4 along k"
    )
    _require(m.tile == m.unroll and m.vector == m.block_count == 1, "for tensor cores each thread holds all the rows")
    _require(all(t.unroll == t.vector == t.threads == 1 for t in batch), "a warp multiplies one matrix of a batch")
    _require(
        not (schedule.cluster or k.peel is not None or any(t.loops for t in (*batch, m, n))),
        "with tensor cores there is no cluster, no peeling, and no loop but that along k",
    )


def _check_products(part: Part, schedule: Schedule, target: Target) -> None:
    _require(bool(schedule.feed and part.products), "a schedule has a feed exactly if its part has large matmuls")
    _require(target.arch == HOPPER and len(schedule.tilings) == 4, "a feed takes sm_90 and four tilings")
    *outer, row, _ = schedule.tilings
    is_strip = schedule.threads == WARP and row.tile == STRIP_ROWS and row.vector == 1
    _require(is_strip and all(t.tile == t.vector == 1 for t in outer), f"a strip is {STRIP_ROWS} rows, for one warp")
    is_plain = not any(t.loops or t.blocks or t.peel is not None for t in schedule.tilings)
    _require(
        is_plain
        and not (schedule.cluster or schedule.backwards or schedule.banded or schedule.staged or part.prologue),
        "the tiles are walked by the feed, so the schedule has no loop, cluster, peeling or staging of its own",
    )
    _require(all(x is Residence.NEXT_STRIP for _, x in schedule.residences), "an epilogue loads at most a strip ahead")
    is_ring = schedule.stages > 1 and schedule.persistent_blocks is not None and schedule.occupancy == 1
    is_single = schedule.stages == 1 and schedule.persistent_blocks is None
    _require(
        is_ring if schedule.feed is Feed.TMA else is_single, "TMA, and only TMA, feeds a ring in a persistent block"
    )
    if isinstance(tiled := tiled_under(part, schedule), Refusal):
        raise ScheduleError(tiled.reason)


def _check_peeling(nest: Nest, schedule: Schedule) -> None:
    """Peeled edges are done once for each row, before the loop along it, with no state for each element."""
    *others, last = schedule.tilings
    _require(all(tiling.peel is None for tiling in others), "only the last tiling can be peeled")
    if last.peel is None:
        return
    is_simple = not isinstance(nest.rows, Scanning) and len(nest.levels) < 2
    _require(is_simple, "a scan, or two sets of reductions, cannot be peeled")
    _require(last.warps == 1, "a tiling that counts warps cannot be peeled")
    if over := nest.row_axes:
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


def _check_residences(nest: Nest, schedule: Schedule) -> None:
    asked = {residence for _, residence in schedule.residences}
    *others, last = schedule.tilings
    if (schedule.prefetch or asked & {Residence.NEXT_ROW, Residence.NEXT_ROWS}) and rows_tiling(nest, schedule):
        # The next row is loaded at the top of the loop over the rows, before any loop along it, or any edge.
        _require(not loops_along_rows(nest, schedule), "to be prefetched, a row must fit in one step")
        _require(last.peel is None, "a prefetched row cannot be peeled")
    if (schedule.staged or Residence.STAGED in asked) and nest.passes > 1 and loops_along_rows(nest, schedule):
        _require(
            last.within(nest.row_axes) and last.loops and last.steps is not None,
            "to be staged, the last tiling must be reduced and have a fixed number of steps",
        )
        _require(
            all(t.unroll == t.vector == 1 and not (t.loops and t.within(nest.row_axes)) for t in others),
            "a thread stages one row, so the other tilings can have no unrolling, no vectors and no reduced loop",
        )


def _check_patches(nest: Nest, schedule: Schedule) -> None:
    """A patch is a box of the domain, which the whole block copies at once."""
    is_plain = not (schedule.tensor_cores or schedule.persistent_blocks or nest.part.prologue or nest.part.sorts)
    _require(is_plain, "patches cannot go with tensor cores, persistent blocks, a prologue or a sort")
    _require(all(tiling.peel is None for tiling in schedule.tilings), "with patches no tiling is peeled")
    _require(
        all(tiling.steps for tiling in schedule.tilings if holds_whole_row(nest, schedule, tiling)),
        "to wait in a patch for several passes, a row must have a fixed number of steps",
    )
    _require(
        not schedule.staged and all(x in (Residence.PATCH, Residence.REGISTERS) for _, x in schedule.residences),
        "beside patches, no operand is staged or loaded a step ahead",
    )


def _check_stash(nest: Nest, schedule: Schedule) -> None:
    """A thread has a place in the stash for each of its steps along one row."""
    along = [tiling for tiling in schedule.tilings if tiling.within(nest.row_axes)]
    is_long = isinstance(nest.rows, Reducing) and nest.passes > 1 and any(tiling.loops for tiling in along)
    _require(is_long and all(t.steps for t in along), "a stash is for several passes, of a fixed number of steps each")
    is_plain = not (schedule.staged or schedule.tensor_cores) and schedule.tilings[-1].peel is None
    _require(is_plain, "with a stash nothing is staged or peeled, and there are no tensor cores")


def _check_scan(axis: Symbol, schedule: Schedule) -> None:
    """A thread has one carry for each of its rows, and the elements must reach it in order."""
    (along,) = (tiling for tiling in schedule.tilings if axis in tiling.axes)
    _require(along.axes == (axis,), "the scanned axis needs a tiling of its own")
    _require(along.block_count == 1, "the scanned axis cannot be split among blocks")
    _require(along.warps == 1, "the scanned axis cannot count warps")
    _require(not schedule.backwards, "a scan cannot walk backwards")


def _check_sort(row: frozenset[Symbol], schedule: Schedule) -> None:
    """A team merges its threads' runs in pairs, in slots that serve one row."""
    along, *more = (tiling for tiling in schedule.tilings if not row.isdisjoint(tiling.axes))
    _require(not more and along.within(row), "a sort's row needs one tiling, of its own")
    _require(along.block_count == 1 and not schedule.cluster, "a sort's row cannot be split among blocks")
    _require(along.threads.bit_count() == 1, f"the threads that sort a row are a power of two, not {along.threads}")
    _require(all(t.warps == 1 and t.peel is None for t in schedule.tilings), "a sort cannot count warps, or be peeled")
    _require(
        all(t.unroll == t.vector == 1 and not t.loops for t in schedule.tilings if t is not along)
        and not schedule.persistent_blocks,
        "a thread sorts one row, so the other tilings can have no unrolling, no vectors and no loop",
    )


def _check_reduction(nest: Nest, schedule: Schedule, target: Target) -> None:
    over = nest.row_axes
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
        not (nest.passes > 1 and unfinished(schedule, over)),
        "the part uses a reduction's result along the same rows, so a row must stay in one block or cluster, "
        "in tilings that hold only reduced axes",
    )


def _check_two_levels(nest: Nest, schedule: Schedule) -> None:
    rows = nest.row_axes
    _require(not schedule.cluster, "two sets of reductions cannot use a cluster")
    _require(
        all(t.within(level.axes) or level.axes.isdisjoint(t.axes) for t in schedule.tilings for level in nest.levels),
        "with two sets of reductions, each tiling must hold axes of one set alone",
    )
    _require(schedule.tilings[-1].within(rows), "with two sets of reductions, the last tiling must be in one")
    _require(
        all(tiling.block_count == 1 and not tiling.loops for tiling in schedule.tilings if tiling.within(rows)),
        "with two sets of reductions, a row must fit in one step of one block",
    )
    if nest.columns:  # a thread keeps its columns' states in registers while it loops over the rows
        _require(
            all(t.within(rows) or t.within(nest.columns.axes) or not t.loops for t in schedule.tilings),
            "with two sets of reductions, a tiling that is in neither cannot loop",
        )


def _check_team(over: frozenset[Symbol], schedule: Schedule) -> None:
    threaded = "".join("r" if is_member else " " for _, is_member in thread_digits(schedule, over))
    _require(
        len(threaded.split()) <= 1,
        "the threads that share a reduction must be evenly spaced, so no other tiling's threads can come between",
    )
    # Two sets of slots take turns by the parity of one loop's counter.
    laps = sum(tiling.loops for tiling in schedule.tilings if not tiling.within(over))
    _require(
        laps + bool(schedule.persistent_blocks) <= 1 or not team_shape(schedule, over).slots,
        "where a team meets in shared memory, only one of the kept tilings can loop, and none in persistent blocks",
    )
