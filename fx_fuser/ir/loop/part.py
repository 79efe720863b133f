"""A part: one iteration domain, and the stores made over it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Index, Symbol
from fx_fuser.ir.loop.product import Product
from fx_fuser.ir.loop.scalars import (
    Access,
    Accumulate,
    Buffer,
    Indexed,
    LibraryProduct,
    Load,
    Prefix,
    Rewriter,
    Scalar,
    Store,
    reachable,
)
from fx_fuser.ir.reducers import Order
from fx_fuser.ir.tensor.nodes import Node

S = TypeVar("S", bound=Scalar)


def extent(axes: Iterable[Symbol]) -> Index:
    """How many points these axes span together."""
    return ix.product(axis.stop for axis in axes if axis.stop is not None)


@dataclass(frozen=True, eq=False)
class Part:
    """An iteration domain and the stores made over it. It is the unit that gets a schedule.

    A store is made at each point of the domain or, if it ignores a reduction's axes, once for each result. `Nest`
    spells out the loops that this implies.
    """

    axes: tuple[Symbol, ...]
    stores: tuple[Store, ...]
    origins: tuple[Node, ...] = ()  # the tensor nodes that it computes, to say what it is
    scatters: bool = False  # it updates a buffer that an earlier part filled
    prologue: tuple[Part, ...] = ()  # small parts that each block runs first, to fill its shared buffers
    products: tuple[Product, ...] = ()  # large matmuls that it multiplies tile by tile, and is the epilogue of

    @cached_property
    def scalars(self) -> list[Scalar]:
        return reachable(self.stores)

    def find(self, kind: type[S]) -> list[S]:
        return [scalar for scalar in self.scalars if isinstance(scalar, kind)]

    @cached_property
    def accesses(self) -> list[Access]:
        return [scalar for scalar in self.scalars if isinstance(scalar, Access)]

    @cached_property
    def indices(self) -> list[Index]:
        """The distinct index expressions of its accesses, positions and tests."""
        return list(dict.fromkeys(scalar.index for scalar in self.scalars if isinstance(scalar, Indexed)))

    @cached_property
    def reductions(self) -> list[Accumulate]:
        return [state for state in self.find(Accumulate) if state.over]

    @cached_property
    def reduced(self) -> list[frozenset[Symbol]]:
        """The distinct sets of axes that it reduces over."""
        return list(dict.fromkeys(state.over for state in self.reductions))

    @cached_property
    def scanned(self) -> Symbol | None:
        """The axis that it scans along, if any."""
        return next((prefix.axis for prefix in self.find(Prefix)), None)

    @cached_property
    def sorts(self) -> list[Accumulate]:
        return [state for state in self.reductions if isinstance(state.reducer, Order)]

    @cached_property
    def library(self) -> LibraryProduct | None:
        """The matmul that it stores, if it is a call to the library and no kernel."""
        return next((store.value for store in self.stores if isinstance(store.value, LibraryProduct)), None)

    @cached_property
    def reads(self) -> tuple[Buffer, ...]:
        """The buffers in global memory that it, its prologue or its products load from."""
        buffers = [buffer for product in self.products for buffer in product.reads]
        buffers += [load.buffer for part in (*self.prologue, self) for load in part.find(Load)]
        return tuple(dict.fromkeys(buffer for buffer in buffers if not buffer.is_on_chip))

    @cached_property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(store.buffer for store in self.stores))

    @property
    def needs(self) -> tuple[Buffer, ...]:
        """The buffers that must be filled before it runs: those that it reads, and those that it scatters into."""
        return self.reads + (self.writes if self.scatters else ())

    def covers(self, access: Access) -> bool:
        """Whether the address moves along every axis, which makes this one of the part's large accesses."""
        return ix.symbols(access.index).issuperset(self.axes) or (
            len(access.operands) > 1 and address_axes(access).issuperset(self.axes)
        )

    def rewrite(self, axes: Iterable[Symbol], indices: Mapping[Symbol, Index]) -> Part:
        """The same work over new axes, given each old axis in terms of them."""
        return replace(self, axes=tuple(axes), stores=tuple(map(Rewriter(indices), self.stores)))

    def replacing(self, scalars: Mapping[Scalar, Scalar]) -> Part:
        """The same part, with each of these scalars replaced wherever it is used."""
        return replace(self, stores=tuple(map(Rewriter(replace=scalars), self.stores)))

    def keeping(self, stores: Iterable[Store]) -> Part:
        """The same domain, with these stores in place of its own."""
        return replace(self, stores=tuple(dict.fromkeys(stores)))


def address_axes(access: Access) -> frozenset[Symbol]:
    """The axes along which the address moves, directly or through an index read from data."""
    direct = ix.symbols(access.index) & access.axes
    return direct.union(*(lookup.axes for lookup in access.operands[1:]))
