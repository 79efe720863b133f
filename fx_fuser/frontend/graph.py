"""From a functional ATen graph to one that calls kernels: partition, convert, compile, replace."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from fx_fuser.compat.gc import collector_paused
from fx_fuser.compile.failures import report_failure
from fx_fuser.compile.segment import CompiledSegment, Family, Request, prepare
from fx_fuser.frontend.overlap import overlaps
from fx_fuser.ir.tensor.nodes import Fusion
from fx_fuser.options import Options, Settings
from fx_fuser.passes import pipeline
from fx_fuser.passes.convert import Conversion, Converter
from fx_fuser.passes.convert.matmuls import MANY_ROWS
from fx_fuser.passes.partition import Segment, partition
from fx_fuser.passes.partition.matmuls import with_leading_matmuls
from fx_fuser.passes.replace import FunctionStep, replace
from fx_fuser.runtime.arguments import read_size
from fx_fuser.runtime.devices import device_of
from fx_fuser.target import HOPPER


@dataclass(frozen=True, slots=True)
class FusedSegment:
    """A segment at each stage: its FX nodes, their fusion, and what runs it."""

    segment: Segment
    conversion: Conversion
    compiled: CompiledSegment  # shared by the segments of a graph that have the same structure


@dataclass(frozen=True, slots=True)
class FusedGraph:
    """A graph with a call in each segment's place, and what a report needs to say how that came about."""

    graph: fx.Graph  # what to run
    steps: tuple[fx.Node | FusedSegment, ...]  # the same, in terms of the graph that came in
    refusals: dict[fx.Node, str]  # why each node that stays on ATen does


@dataclass(frozen=True, slots=True)
class SegmentPool:
    """The segments compiled so far, so that equal layers compile once. Graphs with the same symbols can share one."""

    compiled: dict[tuple[Fusion, torch.device], CompiledSegment] = field(default_factory=dict)
    family: Family = field(default_factory=Family)
    told: set[CompiledSegment] = field(default_factory=set)  # those that know of the overlap at some call


def fuse_graph(
    graph: fx.Graph, options: Options, guarded: bool, build: Callable[[list[Request]], None] = prepare
) -> FusedGraph:
    """`fuse_segments` for a graph that stands alone. `build` may put the building of its kernels off."""
    fused, unbuilt = fuse_segments(graph, pipeline.Context(Settings.resolve(options)), guarded)
    build(unbuilt)
    return fused


@collector_paused()
def fuse_segments(
    graph: fx.Graph, context: pipeline.Context, guarded: bool, pool: SegmentPool | None = None
) -> tuple[FusedGraph, list[Request]]:
    """The graph with a call for each segment, and the variants to build for its traced sizes.

    With `guarded`, the caller vouches for each call's dtypes, devices and shapes.
    """
    options = context.settings.options
    pipeline.apply(pipeline.FUNCTIONAL, graph, context)
    converter = Converter(graph, exact_math=options.exact_math, device_type=context.settings.device_type)
    calls = (node for node in graph.nodes if node.op == "call_function")
    refusals = {node: reason for node in calls if (reason := _refusal(converter, node))}

    pool = pool or SegmentPool()
    compiled, family, hints = pool.compiled, pool.family, dict[Hashable, int]()
    steps: list[fx.Node | FusedSegment] = []
    for step in _cut(graph, converter, refusals):
        if isinstance(step, fx.Node):
            steps.append(step)
            continue
        try:
            conversion = converter.convert(step.nodes, step.outputs)
        except Exception as error:
            report_failure(error, None)
            refusals.update(dict.fromkeys(step.nodes, f"its segment failed to compile: {error}"))
            steps += step.nodes
            continue
        key = conversion.fusion, step.outputs[0].meta["val"].device
        if key not in compiled:
            labels = {value: op_name(node) for value, node in conversion.origins.items()}
            compiled[key] = CompiledSegment(*key, options, labels, guarded)
        examples = [argument.meta["val"] for argument in conversion.arguments]
        sizes = [read_size(source, examples).node for source in compiled[key].sources.values()]
        family.add(compiled[key], [size.expr for size in sizes])
        hints |= {size.expr: int(size.hint) for size in sizes if size.hint is not None}
        steps.append(FusedSegment(step, conversion, compiled[key]))
    _tell_overlaps(graph, steps, guarded and context.role in ("inference", "forward"), pool.told)
    running = replace([step if isinstance(step, fx.Node) else _call(step) for step in steps])
    return FusedGraph(running, tuple(steps), refusals), family.requests_at(hints)


def _cut(graph: fx.Graph, converter: Converter, refusals: Mapping[fx.Node, str]) -> list[fx.Node | Segment]:
    def is_fusible(node: fx.Node) -> bool:
        return node not in refusals

    def may_tile(node: fx.Node) -> bool:
        is_large = refusals.get(node) is MANY_ROWS and converter.may_tile(node)
        return is_large and device_of(node.meta["val"].device).target.arch == HOPPER

    return with_leading_matmuls(partition(graph, is_fusible), may_tile, is_fusible)


def _tell_overlaps(
    graph: fx.Graph, steps: Sequence[fx.Node | FusedSegment], strides_are_guarded: bool, told: set[CompiledSegment]
) -> None:
    """Give each compiled segment the overlap that holds at all its calls, so that equal layers still compile once."""
    fused = [step for step in steps if isinstance(step, FusedSegment)]
    plain = [step.segment if isinstance(step, FusedSegment) else step for step in steps]
    found = overlaps(graph, plain, [step.conversion for step in fused], strides_are_guarded)
    for step, overlap in zip(fused, found, strict=True):
        step.compiled.overlap = overlap & step.compiled.overlap if step.compiled in told else overlap
        told.add(step.compiled)


def op_name(node: fx.Node) -> str:
    """The op that the user's program ran, which a decomposition may have taken apart."""
    target = node.meta.get("original_aten") or node.target
    return getattr(getattr(target, "overloadpacket", target), "__name__", str(target))


def _refusal(converter: Converter, node: fx.Node) -> str | None:
    try:
        return converter.refusal(node)
    except Exception as error:
        report_failure(error, None)
        return f"its rule failed with {type(error).__name__}: {error}"


def _call(step: FusedSegment) -> FunctionStep:
    compiled = step.compiled

    def fused(*arguments: Any) -> tuple[torch.Tensor, ...]:
        return compiled.run(*arguments)

    fused.segment = compiled  # type: ignore[attr-defined]  # emitted text calls it directly
    return FunctionStep(fused, step.conversion.arguments, step.segment.outputs, in_pairs=True)
