"""FlexAttention as a library call: to the kernels that torch ships for it, which Inductor instantiates.

Only the op itself goes to Inductor, with its score and mask functions. Run any other way it stores every score.
"""

import logging
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_symbols

from fx_fuser.compat.inductor import InductorGraph
from fx_fuser.compat.modes import without_modes
from fx_fuser.compat.tracing import is_for_dynamo
from fx_fuser.passes.convert.converter import REFUSAL
from fx_fuser.passes.convert.sizes import expression
from fx_fuser.passes.graph.aliases import is_unpacking
from fx_fuser.passes.graph.bodies import FLEX_ATTENTION, RUNS_AS, attach, bodies_of, higher_order_name
from fx_fuser.passes.graph.editing import traced
from fx_fuser.passes.graph.symints import SizeSpeller
from fx_fuser.runtime.checks import checked_result
from fx_fuser.runtime.layouts import with_strides

aten = torch.ops.aten
_log = logging.getLogger("fx_fuser")

DEVICE_TYPES = ("cuda",)

Path = tuple[int, ...]  # to one result: (3, 0) is the gradient of the first captured tensor


@dataclass(frozen=True, slots=True)
class FlexKernel:
    """The compiled graph of one FlexAttention, and where each of its results goes among the op's."""

    graph: InductorGraph
    results: tuple[Path, ...]


def run_flex(kernel: FlexKernel, operands: list[Any], layouts: list[Any]) -> dict[int, Any]:
    """The results that are used, nested as the op nests them. The kernel is built for the traced layouts."""
    for place, layout in enumerate(layouts):
        x = operands[place]
        if layout and not (type(x) is Tensor and x.dtype is layout[0] and x.stride() == layout[-1]):
            dtype, device, shape, strides = layout
            x = checked_result(x, "an operand of flex_attention", dtype, device, shape, strides, False)
            operands[place] = with_strides(x, strides)
    nested: dict[int, Any] = {}
    for (*outer, last), result in zip(kernel.results, kernel.graph.run(operands), strict=True):
        reduce(lambda level, place: level.setdefault(place, {}), outer, nested)[last] = result
    return nested


def call_flex_kernels(graph: fx.Graph, may_approximate: bool) -> None:
    """Give each FlexAttention its kernel, or else the reason why it has none. Equal calls share one."""
    if not any(higher_order_name(node) in FLEX_ATTENTION for node in graph.nodes):
        return
    sizes, kernels = SizeSpeller(graph), dict[str, FlexKernel]()
    for node in list(graph.nodes):
        if higher_order_name(node) in FLEX_ATTENTION:
            try:
                _call_kernel(node, sizes, kernels, may_approximate)
            except Exception as error:
                if is_for_dynamo(error):
                    raise
                cause = str(error).strip().partition("\n")[0]
                node.meta[REFUSAL] = f"it stores every score, as it has no kernel: {cause}"
                _log.debug("FlexAttention has no kernel", exc_info=True)
                _warn_once(cause)
        sizes.notice(node)


def _call_kernel(node: fx.Node, sizes: SizeSpeller, kernels: dict[str, FlexKernel], may_approximate: bool) -> None:
    query, owner = traced(node.args[0]), node.graph.owning_module
    if query.device.type not in DEVICE_TYPES:
        raise NotImplementedError("its tensors are not on a GPU")
    bodies = bodies_of(node, owner)
    operands = [operand for operand in node.all_input_nodes if operand not in bodies]
    operands += [x for x in _symbols_behind(operands, node.graph) if x not in operands]
    with node.graph.inserting_before(node):
        layouts = [_layout(traced(operand), sizes) for operand in operands]
    results = tuple(dict.fromkeys(_used_results(node)))
    alone = _alone(node, operands, bodies, results, quick_tanh=may_approximate and query.itemsize == 2)
    examples = [_like(traced(operand)) for operand in operands]
    key = _describe(alone, examples)
    if key not in kernels:
        kernels[key] = FlexKernel(InductorGraph.compile(alone, examples), results)
    node.args, node.kwargs = (attach(kernels[key], owner, node), operands, layouts), {}
    node.meta[RUNS_AS] = run_flex


