"""The loop-level IR: what one point of an iteration domain computes.

A scalar is a tensor node taken at one index. Equal scalars are one object, so a value that two outputs need, or
that two branches load, is computed once without any pass to see to it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias, TypeVar, assert_never

import torch

from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Index, Symbol
from fx_fuser.ir.interned import Interned
from fx_fuser.ir.ops import OPS, Op
from fx_fuser.ir.reducers import Reducer
from fx_fuser.ir.tensor.build import represent
from fx_fuser.ir.traversal import postorder

S = TypeVar("S", bound="Scalar")


@dataclass(frozen=True, eq=False)
class Buffer(Interned):
    """A tensor's memory, as a flat run of elements: a fusion's argument, its result, or a temporary.

    A `shared` one lies in shared memory, where each block has its own. A `product` is made tile by tile as it is read.
    """

    role: Literal["in", "out", "tmp", "shared", "product"]
    number: int
    dtype: torch.dtype
    span: Index  # in elements
    aligned: bool  # to the widest access, and not only to an element

    @property
    def is_on_chip(self) -> bool:
        return self.role in ("shared", "product")

    def __repr__(self) -> str:
        return f"{self.role}{self.number}"


@dataclass(frozen=True, eq=False, repr=False)
class _Scalar(Interned):
    """What every kind of scalar has. `Scalar` is the closed union of the kinds, so that mypy finds a missing case."""

    dtype: torch.dtype
    operands: tuple[Scalar, ...]

    if TYPE_CHECKING:

        @property
        def axes(self) -> frozenset[Symbol]: ...

        @property
        def depth(self) -> int: ...

    def __post_init__(self) -> None:
        """Set `axes`, those that the value varies along, and `depth`, how many reductions in a row it needs.

        In a softmax the input has depth 0, the maximum 1, and the sum of exponentials 2.
        """
        axes = frozenset[Symbol]().union(*(operand.axes for operand in self.operands))
        depth = max((operand.depth for operand in self.operands), default=0)
        if isinstance(self, _Indexed):
            axes |= {symbol for symbol in ix.symbols(self.index) if type(symbol) is Symbol and symbol.stop is not None}
        elif isinstance(self, Accumulate) and self.over:
            axes, depth = axes - self.over, depth + 1
        elif isinstance(self, Prefix):
            axes |= {self.axis}
        self.__dict__.update(axes=axes, depth=depth)


@dataclass(frozen=True, eq=False, repr=False)
class Const(_Scalar):
    """A number that is known when the kernel is compiled."""

    value: bool | int | float


@dataclass(frozen=True, eq=False, repr=False)
class Argument(_Scalar):
    """A host scalar."""

    position: int


@dataclass(frozen=True, eq=False, repr=False)
class Apply(_Scalar):
    """A row of the op table."""

    op: Op


@dataclass(frozen=True, eq=False, repr=False)
class Convert(_Scalar):
    """A conversion as `Tensor.to` does it, or with `bitwise`, the same bits as another type."""

    bitwise: bool


@dataclass(frozen=True, eq=False, repr=False)
class Choose(_Scalar):
    """One of two values. Operands: a condition, and the values for true and for false."""


@dataclass(frozen=True, eq=False, repr=False)
class Checked(_Scalar):
    """An index read from data, which must lie in `range(extent)`. Operands: its value, and whether it is in use."""

    extent: Index

    @property
    def symbol(self) -> Lookup:
        return Lookup("index", 0, self.extent, self)


@dataclass(frozen=True, eq=False, repr=False)
class Lookup(Symbol):
    """The symbol that stands for a `Checked` in index arithmetic: `table[ids[i], j]` is at `64 * index + j`."""

    source: Checked


@dataclass(frozen=True, eq=False, repr=False)
class After(_Scalar):
    """The first operand. The others are checks that must run although no address depends on them."""


@dataclass(frozen=True, eq=False, repr=False)
class Accumulate(_Scalar):
    """A reducer's state, once it has taken in every term at every point of the axes `over`."""

    reducer: Reducer
    over: frozenset[Symbol]
    merges: bool  # its terms are partial states, not elements

    @property
    def terms(self) -> list[tuple[Scalar, ...]]:
        width = len(self.reducer.state) if self.merges else self.reducer.arity
        return [self.operands[start : start + width] for start in range(0, len(self.operands), width)]


@dataclass(frozen=True, eq=False, repr=False)
class LibraryProduct(_Scalar):
    """An element of a matmul that the library computes. Operands: strided loads of left, right and perhaps addend."""

    alpha: float
    beta: float


@dataclass(frozen=True, eq=False, repr=False)
class Member(_Scalar):
    """A field of an `Accumulate`."""

    name: str


