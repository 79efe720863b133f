"""What each ATen op means in the IR, one family to a file. To add a family, write its file and name it here."""

from fx_fuser.passes.convert.rules import (  # noqa: F401
    activations,
    arithmetic,
    bags,
    casts,
    creation,
    foreach,
    grid_sample,
    indexing,
    losses,
    matmuls,
    movement,
    nll,
    normalization,
    pointwise,
    pooling,
    random,
    reductions,
    regions,
    searching,
    sorting,
    views,
)

pointwise.register_remaining_rows()

from fx_fuser.passes.convert.rules import complex  # noqa: E402, F401  (it builds on the rules of all the others)
