"""What we ask of AOTAutograd beyond its defaults. All of it is private to torch."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import fx
from torch._functorch import config
from torch._guards import TracingContext


def tangents_like_outputs(gm: fx.GraphModule) -> AbstractContextManager[Any]:
    """Expect each gradient in its output's layout. By default torch 2.11 expects a standard one, and copies to get it.

    That version would also expect a gradient to be expanded where its output is, and could not make it so.
    """
    values = (node.meta.get("example_value") for node in gm.graph.output_node().all_input_nodes)
    tensors = (x for x in values if isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.is_nested)
    is_safe = not any(x.requires_grad and _may_overlap_itself(x) for x in tensors)
    return config.patch(guess_tangent_strides_as_outputs=is_safe)


def keep_saved_tensors() -> None:
    """Decline the buffers that backward may overwrite. We never do, and they would forbid `retain_graph=True`."""
    if donated := _metadata().bw_donated_idxs:
        donated.clear()


def count_visible_outputs(gm: fx.GraphModule, role: str) -> int:
    """How many of a graph's outputs, from the first, reach the caller. The others go to autograd."""
    if role == "forward":
        return _metadata().num_forward
    return len(gm.graph.output_node().args[0]) if role == "inference" else 0


def _metadata() -> Any:
    return TracingContext.get().fw_metadata


def _may_overlap_itself(tensor: torch.Tensor) -> bool:
    """Symbolic layouts are never taken literally, so they do no harm."""
    if tensor._has_symbolic_sizes_strides:
        return False
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False
