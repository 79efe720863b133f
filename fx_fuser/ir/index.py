"""The integer algebra of sizes, strides and indices.

An `Index` is a plain `int` or an `Expr`: a polynomial over atoms, which are symbols, floor divisions, remainders,
minima and maxima. Every operation returns a normal form, simplified with the known ranges of the symbols.
Division rounds down, as in Python, and a divisor is taken to be positive: it is always the extent of an axis,
and an empty axis has no index to compute.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

from fx_fuser.ir.interned import Interned

_memoized = lru_cache(maxsize=1 << 16)
_MOST_CASE_SPLITS = 6  # each minimum or maximum in a sum doubles the work of a proof about it


@dataclass(frozen=True, eq=False)
class Symbol(Interned):
    """An unknown in `range(low, stop)`. A size has no `stop`; a position along an axis has the axis's extent."""

    name: str
    low: int
    stop: Index | None

    @cached_property
    def expr(self) -> Expr:
        return Expr((((self,), 1),))

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Binary(Interned):
    """An operation that a polynomial cannot express: `//`, `%`, `min` or `max`."""

    op: str
    left: Index
    right: Index

    @cached_property
    def name(self) -> str:
        if self.op in ("min", "max"):
            return f"{self.op}({self.left}, {self.right})"
        left, right = (x if isinstance(x, int) or x.atom else f"({x})" for x in (self.left, self.right))
        return f"({left} {self.op} {right})"

    @cached_property
    def expr(self) -> Expr:
        return Expr((((self,), 1),))


Atom: TypeAlias = Symbol | Binary
Monomial: TypeAlias = tuple[Atom, ...]  # a product of atoms
Addend: TypeAlias = tuple[Monomial, int]  # one term of a polynomial: `4 * i * n` is ((i, n), 4)


