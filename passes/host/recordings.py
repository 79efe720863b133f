"""Cutting the graph that runs into stretches that a CUDA graph can replay, and the host's work between them.

    seed, counter = reserve(...)       # on the host, at each call
    [y, mask] = piece_0.run([x, w, seed, counter])
    rows = nonzero(mask)               # waits for the GPU, as does all that has its size
    total = y[rows].sum()
    [z] = piece_1.run([y, total])

Nothing is reordered. A graph with nothing for the host to do is one piece.
"""

import logging
import operator
from collections.abc import Collection, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols

from fx_fuser.compat.cuda_graph_trees import is_unrecordable
from fx_fuser.compat.internals import OpOverload, is_mutating, reinterpret_tensor, tree_leaves
from fx_fuser.passes.graph.aliases import COPY, is_alias, is_unpacking, written_by
from fx_fuser.passes.graph.bodies import FLEX_ATTENTION, RUNS_AS, attach, bodies_of
from fx_fuser.passes.graph.foreign import called_op, is_foreign
from fx_fuser.passes.graph.library import is_collective
from fx_fuser.passes.host.emit import Body, Listing, emit
from fx_fuser.passes.joint.random import KEPT
from fx_fuser.passes.partition.collectives import is_wait
from fx_fuser.passes.partition.returned_views import RETURNED
from fx_fuser.runtime import control_flow, random
from fx_fuser.runtime.checks import checked_result
from fx_fuser.runtime.cuda_graphs import Stretch
from fx_fuser.runtime.layouts import aligned, as_view_of, with_strides
from fx_fuser.runtime.pairs import as_complex, as_pairs

aten = torch.ops.aten
_log = logging.getLogger(__name__)

_WRITES = (COPY, aten._foreach_copy_.default)
_MAY_RETURN_OPERAND = (
    COPY,
    aligned,
    as_complex,
    as_pairs,
    as_view_of,
    checked_result,
    reinterpret_tensor,
    with_strides,
)
_READ_A_PREDICATE = (control_flow.cond, control_flow.while_loop, control_flow.while_loop_stacked)


class Piece(Body):
    """A stretch of a graph, with what has to be known to record it."""

    def __init__(self, listing: Listing, stretch: Stretch) -> None:
        super().__init__(listing)
        self.stretch = stretch

    def __reduce__(self) -> tuple[Any, ...]:
        return Piece, (self.listing, self.stretch)


def in_pieces(graph: fx.Graph, owner: fx.GraphModule, device_type: str, static_inputs: Collection[int]) -> fx.Graph:
    """A graph that calls a `Piece` for each stretch. The inputs at `static_inputs` keep their addresses."""
    device = next((x.device for node in graph.nodes for x in _tensors(node) if x.device.type == device_type), None)
    if device is None:
        return graph
    reasons = _host_work(graph, owner, device)
    cutter = _Cutter(graph, owner, device, static_inputs)
    nodes = (node for node in graph.nodes if RETURNED not in node.meta)  # a recording sees only a copy of their input
    steps = [node for node in nodes if node in reasons or (node.op.startswith("call") and not _is_remade(node))]
    for on_host, run in groupby(_with_unpacking_first(steps), reasons.__contains__):
        cutter.add(list(run), on_host)
    if causes := [f"{node.name} {why}" for node, why in reasons.items() if not _is_reservation(_maker(node))]:
        level = logging.INFO if cutter.pieces else logging.WARNING
        _log.log(level, "fx_fuser replays a graph as %d CUDA graphs, because %s", cutter.pieces, causes[0])
    return cutter.finish()


def _host_work(graph: fx.Graph, owner: Any, device: torch.device) -> dict[fx.Node, str]:
    """The calls that a replay would not do as running does, each with the reason."""
    calls = [node for node in graph.nodes if node.op.startswith("call")]
    reasons: dict[fx.Node, str] = {}
    for node in calls:
        if why := reasons.get(_maker(node)) if is_unpacking(node) else _refusal(node, owner, device, reasons):
            reasons[node] = why
    if reasons:  # a recording cannot end between a collective's start and its wait
        reasons |= {node: "is a collective" for node in calls if is_collective(_maker(node).target)}
    return reasons


