"""Row and column reductions of the same data in one pass, as in a norm's backward.

Blocks stride over the rows. A thread keeps its columns' states in registers all the while, and a second launch adds up
the blocks. The next rows wait in a ring in shared memory, so two small blocks keep an SM's loads in flight, and leave
few partial sums. Axes that neither set reduces, such as the batch of an adaptive norm, have blocks of their own.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from fx_fuser.ir.loop.nest import Refusal
from fx_fuser.ir.loop.part import extent
from fx_fuser.ir.loop.scalars import Load
from fx_fuser.schedule.problem import Problem
from fx_fuser.schedule.schedule import Schedule, Tiling
from fx_fuser.schedule.schedulers.normalization import row_teams
from fx_fuser.target import REGISTER_FILE, VECTOR_BYTES, WARP

_GRAIN = 4 * WARP  # the file has four equal quarters, and a warp lies in one
_BYTES_IN_FLIGHT = 48 << 10  # for each SM
_STEP_BYTES = 8 << 10  # with less in a block's step, a third block has to hide its waits
_STAGES = (2, 4)  # the least and the most
_SPARE_REGISTERS = 28  # for addresses, row statistics and the values in flight
_SPARE_BYTES = 24 << 10  # of shared memory, for the rows' teams and for their statistics in the ring
_FREE_INVARIANTS = 2  # a weight and a bias, which stay packed, fit in those too
_BLOCKS = (128, 256, 512)  # small blocks wait less at their barriers, and use the register file more evenly
_SHORT_ROW = 16  # vectors, which lanes had better take side by side
_RING_STEPS = 4  # with fewer, a ring has no time to fill
_MAX_ROUNDS = 8
_MIN_STEPS = 2  # rows for each thread: with fewer, the partial sums outweigh the data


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
    rows = problem.size(outer, 1 << 14)
    carried = sum(len(s.reducer.state) * max(1, s.dtype.itemsize // 4) for s in nest.carried)
    states = cols.vector * carried
    packed = max(1, cols.vector * problem.loaded_bytes // 4, sum(isinstance(access, Load) for access in problem.major))
    held = states + cols.vector * max(0, problem.invariants(outer) - _FREE_INVARIANTS)
    # A thread needs its share of a row at the least, and runs best with room to unpack it. What is too narrow to be
    # copied to a ring waits in registers.
    size = problem.major[0].dtype.itemsize
    has_ring, widened = cols.vector * size >= 4, cols.vector // 2 if size < 4 else 0
    needed, comfortable = held + (2 - has_ring) * packed + widened + 4, held + (4 - has_ring) * packed

    def strain(schedule: Schedule) -> tuple[float, bool]:
        """How far a block overfills the register file, and whether it would be alone there with little to overlap."""
        threads, unroll = schedule.threads, schedule.tilings[-1].unroll
        share = (_SPARE_REGISTERS + unroll * comfortable) * threads / REGISTER_FILE
        return max(1, share), schedule.occupancy == 1 and unroll == 1

    # Narrow vectors take more copies to keep as many bytes in flight, as long as a whole warp still shares a row.
    narrowness = min(VECTOR_BYTES // size, length // (2 * WARP)) // cols.vector
    vectors = max(1, length // cols.vector)
    wanted_unroll = 2 * max(1, narrowness) if vectors > _SHORT_ROW else 1
    teams = row_teams(vectors, wanted_unroll, max(1, 200 // needed))[:4]
    schedules = []
    for (threads, unroll), block in product(teams, _BLOCKS):
        down = max(1, block // threads)
        count = down * threads
        step_bytes = count * unroll * cols.vector * problem.loaded_bytes
        slot_bytes = count * unroll * states * 4 * (down > 1)
        room = problem.target.shared_bytes - _SPARE_BYTES
        fitting = min(
            REGISTER_FILE // ((_SPARE_REGISTERS + unroll * comfortable) * count),
            room // (slot_bytes + _STAGES[0] * step_bytes),
        )
        if (_SPARE_REGISTERS + unroll * needed) * (count + -count % _GRAIN) > REGISTER_FILE or slot_bytes > room:
            continue
        occupancy = max(1, min(fitting, 1024 // count, 2 + (step_bytes < _STEP_BYTES) if has_ring else 8))
        wanted = min(_STAGES[1], max(_STAGES[0], -(-_BYTES_IN_FLIGHT // (occupancy * step_bytes))))
        stages = max(1, min(wanted, (room // occupancy - slot_bytes) // step_bytes)) if has_ring else 1
        resident, most = problem.target.sm_count * occupancy, max(1, rows // (down * _MIN_STEPS))
        blocks = min(most, _blocks_for_each(problem.size(batch, 1 << 10), resident))
        tilings = (
            *([Tiling(batch)] if batch else []),
            Tiling(problem.among(outer), threads=down, blocks=blocks, steps=None),
            replace(cols, threads=threads, unroll=unroll, blocks=1),
        )
        schedule = Schedule("inner_outer", tilings, prefetch=True, recompute=True, occupancy=occupancy)
        schedules.append(replace(schedule, stages=stages if rows >= _RING_STEPS * blocks * down else 1))
    yield from sorted(schedules, key=strain)
    yield Refusal("the columns' states and a row do not fit in one block's registers")


def _blocks_for_each(batches: int, resident: int) -> int:
    """The blocks for each batch entry: enough to fill the GPU once, or a few times if once would leave much idle."""
    counts = (rounds * resident // batches for rounds in range(1, _MAX_ROUNDS + 1))
    return next((n for n in counts if n and -n * batches % resident <= n * batches // 8), 1)
