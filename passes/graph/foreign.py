"""Telling torch's own ops from those that run somebody else's code."""

from torch import fx

from fx_fuser.compat.internals import HigherOrderOperator, OpOverload, OpOverloadPacket

_BUILT_IN_NAMESPACES = ("aten", "prims", "fx_fuser", "_c10d_functional")


def is_built_in(op: OpOverload | OpOverloadPacket) -> bool:
    return str(op).partition(".")[0] in _BUILT_IN_NAMESPACES


def called_op(node: fx.Node) -> object:
    """A node's target, or the op inside a wrapper such as `auto_functionalized` or `with_effects`."""
    if isinstance(node.target, HigherOrderOperator):
        return next((argument for argument in node.args if isinstance(argument, OpOverload)), node.target)
    return node.target


def is_foreign(node: fx.Node) -> bool:
    """Whether the node of an ATen graph calls a custom op, or a higher-order op whose body may hold one."""
    op = called_op(node)
    return isinstance(op, HigherOrderOperator) or (isinstance(op, OpOverload) and not is_built_in(op))
