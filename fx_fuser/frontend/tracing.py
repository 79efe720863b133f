"""Driving AOTAutograd, which traces a graph and calls back for each ATen graph: one, or two for training."""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import fx

from fx_fuser.compat import aot_autograd, aot_cache
from fx_fuser.compat.tensors import has_symbolic_layout
from fx_fuser.compat.tracing import count_size_guards
from fx_fuser.compile.segment import Request, prepare
from fx_fuser.frontend import cache
from fx_fuser.frontend.cache_key import NoKey, captured_key, traced_key
from fx_fuser.frontend.compiled import CompiledGraph, compile_graph
from fx_fuser.frontend.graph import FusedGraph
from fx_fuser.frontend.observer import Observer
from fx_fuser.options import Settings
from fx_fuser.passes import pipeline
from fx_fuser.passes.decompose import decompositions
from fx_fuser.passes.graph.aliases import written_places
from fx_fuser.passes.host.device_ints import move_counters
from fx_fuser.passes.host.emit import Boxed
from fx_fuser.passes.joint.recompute import split_joint_graph
from fx_fuser.passes.pipeline import Context, Role
from fx_fuser.runtime import cuda_graphs
from fx_fuser.runtime.arguments import may_overlap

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
    call: Callable[..., Any]  # AOTAutograd's wrapper around the graphs
    graphs: Sequence[Runnable]  # the one that runs first, and then its backward


def trace(
    gm: fx.GraphModule, examples: Sequence[Any], settings: Settings, observer: Observer | None, use_cache: bool = True
) -> Traced:
    """Trace and compile `gm`, or find that done in the cache."""
    use_cache = use_cache and observer is None and aot_cache.is_enabled()
    # Recording needs the ATen graph, which only tracing gives.
    may_skip_tracing = use_cache and not settings.replays
    key = _key(partial(captured_key, gm, examples, settings), "before", settings) if may_skip_tracing else None
    steps = _Steps(gm, settings, observer, keyed_after_tracing=use_cache and (not key or key.has_floats))
    with cache.before_tracing(key) if key else nullcontext(False) as is_keyed:
        token = _graphs.set(steps.graphs)
        try:
            call = steps.trace_and_compile(examples, aot_cache.savable if is_keyed else lambda compiler: compiler)
        finally:
            _graphs.reset(token)
    if observer and observer.compiled:
        for runnable in steps.graphs:
            assert runnable.fused
            observer.compiled(runnable.graph.role, runnable.fused)
    return Traced(call, steps.graphs)


class _Steps:
    """The steps that AOTAutograd calls for one of Dynamo's graphs, and what they leave for each other."""

    def __init__(
        self, gm: fx.GraphModule, settings: Settings, observer: Observer | None, keyed_after_tracing: bool
    ) -> None:
        self.graphs: list[Runnable] = []
        self._gm, self._settings, self._observer, self._is_keyed = gm, settings, observer, keyed_after_tracing
        self._recorder = cuda_graphs.Recorder() if settings.replays and settings.device_type == "cuda" else None
        self._unbuilt: list[Request] = []
        self._unsaved: dict[str, CompiledGraph] = {}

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
            pipeline.apply(pipeline.TRACED, traced.graph, Context(self._settings, replayed=self._replays(traced)))

    def _replays(self, gm: fx.GraphModule) -> bool:
        return self._settings.replays and not cuda_graphs.refusal(gm, self._settings.device_type)

    def _compile(self, gm: fx.GraphModule, role: Role) -> aot_cache.SavableGraph:
        context = Context(self._settings, role, self._replays(gm), aot_autograd.count_visible_outputs(gm, role))
        writes = aot_autograd.written_inputs(self._gm, gm) if role == "inference" else None
        counters = move_counters(gm) if role == "inference" and context.replayed else None
        graph, fused = self._cached_or_compiled(gm, context)
        if role != "forward":  # a build's time is mostly fixed, so a forward waits for its backward
            prepare(self._unbuilt)
            for key, unsaved in self._unsaved.items():
                cache.store(key, unsaved)
        run = self._observer.load(graph.listing, role, fused) if self._observer and fused else graph.listing.load()
        if self._recorder:
            run = self._recorder.wrap(run, gm, role, written_places(gm.graph))
        if counters:
            run = partial(counters, run)
        run = graph.checked(run, self._observer.ran_on_aten if self._observer else None)
        self.graphs.append(Runnable(graph, writes, run, fused))
        return aot_cache.SavableGraph(run, partial(cache.to_bytes, (graph, writes)), _load)

    def _cached_or_compiled(self, gm: fx.GraphModule, context: Context) -> tuple[CompiledGraph, FusedGraph | None]:
        key = _key(partial(traced_key, gm, context), "after", self._settings) if self._is_keyed else None
        if key and (saved := cache.load(key)):
            saved.load_kernels()
            return saved, None
        guards = count_size_guards()
        graph, fused, unbuilt = compile_graph(gm, context)
        self._unbuilt += unbuilt
        if key and count_size_guards() == guards:  # a hit would not add them
            self._unsaved[key] = graph
        return graph, fused


_graphs: ContextVar[list[Runnable]] = ContextVar("graphs")  # AOTAutograd's cache hands nothing to what it loads


def _load(saved: bytes) -> Boxed:
    graph, writes = cache.from_bytes(saved)
    graph.load_kernels()
    run = graph.checked(graph.listing.load())
    _graphs.get([]).append(Runnable(graph, writes, run))
    return run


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
