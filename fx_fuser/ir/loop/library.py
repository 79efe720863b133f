"""Reading a part that calls the library's matmul as a `Product`, which is the form that tiles can multiply."""

import torch

from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Index, Symbol
from fx_fuser.ir.layout import flatten
from fx_fuser.ir.loop.nest import Refusal
from fx_fuser.ir.loop.part import Part, extent
from fx_fuser.ir.loop.product import Matrices, Product
from fx_fuser.ir.loop.scalars import Load


def product_of(call: Part) -> Product | Refusal:
    """A call to the library as a product that our tiles could multiply, or why they could not."""
    (store,), scalar, (*batch, m, n, k) = call.stores, call.library, call.axes
    assert scalar is not None
    if store.dtype not in (torch.bfloat16, torch.float16):
        return Refusal("large matmuls are generated only in bfloat16 and float16")
    loads = [load for load in scalar.operands if isinstance(load, Load)]
    left, right = _matrices(loads[0], batch, m, k), _matrices(loads[1], batch, n, k)
    kept, origin = (*batch, m, n), dict.fromkeys(call.axes, 0)
    is_dense = store.index == flatten(
        [axis.expr if axis.stop != 1 else 0 for axis in kept], [extent([x]) for x in kept]
    )
    if not (left and right and is_dense):
        return Refusal("one of its matrices has no axis along memory")
    biases = [(load.buffer, ix.substitute(load.index, origin)) for load in loads[2:]]
    if biases and (loads[2].index != biases[0][1] + n.expr or (scalar.alpha, scalar.beta) != (1, 1)):
        return Refusal("the library scales it, or adds a whole matrix to it, at no cost")
    return Product(
        store.buffer, left, right, next(iter(biases), None), extent(batch), *(extent([x]) for x in (m, n, k))
    )


def _matrices(load: Load, batch: list[Symbol], across: Symbol, k: Symbol) -> Matrices | None:
    """An operand's load as strided matrices, or None unless one of its axes runs along memory in disjoint lines."""

    def stride(axis: Symbol) -> Index:
        return ix.stride_of(load.index, axis) or 0

    lines, elements = (across, k) if stride(k) == 1 else (k, across)
    if stride(elements) != 1 or not ix.at_most(extent([elements]), stride(lines)):
        return None
    varying = [axis for axis in batch if stride(axis) != 0]
    return Matrices(
        load.buffer,
        offset=ix.substitute(load.index, dict.fromkeys((*batch, across, k), 0)),
        count=extent(varying),
        lines=extent([lines]),
        elements=extent([elements]),
        matrix_stride=stride(varying[0] if varying else lines),  # a tensor map needs a valid one even for one matrix
        line_stride=stride(lines),
        is_mn_major=lines is k,
    )
