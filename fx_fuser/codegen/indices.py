"""Index expressions as C++."""

from collections.abc import Callable, Iterator

from fx_fuser.codegen.builder import Builder, Scoped
from fx_fuser.codegen.parameters import DivisorSource, Parameters, SizeSource
from fx_fuser.codegen.statements import Code, code, joined, variable
from fx_fuser.ir import index as ix
from fx_fuser.ir.facts import Facts
from fx_fuser.ir.index import Atom, Binary, Index, Symbol
from fx_fuser.ir.loop.part import Part, extent
from fx_fuser.ir.loop.scalars import Checked, Lookup

_NARROW_LIMIT = (1 << 31) - (1 << 26)  # leaves room for the overhang of the last tile


def index_type(part: Part, facts: Facts) -> str:
    """The C++ type of a part's indices: `int` if no index, and no step on the way to one, can overflow it."""
    magnitudes: list[Index | None] = [extent(part.axes), *(check.extent for check in part.find(Checked))]
    magnitudes += [size for index in part.indices for size in _magnitudes(index)]
    magnitudes += [buffer.span for product in part.products for buffer in product.reads]
    spans = [buffer.span for buffer in part.writes if facts.hint(buffer.span) <= _NARROW_LIMIT]

    def is_narrow(size: Index) -> bool:
        """Whether a size fits. If it can, it asks of a whole buffer, so that a concat's pieces share one guard."""
        return facts.at_most(next((span for span in spans if ix.at_most(size, span)), size), _NARROW_LIMIT)

    fits = all(size is not None and is_narrow(size) for size in dict.fromkeys(magnitudes))
    return "int" if fits and all(index_type(first, facts) == "int" for first in part.prologue) else "i64"


def _magnitudes(index: Index) -> Iterator[Index | None]:
    """Bounds on the values that computing an index passes through, or None for one that has no known bound."""
    ends = [ix.bounds(ix.product((abs(factor), *(atom.expr for atom in atoms)))) for atoms, factor in ix.terms(index)]
    known = [end for end in ends if end is not None]
    yield ix.total(ix.maximum(high, -low) for low, high in known) if len(known) == len(ends) else None
    for atom in index.atoms if isinstance(index, ix.Expr) else ():
        if isinstance(atom, Binary) and not ix.is_size(atom.expr):
            yield from _magnitudes(atom.left)
            yield from _magnitudes(atom.right)


class IndexPrinter:
    """Writes index expressions. A quotient or remainder of counters gets a variable, as far out as it can be."""

    def __init__(
        self, c_type: str, builder: Builder, parameters: Parameters, lookup: Callable[[Checked], Code]
    ) -> None:
        self.type, self.builder = c_type, builder
        self.aliases: dict[Index, str] = {}  # digits that are a whole variable, such as `thread`
        self._parameters, self._lookup = parameters, lookup
        self._named = Scoped[Binary, Code](builder)

    def __call__(self, index: Index) -> Code:
        if isinstance(index, int):
            return Code(str(index))
        if ix.is_size(index):
            return Code(self._parameters.name(SizeSource(index)))
        pieces: list[Code] = []
        for monomial, factor in sorted(index.terms, key=lambda term: term[1] < 0):
            bare = len(index.terms) == 1 and len(monomial) == 1 and factor == 1
            factors = [self._atom(atom, bare) for atom in monomial]
            factors += [Code(str(abs(factor)))] if abs(factor) != 1 or not monomial else []
            sign = (" - " if factor < 0 else " + ") if pieces else "-" * (factor < 0)
            pieces += [Code(sign), joined(" * ", factors)]
        return joined("", pieces)

    def nonnegative(self, index: Index) -> Code:
        """The test `index >= 0`, written the way one would say it: `63 - i` gives `i < 64`."""
        above, below = (
            ix.total(ix.product((sign * k, *(a.expr for a in atoms))) for atoms, k in ix.terms(index) if sign * k > 0)
            for sign in (1, -1)
        )
        if ix.is_size(above) and not ix.is_size(below):
            return code("{} < {}", self.operand(below, loose=True), self(above + 1))
        if ix.constant_term(below) == 1 and below != 1:
            return code("{} < {}", self.operand(below - 1, loose=True), self.operand(above, loose=True))
        return code("{} >= {}", self.operand(above, loose=True), self.operand(below, loose=True))

    def operand(self, index: Index, loose: bool = False) -> Code:
        """The index with the parentheses that a division needs around it, or with `loose`, that a comparison does."""
        written = self(index)
        tight = " " not in written.text or (loose and "&" not in written.text and ">>" not in written.text)
        return written if tight else code("({})", written)

    def _atom(self, atom: Atom, bare: bool) -> Code:
        if atom.expr in self.aliases:
            return variable(self.aliases[atom.expr])
        if ix.is_size(atom.expr):
            return self(atom.expr)
        if isinstance(atom, Symbol):
            return self._lookup(atom.source) if isinstance(atom, Lookup) else variable(atom.name)
        if not self.builder.has_values(atom.expr.symbols):
            return self._formula(atom) if bare else code("({})", self._formula(atom))
        depth = self.builder.depth_of(atom.expr.symbols)
        if not self._named.get(atom, depth):
            with self.builder.hoisted(depth):
                formula = self._formula(atom)
                name = self.builder.fresh(max(symbol.name for symbol in atom.expr.symbols if symbol.stop))
                self._named[atom] = self.builder.let(self.type, name, formula)
        return self._named[atom]

    def _formula(self, atom: Binary) -> Code:
        op, left, right = atom.op, atom.left, atom.right
        if op in ("min", "max"):
            return code("{}<{}>({}, {})", "least" if op == "min" else "greatest", self.type, self(left), self(right))
        if ix.at_most(0, left):
            quick = self.type == "int" and not isinstance(right, int) and ix.is_size(right)
            divisor = self._parameters.name(DivisorSource(right)) if quick else self.operand(right)
            return code("{} {} {}", self.operand(left), op[0], divisor)
        if isinstance(right, int) and right.bit_count() == 1:
            return code("{} {}", self.operand(left), f"& {right - 1}" if op == "%" else f">> {right.bit_length() - 1}")
        return code("{}<{}>({}, {})", "modulo" if op == "%" else "divide_down", self.type, self(left), self(right))
