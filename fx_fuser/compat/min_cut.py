"""functorch's min-cut partitioner, which splits a joint graph into a forward and a backward."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import fx
from torch._functorch import partitioners

from fx_fuser.compat.internals import OpOverloadPacket
from fx_fuser.compat.patches import patched

Ops = Iterable[OpOverloadPacket]


def min_cut(
    joint: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    fusible: Ops,
    unfusible: Ops,
    cheap: Ops,
    views: Ops,
    is_stored: Callable[[fx.Node], bool],
    **more: Any,
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """The forward and the backward, with these changes to the partitioner's lists of ops, which it takes as fixed.

    A node that `is_stored` is unfusible, whatever its op.
    """
    ops = partitioners.get_default_op_list()
    ops.fusible_ops.update(fusible)
    ops.fusible_ops.difference_update(unfusible)
    ops.recomputable_ops.update(cheap)
    ops.view_ops.update(views)
    is_fusible = ops.is_fusible
    with (
        patched(partitioners, "get_default_op_list", lambda: ops),
        patched(ops, "is_fusible", lambda node: is_fusible(node) and not is_stored(node)),
    ):
        return partitioners.min_cut_rematerialization_partition(joint, inputs, **more)
