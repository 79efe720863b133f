"""Calling a function and noting what runs.

Notes are taken at run time, because compiling does not tell how often a graph runs, or which variant serves a call.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import torch
from torch import fx
from torch.autograd.graph import GradientEdge

from fx_fuser.backend import compile_module
from fx_fuser.compat.internals import autograd_number, next_autograd_number, tree_leaves
from fx_fuser.frontend.graph import FusedGraph, FusedSegment
from fx_fuser.options import Options
from fx_fuser.report.describe import describe
from fx_fuser.report.isolation import compiled_aside, graph_break_of
from fx_fuser.report.launches import Served, served
from fx_fuser.report.steps import Fallback, GraphRun

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Invocation:
    fn: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    @property
    def name(self) -> str:
        return str(getattr(self.fn, "__name__", type(self.fn).__name__))


@dataclass(frozen=True, slots=True)
class _Note:
    role: str
    fused: FusedGraph | None  # None if the backend left the graph alone
    graph_break: str | None
    segments: list[Served | None] = field(default_factory=list)


@contextmanager
def recording(invocation: Invocation) -> Iterator[Callable[[], tuple[GraphRun, ...]]]:
    """Gives a function that makes the call, with its backward, and returns what ran."""
    notes: list[_Note] = []

    def backend(gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        roles: list[str] = []
        graph_break = graph_break_of(gm)

        def observe(role: str, fused: FusedGraph) -> None:
            roles.append(role)
            _instrument(role, fused, None if role == "backward" else graph_break, notes)

        compiled = compile_module(gm, example_inputs, Options(), observe)

        def untouched(*inputs: Any) -> Any:
            if any(isinstance(x, torch.Tensor) and x.dim() for x in inputs):
                notes.append(_Note("inference", None, graph_break))
            return compiled(*inputs)

        return compiled if roles else untouched

    with compiled_aside(invocation.fn, backend) as call:

        def run() -> tuple[GraphRun, ...]:
            notes.clear()
            first_node = next_autograd_number()
            results = call(*invocation.args, **invocation.kwargs)
            if not any(note.role == "backward" for note in notes):  # a training step runs its own
                _run_backward(results, first_node)
            return tuple(map(_graph_run, notes))

        yield run


def _graph_run(note: _Note) -> GraphRun:
    if note.fused is None:
        reason = "it has no CUDA tensor, and FX_FUSER_EMULATE is not set"
        return GraphRun(note.role, (Fallback(op="the whole graph", reason=reason),), note.graph_break)
    return GraphRun(note.role, describe(note.fused, note.segments), note.graph_break)


def _instrument(role: str, fused: FusedGraph, graph_break: str | None, notes: list[_Note]) -> None:
    """Make the graph start a note on each run, and add to it after each segment."""

    def start_note() -> _Note:
        notes.append(note := _Note(role, fused, graph_break))
        return note

    def note_segment(note: _Note, place: int, *arguments: Any) -> None:
        note.segments.append(served(segments[place], arguments))

    graph = fused.graph
    segments = [step for step in fused.steps if isinstance(step, FusedSegment)]
    by_name = {node.name: node for node in graph.nodes}
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        note = graph.call_function(start_note)
    for place, step in enumerate(segments):
        call = by_name[step.segment.outputs[0].name].all_input_nodes[0]
        with graph.inserting_after(call):
            graph.call_function(note_segment, (note, place, *call.args))


def _run_backward(results: Any, first_node: int) -> None:
    """Differentiate the call alone: stop at leaves, and at autograd nodes that are older than the call."""

    def is_ours(node: Any) -> bool:
        return not hasattr(node, "variable") and autograd_number(node) >= first_node

    roots = [x for x in _tensors(results) if x.grad_fn and is_ours(x.grad_fn)]
    pending: list[Any] = [root.grad_fn for root in roots]
    seen, ends = set(pending), {}
    while pending:
        for node, number in pending.pop().next_functions:
            if node is not None and not is_ours(node):
                ends[node, number] = GradientEdge(node, number)
            elif node is not None and node not in seen:
                seen.add(node)
                pending.append(node)
    if any(node.name() == "CheckpointFunctionBackward" for node in seen):
        _log.warning("the report has no backward, because a reentrant checkpoint cannot run one without changing .grad")
    elif ends:
        has_history = any(not hasattr(node, "variable") for node, _ in ends)
        seeds = [torch.ones_like(root) for root in roots]
        torch.autograd.grad(roots, list(ends.values()), seeds, retain_graph=has_history, allow_unused=True)


def _tensors(results: Any) -> Iterator[torch.Tensor]:
    for leaf in tree_leaves(results):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif is_dataclass(leaf) and not isinstance(leaf, type):
            yield from _tensors([getattr(leaf, member.name, None) for member in fields(leaf)])
