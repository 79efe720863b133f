"""Giving mutating custom ops and Triton kernels the real tensor, in place of their wrapper's clone.

The wrapper becomes the call itself, and what read the clone reads the tensor, after the call. Where the old value is
still needed, the call gets a copy that a kernel can make.
"""

from typing import Any

import torch
from torch import fx

from fx_fuser.compat.functional_wrappers import TRITON_LAUNCH, WrappedCall, Written, wrapped_call
from fx_fuser.passes.convert.sizes import expression
from fx_fuser.passes.graph.aliases import WRITES, base_of, is_alias, readers
from fx_fuser.passes.graph.editing import traced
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
from fx_fuser.passes.graph.symints import SizeSpeller
from fx_fuser.passes.partition.ownership import Ownership

aten = torch.ops.aten


def unwrap_writes(graph: fx.Graph, owners: Ownership, is_as_written: bool) -> None:
    """Unwrap every call that can be.

    In a graph that `is_as_written`, no equal values were merged, so tensors that share memory do so in eager too.
    """
    sizes = SizeSpeller(graph)
    for node in list(graph.nodes):
        if (call := wrapped_call(node)) and all(map(is_plain, call.cloned.values())):
            _Unwrapping(node, call, owners, sizes, is_as_written).run()
        sizes.notice_symbol(node)


class _Unwrapping:
    """One wrapper."""

    def __init__(
        self, node: fx.Node, call: WrappedCall, owners: Ownership, sizes: SizeSpeller, is_as_written: bool
    ) -> None:
        self.node, self.call, self.owners, self.sizes, self.is_as_written = node, call, owners, sizes, is_as_written
        self.results: dict[Any, fx.Node] = {user.args[1]: user for user in node.users}
        self.written: list[Written] = []
        self.others: list[fx.Node] = []  # the operands that it only reads
        fx.node.map_aggregate(call.kwargs, self._sort)

    def _sort(self, argument: Any) -> None:
        if isinstance(argument, Written | fx.Node):
            (self.written if isinstance(argument, Written) else self.others).append(argument)  # type: ignore[arg-type]

    def run(self) -> None:
        node, call = self.node, self.call
        if len(self.results) < len(node.users) or not all(map(self._can_view, self.written)):
            return
        bases = {key: base_of(tensor) for key, tensor in call.cloned.items()}
        put_back = {base: self._put_back(base, [key for key in bases if bases[key] is base]) for base in bases.values()}
        copied = [key for key, base in bases.items() if put_back[base] is None]
        if not all(map(self._can_copy, copied)):
            return

        with node.graph.inserting_before(node):
            given = {key: self._call(aten.clone.default, x) if key in copied else x for key, x in call.cloned.items()}
            kwargs: Any = fx.node.map_aggregate(call.kwargs, lambda x: self._view(x, given))
        self.owners.put_before(node)
        for key, tensor in given.items():
            if key in self.results:
                _bypass(self.results.pop(key), tensor)
        for scatter in (scatter for scatters in put_back.values() for scatter in scatters or ()):
            _bypass(scatter, scatter.args[0])

        node.target, node.args, node.kwargs = call.target, (), kwargs
        if call.target is TRITON_LAUNCH:
            node.meta[WRITES] = tuple(given)
        if call.results > 1:
            node.meta["val"] = tuple(traced(node)[: call.results])
        else:
            node.meta["val"] = traced(node)[0] if call.results else None
            for result in self.results.values():
                _bypass(result, node if call.results else None)

    def _put_back(self, base: fx.Node, keys: list[Any]) -> list[fx.Node] | None:
        """The scatters that return the written views to their base, if the call can write the base itself."""
        is_shared = len(keys) > 1 or any(base_of(other) is base for other in self.others)
        if is_shared and not self.is_as_written:
            return None
        scatters: list[fx.Node] = []
        values = [self.results[key] for key in keys if key in self.results]
        for key in filter(self.results.__contains__, keys):
            scatters += _scatters_back(self.results[key], self.call.cloned[key], scatters)
        if not self.owners.may_overwrite(base, self.node, ignoring=scatters):
            return None
        users = {user for value in values + scatters for user in readers(value)}
        last = self.owners.last_write.get(base)
        if self.is_as_written and last and base_of(last.all_input_nodes[-1]) in values + scatters:
            users = {user for user in users if user.op != "output"}  # eager returns a view of the input too
        return scatters if self.owners.outlives(base, users) else None

    def _window(self, written: Written) -> Region | None:
        """The view, with its offset counted from the first element of the tensor. No guard fixes that of an input."""
        if written.window is None:
            return None
        window = Region.of(*written.window)
        return window._replace(offset=window.offset - expression(traced(self.node)[written.key].storage_offset()))

    def _can_view(self, written: Written) -> bool:
        window = self._window(written)
        if window is None:
            return True
        is_before = isinstance(window.offset, int) and window.offset < 0
        return not is_before and all(map(self.sizes.can_spell, (*window.shape, *window.strides, window.offset)))

    def _view(self, argument: Any, given: dict[Any, fx.Node]) -> Any:
        if not isinstance(argument, Written):
            return argument
        tensor, window = given[argument.key], self._window(argument)
        if window is None or argument.window is None:
            return tensor
        shape = self.sizes.spell_all(window.shape)
        strides = self.sizes.spell_all(_strides_as_given(window, argument.window[1]))
        if window.offset == 0:
            return self._call(aten.as_strided.default, tensor, shape, strides)
        # Without an offset, `as_strided` starts where its operand does. The second of two windows is the one wanted.
        pair = self._call(aten.as_strided.default, tensor, (2, *shape), (self.sizes.spell(window.offset), *strides))
        return self._call(aten.select.int, pair, 0, 1)

    def _can_copy(self, key: Any) -> bool:
        """Whether `clone` gives the layout that the wrapper does."""
        tensor = self.call.cloned[key]
        example, order = traced(tensor), nested_axes(tensor)
        if order is None or (key in self.results and region_of(tensor).offset and depends_on_offset(self.results[key])):
            return False
        with example.fake_mode:
            return Region.of(example.shape, example.clone().stride(), 0)[:2] == region_of(tensor)[:2]

    def _call(self, op: Any, tensor: fx.Node, *args: Any) -> fx.Node:
        node = self.node.graph.call_function(op, (tensor, *args))
        with traced(tensor).fake_mode:
            node.meta = {"val": op(*fx.map_arg(node.args, traced)), "stack_trace": self.node.meta.get("stack_trace")}
        return node


