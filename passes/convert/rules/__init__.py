"""What each ATen op means in the IR, one family to a file. To add a family, write its file and name it here."""

from typing import Any

from fx_fuser.compat.internals import is_mutating
from fx_fuser.passes.convert.registry import RULES
from fx_fuser.passes.convert.rules import (  # noqa: F401
    activations,
    arithmetic,
    casts,
    creation,
    foreach,
    indexing,
    losses,
    movement,
    nll,
    normalization,
    pointwise,
    pooling,
    random,
    reductions,
    views,
)

pointwise.register_remaining_rows()

_CHEAP_FAMILIES = (activations, arithmetic, casts, creation, losses, movement, pointwise, random, views)
_CHEAP = {family.__name__ for family in _CHEAP_FAMILIES}


def is_cheap(target: Any) -> bool:
    """Whether the op is of a family whose rules spend a few instructions on each element, and read nothing twice."""
    return target in RULES and RULES[target].__module__ in _CHEAP and not is_mutating(target)
