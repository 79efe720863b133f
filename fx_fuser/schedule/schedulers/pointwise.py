"""Parts with no reduction. This scheduler never declines."""

from collections.abc import Iterator
from dataclasses import replace

from fx_fuser.ir import index as ix
from fx_fuser.ir.loop.part import address_axes, extent
from fx_fuser.ir.loop.scalars import TRUE, Checked, Load, Lookup
from fx_fuser.plan.access import strides_of
from fx_fuser.schedule.problem import Problem
from fx_fuser.schedule.schedule import (
    Schedule,
    Tiling,
    power_of_two_at_least,
    power_of_two_at_most,
    team_width,
    whole_rows,
)
from fx_fuser.target import LINE_BYTES

# On an H200, 128 threads are 2-3% faster than 256, provided that a block moves 8 KB: blocks start 1.25 ns apart.
_THREADS = 128
_MOVED_BYTES = 64  # for each thread
_LOADED_BYTES = 16  # for each thread: what hides the latency at full occupancy
_LOADED_WORDS = 32  # with more, ptxas saves registers by loading a copy only once the one before is stored
_LONG_ROW = 256
_REVISITS = 4  # lookups of each row of a table, from which it pays to keep the table in L2
_BAND_SHARE = 0.6  # of L2
_ROWS_IN_FLIGHT = 4
_MANY_INVARIANTS = 6  # for each column. With vectors of 8 they take so many registers that pairs are 10% quicker.
_TALL = 8  # tiles down an axis, of which the last may then be nearly empty
_BROADCAST_RATIO = 2.5  # sharing broadcast operands pays once a thread loads this many times its own bytes of them