def _strides_as_given(window: Region, strides: Any) -> list[Any]:
    """The window's strides, with those of its axes of one element as eager has them, where they are plain numbers."""
    return [given if isinstance(given, int) else step for step, given in zip(window.strides, strides, strict=True)]


def _scatters_back(value: fx.Node, view: fx.Node, earlier: list[fx.Node]) -> list[fx.Node]:
    """The scatters that put a view's new value just where the view lies. Each is idle once the view is written."""
    found: list[fx.Node] = []
    base, shift = base_of(view), region_of(view).offset - region_of(value).offset
    while len(value.users) == 1 and count_of(traced(value).shape) < count_of(traced(base).shape):
        (user,) = value.users
        if user.target in SCATTERS and user.args[1] is value:
            parent, region = user.all_input_nodes[0], region_of(value)
            is_home = base_of(parent) is base or base_of(parent) in earlier
            if not is_home or replaced_by(user) != region._replace(offset=region.offset + shift):
                break
            if region_of(user)[:2] != region_of(parent)[:2] or depends_on_offset(user):
                break
            found.append(user)
            shift = region_of(parent).offset - region_of(user).offset
        elif not (is_alias(user) and is_plain(user)):
            break
        value = user
    return found


def _bypass(node: fx.Node, replacement: Any) -> None:
    """Remove a node for one of the same value and strides. Its views may start elsewhere in their storage then."""
    if is_plain(node) and region_of(node).offset != region_of(replacement).offset:
        lay_out(node, traced(replacement))
    node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)
