"""Rewrites of a joint graph that offer the partitioner something smaller to save, or to read in backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fx_fuser.compat.aot_autograd import tangent_inputs
from fx_fuser.ir.traversal import postorder
from fx_fuser.passes.convert.registry import RULES, is_cheap
from fx_fuser.passes.convert.sizes import hint

aten = torch.ops.aten


def offer_smaller_saves(joint: fx.Graph) -> None:
    for node in joint.find_nodes(op="call_function", target=aten.max_pool2d_with_indices_backward.default):
        _narrow_pool_indices(node)
    _recompute_relu_masks(joint)


def _recompute_relu_masks(graph: fx.Graph) -> None:
    """Test a ReLU's input in place of its result, where that follows from one tensor that backward reads anyway.

    After a batch norm this spares backward a read. The partitioner cannot see that: it never computes again what
    forward returns or a convolution's backward needs, and it does not count reads.
    """
    tangents = list(tangent_inputs(graph).values())
    backward = set(postorder(tangents, lambda node: list(node.users)))

    def is_read_anyway(node: fx.Node) -> bool:
        return any(user in backward and user.target in RULES for user in node.users)

    for masking in graph.find_nodes(op="call_function", target=aten.threshold_backward.default):
        gradient, relu, threshold = masking.args
        while relu.target in (aten.detach.default, aten.alias.default):
            relu = relu.args[0]
        if relu.target is aten.relu.default and threshold == 0:
            sources = _large_sources(relu.args[0], stop=is_read_anyway)
            if len(sources) == 1 and is_read_anyway(sources[0]):
                masking.args = (gradient, relu.args[0], threshold)


def _large_sources(root: fx.Node, stop: Callable[[fx.Node], bool]) -> list[fx.Node]:
    """The tensors of about its own size from which cheap ops make `root`."""
    count = hint(root.meta["val"].numel())

    def large_operands(node: fx.Node) -> list[fx.Node]:
        tensors = (x for x in node.all_input_nodes if isinstance(x.meta.get("val"), torch.Tensor))
        return [] if is_source(node) else [x for x in tensors if 4 * hint(x.meta["val"].numel()) > count]

    def is_source(node: fx.Node) -> bool:
        return stop(node) or not is_cheap(node.target)

    return list(filter(is_source, postorder([root], large_operands)))


def _narrow_pool_indices(backward: fx.Node) -> None:
    """Route a max pool's int64 indices through a narrow type, which is then the cheapest place to cut.

    An index lies a short way past the corner of its window: at most 2 * 112 + 2 = 226 for a 3 x 3 window in an image
    112 wide, which fits a byte.
    """
    arguments: Any = backward.args
    _, image, kernel, stride, padding, dilation, _, indices = arguments
    traced = indices.meta["val"]
    (rows, columns), width = traced.shape[-2:], image.meta["val"].shape[-1]
    stride = stride or kernel
    if not all(isinstance(size, int) for size in (rows, columns, width, *kernel, *stride, *padding, *dilation)):
        return
    reach = (kernel[0] - 1) * dilation[0] * width + (kernel[-1] - 1) * dilation[-1]
    narrow = next(dtype for dtype in (torch.uint8, torch.int16, torch.int64) if reach <= torch.iinfo(dtype).max)

    def call(op: Any, *operands: Any, **keywords: Any) -> fx.Node:
        node = backward.graph.call_function(op, operands, keywords)
        with traced.fake_mode:
            node.meta["val"] = op(*fx.map_arg(operands, lambda operand: operand.meta["val"]), **keywords)
        return node

    def steps(first: int, count: int, step: int) -> fx.Node:
        return call(aten.arange.start_step, first, first + count * step, step, device=traced.device)

    with backward.graph.inserting_before(indices.next):
        tops = call(aten.unsqueeze.default, steps(-padding[0] * width, rows, stride[0] * width), 1)
        corners = call(aten.add.Tensor, tops, steps(-padding[-1], columns, stride[-1]))
        offsets = call(aten._to_copy.default, call(aten.sub.Tensor, indices, corners), dtype=narrow)
    with backward.graph.inserting_before(backward):
        backward.replace_input_with(indices, call(aten.add.Tensor, offsets, corners))
