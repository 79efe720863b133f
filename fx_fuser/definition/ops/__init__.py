"""What each statement of a definition means in the IR. Importing a module registers its functions."""

from fx_fuser.definition.ops import (
    attention,
    complex,
    creation,
    elementwise,
    indexing,
    interface,
    library,
    nodes,
    reductions,
    sorting,
    views,
)
from fx_fuser.definition.ops.registry import OPERATIONS

__all__ = [
    "OPERATIONS",
    "attention",
    "complex",
    "creation",
    "elementwise",
    "indexing",
    "interface",
    "library",
    "nodes",
    "reductions",
    "sorting",
    "views",
]
