"""What backward saves. functorch's min-cut partitioner decides, told what this compiler can fuse and compute again."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fx_fuser.compat.aot_autograd import inputs_written_by_wrapper
from fx_fuser.compat.min_cut import min_cut
from fx_fuser.passes.convert.matmuls import MATMULS
from fx_fuser.passes.convert.registry import RULES, is_cheap
from fx_fuser.passes.convert.sizes import hint
from fx_fuser.passes.graph.aliases import base_of, readers, written_by

aten = torch.ops.aten

_BROADCAST = 16  # times, from which a mask is small beside what it masks


def split_joint_graph(joint: fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> tuple[fx.GraphModule, ...]:
    """The forward and the backward of a joint graph, cut where the least has to be saved."""
    overwritten = _overwritten_inputs(joint.graph)
    if free := settings.get("static_lifetime_input_indices"):  # saving a buffer costs nothing, unless it takes a copy
        settings["static_lifetime_input_indices"] = [place for place in free if place not in overwritten]
    forward, backward = min_cut(
        joint,
        inputs,
        fusible=[op.overloadpacket for op in RULES],
        # An embedding is stored for its later readers anyway. If it counts as fusible, they may not be computed again.
        # A matmul is fused only if it has few rows, and what it reads is stored either way.
        unfusible=[aten.embedding, *(op.overloadpacket for op in MATMULS)],
        cheap=[op.overloadpacket for op in RULES if is_cheap(op)],
        views=[op.overloadpacket for op in RULES if op.is_view],
        is_stored=_is_shared_mask,
        **settings,
    )
    _save_copies(forward, backward, {node.name for node in overwritten.values()}, settings["num_fwd_outputs"])
    return forward, backward


def _is_shared_mask(node: fx.Node) -> bool:
    """Whether it is a small mask for several large tensors, such as an expert layer's mask of unused rows.

    The partitioner would not redo its later uses, and so would save a masked copy of each matmul's result.
    """
    masked = [user for user in node.users if user.target is aten.masked_fill.Scalar and user.args[1] is node]
    sizes = [hint(x.meta["val"].numel()) for x in (node, *masked)] if len(masked) > 2 else []
    return bool(sizes) and _BROADCAST * sizes[0] <= min(sizes[1:])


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
    """Save a copy of each saved input that the forward overwrites.

    The partitioner takes inputs to keep their values.
    """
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
