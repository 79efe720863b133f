"""Moving the write to a mutated input up to where its new value is made.

Functionalization turns a cache update into a whole new cache, which attention reads, and a `copy_` back into the
input at the graph's end. With the copy next to the update and the readers on the input, the plan writes one row.
"""

from torch import fx

from fx_fuser.passes.graph.aliases import COPY, is_alias, readers


def hoist_writes(graph: fx.Graph) -> None:
    place = {node: number for number, node in enumerate(graph.nodes)}
    for copy in graph.find_nodes(op="call_function", target=COPY):
        target, value = copy.args[:2]
        if target.op != "placeholder" or value.op != "call_function" or is_alias(value) or copy.users:
            continue
        old_is_dead = all(place[reader] <= place[value] for reader in readers(target) if reader is not copy)
        # A result must not alias the input, nor may the value be on its way into another input.
        stays_inside = all(
            reader.op != "output" and reader.target is not COPY for reader in readers(value) if reader is not copy
        )
        if old_is_dead and stays_inside and len(value.users) > 1 and _layout(value) == _layout(target):
            value.append(copy)
            place[copy] = place[value]
            value.replace_all_uses_with(copy, delete_user_cb=lambda user, copy=copy: user is not copy)  # type: ignore[misc]


def _layout(node: fx.Node) -> str:
    tensor = node.meta["val"]
    return f"{tensor.dtype} {tensor.device} {tuple(tensor.shape)} {tensor.stride()} {tensor.storage_offset()}"
