"""Keeping the work that overlaps a collective between its start and its wait, where the traced graph has it."""

from collections.abc import Iterator

from torch import Tensor, fx

from fx_fuser.passes.graph.aliases import COPY, is_alias, is_unpacking, readers
from fx_fuser.passes.graph.library import is_collective


def is_wait(node: fx.Node) -> bool:
    return is_collective(node.target) and "wait_tensor" in str(node.target)


def starts_collective(node: fx.Node) -> bool:
    return is_collective(node.target) and not is_wait(node)


def overlapped_results(wait: fx.Node) -> Iterator[fx.Node]:
    """For a wait, the tensors that are computed while its collective is under way, and needed after it."""
    if not is_wait(wait):
        return
    start = wait.all_input_nodes[0]
    while is_alias(start) or is_unpacking(start):
        start = start.all_input_nodes[0]
    between: dict[fx.Node, None] = {}
    node = start.next
    while node is not wait:
        between[node], node = None, node.next
    for node in between:
        is_computed = isinstance(node.meta.get("val"), Tensor) and not is_alias(node)
        if is_computed and (node.target is COPY or any(reader not in between for reader in readers(node))):
            yield node
