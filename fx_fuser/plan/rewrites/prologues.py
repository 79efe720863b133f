"""Giving each block of a matmul its own copy of the few rows, in shared memory.

The rows are read once for every tile of the weight, so they belong on chip. If a small part makes them, such as a norm,
each block runs that part for itself. That costs about a microsecond, and saves a launch.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from fx_fuser.ir.facts import Facts
from fx_fuser.ir.index import Symbol
from fx_fuser.ir.loop import scalars as sc
from fx_fuser.ir.loop.matmul import roles_of
from fx_fuser.ir.loop.part import Part
from fx_fuser.ir.loop.scalars import Buffer, Load, Scalar
from fx_fuser.plan.access import traffic
from fx_fuser.plan.domain import Axes
from fx_fuser.plan.merge import Objection

_ROOMS = (16 << 10, 64 << 10)  # bytes set aside for rows of a symbolic size. The last is the most for any.
_MOST_READ = 4 * _ROOMS[-1]  # by a prologue. Past this, a launch of its own is quicker than every SM reading it all.


def with_prologues(waves: Sequence[Sequence[Part]], objection: Objection, axes: Axes, facts: Facts) -> list[list[Part]]:
    """The waves, with each matmul's rows made or copied by a prologue where they fit. A wave may be left empty."""
    result = [list(wave) for wave in waves]
    for buffer in dict.fromkeys(x for wave in waves for part in wave for x in _row_buffers(part)):
        hosts = [part for wave in result for part in wave if buffer in _row_buffers(part)]
        if (room := _room(buffer, facts)) is None:
            continue
        shared = Buffer("shared", max(len(host.prologue) for host in hosts), buffer.dtype, room, True)
        for maker in (*_small_maker(result, buffer, facts), None):
            prologue = _storing_in(maker, buffer, shared) if maker else _copy(buffer, shared, axes)
            changed = {host: _reading(host, buffer, shared, prologue) for host in hosts}
            attempt = [[changed.get(part, part) for part in wave] for wave in result]
            if (not maker or _put_off(maker, attempt, changed.values())) and not any(map(objection, changed.values())):
                result = attempt
                break
    return result


def _row_buffers(part: Part) -> list[Buffer]:
    """The buffers in global memory that a matmul takes its rows from, and nothing of its weight."""
    if not (roles := roles_of(part)) or not roles.n:
        return []
    others = {load.buffer for load in roles.weight_loads}
    return [load.buffer for load in roles.row_loads if load.buffer.role != "shared" and load.buffer not in others]


def _room(buffer: Buffer, facts: Facts) -> int | None:
    """How many elements to set aside for the buffer, or None if it is too large."""
    rooms = [size // buffer.dtype.itemsize for size in _ROOMS]
    if isinstance(buffer.span, int):
        return buffer.span if buffer.span <= rooms[-1] else None
    return next((room for room in rooms if facts.fits(buffer.span, room)), None)


def _small_maker(waves: Sequence[Sequence[Part]], buffer: Buffer, facts: Facts) -> Iterator[Part]:
    """The part that makes the buffer, if there is one that a prologue could run."""
    match [part for wave in waves for part in wave if buffer in part.writes]:
        case [maker] if not (maker.scatters or maker.library or maker.products or roles_of(maker)):
            is_small = sum(traffic(load, facts) for load in maker.find(Load)) <= _MOST_READ
            if is_small and all(written.role != "in" for written in maker.writes):
                yield maker


def _put_off(maker: Part, waves: list[list[Part]], hosts: Collection[Part]) -> bool:
    """Take the maker out of its wave, and say whether that is sound. What others need of it runs beside the last host.

    Only then is a launch saved. A norm's input that the graph also returns is then stored while the matmul runs.
    """
    start = next(number for number, wave in enumerate(waves) if maker in wave)
    end = max(number for number, wave in enumerate(waves) if any(part in hosts for part in wave))
    between = [part for wave in waves[start : end + 1] for part in wave if part is not maker]
    is_needed = any(not set(maker.writes).isdisjoint(part.needs) for part in between)
    if is_needed or any(not set(maker.reads).isdisjoint(part.writes) for part in between):
        return False
    later = {buffer for wave in waves[end + 1 :] for part in wave for buffer in part.needs}
    waves[start].remove(maker)
    if stores := [store for store in maker.stores if store.buffer.role != "tmp" or store.buffer in later]:
        waves[end].append(_keeping(maker, stores))
    return True


def _keeping(part: Part, stores: Sequence[sc.Store]) -> Part:
    """The part with only these stores, and only the axes that they need."""
    used = frozenset[Symbol]().union(*(scalar.axes for scalar in sc.reachable(stores)))
    kept = part.keeping(stores)
    return replace(kept, axes=tuple(axis for axis in part.axes if axis in used.union(*kept.reduced)))


def _storing_in(maker: Part, buffer: Buffer, shared: Buffer) -> Part:
    return _keeping(maker, [sc.store(shared, x.index, x.value) for x in maker.stores if x.buffer is buffer])


def _copy(buffer: Buffer, shared: Buffer, axes: Axes) -> Part:
    own, (place,) = axes.over([buffer.span])
    return Part(own, (sc.store(shared, place, sc.load(buffer, place)),))


def _reading(host: Part, buffer: Buffer, shared: Buffer, prologue: Part) -> Part:
    """The matmul with its rows loaded from `shared`, which `prologue` fills."""
    roles = roles_of(host)
    assert roles is not None
    loads = (load for load in roles.row_loads if load.buffer is buffer)
    moved: dict[Scalar, Scalar] = {load: sc.load(shared, load.index, load.mask) for load in loads}
    origins = tuple(dict.fromkeys(prologue.origins + host.origins))
    return replace(host.replacing(moved), prologue=(*host.prologue, prologue), origins=origins)
