"""What a scheduler is asked, and the questions about it that all schedulers share."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from fx_fuser.ir import index as ix
from fx_fuser.ir.facts import Facts
from fx_fuser.ir.index import Symbol
from fx_fuser.ir.loop.nest import Nest, Refusal, nest_of
from fx_fuser.ir.loop.part import Part, address_axes, extent
from fx_fuser.ir.loop.scalars import Access, Load, Store
from fx_fuser.plan.access import memory_order, strides_of, traffic
from fx_fuser.schedule.schedule import Tiling, power_of_two_at_most
from fx_fuser.schedule.tile import Tile, cursors_of
from fx_fuser.target import FIRST_WITH_VECTOR_ATOMICS, VECTOR_BYTES, Target

_MAX_VECTOR = 16
_ENOUGH = 0.45  # the share of bytes that must move in vectors to make up for scattering the rest
_SHORTEST_PEELED = 64  # in a shorter row the edges are most of the work


@dataclass(frozen=True)
class Problem:
    """A part to be scheduled, for one GPU and the sizes at hand."""

    part: Part
    target: Target
    facts: Facts
    block_threads: int | None = None  # of a part whose launch this one could share
    sm_share: float = 1  # of the SMs, which persistent parts of one launch divide among them

    @cached_property
    def order(self) -> tuple[Symbol, ...]:
        """The axes, outermost in memory first."""
        return memory_order(self.part.axes, self.part.accesses, self.facts)

    @cached_property
    def major(self) -> list[Access]:
        """The accesses that decide the time, heaviest first."""
        weights = {access: traffic(access, self.facts) for access in self.part.accesses}
        heaviest = max(weights.values())
        large = [a for a in weights if self.part.covers(a) or weights[a] * 4 >= heaviest]
        # Where all operands are broadcast, as in pairwise distances, they are small but read again and again.
        unread = set(self.part.axes).difference(*map(address_axes, large))
        large += [access for access in weights if address_axes(access) & unread]
        return sorted(large, key=lambda access: (-weights[access], isinstance(access, Load)))

    @cached_property
    def moved_bytes(self) -> int:
        """What the major accesses touch in all."""
        return sum(traffic(access, self.facts) for access in self.major)

    @cached_property
    def loaded_bytes(self) -> int:
        """What the major loads bring in for each point of the domain."""
        return max(1, sum(access.dtype.itemsize for access in self.major if isinstance(access, Load)))

    @cached_property
    def outcome(self) -> Nest | Refusal:
        """The part's nest, with its rows along memory if they can be, or why it has none."""
        along = nest_of(self.part, self.order[-1] if len(self.part.reduced) > 1 else None)
        return across if isinstance(along, Refusal) and isinstance(across := nest_of(self.part), Nest) else along

    @property
    def nest(self) -> Nest:
        assert isinstance(self.outcome, Nest), self.outcome.reason
        return self.outcome

    def invariants(self, over: frozenset[Symbol]) -> int:
        """How many values of its column a loop down the axes `over` keeps in registers, such as weights."""
        in_loop = (scalar for scalar in self.part.scalars if scalar.axes & over)
        operands = {x for scalar in in_loop for x in scalar.operands if x.dtype.is_floating_point}
        return sum(self.order[-1] in x.axes and not x.axes & over for x in operands)

    def among(self, axes: Collection[Symbol]) -> tuple[Symbol, ...]:
        """These axes, in the order of memory."""
        return tuple(axis for axis in self.order if axis in axes)

    def apart_from(self, axes: Collection[Symbol]) -> tuple[Symbol, ...]:
        """The other axes, in the order of memory."""
        return tuple(axis for axis in self.order if axis not in axes)

    def innermost(self, access: Access) -> Symbol | None:
        """The axis along which this access moves in the shortest strides."""
        distances = strides_of(access, self.facts)
        return min(reversed(self.among(distances)), key=distances.__getitem__, default=None)

    def stores_agree(self) -> bool:
        """Whether every large store runs along the axis that most bytes do."""
        return all(self.innermost(store) is self.order[-1] for store in self.part.stores if self.part.covers(store))

    def vectorized(self, axes: Sequence[Symbol], peel: bool = False, along: Sequence[Access] = ()) -> Tiling:
        """A tiling of `axes` with the widest vectors that most bytes can use: of `along`, or of all that matter."""
        tiling = Tiling(tuple(axes))
        along = [access for access in along or self.major if axes and axes[-1] in address_axes(access)]
        elements = min((self._longest_vector(access, axes[-1]) for access in along), default=1)
        while elements > 1:
            plain = replace(tiling, vector=elements)
            if ix.divides(elements, tiling.extent) and self._quality(plain, along) >= _ENOUGH:
                return plain
            if peel and self.facts.hint(tiling.extent) >= _SHORTEST_PEELED:
                peeled = replace(plain, peel=ix.substitute(along[0].index, dict.fromkeys(axes, 0)))
                direct = len(along[0].operands) == 1
                if (
                    direct
                    and self._quality(peeled, along) >= _ENOUGH
                    and self.facts.at_most(2 * elements, tiling.extent)
                ):
                    return peeled
            elements //= 2
        return tiling

    def _longest_vector(self, access: Access, axis: Symbol) -> int:
        """The most elements along `axis` that a thread should take of this access: those of one store, or two loads.

        More would leave gaps between neighbouring threads. A float32 at stride 2 gives 2 for a store and 4 for a load.
        """
        stride = strides_of(access, self.facts)[axis]
        if stride == 1 and isinstance(access, Store) and access.combine and not self._has_vector_atomic(access):
            return 1  # these go one at a time, and only those of neighbouring threads share a sector
        interleaved = stride if 1 < stride <= _MAX_VECTOR else 1
        spacing = interleaved if isinstance(access, Store) else max(1, interleaved / 2)
        return min(_MAX_VECTOR, power_of_two_at_most(int(VECTOR_BYTES / (access.dtype.itemsize * spacing))))

    def _has_vector_atomic(self, store: Store) -> bool:
        return store.takes_vectors and self.target.arch >= FIRST_WITH_VECTOR_ATOMICS

    def _quality(self, tiling: Tiling, accesses: Sequence[Access]) -> float:
        """The share of these accesses' bytes that would move in whole vectors."""
        rest = Tiling(self.apart_from(tiling.axes))
        cursors = cursors_of((rest, tiling), ("row", "col"))
        tile = Tile(self.part, cursors)
        weights = [traffic(access, self.facts) for access in accesses]
        runs = [tile.place[access][0] for access in accesses]
        atomics = (x for x in self.part.stores if x.combine and strides_of(x, self.facts).get(tiling.axes[-1]) == 1)
        if any(tile.place[store][0].width < tiling.vector for store in atomics):
            return 0  # each instruction would fill a part of every sector, and L2 takes a turn for each
        wide = [cursors[1].element not in run.needs and run.width >= min(run.length, tiling.vector) for run in runs]
        return sum(weight for weight, good in zip(weights, wide, strict=True) if good) / sum(weights)

    def may_reach(self, axes: Collection[Symbol], count: int) -> bool:
        """Whether these axes can span `count` points. A symbolic size can.

        It is for a choice that would cost a large problem much and a small one little, and records no guard.
        """
        return not ix.at_most(extent(axes), count - 1)

    def size(self, axes: Collection[Symbol], plenty: int) -> int:
        """About how many points these axes span. See `Facts.estimate`."""
        return max(1, self.facts.estimate(extent(axes), plenty))
