"""Writing a symbolic size into a graph, as arithmetic on the nodes that give sizes."""

import operator
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import torch
from torch import fx

from fx_fuser.passes.convert.sizes import expression

# By the name of SymPy's class, or of torch's own beside it.
SIZE_OPS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
}


class SizeSpeller:
    """Finds or makes the node that gives a symbolic size: for `2 * s0`, a `mul` of the node that gives `s0`.

    It serves one walk over a graph in order, and uses only the nodes that it has been shown or has made, so that none
    is used before it is defined.
    """

    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._nodes: dict[Any, fx.Node] = {}  # by expression

    def notice(self, node: fx.Node) -> None:
        if isinstance(size := node.meta.get("val"), torch.SymInt):
            self._nodes.setdefault(expression(size), node)

    def notice_symbol(self, node: fx.Node) -> None:
        """Notice it only if no arithmetic could give its size. To measure a tensor would force it into memory."""
        if isinstance(size := node.meta.get("val"), torch.SymInt) and size.node.expr.is_Symbol:
            self.notice(node)

    def can_spell(self, size: Any) -> bool:
        if isinstance(size, int) or size.is_Integer or size in self._nodes:
            return True
        is_fraction = size.is_Pow and not size.exp.is_positive
        return type(size).__name__ in SIZE_OPS and not is_fraction and all(map(self.can_spell, size.args))

    def spell(self, size: Any) -> Any:
        """An integer or a node for the size. New nodes go to the graph's insertion point."""
        if isinstance(size, int) or size.is_Integer:
            return int(size)
        if size not in self._nodes:
            op = SIZE_OPS[type(size).__name__]
            self._nodes[size] = reduce(lambda a, b: self.compute(op, a, b), self.spell_all(size.args))
        return self._nodes[size]

    def spell_all(self, sizes: Iterable[Any]) -> tuple[Any, ...]:
        return tuple(map(self.spell, sizes))

    def compute(self, op: Callable[..., Any], *operands: fx.Node | int) -> Any:
        value = op(*(x.meta["val"] if isinstance(x, fx.Node) else x for x in operands))
        if isinstance(value, int):
            return value
        node = self._graph.call_function(op, operands)
        node.meta["val"] = value
        return node
