"""`compile_graph`: an ATen graph goes in, and plain data that says how to run it comes out."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import fx

from fx_fuser.compat.aot_autograd import has_synthetic_base, inputs_written_by_wrapper, tangent_inputs
from fx_fuser.compat.internals import argument_position
from fx_fuser.compile.segment import CompiledSegment, Request, restore
from fx_fuser.frontend.graph import FusedGraph, SegmentPool, fuse_segments
from fx_fuser.passes import pipeline
from fx_fuser.passes.convert import has_rule
from fx_fuser.passes.convert.sizes import expression, hint
from fx_fuser.passes.graph.aliases import written_by
from fx_fuser.passes.graph.bodies import CONTROL_FLOW, RUNS_AS, attach, bodies_of, higher_order_name, standing_alone
from fx_fuser.passes.graph.foreign import is_foreign
from fx_fuser.passes.host.emit import Body, Boxed, Listing, emit
from fx_fuser.passes.host.recordings import in_pieces
from fx_fuser.passes.joint.random import MUST_BE_ALIGNED
from fx_fuser.passes.joint.unused_outputs import likely_unused, take_as_zero
from fx_fuser.passes.pipeline import Context, Role
from fx_fuser.runtime.absent_gradients import Gradient
from fx_fuser.runtime.checks import CheckedBackward, TracedBackward, TracedInput, WrittenInputs
from fx_fuser.runtime.layouts import is_lazy

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class CompiledGraph:
    """The text that runs a graph, and what a call must satisfy beyond Dynamo's guards."""

    role: Role
    listing: Listing
    written: WrittenInputs | None  # inputs that must share no memory with the others
    aligned: frozenset[int]  # the arguments of Dynamo's graph whose addresses decide eager's random numbers
    has_synthetic_base: bool  # whether it takes for granted how its arguments overlap
    backward: TracedBackward | None
    on_aten: Listing | None  # a backward without kernels. Any other graph has Dynamo's to fall back on.
    lean: "CompiledGraph | None" = None  # the same backward, for a caller that has used only the small outputs
    gradients: tuple[Gradient, ...] = ()  # what decides between the two

    @property
    def segments(self) -> list[CompiledSegment]:
        return list(dict.fromkeys(self.listing.find(CompiledSegment) + (self.lean.segments if self.lean else [])))

    def load_kernels(self) -> None:
        """Make a graph that was unpickled ready to run."""
        restore(self.segments)

    def checked(self, run: Boxed, tell: Callable[[str, str], None] | None = None) -> Boxed:
        """`run` behind the checks of its inputs. `tell` hears the role and the reason when a backward runs on ATen."""
        if self.written:
            run = self.written.checked(run)
        if not (self.backward and self.on_aten):
            return run
        load = cache(self.on_aten.load)

        def on_aten(reason: str, inputs: list[Any]) -> Any:
            _log.info("a backward runs on ATen, because %s", reason)
            if tell:
                tell(self.role, reason)
            return load()(inputs)

        return CheckedBackward(self.backward, run, on_aten)


class Compilation(NamedTuple):
    """A compiled graph, with what does not outlive the process."""

    graph: CompiledGraph
    fused: FusedGraph
    unbuilt: Sequence[Request]  # to `prepare`, along with those of other graphs. Else the first run builds them.
    lean: FusedGraph | None = None


def compile_graph(gm: fx.GraphModule, context: Context) -> Compilation:
    """Compile a functional ATen graph, which the passes edit on the way. Nothing is built, run or remembered."""
    pool, device_type = SegmentPool(), context.settings.device_type
    unused = likely_unused(gm.graph, device_type) if context.role == "backward" else []
    if not (unused and take_as_zero((without := standing_alone(gm)).graph, unused, device_type)):
        return _compile_checked(gm, context, pool)
    gradients = tuple(_gradient(place, x.meta["val"], place in unused) for place, x in tangent_inputs(gm.graph).items())
    full, lean = _compile_checked(gm, context, pool), _compile_checked(without, context, pool)
    both = replace(full.graph, lean=lean.graph, gradients=gradients)
    return Compilation(both, full.fused, [*full.unbuilt, *lean.unbuilt], lean.fused)


def _gradient(place: int, traced: torch.Tensor, is_ignored: bool) -> Gradient:
    order = sorted(range(traced.dim()), key=lambda axis: -hint(traced.stride()[axis]))
    return Gradient(place, traced.dtype, traced.device, tuple(order), is_ignored)


