"""Finding the writes to part of a tensor, and spelling those that should touch nothing else as `put_region`.

Functionalization turns `cache[1].index_copy_(0, slots, rows)` into a view, an op that makes a new one, and the steps
that undo the view: `select_scatter(cache, index_copy(select(cache, 0, 1), 0, slots, rows), 0, 1)`.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from fx_fuser.compat.functional_wrappers import WRAPPERS
from fx_fuser.ir.dtypes import C_NAMES
from fx_fuser.passes.convert import has_rule
from fx_fuser.passes.convert.rules.regions import PUT_REGION
from fx_fuser.passes.graph.aliases import COPY, aliases, base_of, is_alias, is_unpacking, readers
from fx_fuser.passes.graph.editing import become, traced
from fx_fuser.passes.graph.library import is_library_call
from fx_fuser.passes.graph.regions import (
    SCATTERS,
    Region,
    count_of,
    depends_on_offset,
    is_plain,
    lay_out,
    nested_axes,
    region_of,
    replaced_by,
)
from fx_fuser.passes.graph.schemas import named_arguments
from fx_fuser.passes.graph.symints import SIZE_OPS, SizeSpeller

aten = torch.ops.aten

_INDEXED = {
    *(aten.index_put, aten._unsafe_index_put, aten._index_put_impl, aten.index_copy, aten.index_add, aten.index_fill),
    *(aten.index_reduce, aten.scatter, aten.scatter_add, aten.scatter_reduce, aten.put),
}
_RESHAPES = {aten.view, aten._unsafe_view, aten.squeeze, aten.unsqueeze, aten.alias, aten.detach}
_SPARE = {
    aten.copy.default,
    aten.sym_size.int,
    aten.sym_stride.int,
    aten.sym_storage_offset.default,
    *SIZE_OPS.values(),
}
_OVERWRITE = (COPY, aten.copy.default, aten.fill.Scalar, aten.fill.Tensor, aten.zero.default)
_SEE_STRIDES = (*WRAPPERS, aten.as_strided_copy.default, aten.as_strided_scatter.default, aten.sym_stride.int)
_LONG_CHAIN = 16  # up to this many pieces of a new tensor are left to concats, which fuse with what is around them
_FEW_SLABS = 4  # the plan cuts a part around no more than these
_SMALL_PIECE = 8  # a piece of a new tensor gets a launch of its own only if that is this many times as large
_SMALL_TENSOR = 4096  # elements; to copy this many costs less than a launch


@dataclass(frozen=True, slots=True)
class _Update:
    """How a node differs from `like`, a tensor or a view of one: `region` of that tensor's storage holds `new`."""

    like: fx.Node
    region: Region
    new: fx.Node
    old: fx.Node | None  # for an indexed write, the view that it was given


def is_update(node: fx.Node) -> bool:
    """Whether the node is its first operand with some of the elements replaced."""
    return node.target is PUT_REGION or node.target in SCATTERS or _is_indexed(node)


def is_read_outside_kernels(node: fx.Node) -> bool:
    """Whether a call to ATen takes the tensor or a view of it, so that all of it has to be in memory."""
    calls = (reader for reader in readers(node) if reader.op == "call_function")
    return any(not has_rule(call.target) or is_library_call(call.target) for call in calls if not _is_query(call))


def put_regions(graph: fx.Graph) -> None:
    """Replace each such write that would otherwise cost the whole tensor."""
    updates = _find_updates(graph)
    as_traced: dict[fx.Node, torch.Tensor] = {}
    while changed := _keep_gaps(updates):
        as_traced |= changed
        updates = _find_updates(graph)
    if _drop_repeats(updates):
        erase_leftovers(graph)
        updates = _find_updates(graph)
    chosen = {node for chain in _chains(updates) for node in _worth_putting(chain, updates)}
    sizes = SizeSpeller(graph)
    for node in list(graph.nodes) if chosen else ():
        if node in chosen:
            _put(node, updates[node], sizes)
        sizes.notice_symbol(node)
    for node in filter(is_alias, as_traced):  # a view cannot choose its strides, but a copy of it can
        if node.users:
            with graph.inserting_before(node):
                view = graph.node_copy(node)
            view.meta["val"] = as_traced[node]
            become(node, aten.clone.default, view)


def erase_leftovers(graph: fx.Graph) -> None:
    """Erase the views, updates and sizes that nothing uses any more, which would still count as readers."""
    for node in reversed(graph.nodes):
        is_spare = is_alias(node) or is_update(node) or node.target in _SPARE
        if is_spare and not node.users and not node.meta.get("unbacked_bindings"):
            graph.erase_node(node)


