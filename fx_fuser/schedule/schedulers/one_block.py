"""Small parts, run whole by one block whose size another part has chosen.

That is how a matmul runs its prologue, and how a tiny reduction gets a place in a neighbour's launch.
"""

from collections.abc import Iterator
from dataclasses import replace

from fx_fuser.ir.loop.nest import Nest, Reducing, Refusal
from fx_fuser.ir.loop.part import extent
from fx_fuser.schedule.problem import Problem
from fx_fuser.schedule.schedule import Algorithm, Residence, Schedule, Tiling, power_of_two_at_least
from fx_fuser.target import WARP

_IN_FLIGHT = 256  # bytes of loads for each thread. The whole block waits for them, so they are asked for at once.
_TINY = 32 << 10  # bytes that one block moves in less than the time of a launch
_FEW_VECTORS = 4  # for each thread, up to which a row's weights are loaded with it


def propose(problem: Problem) -> Iterator[Schedule | Refusal]:
    part = problem.part
    is_static = isinstance(extent(part.axes), int)
    if problem.block_threads and part.reductions and is_static and problem.moved_bytes <= _TINY and not part.prologue:
        yield in_one_block(problem, problem.block_threads)


def in_one_block(problem: Problem, threads: int) -> Schedule | Refusal:
    """A schedule of one block with this many threads."""
    part = problem.part
    if not isinstance(nest := problem.outcome, Nest) or (nest.levels and not isinstance(nest.rows, Reducing)):
        return Refusal("one block can run a part only if it is pointwise, or reduces its rows")
    if len(nest.levels) > 1 or (nest.rows and problem.order[-1] not in nest.row_axes):
        return Refusal("one block reduces only along memory")
    along = problem.vectorized(problem.among(nest.row_axes) or problem.order)
    across = Tiling(problem.apart_from(along.axes), blocks=1, steps=None)
    vectors, rows = (max(1, problem.facts.hint(count)) for count in (along.vectors, extent(across.axes)))
    team = max(WARP, threads // power_of_two_at_least(rows))
    most = max(1, min(16, _IN_FLIGHT // (problem.loaded_bytes * along.vector)))
    unroll = min(most, -(-vectors // team))
    in_registers = isinstance(along.vectors, int) and vectors <= team * unroll
    along = replace(along, threads=team, unroll=unroll, blocks=1, steps=1 if in_registers else None)
    is_one_lap = isinstance(across.extent, int) and rows <= threads // team
    return Schedule(
        "one_block",
        (replace(across, threads=threads // team, steps=1 if is_one_lap else None), along),
        recompute=unroll > _FEW_VECTORS,
        algorithm=Algorithm.LEAST_ARITHMETIC if in_registers else Algorithm.FEWEST_PASSES,
        residences=tuple((buffer, Residence.REGISTERS) for buffer in part.reads if unroll <= _FEW_VECTORS),
    )
