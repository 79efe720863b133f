"""Row and column reductions of the same data in one pass, as in a norm's backward.

Blocks stride over the rows. A thread keeps its columns' states in registers all the while, and a second launch adds up
the blocks. The next rows wait in a ring in shared memory, so two small blocks keep an SM's loads in flight, and leave
few partial sums. Axes that neither set reduces, such as the batch of an adaptive norm, have blocks of their own.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from fx_fuser.ir.loop.nest import Refusal
from fx_fuser.ir.loop.part import extent
from fx_fuser.ir.loop.scalars import Load
from fx_fuser.schedule.problem import Problem
from fx_fuser.schedule.schedule import Schedule, Tiling
from fx_fuser.schedule.schedulers.normalization import row_teams
from fx_fuser.target import ASYNC_BYTES, REGISTER_FILE, VECTOR_BYTES, WARP

_GRAIN = 4 * WARP  # the file has four equal quarters, and a warp lies in one
_SM_BYTES_IN_FLIGHT = 48 << 10
_STEP_BYTES = 8 << 10  # with less in a block's step, a third block has to hide its waits
_LEAST_STAGES, _MOST_STAGES = 2, 4
_RING_STEPS = 4  # with fewer, a ring has no time to fill
_SPARE_BYTES = 24 << 10  # of shared memory, for the rows' teams and for their statistics in the ring
_SPARE_REGISTERS = 28  # for addresses, row statistics and the values in flight
_ROW_REGISTERS = 200  # the most that a thread's share of a row may need
_FREE_INVARIANTS = 2  # a weight and a bias, which stay packed, fit in the spare registers
_BLOCKS = (128, 256, 512)  # small blocks wait less at their barriers, and use the register file more evenly
_SHORT_ROW = 16  # vectors, which lanes had better take side by side
_MAX_ROUNDS = 8
_MIN_STEPS = 2  # rows for each thread: with fewer, the partial sums outweigh the data


@dataclass(frozen=True, slots=True)
class _Appetite:
    """The registers that a thread takes for each vector of its row."""

    states: int
    needed: int  # with its share of a row, at the least
    comfortable: int  # with room to unpack that too
    has_ring: bool  # what is too narrow to be copied to one waits in registers

    def of_block(self, threads: int, unroll: int) -> int:
        return (_SPARE_REGISTERS + unroll * self.comfortable) * threads


def propose(problem: Problem) -> Iterator[Schedule | Refusal]:
    """Schedules for a nest with columns, ordered by how little they strain the register file."""
    nest = problem.nest
    if not nest.columns:
        return
    inner, outer = nest.row_axes, nest.columns.axes
    if problem.order[-1] not in inner:
        yield Refusal("it would reduce rows and columns, and the rows do not run along memory")
        return
    if (length := problem.facts.ceiling(extent(inner))) is None:
        yield Refusal("the row's length has no bound, so its columns' states cannot be kept in registers")
        return
    batch, cols = problem.apart_from(inner | outer), problem.vectorized(problem.among(inner))
    if batch and (cols.vector == 1 or problem.facts.ceiling(extent(batch)) is None):
        yield Refusal("a batch of row and column reductions needs vectors and a bounded size")
        return
    appetite, rows = _appetite(problem, cols.vector, problem.invariants(outer)), problem.size(outer, 1 << 14)

    def strain(schedule: Schedule) -> tuple[float, bool]:
        """How far a block overfills the register file, and whether it would be alone there with little to overlap."""
        unroll = schedule.tilings[-1].unroll
        share = appetite.of_block(schedule.threads, unroll) / REGISTER_FILE
        return max(1, share), schedule.occupancy == 1 and unroll == 1

    # Narrow vectors take more copies to keep as many bytes in flight, as long as a whole warp still shares a row.
    narrowness = min(VECTOR_BYTES // problem.major[0].dtype.itemsize, length // (2 * WARP)) // cols.vector
    vectors = max(1, length // cols.vector)
    wanted = 2 * max(1, narrowness) if vectors > _SHORT_ROW else 1
    teams = row_teams(vectors, wanted, max(1, _ROW_REGISTERS // appetite.needed))[:4]
    schedules = []
    for (threads, unroll), block in product(teams, _BLOCKS):
        down, across = max(1, block // threads), replace(cols, threads=threads, unroll=unroll, blocks=1)
        if not (fit := _occupancy_and_stages(problem, appetite, down, across)):
            continue
        occupancy, stages = fit
        filling = _blocks_for_each(problem.size(batch, 1 << 10), problem.target.sm_count * occupancy)
        blocks = min(filling, max(1, rows // (down * _MIN_STEPS)))
        looping = Tiling(problem.among(outer), threads=down, blocks=blocks, steps=None)
        tilings = (*([Tiling(batch)] if batch else []), looping, across)
        schedule = Schedule("inner_outer", tilings, prefetch=True, recompute=True, occupancy=occupancy)
        schedules.append(replace(schedule, stages=stages) if rows >= _RING_STEPS * blocks * down else schedule)
    yield from sorted(schedules, key=strain)
    yield Refusal("the columns' states and a row do not fit in one block's registers")


def _appetite(problem: Problem, vector: int, invariants: int) -> _Appetite:
    size = problem.major[0].dtype.itemsize
    states = vector * sum(len(x.reducer.state) * max(1, x.dtype.itemsize // 4) for x in problem.nest.carried)
    packed = max(1, vector * problem.loaded_bytes // 4, sum(isinstance(access, Load) for access in problem.major))
    has_ring, widened = vector * size >= ASYNC_BYTES, vector // 2 if size < 4 else 0
    held = states + vector * max(0, invariants - _FREE_INVARIANTS) + (0 if has_ring else packed)
    return _Appetite(states, held + packed + widened + 4, held + 3 * packed, has_ring)


def _occupancy_and_stages(problem: Problem, appetite: _Appetite, down: int, across: Tiling) -> tuple[int, int] | None:
    """How many blocks of `down` rows should share an SM, and how many rows each loads ahead. None if none fits."""
    threads, room = down * across.threads, problem.target.shared_bytes - _SPARE_BYTES
    step_bytes = threads * across.unroll * across.vector * problem.loaded_bytes
    slot_bytes = threads * across.unroll * appetite.states * 4 if down > 1 else 0
    registers = (_SPARE_REGISTERS + across.unroll * appetite.needed) * (threads + -threads % _GRAIN)
    if registers > REGISTER_FILE or slot_bytes > room:
        return None
    by_registers = REGISTER_FILE // appetite.of_block(threads, across.unroll)
    fitting = min(by_registers, room // (slot_bytes + _LEAST_STAGES * step_bytes), 1024 // threads)
    if not appetite.has_ring:
        return max(1, min(fitting, 8)), 1
    occupancy = max(1, min(fitting, 2 + (step_bytes < _STEP_BYTES)))
    wanted = min(_MOST_STAGES, max(_LEAST_STAGES, -(-_SM_BYTES_IN_FLIGHT // (occupancy * step_bytes))))
    return occupancy, max(1, min(wanted, (room // occupancy - slot_bytes) // step_bytes))


def _blocks_for_each(batches: int, resident: int) -> int:
    """The blocks for each batch entry: enough to fill the GPU once, or a few times if once would leave much idle."""
    counts = (rounds * resident // batches for rounds in range(1, _MAX_ROUNDS + 1))
    return next((n for n in counts if n and -n * batches % resident <= n * batches // 8), 1)
