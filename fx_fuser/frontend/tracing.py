"""Driving AOTAutograd, which traces a graph and calls back for each ATen graph: one, or two for training."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import fx

from fx_fuser.compat import aot_autograd, aot_cache
from fx_fuser.compat.absent_gradients import shapes_for_absent_gradients
from fx_fuser.compat.cuda_graph_trees import static_inputs
from fx_fuser.compat.tensors import has_symbolic_layout
from fx_fuser.compat.tracing import count_size_guards
from fx_fuser.compile.segment import Request, cover_all_sizes, prepare
from fx_fuser.frontend import cache
from fx_fuser.frontend.cache_key import NoKey, captured_key, traced_key
from fx_fuser.frontend.compiled import CompiledGraph, compile_graph
from fx_fuser.frontend.graph import FusedGraph
from fx_fuser.frontend.observer import Observer
from fx_fuser.options import Settings
from fx_fuser.passes import pipeline
from fx_fuser.passes.decompose import decompositions
from fx_fuser.passes.graph.aliases import base_of
from fx_fuser.passes.host.device_ints import Counters, move_counters
from fx_fuser.passes.host.emit import Boxed
from fx_fuser.passes.host.recordings import Piece
from fx_fuser.passes.joint.recompute import split_joint_graph
from fx_fuser.passes.pipeline import Context, Role
from fx_fuser.runtime import cuda_graphs
from fx_fuser.runtime.absent_gradients import by_absence
from fx_fuser.runtime.layouts import may_overlap

_log = logging.getLogger(__name__)

K = TypeVar("K")


@dataclass(frozen=True, slots=True)
class Runnable:
    """One ATen graph, ready to run."""

    graph: CompiledGraph
    counted_writes: tuple[int, ...] | None  # the inputs that it changes, or None if it needs AOTAutograd's wrapper
    run: Boxed
    fused: FusedGraph | None = None  # None if it came from a cache


@dataclass(frozen=True, slots=True)
class Traced:
    """What AOTAutograd made of one captured graph."""

    call: Callable[..., Any]  # AOTAutograd's wrapper around the graphs
    graphs: Sequence[Runnable]  # the one that runs first, and then its backwards


def trace(
    gm: fx.GraphModule, examples: Sequence[Any], settings: Settings, observer: Observer | None, use_cache: bool = True
) -> Traced:
    """Trace and compile `gm`, or find that done in the cache."""
    to_save = aot_cache.is_compiling_ahead()
    use_cache = use_cache and observer is None and aot_cache.is_enabled() and not to_save
    key = _key(partial(captured_key, gm, examples, settings), "before", settings) if use_cache else None
    loader = _Loader(settings, observer)
    steps = _Steps(gm, settings, loader, keyed_after_tracing=use_cache and (not key or key.has_floats))
    keeping = cache.for_saving() if to_save else cache.before_tracing(key) if key else nullcontext(False)
    with keeping as is_keyed, loader.active():
        call = steps.trace_and_compile(examples, aot_cache.savable if is_keyed else lambda compiler: compiler)
    if observer and observer.compiled:
        for runnable in loader.graphs:
            assert runnable.fused
            observer.compiled(runnable.graph.role, runnable.fused)
    return Traced(call, loader.graphs)


def load_traced(saved: bytes, settings: Settings) -> Traced:
    """What `trace` gave `aot_compile` in another process."""
    loader = _Loader(settings, None)
    with loader.active():
        return Traced(aot_cache.loaded_wrapper(saved), loader.graphs)


class _Loader:
    """Makes the compiled graphs of one of Dynamo's ready to run, whether they are new or were saved."""

    def __init__(self, settings: Settings, observer: Observer | None) -> None:
        self.graphs: list[Runnable] = []
        self._observer = observer
        self._recorder = cuda_graphs.Recorder() if settings.replays and settings.device_type == "cuda" else None

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _loader.set(self)
        try:
            with (
                shapes_for_absent_gradients(lambda: any(runnable.graph.lean for runnable in self.graphs)),
                aot_autograd.first_call_like_the_rest(),
            ):
                yield
        finally:
            _loader.reset(token)

    def load(
        self,
        graph: CompiledGraph,
        writes: tuple[int, ...] | None,
        counters: Counters | None,
        fused: FusedGraph | None = None,
        lean: FusedGraph | None = None,
    ) -> Boxed:
        listing, observer = graph.listing.with_names(partial(self._replaying, graph.role)), self._observer
        run = observer.load(listing, graph.role, fused) if observer and fused else listing.load()
        if counters:
            run = partial(counters, run)
        run = graph.checked(run, observer.ran_on_aten if observer else None)
        if self._recorder and graph.role == "backward":
            run = self._recorder.ending_step(run)
        self.graphs.append(Runnable(graph, writes, run, fused))
        return by_absence(graph.gradients, self.load(graph.lean, None, None, lean), run) if graph.lean else run

    def _replaying(self, role: Role, value: Any) -> Any:
        if not (self._recorder and isinstance(value, Piece)):
            return value
        return self._recorder.replaying(value.run, value.stretch, role, value.listing.find(torch.Tensor))