def _symbols_behind(operands: list[fx.Node], graph: fx.Graph) -> Iterator[fx.Node]:
    """The inputs that hold the symbols in the operands' sizes. Inductor cannot work s0 out from a size of 2 * s0."""
    symbols = free_symbols([traced(operand) for operand in operands])
    for node in graph.find_nodes(op="placeholder"):
        if isinstance(size := node.meta.get("val"), torch.SymInt) and size.node.expr in symbols:
            yield node


def _layout(x: Any, sizes: SizeSpeller) -> tuple[Any, ...] | None:
    if not isinstance(x, Tensor):
        return None
    shape = tuple(sizes.spell(size) if sizes.can_spell(size) else None for size in map(expression, x.shape))
    return x.dtype, x.device, shape, tuple(sizes.spell(expression(stride)) for stride in x.stride())


def _used_results(node: fx.Node, path: Path = ()) -> Iterator[Path]:
    if isinstance(node.meta.get("val"), Tensor):
        yield from [path] if node.users else []
        return
    for user in filter(is_unpacking, node.users):
        yield from _used_results(user, (*path, user.args[1]))  # type: ignore[arg-type]


def _alone(
    node: fx.Node,
    operands: list[fx.Node],
    bodies: dict[fx.Node, fx.GraphModule],
    results: tuple[Path, ...],
    quick_tanh: bool,
) -> fx.GraphModule:
    """A graph of this one call."""
    graph, functions = fx.Graph(), dict[str, fx.GraphModule]()
    copies = {operand: graph.placeholder(f"arg{place}") for place, operand in enumerate(operands)}
    for place, (operand, body) in enumerate(bodies.items()):
        function = fx.Graph()
        function.output(function.graph_copy(body.graph, {}))
        _spell_constants(function, body)
        if quick_tanh:
            _quicken_tanh(function)
        functions[f"function{place}"] = fx.GraphModule(body, function)
        copies[operand] = graph.get_attr(f"function{place}")
    call = graph.call_function(node.target, *fx.map_arg((node.args, node.kwargs), copies.__getitem__))  # type: ignore[arg-type]
    graph.output([reduce(lambda x, i: graph.call_function(operator.getitem, (x, i)), path, call) for path in results])
    return fx.GraphModule(functions, graph)


def _spell_constants(function: fx.Graph, owner: fx.GraphModule) -> None:
    """Make each literal, such as `torch.tensor(0.5)`, from its number. A kernel cannot hold a tensor."""
    for node in function.find_nodes(op="get_attr"):
        constant = operator.attrgetter(str(node.target))(owner)
        if not isinstance(constant, Tensor) or constant.dim():
            raise NotImplementedError("its function makes a tensor of several numbers: make that outside")
        with without_modes(), function.inserting_before(node):
            kind: dict[str, Any] = {"dtype": constant.dtype, "device": constant.device}
            node.replace_all_uses_with(function.call_function(aten.full.default, ([], constant.item()), kind))
        function.erase_node(node)


def _quicken_tanh(function: fx.Graph) -> None:
    """Write tanh(x) as 1 - 2 / (e^2x + 1), in a third of the instructions, which a soft cap spends on every score.

    It is off by up to 3e-7 wherever x lies. That is far below the rounding of the 16-bit weights that it goes into.
    """
    for node in function.find_nodes(op="call_function", target=aten.tanh.default):
        with function.inserting_before(node):
            value = function.call_function(aten.mul.Tensor, (node.args[0], 2 / math.log(2)))
            for op, *more in (
                (aten.exp2.default,),
                (aten.add.Tensor, 1.0),
                (aten.reciprocal.default,),
                (aten.mul.Tensor, -2.0),
                (aten.add.Tensor, 1.0),
            ):
                value = function.call_function(op, (value, *more))
        node.replace_all_uses_with(value)
        function.erase_node(node)


def _like(x: Any) -> Any:
    """An example that shares no memory with another, and starts at an aligned address, which each call checks."""
    if not isinstance(x, Tensor):
        return x
    with x.fake_mode:  # type: ignore[attr-defined]
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)


def _describe(alone: fx.GraphModule, examples: list[Any]) -> str:
    """A text that is equal for calls that one kernel can serve."""
    layouts = [(x.dtype, x.device, x.shape, x.stride()) if isinstance(x, Tensor) else x for x in examples]
    return repr(([module.code for module in alone.modules()], layouts))


@cache
def _warn_once(cause: str) -> None:
    _log.warning("fx_fuser runs FlexAttention unfused, which is slow and stores every score, because %s", cause)
