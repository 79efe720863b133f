"""Whose memory a write may take over, in a graph that is on its way from functional to in-place."""

from collections.abc import Collection, Iterable

from torch import fx

from fx_fuser.compat.internals import OpOverload, schema_of
from fx_fuser.passes.graph.aliases import COPY, base_of, is_unpacking, readers
from fx_fuser.passes.graph.regions import is_plain, nested_axes
from fx_fuser.passes.partition.collectives import is_wait


class Ownership:
    """The order of a graph's nodes, and for each input that the graph overwrites, the `copy_` that ends its writes.

    Until that copy, such an input's memory is the graph's to use. So is that of a tensor which the graph made.
    """

    def __init__(self, graph: fx.Graph, may_use_inputs: bool) -> None:
        self.place: dict[fx.Node, float] = {node: number for number, node in enumerate(graph.nodes)}
        copies = graph.find_nodes(op="call_function", target=COPY) if may_use_inputs else []
        targets = [copy.args[0] for copy in copies]
        is_only = {copy: not copy.users and targets.count(copy.args[0]) == 1 for copy in copies}
        self.last_write: dict[fx.Node, fx.Node] = {copy.args[0]: copy for copy in copies if is_only[copy]}

    def may_overwrite(self, tensor: fx.Node, at: fx.Node, ignoring: Collection[fx.Node] = ()) -> bool:
        """Whether the tensor's memory is the graph's, and nothing after `at` reads it."""
        if not (is_plain(tensor) and (tensor in self.last_write or _is_new(tensor))) or nested_axes(tensor) is None:
            return False
        last = self.last_write.get(tensor)
        reading = (x for x in readers(tensor) if x is not last or base_of(x.all_input_nodes[-1]) is tensor)
        return all(self.place[reader] <= self.place[at] or reader in ignoring for reader in reading)

    def outlives(self, tensor: fx.Node, users: Iterable[fx.Node]) -> bool:
        """Whether a value put in the tensor's memory lasts for these users. An input's goes back to the caller."""
        last = self.last_write.get(tensor)
        return last is None or all(self.place[user] <= self.place[last] for user in users)

    def put_before(self, later: fx.Node) -> None:
        """Give the new nodes just before this one their place."""
        node = later.prev
        while node not in self.place and node.op != "root":
            self.place[node], node = self.place[later] - 0.5, node.prev

    def copy_into(self, tensor: fx.Node, value: fx.Node) -> fx.Node:
        """Write a value over a tensor as soon as it is made. The copy stands for both from there on."""
        with value.graph.inserting_after(value):
            copy = value.graph.call_function(COPY, (tensor, value))
        copy.meta = {key: item for key, item in value.meta.items() if key != "original_aten"}
        self.place[copy] = self.place[value]
        value.replace_all_uses_with(copy, delete_user_cb=lambda user: user is not copy)
        if last := self.last_write.pop(tensor, None):
            last.update_arg(0, copy)
            self.last_write[copy] = last
        return copy


def _is_new(node: fx.Node) -> bool:
    """Whether an op made this tensor, in memory that no other node has."""
    maker = node.all_input_nodes[0] if is_unpacking(node) else node
    if not isinstance(op := maker.target, OpOverload):
        return False
    if op is COPY or is_wait(maker):  # these return their operand
        source = maker.all_input_nodes[0]
        return _is_new(source) and (op is COPY or len(source.users) == 1)
    is_only_name = maker is node or sum(user.args == node.args for user in maker.users) == 1
    return is_only_name and not any(result.alias_info for result in schema_of(op).returns)
