"""Top-k of a long row, in stages. Each stage passes on only elements that can still be among the first k.

A block sorts a few thousand elements well, so there are two ways to get a row down to that:

- **Chunks.** The first k of the row are among the first k of their chunks. The top 50 of 32000 are the top 50 of the
  1600 that 32 chunks of 1024 leave. That takes two launches, and sorts every element.
- **Groups.** The first k of the row lie in the k groups that have the best elements. The top 50 of 150000 lie in 50 of
  its 2344 groups of 64. That takes three launches, but most elements meet only a maximum.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import isqrt

import torch

from fx_fuser.ir import index as ix
from fx_fuser.ir.facts import Facts
from fx_fuser.ir.index import Index
from fx_fuser.ir.loop import scalars as sc
from fx_fuser.ir.loop.part import Part
from fx_fuser.ir.reducers import MAX, MAX_SELECTED, MAX_SORTED, MIN, Order
from fx_fuser.ir.tensor import build
from fx_fuser.ir.tensor.sorting import in_pieces, ordinals
from fx_fuser.ir.tensor.value import Value, gather, positions
from fx_fuser.plan.domain import Axes
from fx_fuser.plan.inline import Home, Inliner

# Of all rows together. Sorting so many takes as long as the launches that groups add to chunks, or to a single sort.
_FEW_FOR_CHUNKS, _FEW_FOR_ONE_SORT = 1 << 18, 1 << 21
_SHORT_ROW = 1024
_LEAST_CHUNK = 256
_LEAST_GROUP = 8  # a memory sector of float32
_NARROW_POSITIONS = 1 << 30  # with padding and a sign bit, these still fit 32 bits

Entries = tuple[Value, Value]  # elements along the last axis, and the position in the whole row of each


@dataclass(frozen=True, slots=True)
class Stages:
    """Plans the stages before a sort's last. It leaves making their parts to the two functions that it is given."""

    order: Order
    facts: Facts
    stored: Callable[[Value], Value]  # the value, once a part has computed it
    sorted: Callable[[Entries], Entries]  # the first entries of each row, once a part has sorted them

    def candidates(self, x: Value) -> Entries:
        """Entries among which are the first of each row of `x`, and which are few enough for one block."""
        *rows, length = x.shape
        count, bound = self.order.count, self.facts.ceiling(length) or self.facts.hint(length)
        dtype = torch.int32 if self.facts.at_most(length, _NARROW_POSITIONS) else torch.int64
        elements = self.facts.hint(ix.product(rows)) * bound
        longest = MAX_SORTED if elements <= _FEW_FOR_ONE_SORT else max(_SHORT_ROW, 4 * _LEAST_GROUP * count)
        if count > MAX_SELECTED or bound <= longest:
            return x, positions(x.shape, len(rows)).to(dtype)
        chunk = max(_LEAST_CHUNK, 1 << isqrt(bound * count).bit_length() - 1)
        if elements <= _FEW_FOR_CHUNKS and -(-bound // chunk) * count <= MAX_SORTED:
            return self._from_chunks(x, chunk, dtype)
        width = max(_LEAST_GROUP, 1 << isqrt(bound // count).bit_length())
        return self._from_groups(x, min(width, MAX_SORTED // MAX_SELECTED), dtype)

    def _from_chunks(self, x: Value, width: int, dtype: torch.dtype) -> Entries:
        chunks = in_pieces(x, ix.ceil_div(x.shape[-1], width), width, self.order.descending)
        places = positions(chunks.shape, x.rank - 1) * width + positions(chunks.shape, x.rank)
        values, places = self.sorted((chunks, places.to(dtype)))
        return _joined(values), _joined(places)

    def _from_groups(self, x: Value, width: int, dtype: torch.dtype) -> Entries:
        *rows, length = x.shape
        count, descending = self.order.count, self.order.descending
        number: Index = ix.maximum(ix.ceil_div(length, width), count)
        groups = in_pieces(x, number, width, descending)
        # MAX lets NaN win, as it should. So does MIN, which should not.
        best = build.reduce(MAX if descending else MIN, (groups if descending else ordinals(groups)).node, [x.rank])
        _, chosen = self.sorted(self.candidates(self.stored(Value(best))))
        shape = (*rows, count, width)
        group, place = chosen.to(torch.int64).place(len(shape), range(x.rank)), positions(shape, x.rank)
        values = gather(groups, [*(positions(shape, axis) for axis in range(len(rows))), group, place])
        return _joined(values), _joined((group * width + place).to(dtype))


def sorting_part(entries: Entries, order: Order, homes: Mapping[str, Home], inliner: Inliner, axes: Axes) -> Part:
    """The part that sorts these entries, and stores each member that has a home.

    Its axes are those of the rows, one along the ranks, and one along the entries, which the sort reduces.
    """
    *rows, length = entries[0].shape
    kept, index = axes.over((*rows, order.count))
    along, place = axes.over([length])
    term = tuple(inliner.value(x.node, (*index[:-1], *place)) for x in entries)
    state = sc.Accumulate(term[0].dtype, term, order, frozenset(along), False)
    stores = []
    for name, home in homes.items():
        ranked = sc.Ranked(order.member_dtype(name, state.dtype), (state,), index[-1], name)
        result = ranked if along else term[order.results.index(name)]  # a row of one is in order
        stores.append(sc.store(home.buffer, home.offset(index), sc.convert(result, home.buffer.dtype)))
    return Part(kept + along, tuple(stores), tuple(inliner.computed))


def _joined(pieces: Value) -> Value:
    return pieces.reshape((*pieces.shape[:-2], pieces.shape[-2] * pieces.shape[-1]))
