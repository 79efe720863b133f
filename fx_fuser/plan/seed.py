"""The first plan: a part of its own for each output and each stored value."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import count

import torch

from fx_fuser.ir import index as ix
from fx_fuser.ir.facts import Facts
from fx_fuser.ir.index import Shape, Symbol
from fx_fuser.ir.layout import contiguous_strides, dense_strides, span
from fx_fuser.ir.loop import scalars as sc
from fx_fuser.ir.loop.part import Part
from fx_fuser.ir.loop.scalars import Buffer, Scalar
from fx_fuser.ir.tensor import build, nodes
from fx_fuser.ir.tensor.nodes import Fusion, Node
from fx_fuser.ir.tensor.value import Value
from fx_fuser.plan.access import memory_order
from fx_fuser.plan.domain import Axes
from fx_fuser.plan.inline import Home, Inliner, checked
from fx_fuser.plan.sorting import Entries, Stages, sorting_part
from fx_fuser.plan.storage import WIDE_CONCAT, first_stages, generated_side, pads_rows, reduced_count, stored_nodes


class Seed:
    """The parts that merging starts from, in dependency order.

    The new contents of a mutated input go to a temporary, and `write_backs` copies each to its input.
    """

    def __init__(self, fusion: Fusion, misaligned: Collection[int], axes: Axes, facts: Facts) -> None:
        self.parts: list[Part] = []
        self.write_backs: list[Part] = []
        self.scatter_copies: list[tuple[Buffer, Buffer]] = []  # from one scatter's temporary to the next one's buffer
        self._axes, self._facts, self._temporaries = axes, facts, count()
        self._homes: dict[Node, Home] = {}
        for given in fusion.inputs:
            if given.strides is not None:
                size, aligned = span(given.shape, given.strides), given.position not in misaligned
                self._homes[given] = Home(Buffer("in", given.position, given.dtype, size, aligned), given.strides)

        targets: dict[Node, list[Home]] = {}
        for number, output in enumerate(fusion.outputs):
            targets.setdefault(output.value, []).append(self._home_of(number, output))
        self._scatter_strides = {node: homes[0].strides for node, homes in targets.items()}
        for node in reversed(fusion.nodes):  # a run of scatters is laid out like its last, to share that one's buffer
            if isinstance(node, nodes.Scatter):
                strides = self._scatter_strides.setdefault(node, contiguous_strides(node.shape))
                self._scatter_strides.setdefault(node.operands[0], strides)
        stored, self._first_stages = stored_nodes(fusion, facts), first_stages(fusion, facts)
        for node in fusion.nodes:
            homes = targets.get(node, [])
            if 0 in node.shape:
                continue
            if isinstance(node, nodes.Sort):
                self._sort(node, fusion, targets)
            elif node in stored:
                self._homes[node] = self._compute(node, homes.pop(0) if homes else None)
            for home in homes:
                self._copy(node, home)

    def _home_of(self, number: int, output: nodes.Output) -> Home:
        """Where an output is written. For a mutated input that is a temporary, and its write-back is added."""
        node = output.value
        if output.into is None:
            return Home(Buffer("out", number, node.dtype, span(node.shape, output.strides), True), output.strides)
        final = self._homes[output.into]
        home = self._temporary(node, final.strides)
        if 0 not in node.shape:
            axes, index = self._axes.over(node.shape)
            value = sc.load(home.buffer, home.offset(index))
            self.write_backs.append(Part(axes, (sc.store(final.buffer, final.offset(index), value),)))
        return home

    def _temporary(self, node: Node, strides: Shape) -> Home:
        return Home(Buffer("tmp", next(self._temporaries), node.dtype, span(node.shape, strides), True), strides)

    def _compute(self, node: Node, home: Home | None) -> Home:
        """Add the parts that store a node, in `home` or else in a new temporary, and return where it lies."""
        if isinstance(node, nodes.Scatter):
            return self._scatter(node, home or self._temporary(node, self._scatter_strides[node]))
        is_result = home is not None and home.buffer.role == "out"
        if isinstance(node, nodes.Concat) and (len(node.operands) > WIDE_CONCAT or (is_result and pads_rows(node))):
            return self._pieces(node, home or self._temporary(node, contiguous_strides(node.shape)))
        side = generated_side(node, self._facts) if isinstance(node, nodes.MatMul) else None
        if isinstance(node, nodes.MatMul) and side is None:
            return self._library_call(node, home or self._temporary(node, contiguous_strides(node.shape)))
        inliner = Inliner(self._homes)
        if isinstance(node, nodes.Reduce) and node in self._first_stages:
            inliner.computed[node] = None
            node = self._second_stage(node, self._first_stages[node])
        axes, index = self._axes.over(node.shape)
        if isinstance(node, nodes.Reduce) and reduced_count(node) not in (0, 1):
            reduced, _ = self._axes.over([node.operands[0].shape[axis] for axis in node.axes])
            value, axes = inliner.reduction(node, index, reduced), axes + reduced
        elif isinstance(node, nodes.MatMul) and side is not None and reduced_count(node) not in (0, 1):
            k = self._axes.new(reduced_count(node))
            value, axes = inliner.matmul(node, index, k, side), (*axes, k)
            home = home or self._temporary(node, contiguous_strides(node.shape))
        elif isinstance(node, nodes.Scan):
            inliner.computed[node] = None
            value = inliner.value(node.operands[0], index)
            for axis in ix.symbols(index[node.axis]):
                value = sc.Prefix(node.dtype, (value,), node.reducer, axis)
        else:
            value = inliner.value(node, index)
        home = home or self._temporary(node, self._strides_like_sources(node.shape, index, axes, value))
        self._add(axes, sc.store(home.buffer, home.offset(index), value), inliner)
        return home

    def _library_call(self, node: nodes.MatMul, home: Home) -> Home:
        """Add the part that stands for a call to the library. It keeps all its axes, even those of one element."""
        axes = tuple(map(self._axes.new, (*node.shape, reduced_count(node))))
        *batch, m, n, k = (axis.expr for axis in axes)
        indices = ((*batch, m, k), (*batch, k, n), (*batch, m, n))
        loads = tuple(self._strided(x, index, axes) for x, index in zip(node.operands, indices, strict=False))
        product = sc.LibraryProduct(node.dtype, loads, node.alpha, node.beta)
        self.parts.append(Part(axes, (sc.store(home.buffer, home.offset(indices[2]), product),), (node,)))
        return home

    def _strided(self, node: Node, index: Shape, axes: Sequence[Symbol]) -> Scalar:
        """The node's element as a load with a stride along each axis. If it is no such view, it is stored first."""
        value = Inliner(self._homes).value(node, index)
        if isinstance(value, sc.Load) and value.operands == (sc.TRUE,):
            strides = [ix.stride_of(value.index, axis) for axis in axes]
            if all(stride is not None and ix.at_most(0, stride) for stride in strides):
                return value
        home = self._homes[node] = self._compute(node, None)
        return sc.load(home.buffer, home.offset(index))

    def _second_stage(self, node: nodes.Reduce, first_axes: Sequence[int]) -> Node:
        """Store the reduction over some of the axes, and return what is left to do."""
        (source,) = node.operands
        partial = build.reduce(node.reducer, source, first_axes)
        if partial not in self._homes:
            self._homes[partial] = self._compute(partial, None)
        left = [axis for axis in range(len(source.shape)) if axis not in first_axes]
        return build.reduce(node.reducer, partial, [place for place, axis in enumerate(left) if axis in node.axes])

    def _sort(self, node: nodes.Sort, fusion: Fusion, targets: Mapping[Node, list[Home]]) -> None:
        """Store a sort's values and its positions, or whichever is used, from one part."""
        if node in self._homes:
            return
        (source,), axis, first = node.operands, node.axis, len(self.parts)
        both = (build.sort(source, axis, node.order.count, node.order.descending, name) for name in node.order.results)
        used = {name: x for name, x in zip(node.order.results, both, strict=True) if x in fusion.nodes}
        along_last = [*(other for other in range(len(node.shape)) if other != axis), axis]
        homes = {}
        for name, x in used.items():
            home = targets[x].pop(0) if targets.get(x) else self._temporary(x, contiguous_strides(x.shape))
            self._homes[x], homes[name] = home, Home(home.buffer, tuple(home.strides[a] for a in along_last))

        def stored(x: Value) -> Value:
            self._homes[x.node] = self._homes.get(x.node) or self._compute(x.node, None)
            return x

        def first_entries(entries: Entries) -> Entries:
            shape = (*entries[0].shape[:-1], node.order.count)
            values, places = (self._blank(shape, x.dtype) for x in entries)
            stage = {"value": self._homes[values.node], "position": self._homes[places.node]}
            self.parts.append(sorting_part(entries, node.order, stage, Inliner(self._homes), self._axes))
            return values, places

        entries = Stages(node.order, self._facts, stored, first_entries).candidates(Value(source).permute(along_last))
        self.parts.append(sorting_part(entries, node.order, homes, Inliner(self._homes), self._axes))
        self.parts[first:] = [replace(part, origins=(*part.origins, *used.values())) for part in self.parts[first:]]

    def _blank(self, shape: Shape, dtype: torch.dtype) -> Value:
        """A new temporary that no node of the fusion stands for. Later parts read it as they would an input."""
        node = build.tensor_input(-1 - len(self._homes), shape, contiguous_strides(shape), dtype)
        self._homes[node] = self._temporary(node, contiguous_strides(shape))
        return Value(node)

    def _strides_like_sources(self, shape: Shape, index: Shape, axes: Sequence[Symbol], value: Scalar) -> Shape:
        """Dense strides in the order in which the value's loads lie, so that storing it needs no transpose.

        A temporary [2, 3] that is computed from a tensor with strides (1, 2) gets the strides (1, 2).
        """
        loads = [scalar for scalar in sc.reachable([value]) if isinstance(scalar, sc.Load)]
        rank = {axis.expr: place for place, axis in enumerate(memory_order(axes, loads, self._facts))}
        return dense_strides(shape, sorted(range(len(shape)), key=lambda axis: rank.get(index[axis], -1)))  # type: ignore[arg-type]

    def _copy(self, node: Node, home: Home, start: ix.Index = 0) -> None:
        if 0 not in node.shape:
            inliner = Inliner(self._homes)
            axes, index = self._axes.over(node.shape)
            self._add(axes, sc.store(home.buffer, start + home.offset(index), inliner.value(node, index)), inliner)

    def _pieces(self, node: nodes.Concat, home: Home) -> Home:
        """Store a concat with one part for each piece, so that no kernel branches among many pieces."""
        start: ix.Index = 0
        for piece in node.operands:
            self._copy(piece, home, start * home.strides[node.axis])
            start += piece.shape[node.axis]
        return home

    def _scatter(self, node: nodes.Scatter, home: Home) -> Home:
        """Store a scatter with two parts: a copy of the base, and then the updates over it."""
        base, updates, *coordinates = node.operands
        self._copy(base, home)
        if isinstance(base, nodes.Scatter) and (old := self._homes[base]).buffer.role == "tmp":
            self.scatter_copies += [(old.buffer, home.buffer)] if old.strides == home.strides else []
        if 0 not in updates.shape:
            inliner = Inliner(self._homes)
            inliner.computed[node] = None
            axes, index = self._axes.over(updates.shape)
            target, checks = inliner.address(base.shape, coordinates, index)
            offset = home.offset(target)
            value = checked(inliner.value(updates, index), checks, already=[sc.position(offset)])
            self._add(axes, sc.store(home.buffer, offset, value, node.reducer), inliner, scatters=True)
        return home

    def _add(self, axes: tuple[Symbol, ...], store: sc.Store, inliner: Inliner, scatters: bool = False) -> None:
        self.parts.append(Part(axes, (store,), tuple(inliner.computed), scatters))
