"""Inductor, for the one thing that only it can make: the Triton kernels that torch ships for FlexAttention."""

import pickle
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

from fx_fuser.compat.patches import patched


class InductorGraph:
    """A graph that Inductor has compiled. `run` takes a list, which it empties. It is pickled with its kernels."""

    def __init__(self, make: Callable[[], Any]) -> None:
        from torch._inductor.output_code import CompiledFxGraph

        made, post_compile = [], CompiledFxGraph.post_compile

        def noting(graph: Any, *more: Any, **settings: Any) -> None:
            made.append(graph)
            post_compile(graph, *more, **settings)

        with patched(CompiledFxGraph, "post_compile", noting):
            self._artifact = make()
        # AOTAutograd's wrapper around it has nothing to do, and takes longer than the launches.
        self.run: Callable[[list[Any]], Sequence[Any]] = made[-1]

    @classmethod
    def compile(cls, gm: fx.GraphModule, examples: Sequence[Any]) -> "InductorGraph":
        """`gm` holds no tensor. The examples are fake, and a condition on their sizes becomes a guard of Dynamo's."""
        from torch._inductor import standalone_compile

        with (
            tracing(TracingContext(detect_fake_mode(examples))),
            torch.no_grad(),
            fx.traceback.preserve_node_meta(enable=False),
            torch._inductor.config.patch({"triton.cudagraphs": False, "freezing": False}),
        ):
            make = partial(standalone_compile, gm, list(examples), dynamic_shapes="from_tracing_context", aot=True)
            return cls(make)

    def __reduce__(self) -> tuple[Any, ...]:
        if getattr(self._artifact.inner_fn.compiled_fn, "serialize", None) is None:
            raise pickle.PicklingError("Inductor did not keep a kernel for saving")
        # Torch would also save all the Triton kernels of the user's that this process has met, and raise for some.
        with patched(kernel_side_table, "id_to_kernel", {}), patched(kernel_side_table, "constant_args", {}):
            return _loaded, (self._artifact.serialize(),)


def _loaded(saved: bytes) -> InductorGraph:
    from torch._inductor.standalone_compile import AOTCompiledArtifact

    with tracing(None):
        return InductorGraph(partial(AOTCompiledArtifact.deserialize, saved))