def _is_indexed(node: fx.Node) -> bool:
    if getattr(node.target, "overloadpacket", None) not in _INDEXED:
        return False
    indices = named_arguments(node).get("indices", ())
    return not any(index is not None and traced(index).dtype in (torch.bool, torch.uint8) for index in indices)


def _is_query(node: fx.Node) -> bool:
    return not isinstance(node.meta.get("val"), torch.Tensor | list | tuple | dict | None)


def _find_updates(graph: fx.Graph) -> dict[fx.Node, _Update]:
    """The nodes that are the next value of a whole tensor, which is then `like`."""
    partial: dict[fx.Node, _Update] = {}
    whole: dict[fx.Node, _Update] = {}
    put_back: set[fx.Node] = set()

    def tensor_of(view: fx.Node) -> fx.Node:
        while view not in whole and is_alias(view):
            view = view.all_input_nodes[0]
        return view

    def continued(source: fx.Node) -> _Update | None:
        return partial.get(source) if len(source.users) == 1 else None

    for node in graph.nodes:
        update = None
        if _is_indexed(node) and is_plain(node):
            update = _Update(node.args[0], region_of(node.args[0]), node, node.args[0])
        elif node.target in SCATTERS and is_plain(node) and (region := replaced_by(node)):
            parent, source = node.args[:2]
            inner = continued(source)
            if inner and region_of(inner.like) == region and tensor_of(inner.like) is tensor_of(parent):
                update = replace(inner, like=parent)
            elif _comes_from_wrapper(source) or base_of(source) in put_back:
                put_back.add(node)  # the call in the wrapper will write this piece where it lies
            else:
                update = _Update(parent, region, source, None)
        elif is_alias(node) and (inner := continued(node.all_input_nodes[0])) and _undoes(node, inner.like):
            update = replace(inner, like=inner.like.all_input_nodes[0])
        if not (update and is_plain(update.like)):
            continue
        if is_plain(tensor := tensor_of(update.like)) and traced(tensor).dtype == traced(node).dtype:
            if region_of(update.like) == region_of(tensor):
                whole[node] = replace(update, like=tensor)
            else:
                partial[node] = update
    return whole


def _keep_gaps(updates: dict[fx.Node, _Update]) -> dict[fx.Node, torch.Tensor]:
    """Give the next value of each written input that input's strides, as in eager. Returns the replaced examples.

    Tracing makes `index_put` dense where the input is every other row of a larger tensor, say.
    """
    changed = {}
    for chain in _chains(updates):
        first = updates[chain[0]].like
        is_written = any(user.target is COPY and user.args[0] is first for user in first.users)
        node = next((x for x in chain if region_of(x).strides != region_of(first).strides), None)
        if is_written and node and nested_axes(first):
            is_strided = any(view.target is aten.as_strided.default for view in aliases(node))
            sees_strides = is_strided or any(x.op == "output" or x.target in _SEE_STRIDES for x in readers(node))
            example = traced(node)
            if not sees_strides and lay_out(node, traced(first)):
                changed[node] = example
    return changed


def _drop_repeats(updates: dict[fx.Node, _Update]) -> bool:
    """Leave the updates that put back what is there unused, and say if there were any.

    Python's `x[k] += 1` adds to `x[k]` in place, and then assigns `x[k]` to itself.
    """
    repeats = []
    for node, update in updates.items():
        if update.like not in updates or update.new.target is not aten.copy.default:
            continue
        source = update.new.all_input_nodes[-1]
        is_same = source in aliases(update.like) and region_of(source) == update.region and is_plain(source)
        is_last_use = all(x is update.new or x.target in SCATTERS for x in readers(update.like))
        if is_same and is_last_use and traced(source).dtype == traced(node).dtype:
            repeats += [node] if region_of(node) == region_of(update.like) else []
    for node in reversed(repeats):
        node.replace_all_uses_with(updates[node].like)
    return bool(repeats)


def _comes_from_wrapper(node: fx.Node) -> bool:
    while is_alias(node) or is_unpacking(node):
        node = node.all_input_nodes[0]
    return node.target in WRAPPERS


def _undoes(node: fx.Node, view: fx.Node) -> bool:
    """Whether one view op, applied to the result of another, gives back that one's operand."""
    if not is_alias(view) or not all(map(is_plain, (node, source := view.all_input_nodes[0]))):
        return False
    if all(getattr(x.target, "overloadpacket", None) in _RESHAPES for x in (node, view)):
        return region_of(node).shape == region_of(source).shape and traced(view).dtype == traced(source).dtype
    first, second = _permutation(view), _permutation(node)
    return bool(first and second and [first[axis] for axis in second] == sorted(first))