class _Steps:
    """The steps that AOTAutograd calls for one of Dynamo's graphs, and what they leave for each other."""

    def __init__(self, gm: fx.GraphModule, settings: Settings, loader: _Loader, keyed_after_tracing: bool) -> None:
        self._gm, self._settings, self._loader, self._is_keyed = gm, settings, loader, keyed_after_tracing
        self._unbuilt: list[Request] = []
        self._unsaved: dict[str, CompiledGraph] = {}
        self._saved_parameters: set[str] = set()

    def trace_and_compile(self, examples: Sequence[Any], marked: Callable[[Any], Any]) -> Callable[..., Any]:
        return aot_autograd.trace_and_compile(
            self._gm,
            examples,
            tangents_like_outputs=not _has_expanded_output(self._gm),
            decompositions=decompositions(),
            inference_compiler=marked(self._inference),
            partition_fn=self._split,
            fw_compiler=marked(self._forward),
            bw_compiler=marked(self._backward),
        )

    def _inference(self, gm: fx.GraphModule, examples: Sequence[Any]) -> aot_cache.SavableGraph:
        self._rewrite(gm)
        return self._compile(gm, "inference")

    def _split(self, joint: fx.GraphModule, examples: Sequence[Any], **more: Any) -> tuple[fx.GraphModule, ...]:
        self._rewrite(joint)
        pipeline.apply(pipeline.JOINT, joint.graph, Context(self._settings))
        return split_joint_graph(joint, examples, **more)

    def _forward(self, gm: fx.GraphModule, examples: Sequence[Any]) -> aot_cache.SavableGraph:
        aot_autograd.keep_saved_tensors()
        return self._compile(gm, "forward")

    def _backward(self, gm: fx.GraphModule, examples: Sequence[Any]) -> aot_cache.SavableGraph:
        return self._compile(gm, "backward")

    def _rewrite(self, traced: fx.GraphModule) -> None:
        if aot_autograd.is_outermost(traced.graph):  # a body has passes of its own
            pipeline.apply(pipeline.TRACED, traced.graph, Context(self._settings))

    def _static_inputs(self, gm: fx.GraphModule, role: Role) -> tuple[int, ...]:
        """A backward's are the forward's, and their views. The trees know the other saved tensors by themselves."""
        inputs = gm.graph.find_nodes(op="placeholder")
        if role == "backward":
            return tuple(place for place, node in enumerate(inputs) if node.name in self._saved_parameters)
        places = static_inputs()
        static = {inputs[place] for place in places if place < len(inputs)}
        self._saved_parameters = {x.name for x in gm.graph.output_node().all_input_nodes if base_of(x) in static}
        return places

    def _compile(self, gm: fx.GraphModule, role: Role) -> aot_cache.SavableGraph:
        replays = self._settings.replays
        visible = aot_autograd.count_visible_outputs(gm, role)
        static = self._static_inputs(gm, role) if replays else ()
        context = Context(self._settings, role, visible, static, aot_autograd.returned_views(gm, role))
        writes = aot_autograd.written_inputs(self._gm, gm) if role == "inference" else None
        counters = move_counters(gm) if role == "inference" and replays else None
        graph, *shown = self._cached_or_compiled(gm, context)
        if aot_cache.is_compiling_ahead():  # where it is loaded there may be no compiler for new sizes
            prepare(self._unbuilt)
            cover_all_sizes(graph.segments)
        elif role != "forward":  # a build's time is mostly fixed, so a forward waits for its backward
            prepare(self._unbuilt)
            for key, unsaved in self._unsaved.items():
                cache.store(key, unsaved)
        run = self._loader.load(graph, writes, counters, *shown)
        return aot_cache.SavableGraph(run, partial(cache.to_bytes, (graph, writes, counters)), _load)

    def _cached_or_compiled(
        self, gm: fx.GraphModule, context: Context
    ) -> tuple[CompiledGraph, FusedGraph | None, FusedGraph | None]:
        """The graph, and unless it was cached, what a report shows of it and of its lean twin."""
        key = _key(partial(traced_key, gm, context), "after", self._settings) if self._is_keyed else None
        if key and (saved := cache.load(key)):
            saved.load_kernels()
            return saved, None, None
        guards = count_size_guards()
        graph, fused, unbuilt, lean = compile_graph(gm, context)
        self._unbuilt += unbuilt
        if key and count_size_guards() == guards:  # a hit would not add them
            self._unsaved[key] = graph
        return graph, fused, lean


_loader: ContextVar[_Loader] = ContextVar("loader")  # AOTAutograd's cache hands nothing to what it loads


def _load(saved: bytes) -> Boxed:
    graph, writes, counters = cache.from_bytes(saved)
    graph.load_kernels()
    return _loader.get().load(graph, writes, counters)


def _key(make: Callable[[], K], when: str, settings: Settings) -> K | None:
    """A key, or None. A failure to make one costs only the cache."""
    try:
        return make()
    except NoKey as reason:
        _log.info("a graph has no key %s tracing, because %s", when, reason)
    except Exception as error:
        if settings.strict:
            raise
        _log.warning("fx_fuser does not cache a graph, after %s: %s", type(error).__name__, error)
    return None


def _has_expanded_output(gm: fx.GraphModule) -> bool:
    """torch 2.11 would expect such an output's gradient to be expanded too, and could not make it so.

    Symbolic layouts are never taken literally, so they do no harm.
    """
    values = (node.meta.get("example_value") for node in gm.graph.output_node().all_input_nodes)
    tensors = (x for x in values if isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.is_nested)
    return any(x.requires_grad and not has_symbolic_layout(x) and may_overlap(x.shape, x.stride()) for x in tensors)
