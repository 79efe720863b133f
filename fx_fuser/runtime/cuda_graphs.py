"""Replaying graphs from recordings, with torch's CUDA graph trees.

The trees warm a graph up, record it once for each set of sizes, and share one memory pool among all recordings. An
input is either static, and then a new address means a new recording, or copied into the pool on each call.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from fx_fuser.compat import cuda_graph_trees as trees
from fx_fuser.compat.internals import OpOverload, is_mutating, tree_leaves
from fx_fuser.target import VECTOR_BYTES

aten = torch.ops.aten
_log = logging.getLogger(__name__)

Boxed = Callable[[list[Any]], Any]  # empties the list

_MOST_RECORDINGS = 128  # at one set of sizes; enough for a block that serves every layer of a deep model
_TRUSTED_SIZES = 4
_REMEMBERED_SIZES = 4096
_WRITES = (aten.copy_.default, aten._foreach_copy_.default)


def refusal(gm: fx.GraphModule, device_type: str = "cuda") -> str | None:
    """Why a replay of this ATen graph would not do what running it does."""
    if node := trees.first_unrecordable(gm):
        return f"{node.name} waits for the GPU, or has a size that depends on data"
    if len({device for device in _devices(gm.graph.nodes) if device.type == device_type}) != 1:
        return "it does not run on exactly one GPU"
    for node in gm.graph.nodes:
        if node.op == "get_attr" and isinstance(getattr(gm, str(node.target), None), fx.GraphModule):
            return "it holds another graph"
        ops = [op for op in (node.target, *node.args) if isinstance(op, OpOverload)]  # `auto_functionalized` wraps one
        if unsafe := [op for op in ops if torch.Tag.cudagraph_unsafe in op.tags]:  # type: ignore[attr-defined]
            return f"{unsafe[0]} is tagged cudagraph_unsafe"
        is_aten_write = is_mutating(node.target) and node.target.namespace == "aten"  # a custom op is recorded
        has_effects = is_aten_write or node.target is aten._linalg_check_errors.default
        if has_effects and node.target not in _WRITES:
            return f"{node.name} does work on the host"
        if isinstance(node.meta.get("val"), torch.SymFloat) and node.op == "placeholder":
            return f"{node.name} is a float that can change"
        if node.op == "output" and any(isinstance(x.meta.get("val"), torch.SymFloat) for x in node.all_input_nodes):
            return "it returns a float"
        if any(device.type != device_type for device in _devices([node])) and not _is_fixed_scalar(node):
            return f"{node.name} is not on the GPU"
    return None


class Recorder:
    """For one inference graph, or for a forward and its backward. A backward is replayed only if its forward is."""

    def __init__(self) -> None:
        self._device_index: int | None = None
        self._is_replaying = False

    def wrap(self, run: Boxed, gm: fx.GraphModule, role: str, mutated: set[int]) -> Boxed:
        """`run` computes the ATen graph `gm`, whose role is "inference", "forward" or "backward".

        `mutated` has the places of the inputs that it writes.
        """
        if reason := refusal(gm):
            _log.warning("fx_fuser runs one %s graph without CUDA graphs, because %s", role, reason)
            return partial(self._run_backward, run, None) if role == "backward" else run
        device_index = next(device.index for device in _devices(gm.graph.nodes) if device.type == "cuda")
        replay = _Replay(run, gm, role, device_index, mutated)
        if role == "backward":
            return partial(self._run_backward, run, replay)
        self._device_index = device_index

        recurrence = Recurrence()

        def forward(inputs: list[Any]) -> Any:
            self._is_replaying = recurrence.is_likely(_sizes(inputs)) and replay.takes(inputs)
            return replay(inputs) if self._is_replaying else run(inputs)

        return forward

    def _run_backward(self, run: Boxed, replay: "_Replay | None", inputs: list[Any]) -> Any:
        if self._is_replaying and replay and replay.takes(inputs):
            return replay(inputs)
        if self._device_index is not None:
            trees.end_step(self._device_index)
        return run(inputs)


class Recurrence:
    """A recording serves one set of sizes, and making it costs several plain runs. A position that grows with each
    token never comes back, so after the first few sets, a new one must be seen twice."""

    def __init__(self) -> None:
        self._admitted: set[tuple[int, ...]] = set()
        self._seen_once: set[tuple[int, ...]] = set()

    def is_likely(self, sizes: tuple[int, ...]) -> bool:
        if sizes not in self._admitted:
            if len(self._admitted) >= _TRUSTED_SIZES and sizes not in self._seen_once:
                if len(self._seen_once) >= _REMEMBERED_SIZES:
                    self._seen_once.clear()
                self._seen_once.add(sizes)
                return False
            self._admitted.add(sizes)
        return True


class _Replay:
    def __init__(self, run: Boxed, gm: fx.GraphModule, role: str, device_index: int, mutated: set[int]) -> None:
        static = trees.static_inputs(gm, role)
        self._run = run
        self._unmarked = sorted(mutated - static)
        self._recordings = Counter[tuple[int, ...]]()
        self._has_given_up = False
        self._tree: Boxed | None = None
        # A write to a copy would be lost, so what is mutated counts as static.
        self._plant = trees.tree_planter(gm, role, device_index, static | mutated, mutated)

    def takes(self, inputs: list[Any]) -> bool:
        """The trees copy what is misaligned, and cannot run inside a capture of the caller's own."""
        is_misaligned = any(inputs[place].data_ptr() % VECTOR_BYTES for place in self._unmarked)
        return not (self._has_given_up or is_misaligned or torch.cuda.is_current_stream_capturing())

    def __call__(self, inputs: list[Any]) -> Any:
        if self._tree is None:
            self._tree = self._plant(self._run_and_count, inputs)
        return self._tree(inputs)

    def _run_and_count(self, inputs: list[Any]) -> Any:
        if torch.cuda.is_current_stream_capturing():
            sizes = _sizes(inputs)
            self._recordings[sizes] += 1
            if self._recordings[sizes] == _MOST_RECORDINGS:
                _log.warning("fx_fuser stops recording a graph, because its parameters or mutated inputs keep moving")
                self._has_given_up = True
        return self._run(inputs)


def _sizes(inputs: list[Any]) -> tuple[int, ...]:
    return tuple(size for size in inputs if isinstance(size, int))


def _devices(nodes: Iterable[fx.Node]) -> set[torch.device]:
    """Attention traces its random state as a meta tensor."""
    values = tree_leaves([node.meta.get("val") for node in nodes])
    return {value.device for value in values if isinstance(value, Tensor) and not value.is_meta}


def _is_fixed_scalar(node: fx.Node) -> bool:
    """Whether a CPU tensor is a constant that kernels take by value."""
    is_constant = node.op == "get_attr" or node.target in (aten.lift_fresh_copy.default, aten.scalar_tensor.default)
    by_value = (
        user.target is aten.lift_fresh_copy.default or torch.Tag.pointwise in getattr(user.target, "tags", ())
        for user in node.users
    )
    return is_constant and node.meta["val"].dim() == 0 and all(by_value)
