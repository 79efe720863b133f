"""What backward saves. functorch's min-cut partitioner decides, told what this compiler can fuse and compute again."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx
from torch._functorch import partitioners
from torch.utils.checkpoint import CheckpointPolicy

from fx_fuser.autograd import inputs_written_by_wrapper, tangent_inputs
from fx_fuser.internals import is_mutating
from fx_fuser.ir.graph import postorder
from fx_fuser.passes.aliases import base_of, readers, written_by
from fx_fuser.passes.convert.registry import RULES
from fx_fuser.passes.convert.rules import activations, arithmetic, casts, creation, movement, pointwise, random, views
from fx_fuser.passes.convert.sizes import hint

aten = torch.ops.aten

# The families whose rules spend a few instructions on each element, and read nothing twice.
_CHEAP = {family.__name__ for family in (activations, arithmetic, casts, creation, movement, pointwise, random, views)}


def split_joint_graph(joint: fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> tuple[fx.GraphModule, ...]:
    for node in joint.graph.find_nodes(op="call_function", target=aten.max_pool2d_with_indices_backward.default):
        _narrow_pool_indices(node)
    _recompute_relu_masks(joint.graph)
    overwritten = _overwritten_inputs(joint.graph)
    if free := settings.get("static_lifetime_input_indices"):  # saving a buffer costs nothing, unless it takes a copy
        settings["static_lifetime_input_indices"] = [place for place in free if place not in overwritten]
    with _knowing_our_rules():
        forward, backward = partitioners.min_cut_rematerialization_partition(joint, inputs, **settings)
    _save_copies(forward, backward, {node.name for node in overwritten.values()}, settings["num_fwd_outputs"])
    return forward, backward


def _overwritten_inputs(joint: fx.Graph) -> dict[int, fx.Node]:
    """By position, the inputs that the graph or its wrapper writes to. Every reader means the value before that."""
    writes = Counter(target for node in joint.nodes for target in written_by(node))
    for target in (target for target, count in writes.items() if count > 1):
        # Backward writes to it too, so it needs the tensor itself, and must not read it.
        for reader in readers(target):
            if not written_by(reader):
                reader.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    written = {*writes, *inputs_written_by_wrapper(joint)}
    inputs = enumerate(joint.find_nodes(op="placeholder"))
    return {place: node for place, node in inputs if node in written}


def _save_copies(forward: fx.GraphModule, backward: fx.GraphModule, overwritten: set[str], visible: int) -> None:
    """The partitioner takes an input to keep its value until backward. Where it does not, save a copy."""
    names = overwritten - {target.name for node in backward.graph.nodes for target in written_by(node)}
    output: Any = forward.graph.output_node()
    results = list(output.args[0])
    for place, saved in enumerate(results[visible:], visible):
        if base_of(saved).name in names:
            after_inputs = next(node for node in forward.graph.nodes if node.op != "placeholder")
            with forward.graph.inserting_before(after_inputs if saved.op == "placeholder" else saved.next):
                results[place] = copy = forward.graph.call_function(aten.clone.default, (saved,))
            with saved.meta["val"].fake_mode:
                copy.meta["val"] = saved.meta["val"].clone()
    output.args = (tuple(results),)
    forward.recompile()


@contextmanager
def _knowing_our_rules() -> Iterator[None]:
    """The partitioner has fixed lists of ops, and no parameter for them. Dynamo compiles under a lock."""
    stock = partitioners.get_default_op_list
    ops = stock()
    for target in RULES:
        ops.fusible_ops.add(target.overloadpacket)
        if _is_cheap(target):
            ops.recomputable_ops.add(target.overloadpacket)
        if target.is_view:
            ops.view_ops.add(target.overloadpacket)
    # An embedding is stored for its later readers anyway. If it counts as fusible, they may not be computed again.
    ops.fusible_ops.discard(aten.embedding)

    partitioners.get_default_op_list = lambda: ops
    try:
        yield
    finally:
        partitioners.get_default_op_list = stock


def _is_cheap(target: Any) -> bool:
    return target in RULES and RULES[target].__module__ in _CHEAP and not is_mutating(target)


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
        return stop(node) or not _is_cheap(node.target)

    return list(filter(is_source, postorder([root], large_operands)))


def _narrow_pool_indices(backward: fx.Node) -> None:
    """Route a max pool's int64 indices through a narrow type, which is then the cheapest place to cut.

    An index lies a short way past the corner of its window.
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
