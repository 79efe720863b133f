"""Cutting a graph into segments, each of which becomes one call.

Fusible work is put off until a node that stays on ATen needs it. A segment is then all that this node waits for,
so there is never a cycle, and nothing is computed much earlier than eager computes it. Results that are due soon
and can share the segment's reads, or its launch, ride along. Views and cheap values belong to no one segment: each
that needs them gets its own copy.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache

import torch
from torch import fx

from fx_fuser.compat.internals import OpOverload
from fx_fuser.ir.traversal import postorder
from fx_fuser.passes.convert.matmuls import MATMULS
from fx_fuser.passes.convert.sizes import hint
from fx_fuser.passes.graph.aliases import COPY, aliases, base_of, is_alias, is_unpacking, readers, written_by
from fx_fuser.passes.partition.collectives import overlapped_results, starts_collective

aten = torch.ops.aten

_LOOKAHEAD = 4  # a result is due once it is within this many calls to ATen
_SMALL_BYTES = 8 << 20  # a result that may be made a little early to save a launch
_TINY_BYTES = 64 << 10  # one that may be made as early as can be
_RELIEF = 4  # work is not put off once it holds this many times its results' bytes, so a sum of three still waits
_MAX_OPS = 600  # in a segment, which keeps the planning of a graph linear
_MAX_MATMULS = 12  # in a segment. Cuts by this count repeat with the layers, so equal layers still compile once.
_MAX_RECOMPUTED_OPS = 16
_CREATIONS = {aten.full, aten.full_like, aten.zeros, aten.ones, aten.new_zeros, aten.new_ones, aten.new_full}
_FREE = _CREATIONS | {aten.arange, aten.scalar_tensor, aten.zeros_like, aten.ones_like, aten._to_copy, aten.clone}


@dataclass(frozen=True, slots=True)
class Segment:
    """The nodes that become one call, and those of them whose values it returns."""

    nodes: tuple[fx.Node, ...]  # in the graph's order
    outputs: tuple[fx.Node, ...]


def partition(graph: fx.Graph, is_fusible: Callable[[fx.Node], bool]) -> list[fx.Node | Segment]:
    """The segments and the other nodes, in an order to run them in.

    Views and arithmetic on sizes are left out. They are to be made just before whatever needs them.
    """
    return list(_Partitioner(graph, is_fusible).steps())


def _count(node: fx.Node) -> int:
    """About how many elements the node's largest result has."""
    value = node.meta.get("val")
    tensors = value if isinstance(value, list | tuple) else [value]
    return max((math.prod(map(hint, x.shape)) for x in tensors if isinstance(x, torch.Tensor)), default=0)


def _bytes(node: fx.Node, at_most: float = math.inf) -> float:
    return min(_count(node), at_most) * getattr(node.meta.get("val"), "itemsize", 0)


def _device(node: fx.Node) -> torch.device:
    value = node.meta["val"]
    return next(x for x in (value if isinstance(value, list | tuple) else [value]) if x is not None).device