def _compile_checked(gm: fx.GraphModule, context: Context, pool: SegmentPool) -> Compilation:
    """The graph with what its calls have to satisfy."""
    on_aten = emit(gm.graph, gm) if context.role == "backward" else None
    inputs = gm.graph.find_nodes(op="placeholder")
    aligned = (argument_position(node) for node in inputs if node.meta.get(MUST_BE_ALIGNED))
    assumptions = (
        _written_inputs(gm.graph),
        frozenset(position for position in aligned if position is not None),
        has_synthetic_base(gm.graph),
        _traced_backward(gm.graph) if context.role == "backward" else None,
    )
    listing, fused, unbuilt = _compile(gm, context, pool)
    return Compilation(CompiledGraph(context.role, listing, *assumptions, on_aten), fused, unbuilt)


def _compile(gm: fx.GraphModule, context: Context, pool: SegmentPool) -> tuple[Listing, FusedGraph, list[Request]]:
    of_bodies = _compile_bodies(gm, Context(context.settings.without_replays(), "body"))
    # Nothing has checked what a body is given, so its kernels do.
    fused, unbuilt = fuse_segments(gm.graph, context, context.role != "body", pool)
    pipeline.apply(pipeline.HOST, fused.graph, context)
    graph, settings = fused.graph, context.settings
    if settings.replays:
        graph = in_pieces(graph, gm, settings.device_type, context.static_inputs)
    return emit(graph, gm), fused, unbuilt + of_bodies


def _compile_bodies(gm: fx.GraphModule, context: Context) -> list[Request]:
    """Compile the body of each branch, loop and nested region, once for all its calls."""
    compiled: dict[fx.GraphModule, Body] = {}
    unbuilt: list[Request] = []
    for node in list(gm.graph.nodes):
        if (function := CONTROL_FLOW.get(higher_order_name(node) or "")) is None or node.kwargs:
            continue
        for operand, body in bodies_of(node, gm).items():
            if body not in compiled:
                own = standing_alone(body)
                pipeline.apply(pipeline.BODY, own.graph, context)
                listing, fused, requests = _compile(own, context, SegmentPool())
                compiled[body] = Body(listing, fused)
                unbuilt += requests
            node.replace_input_with(operand, attach(compiled[body], gm, node))
        node.meta[RUNS_AS] = function
    return unbuilt


def _written_inputs(graph: fx.Graph) -> WrittenInputs | None:
    written = {*(target for node in graph.nodes for target in written_by(node)), *inputs_written_by_wrapper(graph)}
    inputs = enumerate(graph.find_nodes(op="placeholder"))
    tensors = {node: place for place, node in inputs if _is_strided(node) and (node.users or node in written)}
    if len(tensors) < 2 or not (mutated := {number for number, node in enumerate(tensors) if node in written}):
        return None
    layouts = ((*node.meta["val"].shape, *node.meta["val"].stride()) for node in tensors)
    varying = [number for number, layout in enumerate(layouts) if not all(isinstance(n, int) for n in layout)]
    return WrittenInputs(tuple(tensors.values()), frozenset(mutated), tuple(varying))


def _traced_backward(graph: fx.Graph) -> TracedBackward:
    inputs = []
    for place, node in enumerate(graph.find_nodes(op="placeholder")):
        value = node.meta.get("val")
        if isinstance(value, torch.SymInt):
            inputs.append(TracedInput(place, (expression(value),)))
        elif _is_strided(node) and node.users and not _is_private_state(node):
            shape = tuple(map(expression, value.shape))
            inputs.append(TracedInput(place, shape, value.dtype, value.device, is_lazy(value)))
    return TracedBackward(tuple(inputs), torch.get_default_dtype())


def _is_private_state(saved: fx.Node) -> bool:
    """Whether it is an op's extra result that only its backward op reads, such as attention's seed or cuDNN's scratch.

    Tracing often has the size or the device of these wrong, and nothing but that op depends on them.
    """
    is_piece = getattr(saved.meta.get("original_aten"), "is_view", False)
    is_extra = saved.name.startswith("getitem") and not is_piece
    return all(is_foreign(user) or (is_extra and _is_backward_on_aten(user)) for user in saved.users)


def _is_backward_on_aten(node: fx.Node) -> bool:
    return "backward" in str(node.target) and not has_rule(node.target)


def _is_strided(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested
