"""What backward saves. functorch's min-cut partitioner decides, told what this compiler can fuse."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import fx
from torch._functorch import partitioners

from fx_fuser.passes.convert import rule_targets


def split_joint_graph(joint: fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> tuple[fx.GraphModule, ...]:
    with _knowing_our_rules():
        return partitioners.min_cut_rematerialization_partition(joint, inputs, **settings)


@contextmanager
def _knowing_our_rules() -> Iterator[None]:
    """The partitioner has a fixed list of fusible ops, and no parameter for it. Dynamo compiles under a lock."""
    stock = partitioners.get_default_op_list

    def extended() -> Any:
        ops = stock()
        ops.fusible_ops.update(getattr(target, "overloadpacket", target) for target in rule_targets())
        return ops

    partitioners.get_default_op_list = extended  # type: ignore[assignment]
    try:
        yield
    finally:
        partitioners.get_default_op_list = stock
