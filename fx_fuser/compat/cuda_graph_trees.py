"""Inductor's CUDA graph trees. They are imported on first use, because that takes a good part of a second."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._guards import CompileContext, TracingContext

Boxed = Callable[[list[Any]], Any]


def is_unrecordable(node: fx.Node) -> bool:
    """Whether torch knows the call to wait for the GPU, or it is tagged as unsafe."""
    from torch._inductor.utils import is_cudagraph_unsafe_fx_node

    return is_cudagraph_unsafe_fx_node(node)


def static_inputs() -> tuple[int, ...]:
    """The places of parameters, buffers and what the user marked, among the inputs of the graph being traced."""
    context = TracingContext.try_get()
    return tuple(context.fw_metadata.static_input_indices) if context and context.fw_metadata else ()


def tree_planter(
    role: str,
    device_index: int,
    *,
    static: Collection[int],
    mutated: Collection[int],
    names: Sequence[str],
    stack_traces: Sequence[str | None],
    constants: Sequence[torch.Tensor],
) -> Callable[[Boxed, list[Any]], Boxed]:
    """A function that takes what runs a graph and its first inputs, and returns what records and replays it."""
    from torch._inductor.cudagraph_trees import cudagraphify_impl
    from torch._inductor.cudagraph_utils import PlaceholderInfo

    return partial(
        cudagraphify_impl,
        static_input_idxs=sorted(static),
        device_index=device_index,
        is_backward=role == "backward",
        is_inference=role == "inference",
        stack_traces=list(stack_traces),
        constants=tuple(constants),
        placeholders=tuple(PlaceholderInfo(name, None, [], None) for name in names),
        mutated_input_idxs=tuple(sorted(mutated)),
        compile_id=CompileContext.current_compile_id(),
    )


def end_step(device_index: int) -> None:
    """Tell the trees that a backward has run. Until then they keep its forward's results."""
    from torch._inductor.cudagraph_trees import get_manager

    if manager := get_manager(device_index, create_if_none_exists=False):
        manager.set_to_running_backward()
