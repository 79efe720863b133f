"""How much shared memory a schedule takes."""

from collections.abc import Sequence
from math import gcd, prod

from fx_fuser.ir.dtypes import compute_dtype
from fx_fuser.ir.index import Symbol
from fx_fuser.ir.loop.part import Part
from fx_fuser.ir.loop.scalars import TRUE, Accumulate, Load, Prefix
from fx_fuser.schedule.schedule import Schedule
from fx_fuser.schedule.tile import Tile, cursors_of
from fx_fuser.target import WARP


def walks_again(part: Part, over: frozenset[Symbol]) -> bool:
    return any(state.stage > 1 for state in part.reductions) or any(s.stage and s.axes & over for s in part.stores)


def stages(part: Part, schedule: Schedule, over: frozenset[Symbol]) -> bool:
    looped = any(tiling.loops and tiling.within(over) for tiling in schedule.tilings)
    return schedule.staged and looped and walks_again(part, over)


def shared_bytes(part: Part, schedule: Schedule) -> int:
    """A bound on the shared memory of one block: its teams' slots, and its staged rows."""
    sizes = [schedule.threads * state_bytes(prefix) for prefix in part.find(Prefix)]
    for state in part.reductions:
        kept = [tiling for tiling in schedule.tilings if not tiling.within(state.over)]
        sets = prod(tiling.unroll * tiling.vector for tiling in kept) * (2 if any(t.loops for t in kept) else 1)
        sizes.append(sets * team_slots(schedule, state.over) * state_bytes(state))
    if len(part.reduced) == 1 and stages(part, schedule, part.reduced[0]):
        sizes += _staged_bytes(part, schedule)
    return sum(-(-size // 16) * 16 for size in sizes)


def state_bytes(state: Accumulate | Prefix) -> int:
    members = [compute_dtype(state.reducer.member_dtype(name, state.dtype)) for name in state.reducer.state]
    return len(members) * max(dtype.itemsize for dtype in members)


def team_slots(schedule: Schedule, over: frozenset[Symbol]) -> int:
    """One for each squad of `Team` in reduce.cuh, or none if shuffles reach the whole team."""
    team = [tiling for tiling in schedule.tilings if tiling.within(over)]
    size, stride = prod(tiling.threads for tiling in team), 1
    for tiling in reversed(schedule.tilings):
        if tiling.within(over) and tiling.threads > 1:
            break
        stride *= tiling.threads
    squad = gcd(size, WARP // stride) if WARP % stride == 0 else 1
    clustered = schedule.cluster and any(tiling.block_count != 1 for tiling in team)
    return schedule.threads // squad if size > squad or clustered else 0


def _staged_bytes(part: Part, schedule: Schedule) -> Sequence[int]:
    tile, last = Tile(part, cursors_of(schedule.tilings, schedule.names)), schedule.tilings[-1]
    runs = {tile.place[load][0] for load in part.find(Load) if part.covers(load) and load.stage == 0}
    count = (last.steps or 1) * last.unroll * schedule.threads
    plain = (run for run in runs if run.lane and run.operands == (TRUE,))
    return [count * (-(-run.length * run.buffer.dtype.itemsize // 4) * 4) for run in plain]