def _refusal(node: fx.Node, owner: Any, device: torch.device, known: Collection[fx.Node]) -> str | None:
    if _is_reservation(node):
        return "moves the generator on"
    if is_unrecordable(node) or node.meta.get(RUNS_AS) in _READ_A_PREDICATE:
        return "waits for the GPU, or is tagged cudagraph_unsafe"
    if isinstance(op := called_op(node), OpOverload) and torch.Tag.cudagraph_unsafe in op.tags:  # type: ignore[attr-defined]
        return "is tagged cudagraph_unsafe"
    if is_foreign(node) and any(isinstance(x, float | bool) for x in tree_leaves(node.meta.get("val"))):
        return "returns a number"
    is_aten_write = is_mutating(node.target) and node.target.namespace == "aten"  # type: ignore[union-attr]
    if (is_aten_write and node.target not in _WRITES) or node.target is aten._linalg_check_errors.default:
        return "does work on the host"
    if bodies_of(node, owner) and getattr(node.target, "__name__", "") not in FLEX_ATTENTION:
        return "holds another graph"
    for body in (getattr(owner, str(x.target), None) for x in node.all_input_nodes if x.op == "get_attr"):
        if isinstance(body, Body) and _host_work(body.origin.graph, body.origin.steps[-1].graph.owning_module, device):
            return "has a body with work for the host"
    for value in (node, *filter(is_unpacking, node.users), *node.all_input_nodes):
        examples = [
            x for x in tree_leaves(value.meta.get("val")) if isinstance(x, Tensor | torch.SymInt | torch.SymBool)
        ]
        if free_unbacked_symbols(examples):
            return "has a size or a number that depends on data"
        if _is_changing_float(value) or (value in known and _is_remade(value)):
            return "takes a number that can change"
        if any(x.device != device for x in _tensors(value)) and not _is_fixed_scalar(value):
            return f"is not on {device}"
    return None


class _Cutter:
    """Builds the outer graph, one run of nodes after another."""

    def __init__(self, graph: fx.Graph, owner: Any, device: torch.device, static_inputs: Collection[int]) -> None:
        self.pieces = 0
        self._graph, self._owner, self._device = graph, owner, device
        self._outer, self._copies = fx.Graph(), dict[fx.Node, fx.Node]()
        inputs = graph.find_nodes(op="placeholder")
        self._copies |= {node: self._outer.node_copy(node) for node in inputs}
        self._sizes = [node for node in inputs if isinstance(node.meta.get("val"), torch.SymInt)]
        self._static = {inputs[place] for place in static_inputs if place < len(inputs)}
        self._written = {base for node in graph.nodes for base in _written(node)}

    def add(self, nodes: list[fx.Node], on_host: bool) -> None:
        if on_host or not any(map(_launches, nodes)):
            for node in nodes:
                _copy(node, self._outer, self._copies)
        else:
            self._add_piece(nodes)

    def finish(self) -> fx.Graph:
        _copy(self._graph.output_node(), self._outer, self._copies)
        return self._outer

    def _add_piece(self, nodes: list[fx.Node]) -> None:
        inner, inside = fx.Graph(), set(nodes)
        # A recording is filed under the integers among its inputs, so each piece takes all the sizes.
        sizes = [size for size in self._sizes if not free_unbacked_symbols(size.meta["val"])]
        inputs = list(dict.fromkeys([*sizes, *self._operands(nodes)]))
        copies = {node: inner.placeholder(node.name) for node in inputs}
        for node in nodes:
            _copy(node, inner, copies)
        results = [node for node in nodes if not inside.issuperset(node.users)]
        inner.output([copies[node] for node in results])

        arguments = self._outer.call_function(list, ([self._copies[node] for node in inputs],))
        piece = attach(Piece(emit(inner, self._owner), self._stretch(nodes, inputs, results)), self._owner, arguments)
        call = self._outer.call_method("run", (piece, arguments))
        for place, node in enumerate(results):
            self._copies[node] = self._outer.call_function(operator.getitem, (call, place))
        self.pieces += 1

    def _operands(self, nodes: Sequence[fx.Node]) -> list[fx.Node]:
        """What the nodes need from the outer graph."""
        found, seen, pending = list[fx.Node](), set(nodes), [x for node in nodes for x in node.all_input_nodes]
        for operand in pending:
            if operand not in seen:
                seen.add(operand)
                if operand in self._copies and not _is_remade(operand):
                    found.append(operand)
                else:
                    pending += operand.all_input_nodes
        return found

    def _stretch(self, nodes: list[fx.Node], inputs: list[fx.Node], results: list[fx.Node]) -> Stretch:
        def places(bases: Collection[fx.Node]) -> frozenset[int]:
            return frozenset(place for place, node in enumerate(inputs) if _base(node) in bases)

        kept = {node for node in inputs if _maker(node).meta.get(KEPT)}
        return Stretch(
            device_index=self._device.index,
            static=places(self._static | kept),
            written=places(self._written),
            mutated=places({base for node in nodes for base in _written(node)}),
            names=tuple(node.name for node in inputs),
            stack_traces=tuple(node.stack_trace for node in results),
        )