def _permutation(view: fx.Node) -> list[int] | None:
    axes = list(range(traced(view).dim()))
    arguments: Any = view.args[1:]
    if view.target is aten.permute.default:
        return [axes[dim] for dim in arguments[0]]
    if view.target not in (aten.transpose.int, aten.t.default) or not axes:
        return None
    a, b = arguments or (0, -1)
    axes[a], axes[b] = axes[b], axes[a]
    return axes


def _chains(updates: dict[fx.Node, _Update]) -> list[list[fx.Node]]:
    """The updates in runs, where each is made to the result of the one before."""
    by_last: dict[fx.Node, list[fx.Node]] = {}
    for node, update in updates.items():
        by_last[node] = by_last.pop(update.like, [])
        by_last[node].append(node)
    return list(by_last.values())


def _worth_putting(chain: list[fx.Node], updates: dict[fx.Node, _Update]) -> list[fx.Node]:
    """The updates of a run that are better scattered into their tensor than fused with the work around them."""
    first, is_long = updates[chain[0]].like, len(chain) > _LONG_CHAIN
    is_in_memory = (
        any(user.target is COPY for user in (*first.users, *chain[-1].users))
        or _comes_from_wrapper(first)
        or any(map(is_read_outside_kernels, chain[:-1]))
    )
    if not (is_in_memory or is_long):
        return []
    through_views = [node for node in chain if updates[node].old and updates[node].new is not node]
    count = count_of(traced(first).shape)
    if (count <= _SMALL_TENSOR and not is_long) or _is_left_to_concats(chain, updates, is_in_memory):
        return through_views
    pieces = (node for node in chain if not updates[node].old)
    least = 2 if is_in_memory else _SMALL_PIECE
    return through_views + [x for x in pieces if least * count_of(traced(updates[x].new).shape) <= count]


def _is_left_to_concats(chain: list[fx.Node], updates: dict[fx.Node, _Update], is_in_memory: bool) -> bool:
    """Whether the pieces are slabs at fixed places along one axis, for which concats cost no more than they do.

    In memory, the plan drops the stores around a few slabs, if each is computed from no other. Elsewhere the slabs
    become the pieces of one concat, and a read of one slab takes that piece.
    """
    axes = {_slab_axis(node) if node.args[0] is updates[node].like else None for node in chain}
    if len(axes) > 1 or (axis := axes.pop()) is None or any(updates[node].old for node in chain):
        return False
    if not is_in_memory:
        thickest = max(count_of(traced(updates[node].new).shape) for node in chain)
        reads = (user for node in chain[:-1] for user in node.users if user not in updates)
        return all(_slab_axis(read) == axis and count_of(traced(read).shape) <= thickest for read in reads)

    def reads_only_its_own(node: fx.Node) -> bool:
        """The plan sees that a thread reads what it overwrites only if both are slices."""
        views = aliases(updates[node].like)
        own = [view for view in views if view.target is aten.slice.Tensor and region_of(view) == updates[node].region]
        uses = ((view, user) for view in views for user in view.users if user is not node and not is_alias(user))
        return all(_takes_only_shape(user, view) or (view in own and _is_pointwise(user)) for view, user in uses)

    is_outer = axis in (nested_axes(chain[0]) or [])[:-1]
    return len(chain) <= _FEW_SLABS and is_outer and all(map(reads_only_its_own, chain))


def _takes_only_shape(user: fx.Node, operand: fx.Node) -> bool:
    return user.target in _OVERWRITE and operand not in user.args[1:]


def _is_pointwise(node: fx.Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def _slab_axis(node: fx.Node) -> int | None:
    """The axis along which the node takes or replaces neighbouring positions, if those are the same on each call."""
    if node.target not in (aten.select.int, aten.slice.Tensor, *SCATTERS[:2]):
        return None
    given = named_arguments(node)
    shape = region_of(given["self"]).shape
    is_fixed = isinstance(shape[given["dim"]], int) and not any(isinstance(x, fx.Node) for x in node.args[2:])
    return given["dim"] % len(shape) if is_fixed and given.get("step", 1) == 1 else None


def _put(node: fx.Node, update: _Update, sizes: SizeSpeller) -> None:
    base, order = region_of(update.like), nested_axes(update.like)
    offset = update.region.offset - base.offset
    if traced(node).dtype not in C_NAMES:  # such as a complex one, for which `put_region` has no rule
        return
    if not order or not all(map(sizes.can_spell, (*base.strides, *update.region.strides, offset))):
        return
    if region_of(node).strides != base.strides or (region_of(node).offset != 0 and depends_on_offset(node)):
        return
    with node.graph.inserting_before(node):
        layout, strides = sizes.spell_all(base.strides), sizes.spell_all(update.region.strides)
        become(node, PUT_REGION, update.like, update.old, update.new, layout, order, strides, sizes.spell(offset))
