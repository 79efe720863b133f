"""Turning functionalization's new tensors back into writes in place.

Functionalization turns a cache update into a whole new cache, which attention reads, and a `copy_` back into the
input at the graph's end. With the copy next to the update and the readers on the input, the plan writes one row.
Afterwards the order of the nodes matters: `written_by` says what each one overwrites.
"""

import torch
from torch import fx

from fx_fuser.compat.functional_wrappers import WRAPPERS
from fx_fuser.passes.convert.converter import TAKES_OVER
from fx_fuser.passes.graph.aliases import COPY, base_of, is_alias, is_unpacking, readers
from fx_fuser.passes.graph.editing import traced
from fx_fuser.passes.graph.foreign import is_foreign
from fx_fuser.passes.graph.regions import depends_on_offset, is_plain, region_of
from fx_fuser.passes.partition.ownership import Ownership
from fx_fuser.passes.partition.unwrap import unwrap_writes
from fx_fuser.passes.partition.updates import erase_leftovers, is_read_outside_kernels, is_update, put_regions


def write_in_place(graph: fx.Graph, role: str = "inference") -> None:
    """Make each write in the memory of the value that it replaces, where nothing needs that value any more."""
    if any(is_update(node) or node.target in WRAPPERS for node in graph.nodes):
        put_regions(graph)
        erase_leftovers(graph)
        owners = Ownership(graph, may_use_inputs=role in ("inference", "forward"))  # their strides are guarded
        unwrap_writes(graph, owners, is_as_written=role == "inference")
        erase_leftovers(graph)
        _update_in_place(graph, owners)
    _hoist_last_writes(graph)


def _update_in_place(graph: fx.Graph, owners: Ownership) -> None:
    """Where a call to ATen reads a tensor between its updates, have each run of updates overwrite the last."""
    for node in list(graph.nodes):
        if not (is_update(node) and is_plain(node) and is_read_outside_kernels(node)):
            continue
        base = node.args[0]
        while is_update(base) and not is_read_outside_kernels(base):
            base = base.args[0]
        is_in_memory = base in owners.last_write or base.target is COPY or is_read_outside_kernels(base)
        is_free = not is_alias(base) and owners.may_overwrite(base, node) and owners.outlives(base, readers(node))
        if is_in_memory and is_free and not _is_lent(base) and _can_move(node, base):
            owners.copy_into(base, node).meta[TAKES_OVER] = True


def _is_lent(tensor: fx.Node) -> bool:
    """Whether a custom op returned it, and so may have kept it. The program may never have asked to write to it."""
    return is_foreign(tensor.all_input_nodes[0] if is_unpacking(tensor) else tensor)


def _hoist_last_writes(graph: fx.Graph) -> None:
    """Move the `copy_` into each input up to where its value is made, or drop it if the value is there already."""
    place = {node: number for number, node in enumerate(graph.nodes)}
    for copy in graph.find_nodes(op="call_function", target=COPY):
        target, value = copy.args[:2]
        if copy.users or not (target.op == "placeholder" or target.meta.get(TAKES_OVER)):
            continue
        if base_of(value) is target and region_of(value) == region_of(target) and _dtype(value) == _dtype(target):
            graph.erase_node(copy)
            continue
        copy.meta[TAKES_OVER] = True
        if value.op != "call_function" or is_alias(value) or len(value.users) == 1:
            continue
        old_is_dead = all(place[reader] <= place[value] for reader in readers(target) if reader is not copy)
        # A result must not alias the input, nor may the value be on its way into another input.
        stays_inside = all(
            reader.op != "output" and reader.target is not COPY for reader in readers(value) if reader is not copy
        )
        if old_is_dead and stays_inside and _can_move(value, target):
            value.append(copy)
            place[copy], copy.meta["val"] = place[value], traced(value)
            value.replace_all_uses_with(copy, delete_user_cb=lambda user, copy=copy: user is not copy)  # type: ignore[misc]


def _can_move(value: fx.Node, home: fx.Node) -> bool:
    """Whether the value's views, as they were traced, are just as right on another tensor's memory."""
    if not (is_plain(value) and is_plain(home)) or depends_on_offset(value):
        return False
    is_alike = _dtype(value) == _dtype(home) and traced(value).device == traced(home).device
    return is_alike and region_of(value)[:2] == region_of(home)[:2]


def _dtype(node: fx.Node) -> torch.dtype:
    return traced(node).dtype
