"""Inductor, for the one thing that only it can make: the Triton kernels that torch ships for FlexAttention."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._guards import TracingContext, detect_fake_mode, tracing


class InductorGraph:
    """A graph that Inductor has compiled. It is pickled with its kernels."""

    def __init__(self, artifact: Any) -> None:
        self._artifact = artifact
        self.run: Callable[..., Sequence[Any]] = artifact.inner_fn.compiled_fn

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
            return cls(standalone_compile(gm, list(examples), dynamic_shapes="from_tracing_context", aot=True))

    def __reduce__(self) -> tuple[Any, ...]:
        if getattr(self.run, "serialize", None) is None:
            raise pickle.PicklingError("Inductor did not keep a kernel for saving")
        return _loaded, (self._artifact.serialize(),)


def _loaded(saved: bytes) -> InductorGraph:
    from torch._inductor.standalone_compile import AOTCompiledArtifact

    with tracing(None):
        return InductorGraph(AOTCompiledArtifact.deserialize(saved))
