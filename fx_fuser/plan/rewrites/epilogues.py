"""Computing a matmul inside the parts that read it, where merging cannot line their loops up.

Merging needs a result to be read at the index where it is made. A gate of two halves reads `y[n]` and `y[n + N]`, RoPE
reads both halves of a head, and a write into a cache is a scatter. Each of those loads can instead become a matmul of
its own over the rows of the weight that it needs. Between them they must read no weight twice.
"""

from collections.abc import Collection
from dataclasses import replace

from fx_fuser.ir import index as ix
from fx_fuser.ir.facts import Facts
from fx_fuser.ir.index import Symbol
from fx_fuser.ir.loop.matmul import roles_of
from fx_fuser.ir.loop.nest import Nest, nest_of
from fx_fuser.ir.loop.part import Part, address_axes, extent
from fx_fuser.ir.loop.scalars import TRUE, Buffer, Load, Rewriter, Scalar
from fx_fuser.plan.access import dense_digits
from fx_fuser.plan.dataflow import Dataflow
from fx_fuser.plan.domain import Axes, simplify
from fx_fuser.plan.merge import Objection
from fx_fuser.plan.rewrites.unrolling import without_equal_pieces


def absorb_matmuls(flow: Dataflow, kept: Collection[Buffer], objection: Objection, axes: Axes, facts: Facts) -> None:
    """Move each matmul whose result is a temporary into all its readers, or leave it where it is."""
    for slot in list(flow.parts):
        matmul = flow.parts[slot]
        if not roles_of(matmul) or len(matmul.stores) != 1 or matmul.scatters:
            continue
        (result,) = matmul.writes
        if result.role != "tmp" or result in kept or flow.writers[result] != {slot}:
            continue
        if any(flow.parts[reader].library for reader in flow.readers[result]):
            continue
        if any(flow.writers[buffer] - flow.ancestors([slot]) for buffer in matmul.reads):
            continue  # a later scatter updates an operand where it lies, and the readers may not run before that
        readers = {reader: without_equal_pieces(flow.parts[reader], axes) for reader in sorted(flow.readers[result])}
        taken = ix.total(len(_loads_of(part, result)) * extent(_kept(part)) for part in readers.values())
        if not ix.at_most(taken, extent(_kept(matmul))):
            continue
        hosts = {reader: absorbed(matmul, part, axes, facts) for reader, part in readers.items()}
        if all(host and not objection(host) for host in hosts.values()):
            flow.dissolve(slot, {reader: host for reader, host in hosts.items() if host})


def absorbed(matmul: Part, reader: Part, axes: Axes, facts: Facts) -> Part | None:
    """The reader with each load of the matmul's result replaced by the sum that makes it, or None if it cannot be."""
    (store,) = matmul.stores
    loads = _loads_of(reader, store.buffer)
    is_plain = all(load.operands == (TRUE,) and address_axes(load) == frozenset(_kept(reader)) for load in loads)
    digits = dense_digits(store.index, _kept(matmul), facts)
    own, theirs = ([axis for axis in part.axes if axis not in _kept(part)] for part in (matmul, reader))
    if not is_plain or digits is None or not (roles_of(reader) or _is_pointwise(reader)):
        return None
    if theirs and [axis.stop for axis in own] != [axis.stop for axis in theirs]:
        return None
    k = theirs or [axes.new(extent([axis])) for axis in own]
    along = {old: new.expr for old, new in zip(own, k, strict=True)}
    values: dict[Scalar, Scalar] = {}
    for load in loads:
        at = {axis: load.index // stride % extent([axis]) for axis, stride in digits.items()}
        values[load] = Rewriter({**at, **along})(store.value)
    origins = tuple(dict.fromkeys(matmul.origins + reader.origins))
    return simplify(replace(reader.replacing(values), axes=(*_kept(reader), *k), origins=origins), axes)


def _loads_of(part: Part, buffer: Buffer) -> list[Load]:
    return [load for load in part.find(Load) if load.buffer is buffer]


def _kept(part: Part) -> list[Symbol]:
    return [axis for axis in part.axes if not any(axis in over for over in part.reduced)]


def _is_pointwise(part: Part) -> bool:
    return isinstance(nest := nest_of(part), Nest) and not nest.levels
