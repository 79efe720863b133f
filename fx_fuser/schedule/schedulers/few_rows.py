"""Matmuls of up to 16 rows, as in decoding. Their time is that of reading the weight, so memory must never rest.

One persistent block on each SM walks over tiles of the weight. Each thread copies its share into a ring in shared
memory, several steps ahead and on into the next tile, and decodes it as it arrives. The block's warps split a tile
along k, and meet once when it is done. A thread holds all the rows, so the weight is read once however many there are.

A block takes half of an SM's shared memory if that leaves a deep ring. The next kernel can then fill its own ring
beside it, while it waits for this one's results.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from fx_fuser.ir import index as ix
from fx_fuser.ir.dtypes import is_narrow_float
from fx_fuser.ir.loop.matmul import Roles, has_matmul, roles_of
from fx_fuser.ir.loop.nest import Refusal
from fx_fuser.ir.loop.part import extent
from fx_fuser.ir.loop.scalars import Load
from fx_fuser.ir.tensor.matmul import FEW_ROWS
from fx_fuser.plan.access import traffic
from fx_fuser.schedule.fragments import LANES_ALONG_K, LANES_ALONG_N
from fx_fuser.schedule.problem import Problem
from fx_fuser.schedule.resources import shared_bytes
from fx_fuser.schedule.schedule import Residence, Schedule, Tiling, power_of_two_at_least, power_of_two_at_most
from fx_fuser.schedule.schedulers.one_block import in_one_block
from fx_fuser.schedule.tile import Tile, cursors_of
from fx_fuser.target import RESERVED_SHARED_BYTES, WARP

_WARPS = 8  # few enough that their registers leave room for the next kernel's block
_STEP_BYTES = 64  # of the weight, for each thread in each step
_DEEP_RING = 64 << 10  # bytes in flight on an SM, below which a block rather takes all the shared memory
_DEEPEST_RING = 160 << 10
_MOST_STREAMS = 4  # loads of weights in one part. With more, a step is too large for a deep ring.
_MOST_ROW_SETS = 3  # matmuls with different rows in one part, each of which takes its own instructions
_MOST_SUMS = 64  # in a thread's registers
_LONE_BYTES = 256 << 10  # what one SM reads in the time of a second launch, which a split along k needs


@dataclass(frozen=True, slots=True)
class _Shape:
    """A matmul as this scheduler sees it. The sizes are estimates."""

    roles: Roles
    rows: int
    batch: int
    width: int  # along n
    depth: int  # along k
    weights: tuple[Load, ...]  # the loads that are most of the weight's bytes
    warps: int  # of a block

    @property
    def point_bytes(self) -> int:
        """Of the weights, for each point along n and k."""
        return sum(load.dtype.itemsize for load in self.weights)

    @property
    def streams_rows(self) -> bool:
        """Whether the rows are too many bytes for shared memory, so that each tile reads them from L2."""
        return any(load.buffer.role != "shared" for load in self.roles.row_loads)


def propose(problem: Problem) -> Iterator[Schedule | Refusal]:
    if not has_matmul(problem.part):
        return
    if isinstance(shape := _shape_of(problem), Refusal):
        yield shape
        return
    prologues = [
        in_one_block(Problem(part, problem.target, problem.facts), shape.warps * WARP) for part in problem.part.prologue
    ]
    if refusal := next((x for x in prologues if isinstance(x, Refusal)), None):
        yield refusal
        return
    plain = Schedule(
        "few_rows",
        (),
        labels=("batch", "m", "n", "k"),
        prologues=tuple(x for x in prologues if isinstance(x, Schedule)),
    )
    candidates = [_persistent(problem, shape, replace(plain, **layout)) for layout in _layouts(problem, shape)]
    for schedule in sorted(candidates, key=lambda schedule: _waste(problem, shape, schedule)):
        yield from _with_rings(problem, shape, schedule)
    yield Refusal("the matmul's rows and sums do not fit in one block")


def _shape_of(problem: Problem) -> _Shape | Refusal:
    nest, roles, facts = problem.nest, roles_of(problem.part), problem.facts
    if roles is None or nest.stores or nest.passes > 1:
        return Refusal("a matmul shares its kernel only with pointwise work on its result, and with matmuls as deep")
    count = extent(roles.m)
    rows = (
        count if isinstance(count, int) else next((n for n in (8, FEW_ROWS) if facts.at_most(count, n)), FEW_ROWS + 1)
    )
    streamed = [load for load in roles.weight_loads if load.axes & roles.k and load.axes & roles.n]
    if rows > FEW_ROWS or not streamed:
        return Refusal("no weight is shared by a few rows")
    heaviest = max(traffic(load, facts) for load in streamed)
    weights = tuple(load for load in streamed if 4 * traffic(load, facts) > heaviest)
    if len(weights) > _MOST_STREAMS:
        return Refusal(f"one kernel streams at most {_MOST_STREAMS} weights")
    if len({state.operands[::2] for state in problem.part.reductions}) > _MOST_ROW_SETS:
        return Refusal("each of its few rows would become a matmul of its own")
    batch, width, depth = (max(1, facts.hint(extent(axes))) for axes in (roles.batch, roles.n, roles.k))
    shape = _Shape(roles, rows, batch, width, depth, weights, _WARPS)
    # More warps hide the wait for rows from L2, and the arithmetic on codes that are packed into bytes.
    is_packed = any(len(state.terms) > 1 for state in problem.part.reductions)
    return replace(shape, warps=2 * _WARPS) if is_packed or shape.streams_rows else shape


def _layouts(problem: Problem, shape: _Shape) -> Iterator[dict]:
    """The ways to lay a block over the weight, as fields of a schedule. Neighbouring lanes follow its memory."""
    roles, is_along_k = shape.roles, problem.innermost(shape.weights[0]) in shape.roles.k
    n, k = Tiling(problem.among(roles.n)), Tiling(problem.among(roles.k), blocks=1, steps=None)
    widest = problem.vectorized((k if is_along_k else n).axes, along=shape.weights).vector
    is_narrow = all(is_narrow_float(x.dtype) for state in problem.part.reductions for x in state.operands)
    # Four lanes along k would not fill a memory sector with elements that come singly.
    tensor_cores = is_narrow and len({s.operands[0].dtype for s in problem.part.reductions}) == 1
    tensor_cores &= widest > 1 or not is_along_k
    lanes = (LANES_ALONG_N, LANES_ALONG_K) if tensor_cores else (1, WARP) if is_along_k else (WARP, 1)
    held = len(problem.part.reductions) * (-(-shape.rows // LANES_ALONG_K) if tensor_cores else shape.rows)
    axes = (k if is_along_k else n).axes
    # Four lanes along k cover a line if each takes two vectors, and eight along n cover half a line with half a one.
    lengths = [widest] if not tensor_cores else [2 * widest, widest] if is_along_k else [widest // 2]
    vector = next((x for x in lengths if x and _takes_whole(problem, shape, Tiling(axes, x))), 1)
    # Along n, a thread needs a pack from each of four rows of the weight for one instruction, so its steps are longer.
    step_bytes = _STEP_BYTES * (2 if tensor_cores and not is_along_k else 1)
    packs = max(1, min(16, step_bytes // (shape.point_bytes * vector)))
    for along_n, warps_along_k in product((2, 1, 4), (8, 4, 2, 1)):
        along_k = power_of_two_at_most(packs // along_n)
        across = replace(n, vector=1 if is_along_k else vector, threads=lanes[0], unroll=along_n)
        down = replace(k, vector=vector if is_along_k else 1, threads=lanes[1], unroll=along_k, warps=warps_along_k)
        if (along_n > packs and along_n > 1) or held * across.unroll * across.vector > _MOST_SUMS:
            continue
        spare = shape.warps // warps_along_k
        warps_along_n = min(spare, power_of_two_at_least(-(-shape.width // (across.tile * across.vector))))
        batch = Tiling(problem.among(roles.batch), warps=spare // warps_along_n)
        rows = Tiling(problem.among(roles.m), unroll=shape.rows, blocks=1)
        yield {"tilings": (batch, rows, replace(across, warps=warps_along_n), down), "tensor_cores": tensor_cores}


def _takes_whole(problem: Problem, shape: _Shape, tiling: Tiling) -> bool:
    """Whether every load of the weight serves a whole vector. One of 32 would cross the scales of groups of 16."""
    if not ix.divides(tiling.vector, tiling.extent):
        return False
    cursors = cursors_of((Tiling(problem.apart_from(tiling.axes)), tiling), ("row", "col"))
    tile, element = Tile(problem.part, cursors), cursors[1].element
    direct = (load for load in shape.roles.weight_loads if not any(element in tile.needs[x] for x in load.operands))
    return not any(element in tile.place[load][0].needs for load in direct)


def _sm_count(problem: Problem) -> int:
    return max(1, int(problem.target.sm_count * problem.sm_share))


def _persistent(problem: Problem, shape: _Shape, schedule: Schedule) -> Schedule:
    """The schedule with one block for each SM, and split along k if there are too few tiles for them."""
    *others, k = schedule.tilings
    sms, tiles = _sm_count(problem), problem.facts.hint(schedule.tiles)
    tile_bytes = shape.batch * shape.width * shape.depth * shape.point_bytes // tiles
    pieces = max(1, min(sms // tiles, 2 * tile_bytes // _LONE_BYTES))
    return replace(schedule, tilings=(*others, replace(k, blocks=pieces if pieces > 2 else 1)), persistent_blocks=sms)


def _waste(problem: Problem, shape: _Shape, schedule: Schedule) -> float:
    """About how long the busiest block takes, in bytes of weight. Idle lanes count, and a pause after each tile."""
    batch, _, n, k = schedule.tilings
    steps = -(-shape.depth // ((k.blocks or 1) * k.tile * k.vector))
    step_bytes = batch.tile * n.tile * n.vector * k.tile * k.vector * shape.point_bytes
    tiles, sms = problem.facts.hint(schedule.tiles), _sm_count(problem)
    # An SM can read about twice its even share of the bandwidth, so a last round with idle SMs goes quicker.
    rounds = tiles // sms + ((1 + tiles % sms / sms) / 2 if tiles % sms else 0)
    run = max(x.tile * x.vector * (x.vector > 1) for x in (n, k))
    cost = 1 + 8 / max(32, run * shape.weights[0].dtype.itemsize)  # DRAM likes long runs
    if schedule.tensor_cores and n.unroll * n.vector * len(problem.part.reductions) % 2:
        cost += 0.2 / shape.point_bytes**2  # an instruction takes two points from each lane, so half of it idles
    if shape.streams_rows:
        cost += shape.rows / (n.tile * n.vector) / 2
    return rounds * (steps * (step_bytes * cost + 1024) + 4096) + _LONE_BYTES * (k.blocks != 1) / 2


def _with_rings(problem: Problem, shape: _Shape, schedule: Schedule) -> Iterator[Schedule]:
    """The schedule with the weights in as deep a ring as fits: in half an SM's shared memory, and in all of it."""
    rings = dict.fromkeys((load.buffer for load in shape.roles.weight_loads), Residence.RING)
    others = (x.buffer for x in shape.roles.row_loads if x.buffer.role != "shared")
    schedule = replace(schedule, residences=tuple((dict.fromkeys(others, Residence.NEXT_STEP) | rings).items()))
    fixed, with_one = (shared_bytes(problem.nest, replace(schedule, stages=stages)) for stages in (0, 1))
    if fixed == with_one:  # the weights come in pieces too small for a ring
        yield replace(schedule, persistent_blocks=4 * _sm_count(problem))
        return
    k, whole = schedule.tilings[-1], problem.target.shared_bytes
    turns = -(-problem.facts.hint(schedule.tiles) // _sm_count(problem)) * -(-shape.depth // (k.tile * k.vector))
    half = (whole - RESERVED_SHARED_BYTES) // 2
    is_half_enough = half - fixed >= min(_DEEP_RING, turns * (with_one - fixed))
    for room in (whole,) if shape.warps > _WARPS else (half, whole) if is_half_enough else (whole, half):
        stages = min(room - fixed, _DEEPEST_RING) // (with_one - fixed)
        if stages >= 1:
            yield replace(schedule, stages=min(stages, max(2, turns)), occupancy=2 if room == half else 1)
