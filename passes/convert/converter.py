"""Decides which nodes of a graph can go in a kernel, and turns segments of them into fusions."""

import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from fx_fuser.compat.internals import HigherOrderOperator, is_traceable_wrapper_subclass, is_zero_tensor
from fx_fuser.ir.dtypes import C_NAMES, dtype_name
from fx_fuser.ir.layout import overlaps
from fx_fuser.ir.reducers import PROD, SUM
from fx_fuser.ir.tensor.build import IllFormed, require
from fx_fuser.ir.tensor.nodes import Node, Scatter
from fx_fuser.passes.convert.matmuls import MANY_ROWS, MATMULS, is_worth_tiling, why_library
from fx_fuser.passes.convert.registry import COMPLEX_RULES, RULES, aten, has_rule, is_view
from fx_fuser.passes.convert.sizes import SizeTranslator, expression, find_sources, measured_nodes
from fx_fuser.passes.convert.translator import Conversion, Translator, fixed_offset, is_complex, tensors_of

NO_RULE = "there is no rule for this op"
REFUSAL = "fx_fuser_refusal"  # in a node's meta: why an earlier pass, which would have replaced it, left it to ATen
TAKES_OVER = "fx_fuser_takes_over"  # in the meta of a `copy_`: nothing after it uses its target, but through it

# Ops that have no rule because the forms that fuse are taken apart earlier. This is why any other form stays.
_OTHER_FORMS: dict[object, str] = {
    aten.multinomial: "it draws several samples with replacement, or has a generator or a symbolic count",
    aten.normal: "its std is a tensor, whose signs eager checks on the host, or it has a generator or is complex",
    **dict.fromkeys(
        (aten._embedding_bag, aten._embedding_bag_forward_only), "its bags may differ in size, or it takes their maxima"
    ),
}
_READS_STORAGE = (aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default)


class Converter:
    """For a functional ATen graph whose nodes have `meta["val"]`.

    Making one inserts a `sym_size` or `sym_stride` node for each size symbol that no node gives. They must stay
    until the last segment has been converted.
    """

    def __init__(self, graph: fx.Graph, *, exact_math: bool, device_type: str) -> None:
        self._sources = find_sources(graph)
        self._measured = measured_nodes(self._sources)
        self._exact_math = exact_math
        self._device_type = device_type
        self._deterministic = torch.are_deterministic_algorithms_enabled()
        self._described: dict[fx.Node, Hashable] = {}  # the nodes whose tensors are of kinds that a kernel takes
        self._trials: dict[Hashable, str | None] = {}
        self._refusals: dict[fx.Node, str | None] = {}  # each result of an op asks about the whole op

    def refusal(self, node: fx.Node) -> str | None:
        """Why the node cannot go in a kernel. If None, it converts in any segment."""
        if node not in self._refusals:
            self._refusals[node] = self._find_refusal(node)
        return self._refusals[node]

    def may_tile(self, node: fx.Node) -> bool:
        """Whether the node is a large matmul that converts, though it is not to be put off like fusible work."""
        return self.refusal(node) is MANY_ROWS and is_worth_tiling(node) and not self._rule_refusal(node)

    def _find_refusal(self, node: fx.Node) -> str | None:
        if node.target is operator.getitem and isinstance(node.args[0], fx.Node):
            if node.args[0].op != "call_function":
                return "it unpacks an input"
            return self.refusal(node.args[0]) or (None if tensors_of(node) else "its result is not a tensor")
        if isinstance(node.target, HigherOrderOperator):
            return node.meta.get(REFUSAL, "it is a higher-order op")
        if REFUSAL in node.meta:
            return node.meta[REFUSAL]
        if not has_rule(node.target) and node.target not in COMPLEX_RULES:
            return _OTHER_FORMS.get(getattr(node.target, "overloadpacket", None), NO_RULE)
        if node.target not in (COMPLEX_RULES if is_complex(node) else RULES):
            return f"{NO_RULE} on {'complex' if is_complex(node) else 'real'} numbers"
        if node.target in MATMULS and "val" in node.meta and (reason := why_library(node)):
            return reason
        return self._rule_refusal(node)

    def _rule_refusal(self, node: fx.Node) -> str | None:
        if node in self._measured:
            return "the size of its result is known only once it has run"
        try:
            self._check_tensors(node)
            _check_storage(node)
        except IllFormed as error:
            return str(error)
        offset = fixed_offset(node.all_input_nodes[0]) if node.target in _READS_STORAGE else None
        key = (node.target, offset, self._describe((node.args, tuple(node.kwargs.items()), node)))
        if key not in self._trials:
            self._trials[key] = self._try(node)
        return self._trials[key]

    def convert(self, nodes: Sequence[fx.Node], outputs: Sequence[fx.Node]) -> Conversion:
        """The fusion of `nodes`, which are in topological order, with one `Output` for each of `outputs`.

        A `copy_` that is among `nodes` but not `outputs` gets an `Output` too, after the others.
        """
        translator = self._translator()
        for node in nodes:
            translator.add(node)
        return translator.finish(outputs)

    def _describe(self, x: Any) -> Hashable:
        """All that a rule can see of an argument."""
        match x:
            case fx.Node():
                return self._described[x]
            case torch.Tensor():
                return x.dtype, x.device.type, tuple(_layout(x))
            case list() | tuple():
                return tuple(map(self._describe, x))
            case torch.SymInt() | torch.SymFloat() | torch.SymBool():
                return type(x).__name__, x.node.expr
        return repr(x)

    def _translator(self) -> Translator:
        return Translator(SizeTranslator(self._sources), self._exact_math, self._deterministic, self._device_type)

    def _try(self, node: fx.Node) -> str | None:
        translator = self._translator()
        try:
            translator.add(node)
            _check_overlap(node, SizeTranslator(self._sources))
        except IllFormed as error:
            return str(error)
        if self._deterministic and any(map(_depends_on_timing, translator.origins)):
            return "deterministic algorithms are on, and this scatter's result could depend on the order of its writes"
        return None

    def _check_tensors(self, node: fx.Node) -> None:
        sources = node.all_input_nodes
        require(all("val" in x.meta for x in (node, *sources)), "it was traced without example values")
        results = tensors_of(node)
        require(bool(results), "its result is not a tensor")
        device = results[0].device
        require(device.type == self._device_type, f"its result is on {device.type}, not on {self._device_type}")
        operands = [(source, tensor) for source in sources for tensor in tensors_of(source)]
        for source in (node, *sources):
            if source not in self._described:
                _check_kinds(source)
                self._described[source] = self._describe(source.meta["val"])
        for source, tensor in operands:  # a view that fuses is copied into each segment, and negates there
            if tensor.is_neg():
                require(is_view(source) and not self.refusal(source), "it works on a lazily negated tensor")
        require(all(tensor.device == device for tensor in results), "its results are on several devices")
        for _, tensor in operands:
            if tensor.device != device:
                require(tensor.device.type == "cpu" and tensor.dim() == 0, "it moves data from one device to another")


