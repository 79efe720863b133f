"""About how long a large matmul takes: in our tiles, or in the library with its reader as a kernel apart.

The constants were fitted on an H200, to 358 matmuls of `benchmarks/products.py` and of models, each timed both ways.
There the tensor cores, the other arithmetic and memory work side by side but share one power limit, so the busiest
sets the time and the others add a share of theirs.
"""

from math import prod
from statistics import fmean

import torch

from fx_fuser.ir import index as ix
from fx_fuser.ir.facts import Facts
from fx_fuser.ir.loop.library import product_of
from fx_fuser.ir.loop.nest import Refusal
from fx_fuser.ir.loop.part import Part, extent
from fx_fuser.ir.loop.product import Product
from fx_fuser.ir.loop.scalars import Accumulate, Apply, Convert, Load, Scalar, Store
from fx_fuser.plan.access import traffic
from fx_fuser.schedule.panels import VECTOR, Multiplication, Tiled, copy_width, tiled_under
from fx_fuser.schedule.problem import Problem
from fx_fuser.schedule.schedule import Feed, Schedule
from fx_fuser.schedule.split import unfinished
from fx_fuser.target import PANEL, SECTOR_BYTES

# What is done in a microsecond: by the GPU's memory, and by one SM.
_BYTES = 4.2e6
_FLOPS = 6.2e6
_INSTRUCTIONS = 180e3  # counted for each lane, as `instructions` counts them

_OVERLAPPED = 0.3  # the share of its own time that work adds, when other work takes longer
_FLOAT64 = 4  # times the cost of an op in float32. A guess: half the rate, and series twice as long.

# In microseconds.
_LAUNCH, _LIBRARY_LAUNCH = 4.2, 5.6  # until the first step is done
_NEXT_LAUNCH = 2.0  # of a kernel that follows another
_FINISH = 3.3  # what a reduction adds: a launch that merges its partial results, or its threads' meeting
_AT_POWER_LIMIT = 250
_STEP_LATENCY = 0.87  # of a block that feeds itself
_COPIES = {8: 0.1, 4: 0.17, 2: 0.27, 1: 0.29}  # of an SM, for a panel that threads copy, by the elements in an access

# An epilogue's instructions for each point, besides its arithmetic: for a scalar access, and for a reduction.
_ACCESS, _ALONG_ROWS, _DOWN_COLUMNS = 4.5, 4.4, 10.5

# How many times longer something takes.
_IN_TWO_WARPS, _IN_ONE_WARP = 1.25, 3.0  # an epilogue, with so few warps for each scheduler to choose from
_IN_SMALL_BLOCKS, _WITHOUT_VECTORS = 0.73, 1.2  # one that is fed by its threads, of which an SM holds many
_IN_PLAIN_KERNEL = 0.53
_ACROSS_SECTORS = 1.7  # TMA's copy of lines that start within a sector
_MISALIGNED = {4: 4.4, 2: 4.7, 1: 8.4}  # the library's multiplying, by the alignment in elements
_MISALIGNED_BYTES = 2.2  # and its moving


