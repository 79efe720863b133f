"""A definition's statements, and running them into a trace."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fx_fuser.definition.handles import Handle
from fx_fuser.definition.ops import OPERATIONS
from fx_fuser.definition.sizes import Sizes
from fx_fuser.definition.trace import Trace
from fx_fuser.ir.tensor.build import IllFormed
from fx_fuser.ir.tensor.complex import Complex
from fx_fuser.ir.tensor.nodes import Input, Node
from fx_fuser.ir.tensor.value import Value
from fx_fuser.ir.tensor.verifier import verify
from fx_fuser.ir.traversal import postorder
from fx_fuser.runtime.arguments import ArgumentError
from fx_fuser.script.text import call_text


@dataclass(frozen=True, slots=True, eq=False)
class Statement:
    """`results = fd.path(*arguments, **keywords)`, as it was written. Every sequence in it is a list."""

    path: str
    arguments: Sequence[object]
    keywords: Mapping[str, object]
    results: Sequence[Handle] = ()

    def __str__(self) -> str:
        return call_text(self.results, self.path, *self.arguments, **self.keywords)

    @property
    def operands(self) -> list[Handle]:
        return list(_handles([*self.arguments, *self.keywords.values()]))

    def run(self, trace: Trace, values: list[Any]) -> tuple[Any, ...]:
        """Add its results to `values`, which holds what each handle stands for, and return them."""

        def resolved(x: object) -> object:
            return values[x.index] if isinstance(x, Handle) else list(map(resolved, x)) if isinstance(x, list) else x

        keywords = {name: resolved(x) for name, x in self.keywords.items()}
        returned = OPERATIONS[self.path](trace, list(map(resolved, self.arguments)), keywords)
        results = returned if isinstance(returned, tuple) else () if returned is None else (returned,)
        if self.path.startswith("ops.") and self.path != "ops.cast":
            for node in _nodes(result for result in results if not isinstance(result, list)):
                trace.labels.setdefault(node, self.path.removeprefix("ops."))
        values += results
        return results


def _nodes(values: Iterable[Value | Complex | list[Value]]) -> Iterator[Node]:
    for x in values:
        yield from [x.node] if isinstance(x, Value) else _nodes([x.real, x.imag] if isinstance(x, Complex) else x)


def _handles(items: Sequence[object]) -> Iterator[Handle]:
    for item in items:
        yield from [item] if isinstance(item, Handle) else _handles(item) if isinstance(item, list) else ()


def trace_for(statements: Sequence[Statement], arguments: Sequence[Any], on_gpu: bool, symbolic: bool) -> Trace:
    """The definition as it stands for these arguments. With `symbolic`, sizes that it leaves open stay open."""
    # The first run has plain numbers, so it misses no misfit and can report one in the caller's terms.
    trace = _run(statements, Trace(Sizes(symbolic=False), arguments, on_gpu))
    try:
        verify(trace.fusion_of(trace.outputs))
    except IllFormed as error:
        raise ArgumentError(f"the arguments do not fit the definition: {error}") from None
    sizes, known = Sizes(), -1
    while symbolic and known < len(sizes.bindings):
        known = len(sizes.bindings)
        trace = _run(statements, Trace(sizes, arguments, on_gpu))
    return trace


def _run(statements: Sequence[Statement], trace: Trace) -> Trace:
    values: list[Any] = []
    for statement in statements:
        try:
            statement.run(trace, values)
        except IllFormed as error:
            raise ArgumentError(f"{_blame(statement, statements, values)} not fit `{statement}`: {error}") from None
    return trace


def _blame(failed: Statement, statements: Sequence[Statement], values: Sequence[Any]) -> str:
    """The arguments that a statement depends on."""
    makers = {result.index: statement for statement in statements for result in statement.results}
    earlier = postorder([failed], lambda statement: [makers[x.index] for x in statement.operands])[:-1]
    declared = [values[x.index] for s in earlier if s.path.startswith("define_") for x in s.results]
    nodes = postorder(_nodes(declared), lambda node: node.operands)
    positions = sorted({node.position for node in nodes if isinstance(node, Input)})
    return f"argument {positions[0]} does" if len(positions) == 1 else f"arguments {str(positions)[1:-1]} do"