def _copy(node: fx.Node, graph: fx.Graph, copies: dict[fx.Node, fx.Node]) -> fx.Node:
    """The node's copy in `graph`, made along with the constants that it needs."""
    if node not in copies:
        copies[node] = graph.node_copy(node, lambda operand: _copy(operand, graph, copies))
    return copies[node]


def _with_unpacking_first(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    """Each call followed at once by what unpacks its results, since only tensors and integers pass between pieces."""
    place = {node: number for number, node in enumerate(nodes)}
    return sorted(nodes, key=lambda node: place.get(_maker(node), place[node]))


def _maker(node: fx.Node) -> fx.Node:
    while is_unpacking(node):
        node = node.all_input_nodes[0]
    return node


def _is_remade(node: fx.Node) -> bool:
    """Whether it is a constant, a float or a bool, which each graph that needs it makes for itself."""
    is_number = isinstance(node.meta.get("val"), torch.SymFloat | torch.SymBool | float | bool)
    is_on_host = any(x.device.type == "cpu" for x in _tensors(node)) and _is_fixed_scalar(node)
    return node.op == "get_attr" or (node.op != "placeholder" and (is_number or is_on_host))


def _is_reservation(node: fx.Node) -> bool:
    return node.target in (random.reserve_random, random.reserve_on_device) or KEPT in node.meta


def _launches(node: fx.Node) -> bool:
    is_view = is_alias(node) or (node.target in _MAY_RETURN_OPERAND and node.target is not COPY)
    return bool(_tensors(node) or _written(node)) and not is_view and not is_unpacking(node)


def _written(node: fx.Node) -> list[fx.Node]:
    """The tensors whose memory a node changes."""
    outputs = node.target.segment.fusion.outputs if hasattr(node.target, "segment") else ()
    targets = [*written_by(node), *(node.args[output.into.position] for output in outputs if output.into)]
    return list(map(_base, targets))


def _base(node: Any) -> fx.Node:
    """The node that first has the memory which this one may share."""
    while True:
        if is_alias(node) or is_wait(node) or node.target in _MAY_RETURN_OPERAND:
            node = node.all_input_nodes[0]
        elif is_unpacking(node) and (segment := getattr(node.args[0].target, "segment", None)):
            if (into := segment.fusion.outputs[node.args[1]].into) is None:
                return node
            node = node.args[0].args[into.position]
        else:
            return node


def _tensors(node: fx.Node) -> list[Tensor]:
    """Attention traces its random state as a meta tensor."""
    return [x for x in tree_leaves(node.meta.get("val")) if isinstance(x, Tensor) and not x.is_meta]


def _is_changing_float(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.SymFloat) and any(not symbol.is_integer for symbol in free_symbols(value))


def _is_fixed_scalar(node: fx.Node) -> bool:
    """Whether a CPU tensor is a constant that kernels take by value."""
    is_constant = node.op == "get_attr" or node.target in (aten.lift_fresh_copy.default, aten.scalar_tensor.default)
    by_value = (
        user.target is aten.lift_fresh_copy.default
        or hasattr(user.target, "segment")
        or torch.Tag.pointwise in getattr(user.target, "tags", ())
        for user in node.users
    )
    return is_constant and node.meta["val"].dim() == 0 and all(by_value)
