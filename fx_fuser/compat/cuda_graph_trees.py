"""Inductor's CUDA graph trees. They are imported on first use, because that takes a good part of a second."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._guards import CompileContext, TracingContext

Boxed = Callable[[list[Any]], Any]

_MANAGERS = "tree_manager_containers"  # kept for each thread, and handed on to autograd's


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


class Root:
    """An inference recording with nothing before it, replayed without the trees' search for it.

    That search is a third of their time on the host, which is what a small model's decoding step waits for.
    """

    def __init__(self, manager: Any) -> None:
        self._manager, self._node, self._mode = manager, manager.current_node, manager.mode
        self._function = self._node.wrapped_function.id
        self.inputs = self._node.reconstructed_inputs  # its integers are those that it was recorded for

    @classmethod
    def just_run(cls, run: Boxed, device_index: int) -> "Root | None":
        """The recording that the trees ran last, if that is a root and a recording of this function."""
        from torch._inductor.cudagraph_trees import CUDAGraphNode

        node = manager.current_node if (manager := _manager(device_index)) else None
        is_root = isinstance(node, CUDAGraphNode) and node.parent is None
        return cls(manager) if is_root and node.wrapped_function.model == run else None  # type: ignore[union-attr]

    def replay(self, inputs: list[Any]) -> Any:
        """The results, or None with the inputs untouched where the trees might not choose this recording."""
        manager, node = self._manager, self._node
        if node.graph is None or manager.in_recording or manager.in_warmup:
            return None
        if (before := manager.current_node) is not None and not before.children.get(self._function):
            manager.try_end_curr_execution()
        places = node.non_managed_static_input_idxs
        stays = torch._C._tensors_data_ptrs_at_indices_equal(inputs, node.static_input_data_ptrs, places)
        if manager.current_node is not None or not stays:
            return None
        manager.mode = self._mode
        return manager.execute_node(node, inputs)


def end_step(device_index: int) -> None:
    """Tell the trees that a backward has run. Until then they keep its forward's results."""
    if manager := _manager(device_index):
        manager.set_to_running_backward()


def _manager(device_index: int) -> Any:
    """This thread's trees, or None. Torch 2.11 fails if it is asked on a thread that only replays another's."""
    from torch._inductor.cudagraph_trees import get_manager, local

    has_trees = hasattr(local, _MANAGERS) or torch._C._is_key_in_tls(_MANAGERS)
    return get_manager(device_index, create_if_none_exists=False) if has_trees else None
