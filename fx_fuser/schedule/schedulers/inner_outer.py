"""Row and column reductions of the same data in one pass, as in a norm's backward.

Blocks stride over the rows. A thread keeps its columns' states in registers all the while, and a second launch
adds up the blocks. Loading the next row ahead into registers took an RMSNorm backward of width 4096 from 135 to 103 us
on an H200; asking L2 for it instead gave 115. Axes that neither set reduces, such as the batch of an adaptive norm's
scale, have blocks of their own.
"""

from collections.abc import Iterator
from dataclasses import replace

from fx_fuser.ir.loop.nest import Refusal
from fx_fuser.ir.loop.part import extent
from fx_fuser.ir.loop.scalars import Load
from fx_fuser.schedule.problem import Problem
from fx_fuser.schedule.schedule import Schedule, Tiling
from fx_fuser.schedule.schedulers.normalization import row_teams
from fx_fuser.target import VECTOR_BYTES, WARP

_REGISTER_FILE = 1 << 16  # 32-bit registers on an SM
_GRAIN = 4 * WARP  # the file has four equal quarters, and a warp lies in one
_BYTES_IN_FLIGHT = 24 << 10  # with 20 KB a lone block is 13% slower on an H200 than two blocks are
_SPARE_REGISTERS = 28  # for addresses, row statistics and the values in flight
_FREE_INVARIANTS = 2  # a weight and a bias, which stay packed, fit in those too
_BLOCKS = (128, 256, 512)  # small blocks wait less at their barriers, and use the register file more evenly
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
    # A thread needs its share of two rows at the least, and runs best with room to unpack one of them.
    widened = cols.vector // 2 if problem.major[0].dtype.itemsize < 4 else 0
    needed, comfortable = held + 2 * packed + widened + 4, held + 4 * packed

    def strain(schedule: Schedule) -> tuple[float, bool, bool]:
        """How far a block overfills the register file, and whether it would be alone there with few loads in flight."""
        threads, unroll = schedule.threads, schedule.tilings[-1].unroll
        share = (_SPARE_REGISTERS + unroll * comfortable) * threads / _REGISTER_FILE
        in_flight = threads * unroll * cols.vector * problem.loaded_bytes
        is_alone = schedule.occupancy == 1
        return max(1, share), is_alone and unroll == 1, is_alone and in_flight < _BYTES_IN_FLIGHT

    # With more states for each column, fewer vectors for each thread leave room for more warps.
    # Narrow vectors take more copies to keep as many bytes in flight, as long as a whole warp still shares a row.
    narrowness = min(VECTOR_BYTES // problem.major[0].dtype.itemsize, length // (2 * WARP)) // cols.vector
    wanted = (2 if carried == 1 else 1) * max(1, narrowness)
    teams = row_teams(max(1, length // cols.vector), wanted, max(1, 200 // needed))[:4]
    schedules = []
    for threads, unroll in teams:
        for block in _BLOCKS:
            down = max(1, block // threads)
            size = down * threads
            if (_SPARE_REGISTERS + unroll * needed) * (size + -size % _GRAIN) > _REGISTER_FILE:
                continue
            occupancy = max(1, min(_REGISTER_FILE // (_SPARE_REGISTERS + unroll * comfortable), 1024) // size)
            if down > 1 and size * unroll * states * 4 * occupancy > problem.target.shared_bytes * 3 // 4:
                continue
            resident, most = problem.target.sm_count * occupancy, max(1, rows // (down * _MIN_STEPS))
            blocks = min(most, _blocks_for_each(problem.size(batch, 1 << 10), resident))
            tilings = (
                *([Tiling(batch)] if batch else []),
                Tiling(problem.among(outer), threads=down, blocks=blocks, steps=None),
                replace(cols, threads=threads, unroll=unroll, blocks=1),
            )
            schedules.append(Schedule("inner_outer", tilings, prefetch=True, recompute=True, occupancy=occupancy))
    yield from sorted(schedules, key=strain)
    yield Refusal("the columns' states and a row do not fit in one block's registers")


def _blocks_for_each(batches: int, resident: int) -> int:
    """The blocks for each batch entry: enough to fill the GPU once, or a few times if once would leave much idle."""
    counts = (rounds * resident // batches for rounds in range(1, _MAX_ROUNDS + 1))
    return next((n for n in counts if n and -n * batches % resident <= n * batches // 8), 1)