@dataclass(frozen=True, eq=False)
class Expr(Interned):
    """A polynomial over atoms, such as `4 * i + j // 2 + 1`, which prints as Python. A constant is an `int` instead."""

    terms: tuple[Addend, ...]

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        found: set[Symbol] = set()
        for atom in self.atoms:
            found |= {atom} if isinstance(atom, Symbol) else symbols(atom.left) | symbols(atom.right)
        return frozenset(found)

    @cached_property
    def atoms(self) -> tuple[Atom, ...]:
        return tuple(dict.fromkeys(atom for monomial, _ in self.terms for atom in monomial))

    @cached_property
    def mentions(self) -> int:
        """How many times it names a position: 2 in `i // 4 + i % 4`. Substituting multiplies its length by that."""
        atoms = [atom for monomial, _ in self.terms for atom in monomial if not is_size(atom.expr)]
        return sum(1 if isinstance(atom, Symbol) else mentions(atom.left) + mentions(atom.right) for atom in atoms)

    @property
    def atom(self) -> Atom | None:
        """The atom that this is, if it is no more than that."""
        (monomial, factor), *rest = self.terms
        return monomial[0] if not rest and factor == 1 and len(monomial) == 1 else None

    def __add__(self, other: Index) -> Index:
        return self if other == 0 else _collect((*self.terms, *terms(other)))

    def __mul__(self, other: Index) -> Index:
        if other == 1:
            return self
        return _collect((_sorted(a + b), j * k) for a, j in self.terms for b, k in terms(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        return self + -other

    def __rsub__(self, other: Index) -> Index:
        return -self + other

    def __floordiv__(self, other: Index) -> Index:
        return _divmod(self, other)[0]

    def __rfloordiv__(self, other: Index) -> Index:
        return _divmod(other, self)[0]

    def __mod__(self, other: Index) -> Index:
        return _divmod(self, other)[1]

    def __rmod__(self, other: Index) -> Index:
        return _divmod(other, self)[1]

    def __repr__(self) -> str:
        products = []
        for monomial, factor in self.terms:
            digits = [str(abs(factor))] if abs(factor) != 1 or not monomial else []
            products.append(("- " if factor < 0 else "+ ") + " * ".join(digits + [atom.name for atom in monomial]))
        return " ".join(products).removeprefix("+ ")


Index: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Index, ...]


def size_symbol(name: str, low: int = 0) -> Symbol:
    """A size: an unknown of at least `low` that is fixed for a whole launch."""
    return Symbol(name, low, None)


def axis_symbol(name: str, extent: Index) -> Symbol:
    """A position along an axis: an unknown in `range(extent)`."""
    return Symbol(name, 0, extent)


def terms(x: Index) -> tuple[Addend, ...]:
    """The terms of `x`: those of `4 * i + 3` are ((i,), 4) and ((), 3)."""
    if isinstance(x, Expr):
        return x.terms
    return (((), x),) if x else ()


def symbols(x: Index) -> frozenset[Symbol]:
    return x.symbols if isinstance(x, Expr) else frozenset()


def mentions(x: Index) -> int:
    return x.mentions if isinstance(x, Expr) else 0


def is_size(x: Index) -> bool:
    """Whether `x` is fixed for a whole launch."""
    return all(symbol.stop is None for symbol in symbols(x))


def constant_term(x: Index) -> int:
    return dict(terms(x)).get((), 0)


def product(factors: Iterable[Index]) -> Index:
    return math.prod(factors)  # type: ignore[type-var, arg-type]


def total(addends: Iterable[Index]) -> Index:
    return _recombine(_collect(term for addend in addends for term in terms(addend)))


def dot(index: Sequence[Index], strides: Sequence[Index]) -> Index:
    """The offset of an index under these strides: 11 for (2, 3) and (4, 1)."""
    return total(i * stride for i, stride in zip(index, strides, strict=True))


def ceil_div(x: Index, divisor: Index) -> Index:
    return (x + divisor - 1) // divisor


def minimum(a: Index, b: Index) -> Index:
    if all(at_most(a, limit) for limit in _least_of(b)):
        return a
    return b if a in _least_of(b) or at_most(b, a) else Binary("min", a, b).expr


def _least_of(x: Index) -> tuple[Index, ...]:
    """The values of which `x` is the minimum."""
    match terms(x):
        case [((Binary("min", left, right),), 1)]:
            return left, right
    return (x,)


def maximum(a: Index, b: Index) -> Index:
    if at_most(b, a):
        return a
    return b if at_most(a, b) else Binary("max", a, b).expr


def divides(divisor: int, x: Index) -> bool:
    """Whether `x` is a multiple of `divisor` for all values of its symbols, as `8 * i + 4` is of 4."""
    return all(factor % divisor == 0 for _, factor in terms(x))


def at_most(a: Index, b: Index) -> bool:
    """Whether `a <= b` can be proved from the symbols' ranges. False also means unknown."""
    gap = b - a
    return gap >= 0 if isinstance(gap, int) else _nonnegative(gap)


def stride_of(x: Index, symbol: Symbol) -> Index | None:
    """How far `x` moves when `symbol` grows by one, or None if that is not the same everywhere.

    Along `i` it is 4 for `4 * i + j`, 0 for `j`, and None for `i // 2`.
    """
    steps = []
    for monomial, factor in terms(x):
        rest = _collect([(tuple(atom for atom in monomial if atom is not symbol), factor)])
        if symbol in symbols(rest) or monomial.count(symbol) > 1 or (symbol in monomial and not is_size(rest)):
            return None
        if symbol in monomial:
            steps.append(rest)
    return total(steps)


def substitute(x: Index, values: Mapping[Symbol, Index]) -> Index:
    """`x` with these values for its symbols, simplified: `i // 4` at `i = 4 * a + b` is `a` where b < 4.

    A whole quotient or remainder can be given a value too, along with its symbols.
    """
    if isinstance(x, int) or x.symbols.isdisjoint(values):
        return x
    replaced = {atom: _substitute_atom(atom, values) for atom in x.atoms}
    return total(product((factor, *(replaced[atom] for atom in monomial))) for monomial, factor in x.terms)


def evaluate(x: Index, values: Mapping[Symbol, Any]) -> Any:
    """The value of `x`, given an integer, or a tensor of them, for each symbol."""

    def value_of(atom: Atom) -> Any:
        if isinstance(atom, Symbol):
            return values[atom]
        left, right = evaluate(atom.left, values), evaluate(atom.right, values)
        if atom.op in ("min", "max"):
            return left + (right - left) * (right < left if atom.op == "min" else right > left)
        right = right + (right == 0)
        return left // right if atom.op == "//" else left % right

    return sum(factor * math.prod(map(value_of, monomial)) for monomial, factor in terms(x))


@_memoized
def bounds(x: Index) -> tuple[Index, Index] | None:
    """The least and the greatest value of `x`, in terms of sizes alone, or None if they are unknown.

    For `4 * i + j` with i < 3 and j < 4 they are 0 and 11. They need not be reached, as each term is bounded alone.
    """
    if is_size(x):
        return x, x
    lows: list[Addend] = []
    highs: list[Addend] = []
    for monomial, factor in terms(x):
        ranges = [ends for ends in map(_atom_bounds, monomial) if ends is not None]
        if len(ranges) < len(monomial) or not _monotonic(ranges):
            return None
        least, greatest = (factor * product(ends[side] for ends in ranges) for side in (0, 1))
        lows += terms(least if factor > 0 else greatest)
        highs += terms(greatest if factor > 0 else least)
    return _collect(lows), _collect(highs)


def _monotonic(ranges: list[tuple[Index, Index]]) -> bool:
    """Whether a product grows with each factor that varies: it does where the other factors are not negative."""
    varying = [place for place, (low, high) in enumerate(ranges) if low != high]
    return all(at_most(0, low) for place in varying for other, (low, _) in enumerate(ranges) if other != place)


def _atom_bounds(atom: Atom) -> tuple[Index, Index] | None:
    if is_size(atom.expr):
        return atom.expr, atom.expr
    if isinstance(atom, Symbol):
        assert atom.stop is not None
        return atom.low, atom.stop - 1
    if atom.op == "%":
        return (0, atom.right - 1) if is_size(atom.right) else None
    left, right = bounds(atom.left), bounds(atom.right)
    if left is None or right is None or (atom.op == "//" and not is_size(atom.right)):
        return None
    return _apply(atom.op, left[0], right[0]), _apply(atom.op, left[1], right[1])


@_memoized
def _nonnegative(x: Expr) -> bool:
    ends = bounds(x)
    if ends is None:
        return False
    least = ends[0]
    if isinstance(least, int):
        return least >= 0
    # Write each size as its least value plus an unknown that is not negative, and look at the signs.
    floors = {atom: _least(atom) for atom in least.atoms}
    if None not in floors.values():
        shifted = _collect(
            term
            for monomial, factor in least.terms
            for term in terms(product((factor, *(atom.expr + (floors[atom] or 0) for atom in monomial))))
        )
        if all(factor >= 0 for _, factor in terms(shifted)):
            return True
    return any(_nonnegative_by_cases(least, atom) for atom in _atoms_to_expand(least))


def _atoms_to_expand(x: Expr) -> list[Binary]:
    """Trying every atom at every step takes exponential time. The longest may hold the others, and cancel them."""
    linear = [monomial[0] for monomial, _ in x.terms if len(monomial) == 1 and isinstance(monomial[0], Binary)]
    if sum(atom.op in ("min", "max") for atom in linear) > _MOST_CASE_SPLITS:
        return []
    linear.sort(key=lambda atom: -len(atom.name))
    return [atom for atom in linear if len(linear) <= 2 and atom.name not in linear[0].name] + linear[:1]


def _nonnegative_by_cases(x: Expr, atom: Binary) -> bool:
    """Prove `x >= 0` from the definition of an atom that is one of its terms."""
    factor = dict(x.terms)[atom,]
    rest = x - factor * atom.expr
    match atom.op:
        case "min" | "max":
            quantifier = all if (atom.op == "min") == (factor > 0) else any
            return quantifier(at_most(0, rest + factor * side) for side in (atom.left, atom.right))
        case "%":
            return factor < 0 and at_most(0, rest + factor * (atom.right - 1))
    if not isinstance(atom.right, int):
        return False
    slack = atom.right - 1 if factor > 0 else 0
    return at_most(1 - atom.right, rest * atom.right + factor * (atom.left - slack))


def _least(atom: Atom) -> int | None:
    """A constant that the size `atom` never falls below."""
    if isinstance(atom, Symbol):
        return atom.low
    proved = [at_most(0, side) for side in (atom.left, atom.right)]
    return 0 if {"%": True, "//": proved[0], "min": all(proved), "max": any(proved)}[atom.op] else None


def _apply(op: str, left: Index, right: Index) -> Index:
    if op in ("min", "max"):
        return minimum(left, right) if op == "min" else maximum(left, right)
    return _divmod(left, right)[op == "%"]


def _substitute_atom(atom: Atom, values: Mapping[Any, Index]) -> Index:
    if isinstance(atom, Symbol) or atom in values:
        return values.get(atom, atom.expr)
    if atom.expr.symbols.isdisjoint(values):
        return atom.expr
    return _apply(atom.op, substitute(atom.left, values), substitute(atom.right, values))


def _sorted(atoms: Iterable[Atom]) -> Monomial:
    return tuple(sorted(atoms, key=lambda atom: atom.name))


def _collect(addends: Iterable[Addend]) -> Index:
    """The normal form of a sum: like terms added up, and in a fixed order."""
    factors: dict[Monomial, int] = {}
    for monomial, factor in addends:
        factors[monomial] = factors.get(monomial, 0) + factor
    constant = factors.pop((), 0)
    rest = [term for term in factors.items() if term[1]]
    if not rest:
        return constant
    rest.sort(key=lambda term: (-len(term[0]), -term[1], [atom.name for atom in term[0]]))
    return Expr((*rest, *terms(constant)))


def _exact_quotient(term: Addend, divisor: Addend) -> Addend | None:
    atoms = list(term[0])
    for atom in divisor[0]:
        if atom not in atoms:
            return None
        atoms.remove(atom)
    return None if term[1] % divisor[1] else (tuple(atoms), term[1] // divisor[1])


def _take_multiples(x: Index, divisor: Index) -> tuple[Index, Index]:
    """A quotient and a rest with `x = quotient * divisor + rest`: `8 * i + j + 5` by 4 gives `2 * i + 1`, `j + 1`."""
    leading, *others = terms(divisor)
    quotient = _collect(filter(None, (_exact_quotient(term, leading) for term in terms(x))))
    rest = x - quotient * divisor
    if isinstance(divisor, int):
        carry = constant_term(rest) // divisor
        return quotient + carry, rest - carry * divisor
    return (0, x) if others and len(terms(rest)) > len(terms(x)) else (quotient, rest)


@_memoized
def _divmod(x: Index, divisor: Index) -> tuple[Index, Index]:
    """`x // divisor` and `x % divisor`, with no division where ranges allow: `4 * i + j` by 4 is i and j if j < 4."""
    if divisor == 0:
        return 0, 0
    if isinstance(x, int) and isinstance(divisor, int):
        return divmod(x, divisor)
    quotient, rest = _take_multiples(x, divisor)
    for carry in (0, -1, 1):
        remainder = rest - carry * divisor
        if remainder == 0 or (at_most(0, remainder) and at_most(remainder, divisor - 1)):
            return quotient + carry, remainder
    for factor in _common_factors(rest, divisor):
        # (4 * i + j) // 12 is i // 3 where j < 4.
        coarse, fine = _take_multiples(rest, factor)
        if fine == 0 or (at_most(0, fine) and at_most(fine, factor - 1)):
            high, low = _divmod(coarse, divisor // factor)
            return quotient + high, low * factor + fine
    return quotient + _nested_quotient(rest, divisor), _nested_remainder(rest, divisor)


def _common_factors(x: Index, divisor: Index) -> list[Index]:
    (atoms, scale), *others = terms(divisor)
    if others:
        return []
    shared = (
        _collect([(tuple(atom for atom in dict.fromkeys(atoms) if atom in monomial), math.gcd(scale, factor))])
        for monomial, factor in terms(x)
        if monomial
    )
    return [factor for factor in dict.fromkeys(shared) if factor not in (1, divisor)]


def _nested_quotient(x: Index, divisor: Index) -> Index:
    match x.atom if isinstance(x, Expr) else None:
        case Binary("//", inner, first):
            return inner // (first * divisor)
        case Binary("%", inner, period) if period % divisor == 0:
            return inner // divisor % (period // divisor)
    return Binary("//", x, divisor).expr


def _nested_remainder(x: Index, divisor: Index) -> Index:
    match x.atom if isinstance(x, Expr) else None:
        case Binary("%", inner, period) if period % divisor == 0:
            return inner % divisor
    return Binary("%", x, divisor).expr


@_memoized
def _recombine(x: Index) -> Index:
    """Undo a split: `i // 4 * 4 + i % 4` is `i`, and `i // 4 % 3 * 4 + i % 4` is `i % 12`."""
    if isinstance(x, int):
        return x
    remainders = [atom for atom in x.atoms if isinstance(atom, Binary) and atom.op == "%"]
    for low in remainders:
        scale = _collect(filter(None, (_exact_quotient(term, ((low,), 1)) for term in x.terms)))
        if not is_size(scale):
            continue
        high = low.left // low.right
        splits = [(high, low.left)]
        splits += [(high % up.right, low.left % (low.right * up.right)) for up in remainders if up is not low]
        for digits, whole in splits:
            upper = scale * low.right * digits
            if isinstance(upper, Expr) and all(term in x.terms for term in upper.terms if term[0]):
                joined = x - upper - scale * low.expr + scale * whole
                if len(str(joined)) < len(str(x)):
                    return _recombine(joined)
    return x
