"""Conjugating a Python number while compiling.

The gradient of `x * 2j` conjugates the number, which makes a CPU tensor of it. No kernel takes a complex one of those.
"""

import torch
from torch import fx

from fx_fuser.passes.graph.editing import traced

aten = torch.ops.aten


def fold_conjugates(graph: fx.Graph) -> None:
    """A number and a tensor with no axes are promoted alike only beside a complex tensor that has some."""
    for node in graph.find_nodes(op="call_function", target=aten._conj.default):
        if not isinstance(number := node.args[0], complex):
            continue
        for user in list(node.users):
            if user.target in (aten.mul.Tensor, aten.div.Tensor) and _has_complex_elements(user.args[0]):
                user.update_arg(1, number.conjugate())
        if not node.users:
            graph.erase_node(node)


def _has_complex_elements(x: object) -> bool:
    return (
        isinstance(x, fx.Node)
        and isinstance(value := traced(x), torch.Tensor)
        and value.is_complex()
        and value.dim() > 0
    )
