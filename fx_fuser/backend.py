"""The `torch.compile` backend. AOTAutograd makes the forward and backward graphs, and the pipeline fuses each."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch
from torch import fx

from fx_fuser.compat import aot_autograd as autograd
from fx_fuser.compat.aot_cache import CompiledGraph, reusable, reusing
from fx_fuser.compat.gc import collector_paused
from fx_fuser.compile.segment import Request, prepare
from fx_fuser.frontend.graph import FusedGraph, fuse_graph
from fx_fuser.options import Options, is_emulating, parse_options
from fx_fuser.passes.decompose import decompositions
from fx_fuser.passes.host.collapse_views import collapse_views
from fx_fuser.passes.host.device_ints import move_counters
from fx_fuser.passes.host.emit import emit
from fx_fuser.passes.joint.attention import densify_masks, fold_constant_masks
from fx_fuser.passes.joint.library import rewrite_library_calls
from fx_fuser.passes.joint.random import bypass_dispatcher, split_random_ops
from fx_fuser.passes.joint.recompute import split_joint_graph
from fx_fuser.runtime import cuda_graphs
from fx_fuser.runtime.arguments import is_lazy
from fx_fuser.runtime.random import if_aligned

Observer = Callable[[str, FusedGraph], None]  # gets "inference", "forward" or "backward", and what became of it


def backend(
    gm: fx.GraphModule, example_inputs: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    return compile_module(gm, example_inputs, parse_options(mode, options))


def compile_module(
    gm: fx.GraphModule, example_inputs: Sequence[Any], options: Options, observe: Observer | None = None
) -> Callable[..., Any]:
    if not is_emulating() and not _uses_gpu(gm):
        _notice_no_gpu()
        return gm.forward
    if any(is_lazy(x) and not x.is_conj() for x in example_inputs):  # Dynamo guards these marks, but tracing loses some
        return gm.forward
    if not options.exact_math:
        densify_masks(gm)
    return _Compilation(gm, options, observe).compile(example_inputs)


class _Compilation:
    """One graph of Dynamo's, which becomes an inference graph, or a forward and a backward."""

    def __init__(self, gm: fx.GraphModule, options: Options, observe: Observer | None) -> None:
        self.gm, self.options, self.observe = gm, options, observe
        self.device_type = "cpu" if is_emulating() else "cuda"
        self.may_record = options.cuda_graphs and not options.verify
        self.recorder = cuda_graphs.Recorder() if self.may_record and not is_emulating() else None
        self.aligned: set[int] = set()
        self.unbuilt: list[Request] = []
        self.graphs: list[CompiledGraph] = []

    @collector_paused()
    def compile(self, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        compilers: dict[str, Callable[..., Any]] = {
            "inference_compiler": self._after_rewriting(partial(self._compile_graph, "inference")),
            "fw_compiler": partial(self._compile_graph, "forward"),
            "bw_compiler": partial(self._compile_graph, "backward"),
        }
        with ExitStack() as settings:
            settings.enter_context(autograd.tangents_like_outputs(self.gm))
            if not self.observe:
                settings.enter_context(autograd.early_backward())
            if not (self.observe or self.may_record):  # these need the ATen graph, which the cache does not keep
                settings.enter_context(reusing(self.options, example_inputs, self.graphs))
                compilers = {name: reusable(compiler) for name, compiler in compilers.items()}
            compiled = autograd.aot_autograd(
                **compilers,
                decompositions=decompositions(),
                partition_fn=self._after_rewriting(split_joint_graph),
                keep_inference_input_mutations=True,
            )(self.gm, example_inputs)
        first = self.graphs[0]
        if first.written is not None:
            compiled = autograd.without_wrapper(first.run, first.written, example_inputs) or compiled
        return if_aligned(first.aligned, compiled, otherwise=self.gm.forward)

    def _after_rewriting(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def run(traced: fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Any:
            if autograd.is_outermost(traced.graph):  # any other runs on ATen
                self._rewrite(traced)
            return step(traced, inputs, **settings)

        return run

    def _replays(self, gm: fx.GraphModule) -> bool:
        return self.may_record and not cuda_graphs.refusal(gm, self.device_type)

    def _rewrite(self, traced: fx.GraphModule) -> None:
        self.aligned.update(split_random_ops(traced.graph, self.device_type, self._replays(traced)))
        rewrite_library_calls(traced.graph, self.device_type)
        if not self.options.exact_math:
            fold_constant_masks(traced.graph)

    def _compile_graph(self, role: str, gm: fx.GraphModule, example_inputs: Sequence[Any]) -> CompiledGraph:
        if role == "forward":
            autograd.keep_saved_tensors()
        written = autograd.written_inputs(self.gm, gm) if role == "inference" else None
        counters = move_counters(gm) if role == "inference" and self._replays(gm) else None
        fused = fuse_graph(gm.graph, self.options, guarded=True, build=self.unbuilt.extend)
        if role != "forward" or self.observe:  # a build's time is mostly fixed, so a forward waits for its backward
            prepare(self.unbuilt)
            self.unbuilt.clear()
        if self.observe:
            self.observe(role, fused)
        bypass_dispatcher(fused.graph)
        collapse_views(fused.graph, autograd.count_visible_outputs(gm, role), inputs_are_guarded=role != "backward")
        listing = emit(fused.graph, gm)
        run = self.recorder.wrap(listing.load(), gm, role) if self.recorder else listing.load()
        if counters:
            run = partial(counters, run)
        unguarded = autograd.BackwardInputs(gm.graph, fused.kernel_inputs) if role == "backward" else None
        self.graphs.append(CompiledGraph(listing, run, frozenset(self.aligned), written, unguarded))
        return self.graphs[-1]


def _uses_gpu(gm: fx.GraphModule) -> bool:
    values = (node.meta.get("example_value", node.meta.get("val")) for node in gm.graph.nodes)
    return any(isinstance(value, torch.Tensor) and value.is_cuda for value in values)


@cache
def _notice_no_gpu() -> None:
    logging.getLogger("fx_fuser").warning(
        "fx_fuser generates CUDA, so a graph with no CUDA tensor stays on ATen. "
        "Set FX_FUSER_EMULATE=1 to run its kernels on the emulator."
    )
