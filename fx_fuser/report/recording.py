"""Calling a function and noting what runs.

Notes are taken at run time, because compiling does not tell how often a graph runs, or which variant serves a call.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, is_dataclass
from types import CodeType
from typing import Any

import torch
from torch import fx
from torch.autograd.graph import GradientEdge

from fx_fuser.compat.dynamo_cache import compiled_aside, graph_break_of
from fx_fuser.compat.internals import autograd_number, next_autograd_number, tree_leaves
from fx_fuser.frontend.captured import compile_captured
from fx_fuser.frontend.graph import FusedGraph, FusedSegment
from fx_fuser.frontend.observer import Observer
from fx_fuser.options import Options, Settings
from fx_fuser.report.describe import describe
from fx_fuser.report.launches import Served, served
from fx_fuser.report.lines import is_torchs
from fx_fuser.report.steps import Fallback, GraphRun, SourceLine

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Invocation:
    """A function, and the arguments to call it with."""

    fn: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    @property
    def name(self) -> str:
        return str(getattr(self.fn, "__name__", type(self.fn).__name__))


@dataclass(frozen=True, slots=True)
class _Note:
    """One run of a graph, with what served each of its segments."""

    role: str
    fused: FusedGraph | str  # or why the whole graph ran on ATen
    graph_break: str | None
    segments: list[Served | None] = field(default_factory=list)


@contextmanager
def recording(invocation: Invocation) -> Iterator[Callable[[], tuple[GraphRun, ...]]]:
    """Gives a function that makes the call, with its backward, and returns what ran."""
    notes: list[_Note] = []

    def backend(gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        return compile_captured(gm, example_inputs, Settings.resolve(Options()), _observer(graph_break_of(gm), notes))

    skipped: list[GraphRun] = []

    def note_skipped(code: CodeType, reason: str) -> None:
        if not is_torchs(code.co_filename):
            line = SourceLine(code.co_filename, code.co_firstlineno, f"def {code.co_name}")
            step = Fallback(op=f"the function {code.co_name}", reason=f"Dynamo skipped it: {reason}", lines=(line,))
            skipped.append(GraphRun("skipped", (step,)))

    with compiled_aside(invocation.fn, backend, note_skipped) as call:

        def run() -> tuple[GraphRun, ...]:
            notes.clear()
            first_node = next_autograd_number()
            results = call(*invocation.args, **invocation.kwargs)
            if not any(note.role == "backward" for note in notes):  # a training step runs its own
                _run_backward(results, first_node)
            return (*map(_graph_run, notes), *skipped)

        yield run


def _graph_run(note: _Note) -> GraphRun:
    if isinstance(note.fused, str):
        return GraphRun(note.role, (Fallback(op="the whole graph", reason=note.fused),), note.graph_break)
    return GraphRun(note.role, describe(note.fused, note.segments), note.graph_break)


def _observer(graph_break: str | None, notes: list[_Note]) -> Observer:
    """One that starts a note on each run of a graph, and adds to it after each segment."""
    stack: list[tuple[_Note, Iterator[FusedSegment]]] = []  # a body runs within its graph

    def note(role: str, fused: FusedGraph | str) -> None:
        notes.append(_Note(role, fused, None if role in ("backward", "body") else graph_break))

    @contextmanager
    def running(role: str, fused: FusedGraph) -> Iterator[None]:
        note(role, fused)
        stack.append((notes[-1], (step for step in fused.steps if isinstance(step, FusedSegment))))
        try:
            yield
        finally:
            stack.pop()

    def segment_ran(arguments: Sequence[Any]) -> None:
        current, segments = stack[-1]
        current.segments.append(served(next(segments), arguments))

    return Observer(running=running, segment_ran=segment_ran, ran_on_aten=note)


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