def propose(problem: Problem) -> Iterator[Schedule]:
    """Schedules for a nest with no levels: the widest vectors, unrolled until a block moves enough bytes."""
    if problem.nest.levels:
        return
    sizes = dict.fromkeys((problem.block_threads or _THREADS, 256))
    inner = _inner_tiling(problem)
    moved = _moved_bytes(problem) * inner.vector
    wanted = power_of_two_at_least(
        max(-(-_MOVED_BYTES // moved), _LOADED_BYTES // (problem.loaded_bytes * inner.vector))
    )
    loads = sum(not load.axes.isdisjoint(inner.axes[-1:]) for load in problem.part.find(Load))
    wanted = min(wanted, power_of_two_at_most(_LOADED_WORDS // max(1, loads * -(-inner.vector // 2))))
    fills_gpu = problem.may_reach(problem.order, 2 * problem.target.resident_threads * inner.vector)
    if fills_gpu and inner.peel is None:
        yield from _in_bands(problem, next(iter(sizes)))
        yield from _sharing_broadcasts(problem, inner.vector, list(sizes))
    outer = problem.apart_from(inner.axes)
    for unroll in dict.fromkeys((min(8, wanted) if fills_gpu else 1, 1, 2, 4)):
        for threads in sizes:
            across = threads
            if outer:
                across = min(threads, power_of_two_at_least(-(-problem.facts.hint(inner.vectors) // unroll)))
            rows = (Tiling(outer, threads=threads // across),) if outer else ()
            yield Schedule("pointwise", (*rows, replace(inner, threads=across, unroll=unroll)), filler=True)


def _moved_bytes(problem: Problem) -> int:
    """The bytes loaded and stored for each point. Masked loads are a concat's pieces, of which a point reads one."""
    masked = [access for access in problem.major if isinstance(access, Load) and access.mask is not TRUE]
    plain = sum(access.dtype.itemsize for access in problem.major if access not in masked)
    return plain + max((load.dtype.itemsize for load in masked), default=0)


def _inner_tiling(problem: Problem) -> Tiling:
    """The tiling that has the vectors: of all axes, or only of the last if its rows are long and align better alone."""
    order = problem.order
    flat = problem.vectorized(order, peel=True)
    if len(order) > 1 and problem.facts.hint(extent(order[-1:])) >= _LONG_ROW:
        rows = problem.vectorized(order[-1:], peel=True)
        if rows.vector > flat.vector or (rows.vector == flat.vector and rows.peel is not None):
            return rows
    return flat


def _in_bands(problem: Problem, threads: int) -> Iterator[Schedule]:
    """Schedules that take all the rows for one band of columns, and then for the next.

    That is for tables whose rows are looked up again and again, as a graph's nodes are by its edges. The tables are
    too large for L2, but a band of them is not. On sm_90, 1.5 million rows of 128 floats passed between two tables of
    51 MB in 308 us in bands of 32 columns, against 481 us in whole rows.
    """
    *rows, column = problem.order
    facts, width = problem.facts, problem.facts.hint(extent([column]))
    lookups = (x for x in problem.major if any(isinstance(symbol, Lookup) for symbol in ix.symbols(x.index)))
    tables = {
        x.buffer: x
        for x in lookups
        if strides_of(x, facts).get(column) == 1
        and facts.hint(extent(address_axes(x))) >= _REVISITS * facts.hint(x.buffer.span)
    }
    table_bytes = sum(facts.hint(buffer.span) * buffer.dtype.itemsize for buffer in tables)
    if not rows or table_bytes <= problem.target.l2_bytes:
        return
    narrowest = LINE_BYTES // min(buffer.dtype.itemsize for buffer in tables)
    fitting = width * int(problem.target.l2_bytes * _BAND_SHARE) // table_bytes
    cols = problem.vectorized([column])
    if fitting >= narrowest:
        across = min(threads, power_of_two_at_most(fitting) // cols.vector)
        down = Tiling(tuple(rows), threads=threads // across, unroll=_ROWS_IN_FLIGHT)
        yield Schedule("pointwise", (down, replace(cols, threads=across)), banded=True)


def _sharing_broadcasts(problem: Problem, elements: int, sizes: list[int]) -> Iterator[Schedule]:
    """Schedules that unroll along an axis which heavy operands ignore, such as a channel's mean, to load those once."""
    order = problem.order
    along = [load for load in problem.part.find(Load) if load not in problem.major and load.axes]

    def cost(load: Load) -> int:
        """An operand's weight in bytes. Across the vectors, it takes a load for each element or for each vector."""
        is_steady = order[-1] not in load.axes and ix.divides(elements, extent(order[-1:]))
        return load.dtype.itemsize * (1 if problem.innermost(load) is order[-1] else 2 if is_steady else 4)

    def saved_bytes(place: int) -> int:
        inside = frozenset(order[place + 1 :])
        ignoring = (load for load in along if order[place] not in (axes := address_axes(load)) and axes & inside)
        return sum(map(cost, ignoring)) * (problem.facts.hint(extent([order[place]])) >= 4)

    place = max(range(len(order) - 1), key=saved_bytes, default=None)
    if place is None or saved_bytes(place) < _BROADCAST_RATIO * problem.loaded_bytes:
        return
    cols, height = problem.vectorized(order[place + 1 :]), problem.facts.hint(extent([order[place]]))
    if cols.vector < elements:
        return
    in_flight = 256 if problem.part.find(Checked) else 128  # a lookup waits for memory twice
    held = problem.invariants(frozenset([order[place]]))
    if held >= _MANY_INVARIANTS and cols.vector > 2:
        cols = replace(cols, vector=2)
    most = 4 if cols.vector > 2 else 8
    deepest = power_of_two_at_most(min(most, height, in_flight // (problem.loaded_bytes * cols.vector)))
    for unroll in dict.fromkeys((deepest, 2, 8)):
        for threads in sizes:
            across = team_width(problem.facts.hint(cols.vectors), threads)
            down = min(threads // across, power_of_two_at_most(height // unroll))
            batch = Tiling(order[:place], threads=threads // (across * down))
            shape = whole_rows(cols.vectors, 2 * _THREADS) if isinstance(cols.vectors, int) else None
            if shape and not problem.block_threads and height >= _TALL * shape[0] * unroll:
                batch, (down, across) = Tiling(order[:place]), shape
            rows = Tiling((order[place],), threads=down, unroll=unroll)
            yield Schedule("pointwise", (batch, rows, replace(cols, threads=across)), filler=True)