@dataclass(frozen=True, eq=False, repr=False)
class Prefix(_Scalar):
    """A reducer's result over the points of `axis` up to this one."""

    reducer: Reducer
    axis: Symbol


@dataclass(frozen=True, eq=False, repr=False)
class _Indexed(_Scalar):
    """A scalar with an index expression. Its operands end with the `Checked` values that the index uses."""

    index: Index


@dataclass(frozen=True, eq=False, repr=False)
class Position(_Indexed):
    """The index as an int64."""


@dataclass(frozen=True, eq=False, repr=False)
class Test(_Indexed):
    """Whether the index is at least zero."""


@dataclass(frozen=True, eq=False, repr=False)
class Ranked(_Indexed):
    """A member of the element that a sort puts at the index. Its operand is the sort: an `Accumulate` by an `Order`."""

    name: str


@dataclass(frozen=True, eq=False, repr=False)
class _Access(_Indexed):
    """What a load and a store share: a buffer, and an index into it."""

    buffer: Buffer


@dataclass(frozen=True, eq=False, repr=False)
class Load(_Access):
    """The buffer's element at the index."""

    @property
    def mask(self) -> Scalar:
        """Where this is false the address is meaningless, and is not read."""
        return self.operands[0]


@dataclass(frozen=True, eq=False, repr=False)
class Store(_Access):
    """A write of a value to the buffer's element at the index."""

    combine: Reducer | None  # how the value meets what is there, atomically

    @property
    def value(self) -> Scalar:
        return self.operands[0]

    @property
    def takes_vectors(self) -> bool:
        """Whether neighbouring elements can leave together. Of the atomics, only sums of these floats can."""
        adds_floats = self.dtype in (torch.float32, torch.float16, torch.bfloat16)
        return self.combine is None or (self.combine.combine == "add" and adds_floats)


Access: TypeAlias = Load | Store
Indexed: TypeAlias = Position | Test | Ranked | Access
Scalar: TypeAlias = (
    Const
    | Argument
    | Apply
    | Convert
    | Choose
    | Checked
    | After
    | Accumulate
    | LibraryProduct
    | Member
    | Prefix
    | Indexed
)

TRUE, FALSE = Const(torch.bool, (), True), Const(torch.bool, (), False)


def const(value: bool | int | float, dtype: torch.dtype) -> Scalar:
    kind = bool if dtype == torch.bool else float if dtype.is_floating_point else int
    return Const(dtype, (), kind(value))


def apply(name: str, *operands: Scalar) -> Scalar:
    op = OPS[name]
    if name == "bitwise_and" and operands[0].dtype == torch.bool:
        if FALSE in operands:
            return FALSE
        if TRUE in operands or operands[0] is operands[1]:
            return operands[operands[0] is TRUE]
    if name in ("mul", "div") and isinstance(operands[1], Const) and operands[1].value == 1:
        return operands[0]
    if name == "eq" and operands[0].dtype == torch.int64:
        operands = _without_shared_position(*operands)
    return Apply(op.result or operands[0].dtype, operands, op)


