"""Splitting each random op into a reservation on the host and a pure op.

The reservation stays where the op was, so the generator moves in program order, also past the random ops that stay
on ATen. The pure op can be fused and computed again: backward saves three integers in place of a dropout mask.
An op is split only where the result is known to be eager's.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from fx_fuser.compat.internals import OpOverload
from fx_fuser.ir.dtypes import compute_dtype
from fx_fuser.ir.tensor.build import represent
from fx_fuser.passes.convert.rules.random import BERNOULLI, BERNOULLI_EACH, NORMAL, UNIFORM
from fx_fuser.passes.convert.sizes import expression, has_hint, hint
from fx_fuser.passes.graph.aliases import base_of
from fx_fuser.passes.graph.schemas import named_arguments
from fx_fuser.passes.graph.symints import SizeSpeller
from fx_fuser.runtime.devices import device_of
from fx_fuser.runtime.random import draw_shifts, is_dropout_known, reserve_random
from fx_fuser.target import VECTOR_BYTES

aten = torch.ops.aten

_library = torch.library.Library("fx_fuser", "FRAGMENT")
_library.define("reserve_random(Device device, SymInt words, int serial) -> (Tensor, Tensor, Tensor)")
_library.define("draw_shifts(Device device, int count) -> Tensor[]")
_library.impl("reserve_random", reserve_random, "CompositeExplicitAutograd")
_library.impl("draw_shifts", draw_shifts, "CompositeExplicitAutograd")
_RESERVE, _DRAW = torch.ops.fx_fuser.reserve_random.default, torch.ops.fx_fuser.draw_shifts.default

MUST_BE_ALIGNED = "fx_fuser_must_be_aligned"  # in the meta of an input whose address decides a mask

_BLOCK = 256  # threads, in eager's kernels
_SINGLE_OR_LESS = (torch.float32, torch.float16, torch.bfloat16)
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_UNIFORMS = (aten.rand.default, aten.rand_like.default, aten.uniform.default)
_NORMALS = (aten.randn.default, aten.randn_like.default, aten.normal_functional.default, aten.normal.float_float)
_RANDOM = (*_UNIFORMS, *_NORMALS, aten.bernoulli.p, aten.bernoulli.default, aten.native_dropout.default)


@dataclass(frozen=True, slots=True)
class _Sampler:
    """How eager fills a tensor: the arguments of a pure op."""

    op: OpOverload
    parameters: tuple[Any, ...]
    result: Tensor
    order: Sequence[int]
    threads: int
    width: int = 1
    words: int | None = None  # how far the generator moves, where the count does not decide that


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
    if not any(node.target in _RANDOM for node in graph.nodes):
        return
    sizes = SizeSpeller(graph)
    for node in graph.find_nodes(op="placeholder"):  # to measure any other tensor would force it into memory
        sizes.notice(node)
    splitter = _Splitter(graph, sizes, replayed)
    for node in list(graph.nodes):
        if node.target not in _RANDOM or not (sampler := _sampler(node, device_type)):
            continue
        if not all(sizes.can_spell(expression(size)) for size in sampler.result.shape):
            continue
        if node.target is aten.native_dropout.default and sampler.width > 1:
            base_of(node.all_input_nodes[0]).meta[MUST_BE_ALIGNED] = True
        splitter.split(node, sampler)


def _sampler(node: fx.Node, device_type: str) -> _Sampler | None:
    traced: Any = node.meta.get("val")
    result = traced[0] if isinstance(traced, list | tuple) else traced
    given = named_arguments(node)
    if not _is_plain(result) or result.device.type != device_type or given.get("generator") is not None:
        return None
    if any(isinstance(given.get(name), fx.Node) for name in ("p", "from", "to", "mean", "std", "train")):
        return None
    target = device_of(result.device).target
    threads = target.sm_count * (target.threads_per_sm // _BLOCK) * _BLOCK
    if node.target is aten.native_dropout.default:
        return _dropout(given["input"].meta["val"], traced[1], given["p"], given["train"], threads)
    if given.get("pin_memory") or result.numel() * result.itemsize >= 2**31:  # eager fills more in several pieces
        return None
    order, is_single = _memory_order(result), result.dtype in _SINGLE_OR_LESS
    if node.target in _UNIFORMS and is_single:
        low, high, limit = given.get("from", 0.0), given.get("to", 1.0), torch.finfo(result.dtype).max
        if -limit <= low <= high <= limit and high - low <= limit:
            return _Sampler(UNIFORM, (low, high), result, order, threads)
    elif node.target in _NORMALS and is_single and given.get("std", 1.0) >= 0:
        return _Sampler(NORMAL, (given.get("mean", 0.0), given.get("std", 1.0)), result, order, threads)
    elif node.target is aten.bernoulli.p and (is_single or result.dtype in _INTEGERS) and 0 <= given["p"] <= 1:
        return _Sampler(BERNOULLI, (represent(given["p"], torch.float32),), result, order, threads)
    elif node.target is aten.bernoulli.default and is_single:
        return _Sampler(BERNOULLI_EACH, (given["self"],), result, range(result.dim()), threads=0, words=12)
    return None


def _dropout(x: Tensor, mask: Tensor, p: float, train: bool | None, threads: int) -> _Sampler | None:
    if train is False or not 0 <= p < 1 or x.dtype not in (*_SINGLE_OR_LESS, torch.float64) or not _is_plain(x):
        return None
    offset = hint(x.storage_offset())
    if offset * x.itemsize % VECTOR_BYTES or not is_dropout_known(x.device):
        return None
    keep = (represent(1.0 - p, compute_dtype(x.dtype)),)
    if not _is_dense(x):
        return _Sampler(BERNOULLI, keep, mask, range(x.dim()), threads)
    return _Sampler(BERNOULLI, keep, mask, _memory_order(x), threads, width=VECTOR_BYTES // x.itemsize)


class _Splitter:
    def __init__(self, graph: fx.Graph, sizes: SizeSpeller, replayed: bool) -> None:
        self._graph, self._sizes, self._replayed = graph, sizes, replayed
        self._shifts: dict[torch.device, fx.Node] = {}
        self._serial = 0

    def split(self, node: fx.Node, sampler: _Sampler) -> None:
        graph, result = self._graph, sampler.result
        with graph.inserting_before(node):
            size = [self._sizes.spell(expression(extent)) for extent in result.shape]
            state = self._draw(result) if self._replayed else self._reserve(sampler, size)
            arguments = (*state, size, list(sampler.order), sampler.threads, sampler.width, *sampler.parameters)
            sample = graph.call_function(sampler.op, arguments, {"dtype": result.dtype})
            sample.meta = {**node.meta, "val": result}
            if node.target is aten.native_dropout.default:
                self._apply_mask(node, sample, keep=sampler.parameters[0])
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

    def _reserve(self, sampler: _Sampler, size: Sequence[fx.Node | int]) -> list[fx.Node | None]:
        words: Any = sampler.words
        if words is None:
            compute = self._sizes.compute
            count = reduce(lambda a, b: compute(operator.mul, a, b), size, 1)
            rounded_up = compute(operator.add, count, 4 * sampler.threads - 1)
            words = compute(operator.mul, compute(operator.floordiv, rounded_up, 4 * sampler.threads), 4)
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


def _is_plain(x: object) -> bool:
    """Whether it is a traced, strided tensor that has elements, and whose sizes do not depend on data."""
    if not isinstance(x, Tensor) or not hasattr(x, "fake_mode") or x.layout != torch.strided or x.is_nested:
        return False
    return all(map(has_hint, (*x.shape, *x.stride(), x.storage_offset()))) and 0 not in map(hint, x.shape)


def _memory_order(x: Tensor) -> list[int]:
    return sorted(range(x.dim()), key=lambda axis: -hint(x.stride()[axis]))


def _is_dense(x: Tensor) -> bool:
    """Comparing symbolic sizes here leaves a guard, unless the answer holds for all of them."""
    reach = 1
    for axis in reversed(_memory_order(x)):
        if hint(x.shape[axis]) != 1 and x.stride(axis) != reach:
            return False
        reach *= x.shape[axis]
    return True
