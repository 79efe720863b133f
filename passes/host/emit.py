"""The final graph as Python text, with all that the text names.

FX's own text finds each op through `torch.ops` on every call, and its module cannot be saved with our kernels.
"""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import fx

from fx_fuser.compat.internals import COMPILED_CALL, OpOverload
from fx_fuser.compat.logs import output_code
from fx_fuser.passes.graph.bodies import CONTROL_FLOW, FLEX_ATTENTION, higher_order_name

aten = torch.ops.aten
T = TypeVar("T")

Boxed = Callable[[list[Any]], Any]  # empties the list, so that each input can be freed after its last use

# These parse their arguments in compiled code, where `torch.ops` matches them against a schema.
_BINDINGS: dict[Any, Callable[..., Any]] = {
    aten.mm.default: torch.mm,
    aten.addmm.default: torch.addmm,
    aten.bmm.default: torch.bmm,
    aten.baddbmm.default: torch.baddbmm,
    aten.convolution.default: torch.convolution,
    aten.t.default: torch.t,
    aten.transpose.int: torch.transpose,
    aten.permute.default: torch.permute,
    aten.unsqueeze.default: torch.unsqueeze,
    aten.detach.default: torch.detach,
}
_METHODS: dict[Any, str] = {aten.view.default: "view", aten.sym_size.int: "size", aten.sym_stride.int: "stride"}


@dataclass(frozen=True, slots=True)
class Listing:
    """The source of a function `run(inputs)`, and the objects that its global names stand for."""

    source: str
    names: dict[str, Any]

    def load(self) -> Boxed:
        output_code.debug("Output code:\n%s", self.source)
        scope = dict(self.names)
        exec(compile(self.source, "<fx_fuser graph>", "exec"), scope)
        return scope["run"]

    def find(self, kind: type[T]) -> list[T]:
        """The objects of this type that it names, or that a listing within it does."""
        inner = (value.listing for value in self.names.values() if isinstance(value, Body))
        own = [value for value in self.names.values() if isinstance(value, kind)]
        return own + [found for listing in inner for found in listing.find(kind)]

    def with_names(self, change: Callable[[Any], Any]) -> "Listing":
        return Listing(self.source, {name: change(value) for name, value in self.names.items()})


class Body:
    """A listing that another one calls, as a function of its inputs."""

    def __init__(self, listing: Listing, origin: Any = None) -> None:
        self.listing = listing
        self.origin = origin  # what a report shows of it, which is not saved

    @cached_property
    def run(self) -> Boxed:
        return self.listing.load()

    def __call__(self, *inputs: Any) -> Any:
        return self.run([*inputs])

    def __reduce__(self) -> tuple[Any, ...]:
        return Body, (self.listing,)


def emit(graph: fx.Graph, owner: torch.nn.Module) -> Listing:
    """The graph as Python, which frees each value after its last use. `owner` holds its constants and subgraphs."""
    emitter = _Emitter(graph, owner)
    source = "def run(inputs):\n" + "".join(f"    {line}\n" for line in emitter.lines())
    return Listing(source, dict(emitter.globals.values()))


class _Emitter:
    """Writes a line for each node, and collects the objects that have no literal as globals."""

    def __init__(self, graph: fx.Graph, owner: torch.nn.Module) -> None:
        self.graph, self.owner = graph, owner
        self.locals = {node: f"v{number}" for number, node in enumerate(graph.nodes)}
        self.globals: dict[int, tuple[str, Any]] = {}  # by identity

    def lines(self) -> Iterator[str]:
        last_use = {source: node for node in self.graph.nodes for source in node.all_input_nodes}
        inputs = self.graph.find_nodes(op="placeholder")
        yield f"{self.value(list(inputs))} = inputs"
        yield "inputs.clear()"
        yield from self.release([node for node in inputs if not node.users])
        for node in self.graph.nodes:
            if node.op == "output":
                yield f"return {self.value(node.args[0])}"
            elif node.op != "placeholder":
                yield f"{self.locals[node]} = {self.expression(node)}" if node.users else self.expression(node)
                yield from self.release([source for source in node.all_input_nodes if last_use[source] is node])

    def release(self, nodes: list[fx.Node]) -> Iterator[str]:
        if nodes:
            yield f"del {', '.join(map(self.value, nodes))}"

    def expression(self, node: fx.Node) -> str:
        if node.op == "get_attr":
            value = operator.attrgetter(str(node.target))(self.owner)
            only_called = all(higher_order_name(user) in (*CONTROL_FLOW, *FLEX_ATTENTION) for user in node.users)
            if isinstance(value, fx.GraphModule) and only_called:
                value = Body(emit(value.graph, value))
            return self.name(value)
        arguments = list(map(self.value, node.args))
        if node.target is operator.getitem:
            return "{}[{}]".format(*arguments)
        if node.op == "call_method" or node.target in _METHODS:
            callee = f"{arguments.pop(0)}.{_METHODS.get(node.target, node.target)}"
        else:
            callee = self.callee(node.target)
        arguments += [f"{keyword}={self.value(argument)}" for keyword, argument in node.kwargs.items()]
        return f"{callee}({', '.join(arguments)})"

    def callee(self, target: Any) -> str:
        if target in _BINDINGS:
            return self.name(_BINDINGS[target])
        if type(target) is OpOverload:
            return f"{self.name(target)}.{COMPILED_CALL}"
        if hasattr(target, "segment"):
            return f"{self.name(target.segment)}.run"
        return self.name(target)

    def value(self, x: Any) -> str:
        match x:
            case fx.Node():
                return self.locals[x]
            case list():
                return f"[{', '.join(map(self.value, x))}]"
            case tuple():
                return "(" + "".join(f"{self.value(item)}, " for item in x).rstrip() + ")"
            case dict():
                return "{" + ", ".join(f"{self.value(key)}: {self.value(item)}" for key, item in x.items()) + "}"
            case slice():
                return f"slice{self.value((x.start, x.stop, x.step))}"
        is_literal = x is None or type(x) in (bool, int) or (type(x) is float and math.isfinite(x))
        return repr(x) if is_literal else self.name(x)

    def name(self, x: Any) -> str:
        if id(x) not in self.globals:
            hint = getattr(x, "__name__", type(x).__name__).partition(".")[0]
            self.globals[id(x)] = f"{hint if hint.isascii() and hint.isidentifier() else 'g'}_{len(self.globals)}", x
        return self.globals[id(x)][0]