def _without_shared_position(a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    """The sides of `x + p == q` as those of `x == q - p`, for positions. Their difference is often a constant."""
    if isinstance(a, Apply) and a.op.name == "add":
        x, p, q = a.operands[0], _as_index(a.operands[1]), _as_index(b)
        if p is not None and q is not None and _is_small(q - p):
            return x, position(q - p)
    return a, b


def _as_index(x: Scalar, depth: int = 4) -> Index | None:
    """The index that a short sum or product of positions equals."""
    match x:
        case Const(value=int(value)):
            return value
        case Position(index=index, operands=()):  # one that cancelled would take its checks with it
            return index
        case Apply(op=op, operands=(a, b)) if depth and op.name in ("add", "mul"):
            if (left := _as_index(a, depth - 1)) is not None and (right := _as_index(b, depth - 1)) is not None:
                return left + right if op.name == "add" else left * right
    return None


def _is_small(index: Index) -> bool:
    """Whether it surely fits in 32 bits. Unlike a tensor's integers, an index must not wrap around."""
    return ix.at_most(-(1 << 30), index) and ix.at_most(index, 1 << 30)


def convert(x: Scalar, dtype: torch.dtype) -> Scalar:
    if isinstance(x, Const) and dtype.is_floating_point:
        return const(represent(x.value, dtype), dtype)
    return x if x.dtype == dtype else Convert(dtype, (x,), False)


def choose(condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
    if condition is TRUE or a is b:
        return a
    return b if condition is FALSE else Choose(a.dtype, (condition, a, b))


def member(state: Scalar, name: str) -> Scalar:
    assert isinstance(state, Accumulate)
    return Member(state.reducer.member_dtype(name, state.dtype), (state,), name)


def position(index: Index) -> Scalar:
    return const(index, torch.int64) if isinstance(index, int) else Position(torch.int64, _lookups(index), index)


def test(index: Index) -> Scalar:
    index = coarsen(index)
    if ix.at_most(0, index):
        return TRUE
    return FALSE if ix.at_most(index, -1) else Test(torch.bool, _lookups(index), index)


def coarsen(index: Index) -> Index:
    """An index of the same sign with fewer symbols, if there is one: for j < 8, `8 * i + j - 64` gives `i - 8`."""
    for factor in sorted({abs(factor) for monomial, factor in ix.terms(index) if monomial} - {1}, reverse=True):
        coarse = index // factor
        if isinstance(coarse, int) or (isinstance(index, ix.Expr) and set(coarse.atoms) <= set(index.atoms)):
            return coarse
    return index


def load(buffer: Buffer, index: Index, mask: Scalar = TRUE) -> Scalar:
    return const(0, buffer.dtype) if mask is FALSE else Load(buffer.dtype, (mask, *_lookups(index)), index, buffer)


def store(buffer: Buffer, index: Index, value: Scalar, combine: Reducer | None = None) -> Store:
    return Store(buffer.dtype, (value, *_lookups(index)), index, buffer, combine)


def _lookups(index: Index) -> tuple[Scalar, ...]:
    if isinstance(index, int):
        return ()

    def inside(atom: ix.Atom) -> list[ix.Atom]:
        sides = () if isinstance(atom, Symbol) else (atom.left, atom.right)
        return [inner for side in sides if isinstance(side, ix.Expr) for inner in side.atoms]

    return tuple(atom.source for atom in postorder(index.atoms, inside) if isinstance(atom, Lookup))


def reachable(roots: Iterable[Scalar]) -> list[Scalar]:
    """The roots and all that they are computed from, operands first."""
    return postorder(roots, lambda scalar: scalar.operands)


def within_pass(roots: Iterable[Scalar]) -> list[Scalar]:
    """What `roots` need once the reductions below them are finished."""
    return postorder(roots, lambda s: () if isinstance(s, Accumulate) and s.over else s.operands)


class Rewriter:
    """Rebuilds scalars with some axes substituted and some scalars replaced, folding what becomes constant."""

    def __init__(self, axes: Mapping[Symbol, Index] | None = None, replace: Mapping[Scalar, Scalar] | None = None):
        self.indices = dict(axes or {})
        self.done = dict(replace or {})

    def __call__(self, root: S) -> S:
        roots: list[Scalar] = [root]
        for scalar in postorder(roots, lambda scalar: () if scalar in self.done else scalar.operands):
            if scalar not in self.done:
                self.done[scalar] = self.rebuild(scalar, [self.done[operand] for operand in scalar.operands])
        return self.done[root]  # type: ignore[return-value]

    def rebuild(self, scalar: Scalar, operands: Sequence[Scalar]) -> Scalar:
        dtype, args = scalar.dtype, tuple(operands)
        index = ix.substitute(scalar.index, self.indices) if isinstance(scalar, _Indexed) else 0
        match scalar:
            case Apply(op=op):
                return apply(op.name, *args)
            case Convert(bitwise=bitwise):
                return Convert(dtype, args, bitwise)
            case Choose():
                return choose(*args)
            case Checked(extent=extent):
                checked = Checked(dtype, args, extent)
                self.indices[scalar.symbol] = checked.symbol.expr
                return checked
            case After():
                return After(dtype, args)
            case Accumulate(reducer=reducer, over=over, merges=merges):
                axes = frozenset[Symbol]().union(*(ix.symbols(self.indices.get(axis, axis.expr)) for axis in over))
                return Accumulate(dtype, args, reducer, frozenset(a for a in axes if a.stop is not None), merges)
            case LibraryProduct(alpha=alpha, beta=beta):
                return LibraryProduct(dtype, args, alpha, beta)
            case Member(name=name):
                return member(args[0], name)
            case Prefix(reducer=reducer, axis=axis):
                (moved,) = ix.symbols(self.indices.get(axis, axis.expr))
                return Prefix(dtype, args, reducer, moved)
            case Ranked(name=name):
                return Ranked(dtype, args, index, name)
            case Position():
                return position(index)
            case Test():
                return test(index)
            case Load(buffer=buffer):
                return load(buffer, index, args[0])
            case Store(buffer=buffer, combine=combine):
                return store(buffer, index, args[0], combine)
            case Const() | Argument():
                return scalar
            case _:
                assert_never(scalar)
