"""The `torch.compile` backend. AOTAutograd makes the forward and backward graphs, and the pipeline fuses each."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd

from fx_fuser.autograd import count_visible_outputs, keep_saved_tensors, tangents_like_outputs
from fx_fuser.options import Options, is_emulating, parse_options
from fx_fuser.passes.decompose import decompositions
from fx_fuser.passes.library import rewrite_library_calls
from fx_fuser.passes.random import bypass_dispatcher, split_random_ops
from fx_fuser.passes.replace import box
from fx_fuser.passes.saving import split_joint_graph
from fx_fuser.passes.shortcuts import call_bindings, collapse_views
from fx_fuser.pipeline import FusedGraph, fuse_graph
from fx_fuser.runtime import cuda_graphs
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
    device_type, may_record = "cpu" if is_emulating() else "cuda", options.cuda_graphs and not options.verify
    recorder = cuda_graphs.Recorder() if may_record and not is_emulating() else None
    compile_as = partial(partial, _compile_graph, options=options, observe=observe, recorder=recorder)
    aligned: set[int] = set()

    def after_rewriting(step: Callable[..., Any]) -> Callable[..., Any]:
        def run(traced: fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Any:
            replayed = may_record and not cuda_graphs.refusal(traced, device_type)
            aligned.update(split_random_ops(traced.graph, device_type, replayed))
            rewrite_library_calls(traced.graph, device_type)
            return step(traced, inputs, **settings)

        return run

    compile_with_autograd = aot_autograd(
        inference_compiler=after_rewriting(compile_as(role="inference")),
        fw_compiler=compile_as(role="forward"),
        bw_compiler=compile_as(role="backward"),
        decompositions=decompositions(),
        partition_fn=after_rewriting(split_joint_graph),
        keep_inference_input_mutations=True,
    )
    with tangents_like_outputs(gm):
        compiled = compile_with_autograd(gm, example_inputs)
    return if_aligned(aligned, compiled, otherwise=gm.forward)


def _compile_graph(
    gm: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    role: str,
    options: Options,
    observe: Observer | None,
    recorder: cuda_graphs.Recorder | None,
) -> Callable[[list[Any]], Any]:
    if role == "forward":
        keep_saved_tensors()
    fused = fuse_graph(gm.graph, options, guarded=True)
    if observe:
        observe(role, fused)
    bypass_dispatcher(fused.graph)
    collapse_views(fused.graph, count_visible_outputs(gm, role), inputs_are_guarded=role != "backward")
    call_bindings(fused.graph)
    box(fused.graph)
    forward = fx.GraphModule(gm, fused.graph).forward
    if recorder:
        forward = recorder.wrap(forward, gm, role)

    def run(inputs: list[Any]) -> Any:
        return forward(inputs)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _uses_gpu(gm: fx.GraphModule) -> bool:
    values = (node.meta.get("example_value", node.meta.get("val")) for node in gm.graph.nodes)
    return any(isinstance(value, torch.Tensor) and value.is_cuda for value in values)


@cache
def _notice_no_gpu() -> None:
    logging.getLogger("fx_fuser").warning(
        "fx_fuser generates CUDA, so a graph with no CUDA tensor stays on ATen. "
        "Set FX_FUSER_EMULATE=1 to run its kernels on the emulator."
    )
