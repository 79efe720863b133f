"""Index expressions as C++."""

from collections.abc import Callable, Iterator

from fx_fuser.codegen.parameters import Divisor, Parameters, Size
from fx_fuser.codegen.statements import Scopes
from fx_fuser.ir import index as ix
from fx_fuser.ir.facts import Facts
from fx_fuser.ir.index import Atom, Binary, Index, Symbol
from fx_fuser.ir.loop.part import Part, extent
from fx_fuser.ir.loop.scalars import Checked, Indexed, Lookup

_NARROW_LIMIT = (1 << 31) - (1 << 26)  # leaves room for the overhang of the last tile


def index_type(part: Part, facts: Facts) -> str:
    """`int` wherever no index, and no step on the way to one, can overflow it."""
    magnitudes: list[Index | None] = [extent(part.axes), *(check.extent for check in part.find(Checked))]
    magnitudes += [size for scalar in part.find(Indexed) for size in _magnitudes(scalar.index)]
    spans = [buffer.span for buffer in part.writes if facts.hint(buffer.span) <= _NARROW_LIMIT]

    def is_narrow(size: Index) -> bool:
        """One condition on a buffer serves all the parts that write into it, however many pieces a concat has."""
        return facts.at_most(next((span for span in spans if ix.at_most(size, span)), size), _NARROW_LIMIT)

    fits = all(size is not None and is_narrow(size) for size in dict.fromkeys(magnitudes))
    return "int" if fits else "i64"


def _magnitudes(index: Index) -> Iterator[Index | None]:
    ends = [ix.bounds(ix.product((abs(factor), *(atom.expr for atom in atoms)))) for atoms, factor in ix.terms(index)]
    known = [end for end in ends if end is not None]
    yield ix.total(ix.maximum(high, -low) for low, high in known) if len(known) == len(ends) else None
    for atom in index.atoms if isinstance(index, ix.Expr) else ():
        if isinstance(atom, Binary) and not ix.is_size(atom.expr):
            yield from _magnitudes(atom.left)
            yield from _magnitudes(atom.right)


class IndexPrinter:
    """A quotient or remainder of the loops' counters gets a variable, in the outermost loop that can hold it."""

    def __init__(self, c_type: str, scopes: Scopes, parameters: Parameters, lookup: Callable[[Checked], str]) -> None:
        self.type = c_type
        self.aliases: dict[Index, str] = {}  # expressions that have a variable of their own
        self._scopes, self._parameters, self._lookup = scopes, parameters, lookup

    def __call__(self, index: Index) -> str:
        if isinstance(index, int):
            return str(index)
        if ix.is_size(index):
            return self._parameters.name(Size(index))
        text = ""
        for monomial, factor in sorted(index.terms, key=lambda term: term[1] < 0):
            bare = len(index.terms) == 1 and len(monomial) == 1 and factor == 1
            factors = [self._atom(atom, bare) for atom in monomial]
            factors += [str(abs(factor))] if abs(factor) != 1 or not monomial else []
            text += (" - " if factor < 0 else " + ") + " * ".join(factors)
        return text[3:] if text.startswith(" + ") else "-" + text[3:]

    def nonnegative(self, index: Index) -> str:
        """The test `index >= 0`, written the way one would say it."""
        above, below = (
            ix.total(ix.product((sign * k, *(a.expr for a in atoms))) for atoms, k in ix.terms(index) if sign * k > 0)
            for sign in (1, -1)
        )
        if ix.is_size(above) and not ix.is_size(below):
            return f"{self.operand(below, loose=True)} < {self(above + 1)}"
        if ix.constant_term(below) == 1 and below != 1:
            return f"{self.operand(below - 1, loose=True)} < {self.operand(above, loose=True)}"
        return f"{self.operand(above, loose=True)} >= {self.operand(below, loose=True)}"

    def operand(self, index: Index, loose: bool = False) -> str:
        text = self(index)
        tight = " " not in text or (loose and "&" not in text and ">>" not in text)
        return text if tight else f"({text})"

    def _atom(self, atom: Atom, bare: bool) -> str:
        if atom.expr in self.aliases:
            return self.aliases[atom.expr]
        if ix.is_size(atom.expr):
            return self(atom.expr)
        if isinstance(atom, Symbol):
            return self._lookup(atom.source) if isinstance(atom, Lookup) else atom.name
        if not self._scopes.has_values(atom.expr.symbols):
            text = self._formula(atom)
            return text if bare else f"({text})"
        with self._scopes.hoisted(self._scopes.depth_of(atom.expr.symbols)):
            names = self._scopes.current.names
            if atom not in names:
                text = self._formula(atom)
                names[atom] = self._scopes.fresh(max(symbol.name for symbol in atom.expr.symbols if symbol.stop))
                self._scopes.let(self.type, names[atom], text)
            return names[atom]

    def _formula(self, atom: Binary) -> str:
        op, left, right = atom.op, atom.left, atom.right
        if op in ("min", "max"):
            return f"{'least' if op == 'min' else 'greatest'}<{self.type}>({self(left)}, {self(right)})"
        if ix.at_most(0, left):
            quick = self.type == "int" and not isinstance(right, int) and ix.is_size(right)
            divisor = self._parameters.name(Divisor(right)) if quick else self.operand(right)
            return f"{self.operand(left)} {op[0]} {divisor}"
        if isinstance(right, int) and right.bit_count() == 1:
            return f"{self.operand(left)} " + (f"& {right - 1}" if op == "%" else f">> {right.bit_length() - 1}")
        return f"{'modulo' if op == '%' else 'divide_down'}<{self.type}>({self(left)}, {self(right)})"
