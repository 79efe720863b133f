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
from fx_fuser.passes.graph.bodies import FLEX_ATTENTION, higher_order_name
from fx_fuser.passes.graph.editing import insert
from fx_fuser.passes.graph.foreign import is_foreign
from fx_fuser.passes.graph.schemas import named_arguments
from fx_fuser.passes.graph.symints import SizeSpeller
from fx_fuser.passes.joint.samplers import RANDOM_OPS, Sampler, sampler_of
from fx_fuser.runtime.random import KeptReservation, reserve_on_device, reserve_random

aten = torch.ops.aten

_library = torch.library.Library("fx_fuser", "FRAGMENT")
_library.define("reserve_random(Device device, SymInt words, int serial) -> (Tensor, Tensor, Tensor)")
_library.define("reserve_on_device(Device device, SymInt words, int serial) -> (Tensor, Tensor)")
_library.impl("reserve_random", reserve_random, "CompositeExplicitAutograd")
_library.impl("reserve_on_device", reserve_on_device, "CompositeExplicitAutograd")
_RESERVE, _ON_DEVICE = torch.ops.fx_fuser.reserve_random.default, torch.ops.fx_fuser.reserve_on_device.default

MUST_BE_ALIGNED = "fx_fuser_must_be_aligned"  # in the meta of an input whose address decides a mask
KEPT = "fx_fuser_kept"  # in the meta of a reservation whose results keep their addresses


def bypass_dispatcher(graph: fx.Graph, is_inference: bool) -> None:
    """Call the functions behind the reservations directly. Dispatch takes longer than they do."""
    for op, function in ((_RESERVE, reserve_random), (_ON_DEVICE, reserve_on_device)):
        for node in graph.find_nodes(op="call_function", target=op):
            with graph.inserting_before(node):
                is_kept = is_inference and op is _ON_DEVICE
                call = graph.call_function(KeptReservation().reserve if is_kept else function, node.args)
            node.replace_all_uses_with(call, propagate_meta=True)
            if is_kept:
                call.meta[KEPT] = True
            graph.erase_node(node)


def split_random_ops(graph: fx.Graph, device_type: str, replayed: bool = False) -> None:
    """Split them, and mark the inputs that must be aligned for masks to be eager's.

    A reservation ends a recording. So in a graph that will be `replayed` the ops share one, at the graph's start, and
    take another only after an op that draws on ATen.
    """
    if not any(node.target in RANDOM_OPS for node in graph.nodes):
        return
    sizes = SizeSpeller(graph)
    for node in graph.find_nodes(op="placeholder"):  # to measure any other tensor would force it into memory
        sizes.notice(node)
    splitter = _Splitter(graph, sizes, replayed)
    for node in list(graph.nodes):
        if node.target not in RANDOM_OPS:
            if _may_draw(node):
                splitter.start_after(node)
            continue
        try:
            sampler = sampler_of(node, device_type)
            is_spelled = all(sizes.can_spell(expression(size)) for size in sampler.result.shape)
            require(is_spelled, "its size cannot be computed from the graph's arguments")
        except IllFormed as refusal:
            node.meta[REFUSAL] = str(refusal)
            splitter.start_after(node)
            continue
        if node.target is aten.native_dropout.default and sampler.width > 1:
            base_of(node.all_input_nodes[0]).meta[MUST_BE_ALIGNED] = True
        splitter.split(node, sampler)


def _may_draw(node: fx.Node) -> bool:
    if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
        arguments = named_arguments(node)
        return arguments.get("dropout_p") != 0 and arguments.get("dropout") != 0
    return is_foreign(node) and higher_order_name(node) not in FLEX_ATTENTION


class _Splitter:
    """Splits the random ops of one graph, in their order."""

    def __init__(self, graph: fx.Graph, sizes: SizeSpeller, replayed: bool) -> None:
        self._graph, self._sizes, self._replayed = graph, sizes, replayed
        self._serial = 0
        self._shared: dict[torch.device, list[fx.Node]] = {}  # the reservation that is open, and its two results
        self._start = next(node for node in graph.nodes if node.op != "placeholder").prev

    def start_after(self, node: fx.Node) -> None:
        self._start, self._shared = node, {}

    def split(self, node: fx.Node, sampler: Sampler) -> None:
        graph, result = self._graph, sampler.result
        with graph.inserting_before(node):
            size = [self._sizes.spell(expression(extent)) for extent in result.shape]
            state = self._share(sampler) if self._replayed else self._reserve(sampler, size)
            arguments: Any = (*state, size, list(sampler.order), sampler.threads, sampler.width, *sampler.parameters)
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

    def _reserve(self, sampler: Sampler, size: Sequence[fx.Node | int]) -> list[fx.Node]:
        device = sampler.result.device
        return self._call(_RESERVE, sampler, self._words(sampler, size, self._sizes), ("cpu", "cpu", device))[1:]

    def _share(self, sampler: Sampler) -> list[fx.Node]:
        """Extend the open reservation. The op's counter is what that held so far: 0 for the first, then words / 4."""
        graph, device = self._graph, sampler.result.device
        if device not in self._shared:
            with graph.inserting_before(self._start.next):
                self._shared[device] = self._call(_ON_DEVICE, sampler, 0, (device, device))
        reservation, seed, shift = self._shared[device]
        sizes = SizeSpeller(graph)  # its own, since the nodes of the other come too late
        for argument in graph.find_nodes(op="placeholder"):
            sizes.notice(argument)
        earlier: Any = reservation.args[1]
        with graph.inserting_before(reservation):
            words = self._words(sampler, sizes.spell_all(map(expression, sampler.result.shape)), sizes)
            reservation.update_arg(1, sizes.compute(operator.add, earlier, words))
            start = sizes.compute(operator.floordiv, earlier, 4)
        counter = graph.call_function(aten.full.default, ([], start), {"dtype": torch.int64, "device": device})
        counter.meta["val"] = _integer(sampler.result, device)
        return [seed, counter, shift]

    def _words(self, sampler: Sampler, size: Sequence[fx.Node | int], sizes: SizeSpeller) -> Any:
        if sampler.words is not None:
            return sampler.words
        compute = sizes.compute
        count = reduce(lambda a, b: compute(operator.mul, a, b), size, 1)
        turn = sampler.elements_per_counter * sampler.threads
        return compute(operator.mul, compute(operator.floordiv, compute(operator.add, count, turn - 1), turn), 4)

    def _call(self, op: Any, sampler: Sampler, words: Any, places: Sequence[torch.device | str]) -> list[fx.Node]:
        """A reservation, and then its results, which lie in these places."""
        self._serial += 1
        reservation = self._graph.call_function(op, (sampler.result.device, words, self._serial))
        reservation.meta["val"] = tuple(_integer(sampler.result, place) for place in places)
        return [reservation, *(self._unpack(reservation, place) for place in range(len(places)))]

    def _unpack(self, source: fx.Node, place: int) -> fx.Node:
        node = self._graph.call_function(operator.getitem, (source, place))
        node.meta["val"] = source.meta["val"][place]
        return node


def _integer(like: Tensor, device: torch.device | str) -> Tensor:
    with like.fake_mode:  # type: ignore[attr-defined]
        return torch.empty((), dtype=torch.int64, device=device)
