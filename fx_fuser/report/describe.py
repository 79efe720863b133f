"""From a graph that has run to its steps: launches, library calls and fallbacks."""

from collections.abc import Iterable, Sequence

import torch
from torch import fx

from fx_fuser.codegen.library import LibraryLaunch
from fx_fuser.compat.internals import tree_leaves
from fx_fuser.frontend.graph import FusedGraph, FusedSegment, op_name
from fx_fuser.ir.loop.scalars import Buffer
from fx_fuser.passes.convert.matmuls import MANY_ROWS
from fx_fuser.passes.convert.registry import has_rule
from fx_fuser.passes.graph.aliases import is_alias, is_unpacking, readers, written_by
from fx_fuser.passes.graph.bodies import CONTROL_FLOW, RUNS_AS, higher_order_name
from fx_fuser.passes.graph.foreign import called_op
from fx_fuser.passes.graph.library import is_library_call
from fx_fuser.report.launches import Served, bytes_moved, cuts_within, flops_of, origins
from fx_fuser.report.lines import source_lines
from fx_fuser.report.steps import Fallback, KernelLaunch, LibraryCall, Step

aten = torch.ops.aten

_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}


def describe(fused: FusedGraph, served: Sequence[Served | None]) -> tuple[Step, ...]:
    """`served` says what ran for each of the graph's segments."""
    description, remaining = _Description(fused), iter(served)
    for step in fused.steps:
        if isinstance(step, FusedSegment):
            description.add_segment(step, next(remaining))
        elif RUNS_AS in step.meta and higher_order_name(step) in CONTROL_FLOW:
            continue  # each run of its body is a graph in the report
        elif step.op == "call_function" and computes(step):
            description.add_call(step, fused.refusals.get(step, "it writes to a tensor that has other views"))
    return tuple(description.steps)


class _Description:
    """The steps of one graph as they are collected, each with the steps whose results it reads."""

    def __init__(self, fused: FusedGraph) -> None:
        self.steps: list[Step] = []
        self._makers: dict[fx.Node, set[int]] = {}  # the steps that wrote each value
        self._unfused = {step for step in fused.steps if isinstance(step, fx.Node)}

    def add_call(self, node: fx.Node, reason: str) -> None:
        op, lines, after = str(called_op(node)), source_lines([node]), self._makers_of(node.all_input_nodes)
        self._makers[node] = {len(self.steps)}
        if _is_library_call(node):
            self.steps.append(
                LibraryCall(op=op, reason=reason if has_rule(node.target) else None, lines=lines, after=after)
            )
        else:
            self.steps.append(Fallback(op=op, reason=reason, lines=lines, after=after))

    def add_segment(self, step: FusedSegment, served: Served | None) -> None:
        if served is None:
            for node in filter(computes, step.segment.nodes):
                self.add_call(node, f"its segment failed to compile: {step.compiled.failure}")
            return
        arguments, launches = step.conversion.arguments, served.program.steps
        results = {
            ("in", output.into.position) if output.into else ("out", number): node
            for number, (node, output) in enumerate(zip(step.segment.outputs, step.conversion.fusion.outputs))  # noqa: B905
        }
        writers: dict[Buffer, set[int]] = {}
        for place, (launch, nodes) in enumerate(zip(launches, origins(step, served), strict=True)):
            reads = [buffer for part in launch.parts for buffer in part.reads]
            writes = [buffer for part in launch.parts for buffer in part.writes]
            outside = self._makers_of(arguments[buffer.number] for buffer in reads if buffer.role == "in")
            after = {*outside, *(writer for buffer in reads + writes for writer in writers.get(buffer, ()))}
            made = [results[key] for buffer in writes if (key := (buffer.role, buffer.number)) in results]
            for buffer in writes:
                writers.setdefault(buffer, set()).add(len(self.steps))
            for node in made:
                self._makers.setdefault(node, set()).add(len(self.steps))
            if isinstance(launch, LibraryLaunch):
                op, lines = f"aten.{launch.function}.default", source_lines(nodes)
                cut = served.program.plan.cuts.get(writes[0])
                self.steps.append(
                    LibraryCall(op=op, reason=cut.reason if cut else MANY_ROWS, lines=lines, after=tuple(sorted(after)))
                )
                continue
            schedules = [body.schedule for body in launch.bodies]
            kernel = KernelLaunch(
                name=launch.kernel.name,
                scheduler="+".join(dict.fromkeys(schedule.scheduler for schedule in schedules)),
                source=launch.kernel.source,
                bytes=bytes_moved(launch, served.facts),
                flops=flops_of(launch, served.facts),
                ops=tuple(dict.fromkeys(op_name(node) for node in nodes if not is_alias(node))),
                schedules=tuple(dict.fromkeys(map(str, schedules))),
                blocks=served.facts.hint(launch.blocks),
                threads=launch.kernel.threads,
                cuts=tuple(dict.fromkeys([*cuts_within(served.program, place), *self._cuts_after(step, made)])),
                lines=source_lines(nodes or made),
                after=tuple(sorted(after)),
            )
            self.steps.append(kernel)

    def _cuts_after(self, step: FusedSegment, results: Sequence[fx.Node]) -> Iterable[str]:
        inside = set(step.segment.nodes)
        for result in results:
            if written_by(result):
                yield "it updates an input in place"
            for reader in readers(result):
                if reader.op == "output":
                    yield "the graph returns its result, or saves it for backward"
                elif reader in self._unfused:
                    kind = "is a library call" if _is_library_call(reader) else "stays on ATen"
                    yield f"{reader.target} reads its result, and {kind}"
                elif reader not in inside:
                    yield "a later segment reads its result, which costs less than computing it again"

    def _makers_of(self, nodes: Iterable[fx.Node]) -> tuple[int, ...]:
        """Looks through views, and through whatever else is no step."""
        found: set[int] = set()
        pending = list(nodes)
        while pending:
            node = pending.pop()
            if node in self._makers:
                found |= self._makers[node]
            elif _tensors(node):
                pending += node.all_input_nodes[:1]
        return tuple(sorted(found))


def _is_library_call(node: fx.Node) -> bool:
    """A checkpoint wraps a seeded op, such as attention, to save and restore the generator's state."""
    return RUNS_AS in node.meta or is_library_call(called_op(node))


def computes(node: fx.Node) -> bool:
    """False for views, sizes, asserts, allocations, our own bookkeeping, and the host's work on scalars."""
    if is_alias(node) or is_unpacking(node) or getattr(node.target, "namespace", None) == "fx_fuser":
        return False
    if getattr(node.target, "overloadpacket", None) in _ALLOCATIONS:
        return False
    unpacked = filter(is_unpacking, node.users)  # a checkpoint's wrapper has no example of its own
    results = [tensor for changed in (node, *unpacked, *written_by(node)) for tensor in _tensors(changed)]
    operands = [tensor for source in node.all_input_nodes for tensor in _tensors(source)]
    if all(tensor.device.type == "cpu" and tensor.dim() == 0 for tensor in results + operands):
        return bool(results) and not any(x.is_cuda for other in node.graph.nodes for x in _tensors(other))
    return bool(results)


def _tensors(node: fx.Node) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(node.meta.get("val")) if isinstance(leaf, torch.Tensor)]