def _check_kinds(node: fx.Node) -> None:
    for tensor in tensors_of(node):
        require(not is_traceable_wrapper_subclass(tensor), f"it works on a {type(tensor).__name__}")
        require(tensor.layout == torch.strided and not tensor.is_nested, "it works on a sparse or nested tensor")
        require(tensor.dtype.to_real() in C_NAMES, f"{dtype_name(tensor.dtype)} is not a supported dtype")
        require(not is_zero_tensor(tensor), "it works on a tensor that is only marked as zero")


def _check_storage(node: fx.Node) -> None:
    """A kernel writes a new tensor at the start of its own storage, or an input, and each element once."""
    if is_view(node):
        return
    for tensor in tensors_of(node):
        require(not tensor.is_conj() and not tensor.is_neg(), "its result is lazily conjugated or negated")
        repeats = (size != 1 and stride == 0 for size, stride in _layout(tensor))
        require(not any(repeats) or 0 in map(expression, tensor.shape), "elements of its result share memory")
    if node.target is aten.copy_.default:
        is_known = node.all_input_nodes[0].op == "placeholder" or TAKES_OVER in node.meta
        require(is_known, "it writes into a tensor that is not a graph input")
    elif any(user.target in _READS_STORAGE for user in node.users):
        require(fixed_offset(node) == 0, "as_strided depends on the storage offset of its result")


def _check_overlap(node: fx.Node, sizes: SizeTranslator) -> None:
    """`slice_scatter` and `copy_` keep their operand's strides, even those of sliding windows."""
    for tensor in () if is_view(node) else tensors_of(node):
        require(not overlaps(sizes.shape(tensor.shape), sizes.shape(tensor.stride())), "its result overlaps itself")


def _layout(tensor: torch.Tensor) -> Iterator[tuple[Any, Any]]:
    return zip(map(expression, tensor.shape), map(expression, tensor.stride()), strict=True)


def _depends_on_timing(node: Node) -> bool:
    return isinstance(node, Scatter) and node.reducer in (SUM, PROD) and node.dtype.is_floating_point
