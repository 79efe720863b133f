"""What one run over a definition knows about sizes, and what it learns.

A definition says only that a size is unknown. Its ops say more: that two sizes are equal, or that a product is some
constant. Each such lesson is a binding, and the run is repeated with the inputs' shapes rewritten by it. Every call
with new shapes is checked by a run of its own, so a binding needs no guard, and a missed one costs only speed.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Index, Symbol


@dataclass
class Sizes:
    """The size symbols of one run, with their values and what each has been found to equal."""

    symbolic: bool = True  # whether a size that the definition leaves open stays open in the kernels
    hints: dict[Symbol, int] = field(default_factory=dict)  # the call at hand; empty while the definition is written
    bindings: dict[Symbol, Index] = field(default_factory=dict)

    def unknown(self, name: str, value: int | None) -> Index:
        """A size that may differ in the next call. Below 2 it is a constant, as it then empties or broadcasts."""
        symbol = ix.size_symbol(name)
        if value is None:
            return symbol.expr
        if value < 2 or not self.symbolic:
            return value
        self.hints[symbol] = value
        return self.bindings.get(symbol, symbol.expr)

    def value(self, x: Index) -> int | None:
        """What `x` is in the call at hand, if there is one."""
        return ix.evaluate(x, self.hints) if ix.symbols(x) <= self.hints.keys() else None

    def settled(self, size: Index) -> Index:
        """A computed size, which like any other is a constant below 2."""
        value = self.value(size)
        return value if value is not None and value < 2 else size

    def fixed(self, size: Index) -> Index:
        """The size as a constant, for what cannot be computed on a symbol. Another value then gets other kernels."""
        value = self.value(size)
        return value if value is not None and self.equate(size, value) else size

    def below(self, a: Index, b: Index) -> bool:
        """Whether `a < b` is known."""
        gap = self.value(b - a)
        return gap is not None and gap > 0

    def clamp(self, x: Index, low: Index, high: Index) -> Index:
        return low if self.below(x, low) else high if self.below(high, x) else x

    def equate(self, a: Index, b: Index) -> bool:
        """Whether `a` and `b` can be equal. From here on they are taken to be."""
        gap = self.value(a - b)
        if gap == 0:
            self._solve(ix.substitute(a, self.bindings), ix.substitute(b, self.bindings))
        return not gap

    def _solve(self, a: Index, b: Index) -> None:
        unknowns = ix.symbols(gap := a - b)
        # The later argument is written in terms of the earlier.
        for symbol in reversed([symbol for symbol in self.hints if symbol in unknowns]):
            for rest in (gap + symbol.expr, symbol.expr - gap):
                if symbol not in ix.symbols(rest):
                    return self._bind({symbol: rest})
        if isinstance(a, int) or isinstance(b, int):
            self._bind({symbol: self.hints[symbol] for symbol in ix.symbols(gap)})

    def _bind(self, new: Mapping[Symbol, Index]) -> None:
        self.bindings = {**{symbol: ix.substitute(x, new) for symbol, x in self.bindings.items()}, **new}
