"""Compiling one of Dynamo's graphs. AOTAutograd traces it to ATen graphs, and `compile_graph` compiles each.

Dynamo's graph itself stays at hand. It gives eager's answer to any call that the kernels cannot serve.
"""

import logging
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import fx

from fx_fuser.compat.aot_autograd import would_act_on_ops
from fx_fuser.compat.gc import collector_paused
from fx_fuser.compat.tensors import is_dual, is_forward_ad_on, is_wrapper
from fx_fuser.compat.tracing import is_for_dynamo
from fx_fuser.compile.failures import report_failure
from fx_fuser.frontend.cache_key import shared_layouts
from fx_fuser.frontend.observer import Observer
from fx_fuser.frontend.streams import on_streams, uses_streams
from fx_fuser.frontend.tracing import Traced, trace
from fx_fuser.options import Settings
from fx_fuser.passes import pipeline
from fx_fuser.runtime.checks import Unserved
from fx_fuser.runtime.layouts import is_lazy
from fx_fuser.target import VECTOR_BYTES
from fx_fuser.toolchain import declines_rocm

_log = logging.getLogger("fx_fuser")


def compile_captured(
    gm: fx.GraphModule,
    examples: Sequence[Any],
    settings: Settings,
    observer: Observer | None = None,
    keep: Callable[[Traced], None] | None = None,
) -> Callable[..., Any]:
    """The function that Dynamo calls in the graph's place. `keep` is given the traced graph, if it is one."""
    if not uses_streams(gm):
        return _compile_on_one_stream(gm, examples, settings, observer, keep)
    # Recordings share one pool of memory, so two of them must not run at once.
    backend = partial(_compile_on_one_stream, settings=settings.without_replays(), observer=observer)
    try:
        return on_streams(gm, backend)
    except Exception as error:
        report_failure(error, None, what="a graph")
        return on_streams(gm, None)


@collector_paused()
def _compile_on_one_stream(
    gm: fx.GraphModule,
    examples: Sequence[Any],
    settings: Settings,
    observer: Observer | None,
    keep: Callable[[Traced], None] | None = None,
) -> Callable[..., Any]:
    def on_aten(reason: str, *inputs: Any) -> Any:
        if observer and observer.ran_on_aten and any(isinstance(x, torch.Tensor) and x.dim() for x in inputs):
            observer.ran_on_aten("inference", reason)
        return gm.forward(*inputs)

    try:
        if reason := refusal(gm, examples, settings):
            return partial(on_aten, reason)
        pipeline.apply(pipeline.CAPTURED, gm.graph, pipeline.Context(settings))
        gm.recompile()
        traced = trace(gm, examples, settings, observer)
        if keep:
            keep(traced)
        return entry(traced, shared_layouts(examples), would_act_on_ops(examples), on_aten)
    except Exception as error:
        if is_for_dynamo(error):
            raise
        report_failure(error, None, what="a graph")
        return partial(on_aten, f"it failed to compile: {error}")


def refusal(gm: fx.GraphModule, examples: Sequence[Any], settings: Settings) -> str | None:
    """Why a graph is left to ATen as a whole."""
    if settings.device_type == "cuda" and declines_rocm():
        return "torch is built for ROCm"
    if settings.device_type == "cuda" and not _uses_gpu(gm):
        _notice_no_gpu()
        return "it has no CUDA tensor, and FX_FUSER_EMULATE is not set"
    if any(is_lazy(x) and not x.is_conj() for x in examples):  # Dynamo guards these marks, but tracing loses some
        return "an input is only marked as zero or negated"
    if any(isinstance(x, torch.Tensor) and is_wrapper(x) for x in examples):
        return "an input is batched, or wrapped by torch.func"
    return None


def entry(traced: Traced, overlaps: object, needs_wrapper: bool, on_aten: Callable[..., Any]) -> Callable[..., Any]:
    """A function that checks what Dynamo's guards leave out, and runs the graph.

    `overlaps` is the `shared_layouts` of the examples.
    """
    first = traced.graphs[0]
    aligned, run, wrapped = sorted(first.graph.aligned), first.run, traced.call
    overlaps = overlaps if first.graph.has_synthetic_base else None
    writes = None if needs_wrapper else first.counted_writes

    def check(inputs: Sequence[Any]) -> None:
        if is_forward_ad_on() and any(map(is_dual, inputs)):
            raise Unserved("an input carries a forward-mode tangent")
        if any(inputs[place].data_ptr() % VECTOR_BYTES for place in aligned):
            raise Unserved("dropout's input is misaligned, which changes eager's mask")
        if overlaps is not None and shared_layouts(inputs) != overlaps:
            raise Unserved("inputs that are written overlap in another way than when it was traced")

    must_check = bool(aligned) or overlaps is not None

    def call(*inputs: Any) -> Any:
        try:
            if must_check or is_forward_ad_on():
                check(inputs)
            if writes is None:
                return wrapped(*inputs)
            if writes:
                torch.autograd.graph.increment_version([inputs[place] for place in writes])
            return run([*inputs])
        except Unserved as unserved:
            reason = str(unserved)
        _log.info("a call runs on ATen, because %s", reason)
        return on_aten(reason, *inputs)

    return call


def _uses_gpu(gm: fx.GraphModule) -> bool:
    values = (node.meta.get("example_value", node.meta.get("val")) for node in gm.graph.nodes)
    return any(isinstance(value, torch.Tensor) and value.is_cuda for value in values)


@cache
def _notice_no_gpu() -> None:
    _log.warning(
        "fx_fuser generates CUDA, so a graph with no CUDA tensor stays on ATen. "
        "Set FX_FUSER_EMULATE=1 to run its kernels on the emulator."
    )
