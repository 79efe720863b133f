"""A part as one thread sees it: what each value varies with, and which accesses can be one vector."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Binary, Index, Symbol
from fx_fuser.ir.layout import unflatten
from fx_fuser.ir.loop.part import Part, extent
from fx_fuser.ir.loop.scalars import Access, Accumulate, Buffer, Indexed, Load, Prefix, Scalar, Store, Test, coarsen
from fx_fuser.schedule.schedule import Tiling
from fx_fuser.target import VECTOR_BYTES

_MAX_RUN = 16  # neighbouring elements, for each point of a vector

# A stand-in counter that every collective's result needs, so that nothing made from one leaves the loop over the tiles.
IN_TILE = ix.axis_symbol("in_tile", 1)


@dataclass(frozen=True, slots=True)
class Cursor:
    """Where a thread stands along one tiling, as symbols: at `head + vector * slot + element`."""

    tiling: Tiling
    slot: Symbol
    element: Symbol | None
    head: Index = 0

    @property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset({self.slot, self.element or self.slot})

    @property
    def positions(self) -> dict[Symbol, Index]:
        """Each of the tiling's axes, in terms of the cursor."""
        place = self.head + (
            self.slot.expr * self.tiling.vector + self.element.expr if self.element else self.slot.expr
        )
        axes = self.tiling.axes
        return dict(zip(axes, unflatten(place, [extent([axis]) for axis in axes]), strict=True))


def cursors_of(tilings: Sequence[Tiling], names: Sequence[str]) -> list[Cursor]:
    """A cursor for each tiling. The one named "col" has the slot `col` and the element `cv`."""
    cursors: list[Cursor] = []
    for tiling, name in zip(tilings, names, strict=True):
        element = ix.axis_symbol(f"{name[0]}v" if name[-1].isalpha() else f"{name}v", tiling.vector)
        known = {axis: place for cursor in cursors for axis, place in cursor.positions.items()}
        head = 0 if tiling.peel is None else -ix.substitute(tiling.peel, known) % tiling.vector
        cursors.append(
            Cursor(tiling, ix.axis_symbol(name, tiling.vectors), element if tiling.vector > 1 else None, head)
        )
    return cursors


@dataclass(frozen=True, slots=True)
class Run:
    """Neighbouring elements that one thread loads or stores together: `length` from `start` on, `width` at a time.

    It serves every point of the vector `along`. With vectors of 4, `x[2 * i]` and `x[2 * i + 1]` are one run of 8.
    """

    buffer: Buffer
    start: Index
    length: int
    width: int
    along: Symbol | None
    operands: tuple[Scalar, ...]  # a load's mask, and the indices read from data
    needs: frozenset[Symbol]


class Tile:
    """A part's scalars in terms of the cursors: their indices, the counters that they need, and their runs."""

    def __init__(self, part: Part, cursors: Sequence[Cursor]) -> None:
        self.part, self.cursors = part, cursors
        positions = {axis: place for cursor in cursors for axis, place in cursor.positions.items()}
        self.index: dict[Scalar, Index] = {}
        self.needs: dict[Scalar, frozenset[Symbol]] = {}
        for scalar in part.scalars:
            self.needs[scalar] = self._find_needs(scalar, positions)
        self.place: dict[Access, tuple[Run, Index]] = {}  # each access's run, and its element in that run
        self._find_runs(part.accesses)

    def _find_needs(self, scalar: Scalar, positions: Mapping[Symbol, Index]) -> frozenset[Symbol]:
        if isinstance(scalar, Accumulate) and scalar.over:
            return _union(c.symbols for c in self.cursors if not c.tiling.within(scalar.over)) | {IN_TILE}
        needs = _union(self.needs[operand] for operand in scalar.operands)
        if isinstance(scalar, Prefix):
            return needs | _union(cursor.symbols for cursor in self.cursors) | {IN_TILE}
        if not isinstance(scalar, Indexed):
            return needs
        index = ix.substitute(scalar.index, positions)
        self.index[scalar] = coarsen(index) if isinstance(scalar, Test) else index
        return needs | _counters(self.index[scalar])

    def _find_runs(self, accesses: Iterable[Access]) -> None:
        groups: dict[tuple[object, ...], dict[int, Access]] = defaultdict(dict)
        for access in accesses:
            address = self.index[access]
            shift = ix.constant_term(address)
            key = type(access), access.buffer, address - shift, _address_operands(access)
            # Two accesses that the tiling has made equal cannot be one element of one run.
            groups[(*key, access) if shift in groups[key] else key][shift] = access
        for group in groups.values():
            while group:
                self._take_run(group)

    def _take_run(self, group: dict[int, Access]) -> None:
        """Make a run of the first accesses of a group whose addresses differ only by constants."""
        first = min(group)
        leader = group[first]
        address, operands = self.index[leader], _address_operands(leader)
        indirect = _union(self.needs[operand] for operand in operands)
        single = isinstance(leader, Store) and not leader.takes_vectors
        count = 1 if single else next(n for n in range(1, _MAX_RUN + 1) if first + n not in group or n == _MAX_RUN)

        along, element, start, length = None, 0, address, count
        for cursor in () if single else reversed(self.cursors):
            stride = (
                ix.stride_of(address, cursor.element) if cursor.element and cursor.element not in indirect else None
            )
            if cursor.element and isinstance(stride, int) and 0 < abs(stride) <= count:
                along, count = cursor.element, abs(stride)
                length = count * cursor.tiling.vector
                element = stride * along.expr + (length - count if stride < 0 else 0)  # type: ignore[assignment]
                start = address - element
                break

        width = VECTOR_BYTES // leader.dtype.itemsize if leader.buffer.aligned else 1
        while length % width or not _is_multiple(start, width):
            width //= 2
        run = Run(leader.buffer, start, length, width, along, operands, _counters(start) | indirect)
        for shift in range(count):
            self.place[group.pop(first + shift)] = run, element + shift


def _address_operands(access: Access) -> tuple[Scalar, ...]:
    return access.operands if isinstance(access, Load) else access.operands[1:]


def _counters(index: Index) -> frozenset[Symbol]:
    return frozenset(symbol for symbol in ix.symbols(index) if type(symbol) is Symbol and symbol.stop is not None)


def _union(sets: Iterable[frozenset[Symbol]]) -> frozenset[Symbol]:
    return frozenset[Symbol]().union(*sets)


def _is_multiple(address: Index, width: int) -> bool:
    """Whether an address is a multiple of `width`. Unlike `ix.divides`, it sees that `x + -x % 8` is one of 8."""
    for monomial, factor in ix.terms(address):
        match monomial:
            case (Binary("%", inner, period) as atom,) if factor % width and ix.divides(width, factor * period):
                return _is_multiple(address + factor * (inner - atom.expr), width)
    return ix.divides(width, address)
