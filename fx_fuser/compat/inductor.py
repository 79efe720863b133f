"""Inductor, for the one thing that only it can make: the Triton kernels that torch ships for FlexAttention."""

import pickle
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._guards import TracingContext, detect_fake_mode, tracing

from fx_fuser.compat.patches import patched


class InductorGraph:
    """A graph that Inductor has compiled. `run` takes a list, which it empties. It is pickled with its kernels."""

    def __init__(self, make: Callable[[], Any], has_constants: bool) -> None:
        from torch._inductor.output_code import CompiledFxGraph

        made, post_compile = [], CompiledFxGraph.post_compile

        def noting(graph: Any, *more: Any, **settings: Any) -> None:
            made.append(graph)
            post_compile(graph, *more, **settings)

        with patched(CompiledFxGraph, "post_compile", noting):
            self._artifact, self._has_constants = make(), has_constants
        self._wrapper = wrapper = self._artifact.inner_fn.compiled_fn
        # AOTAutograd's wrapper has nothing to do but hand in the constants, and takes longer than the launches.
        self.run: Callable[[list[Any]], Sequence[Any]] = (lambda x: wrapper(*x)) if has_constants else made[-1]

    @classmethod
    def compile(cls, gm: fx.GraphModule, examples: Sequence[Any]) -> "InductorGraph":
        """The examples are fake, and any condition on their sizes becomes a guard of the compilation under way."""
        from torch._inductor import standalone_compile

        with (
            tracing(TracingContext(detect_fake_mode(examples))),
            torch.no_grad(),
            fx.traceback.preserve_node_meta(enable=False),
            torch._inductor.config.patch({"triton.cudagraphs": False, "freezing": False}),
        ):
            make = partial(standalone_compile, gm, list(examples), dynamic_shapes="from_tracing_context", aot=True)
            return cls(make, has_constants=bool([*gm.buffers(), *gm.parameters()]))

    def __reduce__(self) -> tuple[Any, ...]:
        if getattr(self._wrapper, "serialize", None) is None:
            raise pickle.PicklingError("Inductor did not keep a kernel for saving")
        return _loaded, (self._artifact.serialize(), self._has_constants)


def _loaded(saved: bytes, has_constants: bool) -> InductorGraph:
    from torch._inductor.standalone_compile import AOTCompiledArtifact

    with tracing(None):
        return InductorGraph(partial(AOTCompiledArtifact.deserialize, saved), has_constants)
