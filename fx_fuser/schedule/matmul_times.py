"""About how long a large matmul takes: in our tiles, or in the library with its reader as a kernel apart.

The constants were fitted on an H200, to `benchmarks/products.py`. There the tensor cores, the other arithmetic and
memory work side by side but share one power limit, so the busiest sets the time and the others add a share of theirs.
"""

from math import prod

import torch

from fx_fuser.ir import index as ix
from fx_fuser.ir.loop.library import product_of
from fx_fuser.ir.loop.nest import Refusal
from fx_fuser.ir.loop.part import Part, extent
from fx_fuser.ir.loop.product import Product
from fx_fuser.ir.loop.scalars import Accumulate, Apply, Convert, Load, Scalar, Store
from fx_fuser.plan.access import traffic
from fx_fuser.schedule.panels import VECTOR, Tiled, copy_width, tiled_under
from fx_fuser.schedule.problem import Problem
from fx_fuser.schedule.schedule import Feed, Schedule
from fx_fuser.schedule.split import unfinished
from fx_fuser.target import PANEL

# What is done in a microsecond: by the GPU's memory, and by one SM.
_BYTES = 4.2e6
_FLOPS = 6.1e6  # under the library
_INSTRUCTIONS = 180e3  # counted for each lane

_SMALLER_TILES = 1.025  # ours read shared memory more often than the library's, which costs power
_OVERLAPPED = 0.3  # the share of its own time that work adds, when other work takes longer
_LAUNCH = 4.0  # µs, until the first step is done
_NEXT_LAUNCH = 2.0  # of a kernel that follows another
_AT_POWER_LIMIT = 250  # µs
_TILE = 1.0  # µs that a consumer spends on a tile besides its steps and its arithmetic
_STEP_LATENCY = 0.9  # µs for one step of a block that feeds itself
_FLOAT64 = 4  # times the cost of an op in float32. A guess: half the rate, and series twice as long.
_COPIES = {8: 0.09, 4: 0.13, 2: 0.2, 1: 0.3}  # µs of an SM for a panel that threads copy, by the elements in an access
_MISALIGNED = {4: 1.7, 2: 1.7, 1: 4.5}  # how many times longer the library multiplies, by the alignment in elements


def tiled_microseconds(problem: Problem, schedule: Schedule) -> float:
    tiled, hint, sms = tiled_under(problem.part, schedule), problem.facts.hint, problem.target.sm_count
    assert isinstance(tiled, Tiled)
    col, tiles = schedule.tilings[-1], hint(schedule.tiles)
    finishing = tiled.feed.rows * col.tile * col.vector * instructions(problem.part) / _INSTRUCTIONS
    moving = (
        _moved_bytes(problem, problem.part) + sum(_operand_bytes(problem, x) for x in problem.part.products)
    ) / _BYTES
    later = _NEXT_LAUNCH * any(unfinished(schedule, over) for over in problem.part.reduced)
    if tiled.feed is Feed.THREADS:
        steps = sum(hint(x.steps) for x in tiled.multiplications)
        copying = sum(hint(x.steps) * _COPIES[copy_width(*y)] for x in tiled.multiplications for y in x.operands)
        issuing = tiles / sms * (copying + finishing * (1 if col.vector > 1 else 2))
        return _LAUNCH + later + _together(issuing, moving, steps * _STEP_LATENCY)
    # One panel alone is bound by reading the left operand from shared memory.
    panels = sum(hint(x.steps) * max(1.4, len(x.panels)) for x in tiled.multiplications)
    multiplying, rounds = panels * 2 * tiled.feed.rows * PANEL * PANEL / _FLOPS * _SMALLER_TILES, -(-tiles // sms)
    finishing *= 1 if col.vector > 1 else 5
    by_turns = (rounds + 1) // 2 * (multiplying + finishing + _TILE)
    # A long kernel is at the power limit, so what idle SMs save in its last round goes to the clock.
    busy = rounds - (rounds - tiles / sms) * min(0.7, rounds * multiplying / _AT_POWER_LIMIT)
    return _LAUNCH + later + max(by_turns, _together(busy * multiplying, busy * finishing, moving))


def apart_microseconds(problem: Problem, part: Part) -> float:
    """The time of a part that the problem's would replace: a call to the library, or the epilogue as a kernel."""
    hint, sms = problem.facts.hint, problem.target.sm_count
    if not part.library:
        arithmetic = hint(extent(part.axes)) * instructions(part) / _INSTRUCTIONS / sms
        moved = _moved_bytes(problem, part)
        in_l2 = min(moved / 2, problem.target.l2_bytes / 4)  # of what the library has just written
        return _NEXT_LAUNCH + _together((moved - in_l2) / _BYTES, arithmetic)
    product = product_of(part)
    assert not isinstance(product, Refusal)
    sizes = (hint(size) for size in (product.rows, product.columns, product.depth))
    flops = 2 * hint(product.batch) * prod(size + -size % PANEL for size in sizes)  # its tiles are no smaller
    width = min(copy_width(product.left, 0), copy_width(product.right, 0))
    width = next(x for x in (8, 4, 2, 1) if x <= width and ix.divides(x, product.columns))
    multiplying = flops / _FLOPS / sms * _MISALIGNED.get(width, 1)
    moving = (_operand_bytes(problem, product) + 2 * hint(product.result.span)) / _BYTES
    return _LAUNCH + _together(multiplying, moving * (1 if width == VECTOR else 2.5))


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
