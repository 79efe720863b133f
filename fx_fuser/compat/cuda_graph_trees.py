"""Inductor's CUDA graph trees. They are imported on first use, because that takes a good part of a second."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._guards import CompileContext, TracingContext

from fx_fuser.compat.internals import tree_leaves

Boxed = Callable[[list[Any]], Any]


def first_unrecordable(gm: fx.GraphModule) -> fx.Node | None:
    """The first node that torch knows to wait for the GPU, or to have a size that depends on data."""
    from torch._inductor.utils import get_first_incompatible_cudagraph_node

    return get_first_incompatible_cudagraph_node(gm)


def static_inputs(gm: fx.GraphModule, role: str) -> set[int]:
    """The places of parameters, buffers and what the user marked; for a backward, of all that its forward saved."""
    from torch._inductor.utils import count_tangents

    if role == "backward":
        return set(range(count_tangents(gm)))  # it counts the inputs that come before the tangents
    context = TracingContext.try_get()
    return set(context.fw_metadata.static_input_indices) if context and context.fw_metadata else set()


def tree_planter(
    gm: fx.GraphModule, role: str, device_index: int, static: Collection[int], mutated: Collection[int]
) -> Callable[[Boxed, list[Any]], Boxed]:
    """A function that takes what runs `gm` and its first inputs, and returns what records and replays it."""
    from torch._inductor.cudagraph_trees import cudagraphify_impl
    from torch._inductor.cudagraph_utils import get_placeholder_info

    constants = [getattr(gm, str(node.target), None) for node in gm.graph.find_nodes(op="get_attr")]
    return partial(
        cudagraphify_impl,
        static_input_idxs=sorted(static),
        device_index=device_index,
        is_backward=role == "backward",
        is_inference=role == "inference",
        stack_traces=[getattr(node, "stack_trace", None) for node in tree_leaves(gm.graph.output_node().args)],
        constants=tuple(constant for constant in constants if isinstance(constant, torch.Tensor)),
        placeholders=tuple(get_placeholder_info(gm.graph)),
        mutated_input_idxs=tuple(sorted(mutated)),
        compile_id=CompileContext.current_compile_id(),
    )


def end_step(device_index: int) -> None:
    """Tell the trees that a backward has run. Until then they keep its forward's results."""
    from torch._inductor.cudagraph_trees import get_manager

    if manager := get_manager(device_index, create_if_none_exists=False):
        manager.set_to_running_backward()