def tiled_microseconds(problem: Problem, schedule: Schedule) -> float:
    part, hint, sms = problem.part, problem.facts.hint, problem.target.sm_count
    tiled = tiled_under(part, schedule)
    assert isinstance(tiled, Tiled)
    col, tiles = schedule.tilings[-1], hint(schedule.tiles)
    finishing = tiled.feed.rows * col.tile * col.vector * _epilogue_instructions(part, schedule) / _INSTRUCTIONS
    moving = (_moved_bytes(problem, part) + sum(_operand_bytes(problem, x) for x in part.products)) / _BYTES
    launches = _LAUNCH + _FINISH * any(unfinished(schedule, over) for over in part.reduced)
    if tiled.feed is Feed.THREADS:
        steps = sum(hint(x.steps) for x in tiled.multiplications)
        copying = sum(hint(x.steps) * _COPIES[copy_width(*y)] for x in tiled.multiplications for y in x.operands)
        issuing = tiles / sms * (copying + finishing * (_IN_SMALL_BLOCKS if col.vector > 1 else _WITHOUT_VECTORS))
        return launches + _together(issuing, moving, steps * _STEP_LATENCY)
    panels = sum(hint(x.steps) * _step_panels(x, problem.facts) for x in tiled.multiplications)
    multiplying, rounds = panels * 2 * tiled.feed.rows * PANEL * PANEL / _FLOPS, -(-tiles // sms)
    by_turns = (rounds + 1) // 2 * (multiplying + finishing * _IN_ONE_WARP)
    # A long kernel is at the power limit, so what idle SMs save in its last round goes to the clock.
    busy = rounds - (rounds - tiles / sms) * min(0.7, rounds * multiplying / _AT_POWER_LIMIT)
    return launches + max(by_turns, _together(busy * multiplying, busy * finishing * _IN_TWO_WARPS, moving))


def _step_panels(multiplication: Multiplication, facts: Facts) -> float:
    """The time of a step, in panels. One panel alone is bound by reading the left operand from shared memory."""
    is_whole = [2 * facts.hint(x.line_stride) % SECTOR_BYTES == 0 for x, _ in multiplication.operands]
    return max(1.4, len(multiplication.panels)) * fmean(1 if whole else _ACROSS_SECTORS for whole in is_whole)


def _epilogue_instructions(part: Part, schedule: Schedule) -> float:
    *_, row, col = schedule.tilings
    accesses = sum(part.covers(access) and not access.buffer.is_on_chip for access in part.accesses)
    reducing = (
        _ALONG_ROWS * (col.axes[-1] in x.over) + _DOWN_COLUMNS * (row.axes[-1] in x.over) for x in part.reductions
    )
    return instructions(part) + _ACCESS * accesses / col.vector + sum(reducing)


def apart_microseconds(problem: Problem, part: Part) -> float:
    """The time of a part that the problem's would replace: a call to the library, or the epilogue as a kernel."""
    hint, sms = problem.facts.hint, problem.target.sm_count
    if not part.library:
        arithmetic = hint(extent(part.axes)) * instructions(part) * _IN_PLAIN_KERNEL / _INSTRUCTIONS / sms
        moved = _moved_bytes(problem, part)
        in_l2 = min(moved / 3, problem.target.l2_bytes / 6)  # of what the library has just written
        return _NEXT_LAUNCH + _FINISH * bool(part.reduced) + _together((moved - in_l2) / _BYTES, arithmetic)
    product = product_of(part)
    assert not isinstance(product, Refusal)
    sizes = (hint(size) for size in (product.rows, product.columns, product.depth))
    flops = 2 * hint(product.batch) * prod(size + -size % PANEL for size in sizes)  # its tiles are no smaller
    width = min(copy_width(product.left, 0), copy_width(product.right, 0))
    width = next(x for x in (8, 4, 2, 1) if x <= width and ix.divides(x, product.columns))
    multiplying = flops / _FLOPS / sms * _MISALIGNED.get(width, 1)
    moving = (_operand_bytes(problem, product) + 2 * hint(product.result.span)) / _BYTES
    return _LIBRARY_LAUNCH + _together(multiplying, moving * (1 if width == VECTOR else _MISALIGNED_BYTES))


def _together(*times: float) -> float:
    return max(times) + _OVERLAPPED * (sum(times) - max(times))


def instructions(part: Part) -> float:
    """About how many instructions a part takes at each of its points."""

    def cost(x: Scalar) -> int:
        if isinstance(x, Apply):
            return x.op.cost * (_FLOAT64 if x.dtype == torch.float64 else 1)
        return isinstance(x, Convert | Load | Store | Accumulate)

    each = (x for x in part.scalars if len(x.axes) == len(part.axes) or isinstance(x, Accumulate))
    return 1 + sum(map(cost, each))


def _moved_bytes(problem: Problem, part: Part) -> int:
    return sum(traffic(access, problem.facts) for access in part.accesses if not access.buffer.is_on_chip)


def _operand_bytes(problem: Problem, product: Product) -> int:
    return sum(2 * problem.facts.hint(x.count * x.lines * x.elements) for x in (product.left, product.right))
