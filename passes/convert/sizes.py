"""The border with SymPy: traced sizes become `Index`es here, and nothing is asked that would install a guard."""

import operator
from collections.abc import Iterator
from functools import reduce
from typing import Any

import sympy
import torch
from torch import fx

from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Index, Shape, Symbol
from fx_fuser.ir.tensor.build import IllFormed

aten = torch.ops.aten

# By class name, since torch has its own Mod, Max and Min beside SymPy's.
_FOLDS = {
    "Add": lambda a, b: a + b,
    "Mul": lambda a, b: a * b,
    "FloorDiv": lambda a, b: a // b,
    "CleanDiv": lambda a, b: a // b,
    "Mod": lambda a, b: a % b,
    "PythonMod": lambda a, b: a % b,
    "Max": ix.maximum,
    "Min": ix.minimum,
}
_DIVISIONS = ("FloorDiv", "CleanDiv", "Mod", "PythonMod")
_LEAST_INT64 = -(2**63)


def expression(size: int | torch.SymInt) -> Any:
    """An int, or the SymPy expression of a size that is not one."""
    if isinstance(size, int):
        return size
    expr = size.node.expr
    return int(expr) if expr.is_Integer else expr


def has_hint(size: int | torch.SymInt) -> bool:
    """Whether tracing knew the size. It does not know one that depends on data."""
    return isinstance(size, int) or size.node.hint is not None


def hint(size: int | torch.SymInt) -> int:
    """The size at tracing, or a guess if it depends on data."""
    if isinstance(size, int):
        return size
    return int(size.node.hint) if has_hint(size) else 1024


def find_sources(graph: fx.Graph) -> dict[sympy.Expr, fx.Node]:
    """For each unknown, a node that gives it, which is inserted if the graph has none.

    An unknown is a symbol, or a size that the algebra cannot spell, such as `trunc(1.5 * s)`.
    """
    sources: dict[sympy.Expr, fx.Node] = {}
    placeholders = graph.find_nodes(op="placeholder")
    given_first = [node for node in placeholders if isinstance(node.meta.get("val"), torch.SymInt)]
    for node in (*given_first, *graph.nodes):
        for size, query, arguments in _sizes_of(node):
            expr = expression(size)
            if isinstance(expr, int) or expr in sources or _is_spelled(expr, sources):
                continue
            if query is None:
                sources[expr] = node
                continue
            with graph.inserting_after(placeholders[-1] if node.op == "placeholder" else node):
                sources[expr] = graph.call_function(query, arguments)
            sources[expr].meta["val"] = size
    return sources


def measured_nodes(sources: dict[sympy.Expr, fx.Node]) -> set[fx.Node]:
    """The ops whose results must exist before some unknown can be read off them."""
    queries = (source for source in sources.values() if source.target in (aten.sym_size.int, aten.sym_stride.int))
    tensors = (query.all_input_nodes[0] for query in queries)
    return {tensor.all_input_nodes[0] if tensor.target is operator.getitem else tensor for tensor in tensors}


class SizeTranslator:
    """The sizes of one segment. Its unknowns are named s0, s1... in the order in which it meets them."""

    def __init__(self, sources: dict[sympy.Expr, fx.Node]) -> None:
        self._sources = sources
        self._indices: dict[sympy.Expr, Index] = {}
        self.nodes: dict[Symbol, fx.Node] = {}

    def index(self, size: int | torch.SymInt) -> Index:
        return size if isinstance(size, int) else self._translate(size.node.expr)

    def shape(self, sizes: Any) -> Shape:
        return tuple(map(self.index, sizes))

    def _translate(self, expr: sympy.Expr) -> Index:
        if expr.is_Integer:
            return int(expr)
        if expr not in self._indices:
            self._indices[expr] = self._unknown(expr) if expr in self._sources else self._compose(expr)
        return self._indices[expr]

    def _unknown(self, expr: sympy.Expr) -> Index:
        source = self._sources[expr]
        least = source.meta["val"].node.shape_env.bound_sympy(expr).lower
        low = int(least) if least.is_Integer else _LEAST_INT64
        if source.target is aten.sym_size.int:
            low = max(low, 0)
        symbol = ix.size_symbol(f"s{len(self.nodes)}", low)
        self.nodes[symbol] = source
        return symbol.expr

    def _compose(self, expr: sympy.Expr) -> Index:
        if _is_power(expr):
            return ix.product([self._translate(expr.args[0])] * int(expr.args[1]))
        name = type(expr).__name__
        if name not in _FOLDS:
            raise IllFormed(f"the size {expr} cannot be computed from the graph's other sizes")
        operands = [self._translate(operand) for operand in expr.args]
        if name in _DIVISIONS and isinstance(operands[1], int) and operands[1] < 0:
            raise IllFormed(f"the size {expr} has a negative divisor")
        return reduce(_FOLDS[name], operands)


def _sizes_of(node: fx.Node) -> Iterator[tuple[Any, Any, tuple[Any, ...]]]:
    """Each integer that a node's value shows, with the op and arguments that would fetch it."""
    value = node.meta.get("val")
    if isinstance(value, torch.SymInt):
        yield value, None, ()
    elif isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
        for query, sizes in ((aten.sym_size.int, value.shape), (aten.sym_stride.int, value.stride())):
            yield from ((size, query, (node, axis)) for axis, size in enumerate(sizes) if not isinstance(size, int))


def _is_power(expr: sympy.Expr) -> bool:
    return type(expr).__name__ in ("Pow", "PowByNatural") and expr.args[1].is_Integer and int(expr.args[1]) >= 0


def _is_spelled(expr: sympy.Expr, sources: dict[sympy.Expr, fx.Node]) -> bool:
    if expr.is_Integer or expr in sources:
        return True
    return (_is_power(expr) or type(expr).__name__ in _FOLDS) and all(_is_spelled(part, sources) for part in expr.args)
