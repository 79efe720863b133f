"""Splitting each random op into a reservation on the host and a pure op.

The reservation stays where the op was, so the generator moves in program order, also past the random ops that stay
on ATen. The pure op can be fused and computed again: backward saves three integers in place of a dropout mask.
An op is split only where the result is known to be eager's.
"""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from fx_fuser.ir.tensor.build import IllFormed, require
from fx_fuser.passes.convert.converter import REFUSAL
from fx_fuser.passes.convert.sizes import expression
from fx_fuser.passes.graph.aliases import base_of
from fx_fuser.passes.graph.editing import insert
from fx_fuser.passes.graph.schemas import named_arguments
from fx_fuser.passes.graph.symints import SizeSpeller
from fx_fuser.passes.joint.samplers import RANDOM_OPS, Sampler, sampler_of
from fx_fuser.runtime.random import draw_shifts, reserve_random

aten = torch.ops.aten

_library = torch.library.Library("fx_fuser", "FRAGMENT")
_library.define("reserve_random(Device device, SymInt words, int serial) -> (Tensor, Tensor, Tensor)")
_library.define("draw_shifts(Device device, int count) -> Tensor[]")
_library.impl("reserve_random", reserve_random, "CompositeExplicitAutograd")
_library.impl("draw_shifts", draw_shifts, "CompositeExplicitAutograd")
_RESERVE, _DRAW = torch.ops.fx_fuser.reserve_random.default, torch.ops.fx_fuser.draw_shifts.default

MUST_BE_ALIGNED = "fx_fuser_must_be_aligned"  # in the meta of an input whose address decides a mask


def bypass_dispatcher(graph: fx.Graph) -> None:
    """Call the functions behind the reservations directly. Dispatch takes longer than they do."""
    for op, function in ((_RESERVE, reserve_random), (_DRAW, draw_shifts)):
        for node in graph.find_nodes(op="call_function", target=op):
            with graph.inserting_before(node):
                node.replace_all_uses_with(graph.call_function(function, node.args), propagate_meta=True)
            graph.erase_node(node)


def split_random_ops(graph: fx.Graph, device_type: str, replayed: bool = False) -> None:
    """Split them, and mark the inputs that must be aligned for masks to be eager's.

    A graph that will be `replayed` can take nothing from the host, and draws all that it needs on the device.
    """
    if not any(node.target in RANDOM_OPS for node in graph.nodes):
        return
    sizes = SizeSpeller(graph)
    for node in graph.find_nodes(op="placeholder"):  # to measure any other tensor would force it into memory
        sizes.notice(node)
    splitter = _Splitter(graph, sizes, replayed)
    for node in list(graph.nodes):
        if node.target not in RANDOM_OPS:
            continue
        try:
            sampler = sampler_of(node, device_type)
            is_spelled = all(sizes.can_spell(expression(size)) for size in sampler.result.shape)
            require(is_spelled, "its size cannot be computed from the graph's arguments")
        except IllFormed as refusal:
            node.meta[REFUSAL] = str(refusal)
            continue
        if node.target is aten.native_dropout.default and sampler.width > 1:
            base_of(node.all_input_nodes[0]).meta[MUST_BE_ALIGNED] = True
        splitter.split(node, sampler)


class _Splitter:
    def __init__(self, graph: fx.Graph, sizes: SizeSpeller, replayed: bool) -> None:
        self._graph, self._sizes, self._replayed = graph, sizes, replayed
        self._shifts: dict[torch.device, fx.Node] = {}
        self._serial = 0

    def split(self, node: fx.Node, sampler: Sampler) -> None:
        graph, result = self._graph, sampler.result
        with graph.inserting_before(node):
            size = [self._sizes.spell(expression(extent)) for extent in result.shape]
            state = self._draw(result) if self._replayed else self._reserve(sampler, size)
            arguments = (*state, size, list(sampler.order), sampler.threads, sampler.width, *sampler.parameters)
            sample = graph.call_function(sampler.op, arguments, {"dtype": result.dtype})
            sample.meta = {**node.meta, "val": result}
            if node.target is aten.native_dropout.default:
                self._apply_mask(node, sample, keep=sampler.parameters[0])
            elif node.meta["val"].is_complex():  # a copy, since the caller must not get a view
                sample = insert(node, aten.clone.default, insert(node, aten.view_as_complex.default, sample))
        node.replace_all_uses_with(sample)
        graph.erase_node(node)

    def _apply_mask(self, dropout: fx.Node, mask: fx.Node, keep: float) -> None:
        """Dropout does to its input what its backward does to the gradient."""
        mask.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        for user in list(dropout.users):
            replacement = mask
            if user.args[1] == 0:
                arguments = (named_arguments(dropout)["input"], mask, 1.0 / keep)
                replacement = self._graph.call_function(aten.native_dropout_backward.default, arguments)
                replacement.meta = {**dropout.meta, **user.meta}
            user.replace_all_uses_with(replacement)
            self._graph.erase_node(user)

    def _reserve(self, sampler: Sampler, size: Sequence[fx.Node | int]) -> list[fx.Node | None]:
        words: Any = sampler.words
        if words is None:
            compute = self._sizes.compute
            count = reduce(lambda a, b: compute(operator.mul, a, b), size, 1)
            turn = sampler.elements_per_counter * sampler.threads
            words = compute(operator.mul, compute(operator.floordiv, compute(operator.add, count, turn - 1), turn), 4)
        self._serial += 1
        device = sampler.result.device
        reservation = self._graph.call_function(_RESERVE, (device, words, self._serial))
        reservation.meta["val"] = tuple(_integer(sampler.result, place) for place in ("cpu", "cpu", device))
        return [self._unpack(reservation, place) for place in range(3)]

    def _draw(self, result: Tensor) -> list[fx.Node | None]:
        if result.device not in self._shifts:
            self._shifts[result.device] = self._graph.call_function(_DRAW, (result.device, 0))
        shifts = self._shifts[result.device]
        shifts.meta["val"] = drawn = (*shifts.meta.get("val", ()), _integer(result, result.device))
        shifts.update_arg(1, len(drawn))
        with self._graph.inserting_after(shifts):
            return [None, None, self._unpack(shifts, len(drawn) - 1)]

    def _unpack(self, source: fx.Node, place: int) -> fx.Node:
        node = self._graph.call_function(operator.getitem, (source, place))
        node.meta["val"] = source.meta["val"][place]
        return node


def _integer(like: Tensor, device: torch.device | str) -> Tensor:
    with like.fake_mode:  # type: ignore[attr-defined]
        return torch.empty((), dtype=torch.int64, device=device)