class _Partitioner:
    """One walk over a graph, which makes a segment whenever a node that stays on ATen needs fusible work."""

    def __init__(self, graph: fx.Graph, is_fusible: Callable[[fx.Node], bool]) -> None:
        self.nodes: list[fx.Node] = list(graph.nodes)
        self.place = {node: number for number, node in enumerate(self.nodes)}
        self.readers = cache(readers)  # the graph does not change meanwhile
        self.fusible = {node for node in self.nodes if node.op == "call_function" and is_fusible(node)}
        self.available: set[fx.Node] = set()  # in memory
        effects = (node for node in self.nodes if node not in self.fusible or node.target is COPY)
        needed = postorder(effects, lambda node: node.all_input_nodes)
        self.computed = self.fusible.difference(needed)  # part of some segment, or needed by nothing
        self.alive: list[tuple[int, int]] = []  # a heap of what is in memory: the places of its last reader and its own
        self.overdue: list[fx.Node] = []  # what eager has freed by now
        self.waits_for: dict[fx.Node, list[fx.Node]] = {}  # a write, and the readers of what it overwrites
        for node in self.nodes:
            for target in written_by(node):
                earlier = [reader for reader in self.readers(target) if self.place[reader] < self.place[node]]
                self.waits_for.setdefault(node, []).extend(earlier)
                on_aten = (alias for alias in aliases(target) if is_alias(alias) and alias not in self.fusible)
                if any(not self.fusible.isdisjoint(self.readers(alias)) for alias in on_aten):
                    self.fusible.discard(node)  # a kernel would get the tensor twice, and not know it
        self.volatile = {reader for earlier in self.waits_for.values() for reader in earlier}
        self.volatile.update(target for node in self.waits_for for target in written_by(node))

        self.deferred: set[fx.Node] = set()  # arithmetic on sizes
        self.ready: dict[fx.Node, int] = {}  # the place of the last call to ATen that a node must follow
        self.clock: dict[fx.Node, int] = {}  # how many such calls come before it
        calls, last_write = 0, -1
        for node in self.nodes:
            if self._is_size_arithmetic(node):
                self.deferred.add(node)
            if node in self.fusible or node in self.deferred:
                self.ready[node] = max([last_write, *(self.ready[other] for other in self._needs(node))])
            else:
                self.ready[node] = self.place[node] if node.op == "call_function" else -1
                calls += node.op == "call_function" and not is_unpacking(node)
                if node in self.waits_for or starts_collective(node):  # later work must not come before either
                    last_write = self.place[node]
            self.clock[node] = calls

    def steps(self) -> Iterator[fx.Node | Segment]:
        # Autocast converts each parameter, and each gradient back. Making these casts together saves launches, and
        # leaves the layers alike: 106 kernels for a 38-layer ResNet, against 143.
        casts = {node for node in self.nodes if self._is_movable_cast(node)}
        results = iter([node for node in self.nodes if self._is_result(node) and node not in casts])
        upcoming = next(results, None)
        due = [node for node in self.nodes if node in casts and self.ready[node] < 0]
        for node in sorted(self.nodes, key=lambda node: node.op not in ("placeholder", "get_attr")):
            if node in self.fusible or node in self.deferred:
                continue
            while upcoming and node.op != "placeholder" and self.clock[upcoming] <= self.clock[node] + _LOOKAHEAD:
                due.append(upcoming)
                upcoming = next(results, None)
            wanted = [base for other in self._needs(node) if (base := self._unmade_base(other))]
            wanted += self._relief(node)
            wanted += [x for x in overlapped_results(node) if x in self.fusible and x not in self.computed]
            if wanted or node.op == "output":
                due = [result for result in due if result not in self.available]
                yield from self._segments([*wanted, *self._riders(due, wanted, node)])
            self._make_available(node)
            yield node

    def _make_available(self, node: fx.Node) -> None:
        self.available.add(node)
        if node.op == "call_function":
            last_use = max((self.place[reader] for reader in self.readers(node)), default=0)
            heapq.heappush(self.alive, (last_use, self.place[node]))

    def _relief(self, caller: fx.Node) -> list[fx.Node]:
        """The results to make now because putting them off keeps far more memory alive than they take.

        A loss that is computed chunk by chunk would otherwise hold every chunk's logits until the end.
        """
        now = self.place[caller]

        def pending(node: fx.Node) -> list[fx.Node]:
            waiting = (x for x in self.readers(node) if x in self.fusible and x not in self.computed)
            return [reader for reader in waiting if self.place[reader] < now]

        while self.alive and self.alive[0][0] < now:
            self.overdue.append(self.nodes[heapq.heappop(self.alive)[1]])
        self.overdue = [node for node in self.overdue if pending(node)]
        held = sum(map(_bytes, self.overdue))
        if held <= _SMALL_BYTES:
            return []
        work = (node for node in postorder(self.overdue, pending) if node not in self.available)
        results = [x for x in work if x.target is COPY or any(self.place[r] >= now for r in self.readers(x))]
        return results if held >= _RELIEF * sum(map(_bytes, results)) else []

    def _is_size_arithmetic(self, node: fx.Node) -> bool:
        is_number = isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)
        measures = node.target in (aten.sym_size.int, aten.sym_stride.int)
        is_plain = measures or not (isinstance(node.target, OpOverload) or is_unpacking(node))
        return node.op == "call_function" and is_number and is_plain and self.fusible.isdisjoint(node.all_input_nodes)

    def _is_result(self, node: fx.Node) -> bool:
        """Whether a fusible node has to reach memory."""
        if node not in self.fusible or is_alias(node):
            return False
        return node.target is COPY or not all(self.fusible.issuperset(alias.users) for alias in aliases(node))

    def _is_movable_cast(self, node: fx.Node) -> bool:
        """Whether a cast can be made at the graph's start, or at its end, for next to no more memory."""
        if node.target is not aten._to_copy.default or not self._is_result(node) or _bytes(node) > _SMALL_BYTES:
            return False
        source = base_of(node.all_input_nodes[0])
        is_returned = [reader.op == "output" for reader in self.readers(node)]
        if source.op == "placeholder":
            return any(is_returned) or _bytes(node) <= _TINY_BYTES
        return all(is_returned) and source not in self.fusible and _bytes(source) <= _bytes(node)

    def _needs(self, node: fx.Node) -> list[fx.Node]:
        """What must run before a node: its operands, and the remaining readers of what it overwrites."""
        readers_left = (reader for reader in self.waits_for.get(node, ()) if reader not in self.computed)
        return [*node.all_input_nodes, *readers_left]

    def _unmade_base(self, node: fx.Node) -> fx.Node | None:
        """The fusible node that this one is, or is a view of, if that is not in memory yet."""
        while node in self.fusible and is_alias(node):
            node = node.all_input_nodes[0]
        return node if node in self.fusible and node not in self.available else None

    def _cone(self, targets: Iterable[fx.Node]) -> list[fx.Node]:
        """The targets and the fusible work that they still need. An op with several results gives them all."""

        def unmade(node: fx.Node) -> list[fx.Node]:
            return [x for x in self._needs(node) if x in self.fusible and x not in self.available]

        cone = postorder(targets, unmade)
        unpacked = [user for node in cone if not is_alias(node) for user in node.users if is_unpacking(user)]
        return sorted({*cone, *(user for user in unpacked if user in self.fusible)}, key=self.place.__getitem__)

    def _riders(self, due: list[fx.Node], wanted: list[fx.Node], caller: fx.Node) -> Iterator[fx.Node]:
        """The due results to make along with the `wanted` ones: those that are late, are small or share their reads."""
        touched = {x for node in self._cone(wanted) for x in (node, *node.all_input_nodes)}
        for result in due:
            if self.ready[result] >= self.place[caller]:
                continue
            if self.place[result] < self.place[caller] or _bytes(result) <= _SMALL_BYTES:
                yield result
            else:
                read = (x for node in self._cone([result]) for x in node.all_input_nodes)
                if any(x in touched and 2 * _count(x) >= _count(result) for x in read):
                    yield result

    def _segments(self, targets: list[fx.Node]) -> Iterator[Segment]:
        """The segments that make the targets: one for each device, cut every `_MAX_OPS` ops."""
        for device in dict.fromkeys(map(_device, targets)):
            wanted = {target for target in targets if _device(target) == device}
            chunks: list[list[fx.Node]] = [[]]
            ops = matmuls = 0
            for node in self._cone(wanted):
                ops += not (is_alias(node) or is_unpacking(node) or node.target is COPY)
                matmuls += node.target in MATMULS
                if node.target is COPY and node.args[0] in chunks[-1]:
                    # What it overwrites must be in memory first. Its new value goes with it, to be made in place.
                    end = chunks[-1].index(node.args[0]) + 1  # type: ignore[arg-type]
                    chunks[-1:] = chunks[-1][:end], chunks[-1][end:]
                    ops, matmuls = len(chunks[-1]), sum(x.target in MATMULS for x in chunks[-1])
                elif ops > _MAX_OPS or matmuls > _MAX_MATMULS:
                    chunks.append([])
                    ops, matmuls = 1, int(node.target in MATMULS)
                chunks[-1].append(node)
            for chunk in chunks:
                nodes = self._cone(node for node in chunk if node not in self.available and not is_alias(node))
                if segment := self._close(nodes, wanted):
                    yield segment

    def _close(self, nodes: list[fx.Node], wanted: set[fx.Node]) -> Segment | None:
        """Choose a segment's outputs: what is wanted now, and what later work needs and cannot cheaply redo."""
        self.computed.update(nodes)
        outputs = []
        for node in nodes:
            if is_alias(node) or not isinstance(node.meta["val"], torch.Tensor):
                continue
            later = [x for x in self.readers(node) if x not in self.computed and x not in self.available]
            if node in wanted or node.target is COPY or (later and not self._is_better_redone(node, later)):
                outputs.append(node)
                self._make_available(node)
        return Segment(tuple(nodes), tuple(outputs)) if outputs else None

    def _is_better_redone(self, node: fx.Node, later: list[fx.Node]) -> bool:
        """Whether computing a value again beats writing it and reading it back."""
        count, sources, seen, pending = _count(node), 0.0, {node}, [node]
        is_broadcast = any(_count(reader) > count for reader in later)
        ops = 0
        while pending:
            step = pending.pop()
            if step in self.available or step not in self.fusible:
                sources += _bytes(step, at_most=count)
                continue
            is_free = is_alias(step) or getattr(step.target, "overloadpacket", None) in _FREE
            is_pointwise = torch.Tag.pointwise in getattr(step.target, "tags", ())
            ops += not is_alias(step)
            if (
                step in self.volatile
                or ops > _MAX_RECOMPUTED_OPS
                or not (is_free or (is_pointwise and not is_broadcast))
            ):
                return False
            pending += [source for source in step.all_input_nodes if source not in seen]
            seen.update(step.all_input_nodes)
        return sources < 1.5 * _bytes(node)
