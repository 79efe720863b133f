"""An ATen call's arguments by their names in its schema, however the node passes them."""

from functools import cache
from typing import Any

from torch import fx

from fx_fuser.compat.internals import OpOverload, schema_of


def named_arguments(node: fx.Node) -> dict[str, Any]:
    """All of a call's arguments by name, in the schema's order. One that is left out has its default."""
    assert isinstance(node.target, OpOverload)
    defaults = _defaults(node.target)
    return {**defaults, **dict(zip(defaults, node.args, strict=False)), **node.kwargs}


@cache
def _defaults(op: OpOverload) -> dict[str, Any]:
    return {formal.name: formal.default_value for formal in schema_of(op).arguments}
