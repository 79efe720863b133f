"""Replaying graphs from recordings, with torch's CUDA graph trees.

The trees warm a graph up, record it once for each set of sizes, and share one memory pool among all recordings. An
input is either static, and then a new address means a new recording, or copied into the pool on each call.
"""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fx_fuser.compat import cuda_graph_trees as trees
from fx_fuser.target import VECTOR_BYTES

_log = logging.getLogger(__name__)

Boxed = Callable[[list[Any]], Any]  # empties the list

_MOST_RECORDINGS = 128  # at one set of sizes; enough for a block that serves every layer of a deep model
_TRUSTED_SIZES = 4
_REMEMBERED_SIZES = 4096


@dataclass(frozen=True, slots=True)
class Stretch:
    """What a recording must know of the calls that it holds. The sets have places among their inputs."""

    device_index: int
    static: frozenset[int]  # parameters, buffers and what the user marked
    written: frozenset[int]  # by any part of the graph. A write to a copy would be lost, so these count as static.
    mutated: frozenset[int]  # by these calls
    names: tuple[str, ...]  # of the inputs, and
    stack_traces: tuple[str | None, ...]  # of the results, for torch's messages


class Recorder:
    """For one inference graph, or for a forward and its backward. A backward is replayed only if its forward is."""

    def __init__(self) -> None:
        self.has_replayed = False
        self._device_index: int | None = None

    def replaying(self, run: Boxed, stretch: Stretch, role: str, constants: Sequence[torch.Tensor]) -> "_Replay":
        """An object whose `run` does what this one does, for a stretch of a graph with this role."""
        self._device_index = stretch.device_index
        return _Replay(self, run, stretch, role, constants)

    def ending_step(self, backward: Boxed) -> Boxed:
        def run(inputs: list[Any]) -> Any:
            results = backward(inputs)
            if self._device_index is not None:
                trees.end_step(self._device_index)
            return results

        return run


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
    """A stretch of a graph that is recorded and then replayed."""

    def __init__(
        self, recorder: Recorder, run: Boxed, stretch: Stretch, role: str, constants: Sequence[torch.Tensor]
    ) -> None:
        self._recorder, self._run, self._role, self._device_index = recorder, run, role, stretch.device_index
        self._roots: dict[tuple[int, ...], trees.Root] = {}  # by their sizes
        self._unmarked = sorted(stretch.written - stretch.static)
        self._recurrence, self._recordings = Recurrence(), Counter[tuple[int, ...]]()
        self._integers: list[int] | None = None  # their places among the inputs
        self._has_given_up = False
        self._tree: Boxed | None = None
        self._plant = trees.tree_planter(
            role,
            stretch.device_index,
            static=stretch.static | stretch.written,
            mutated=stretch.mutated,
            names=stretch.names,
            stack_traces=stretch.stack_traces,
            constants=constants,
        )

    def run(self, inputs: list[Any]) -> Any:
        sizes = self._sizes(inputs)
        if self._role == "backward":
            replays = self._recorder.has_replayed and self._takes(inputs)
        else:
            replays = self._recorder.has_replayed = self._recurrence.is_likely(sizes) and self._takes(inputs)
        if not replays:
            return self._run(inputs)
        if (root := self._roots.get(sizes)) and (results := root.replay(inputs)) is not None:
            return results
        if self._tree is None:
            self._tree = self._plant(self._run_and_count, inputs)
        results = self._tree(inputs)
        if self._role == "inference" and (root := trees.Root.just_run(self._run_and_count, self._device_index)):
            self._roots[self._sizes(root.inputs)] = root
        return results

    def _takes(self, inputs: list[Any]) -> bool:
        """The trees copy what is misaligned, and cannot run inside a capture of the caller's own."""
        is_misaligned = any(inputs[place].data_ptr() % VECTOR_BYTES for place in self._unmarked)
        return not (self._has_given_up or is_misaligned or torch.cuda.is_current_stream_capturing())

    def _sizes(self, inputs: list[Any]) -> tuple[int, ...]:
        if self._integers is None:
            self._integers = [place for place, x in enumerate(inputs) if isinstance(x, int)]
        return tuple([inputs[place] for place in self._integers])

    def _run_and_count(self, inputs: list[Any]) -> Any:
        if torch.cuda.is_current_stream_capturing():
            sizes = self._sizes(inputs)
            self._recordings[sizes] += 1
            if self._recordings[sizes] == _MOST_RECORDINGS:
                _log.warning("fx_fuser stops recording a graph, because its parameters or mutated inputs keep moving")
                self._has_given_up = True
        return self._run(inputs)
