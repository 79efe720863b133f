"""Applies the rules to a run of FX nodes, and gathers what they built into a `Fusion`."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import fx

from fx_fuser.compat.internals import OpOverload
from fx_fuser.ir import index as ix
from fx_fuser.ir.index import Index, Shape, Symbol
from fx_fuser.ir.tensor import build
from fx_fuser.ir.tensor.build import require
from fx_fuser.ir.tensor.complex import Complex, from_pairs, lift_complex, pair_strides
from fx_fuser.ir.tensor.nodes import Constant, Fusion, Input, Iota, Node, Output, Reindex
from fx_fuser.ir.tensor.value import Value, lift
from fx_fuser.ir.traversal import postorder
from fx_fuser.passes.convert.registry import COMPLEX_RULES, RULES, Call, Operand, Result, aten, is_view, rule_parameters
from fx_fuser.passes.convert.sizes import SizeTranslator
from fx_fuser.passes.decompose import is_inside_compound
from fx_fuser.passes.graph.schemas import named_arguments

_NUMBER_DTYPES = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}
_SIZE_TYPES = ("int", "List[int]", "Optional[int]", "Optional[List[int]]")


@dataclass(frozen=True)
class Conversion:
    """A segment's fusion. It takes and gives each complex tensor as `runtime/pairs.py` views it."""

    fusion: Fusion
    arguments: tuple[fx.Node, ...]  # what to pass, by position
    origins: dict[Node, fx.Node]  # whose rule made each IR node


class Translator:
    """A fusion under construction, with the value of each FX node that has been added."""

    def __init__(self, sizes: SizeTranslator, exact_math: bool, deterministic: bool, device_type: str) -> None:
        self._sizes = sizes
        self._exact_math = exact_math
        self._deterministic = deterministic
        self._device_type = device_type
        self._values: dict[fx.Node, Any] = {}  # a `Value` or a `Complex`, or a list of them
        self._inputs: dict[fx.Node, Input] = {}
        self._written: dict[fx.Node, Input] = {}
        self.origins: dict[Node, fx.Node] = {}

    def add(self, node: fx.Node) -> None:
        if node in self._values:
            return
        if node.target is operator.getitem:
            parent, position = node.args
            assert isinstance(parent, fx.Node)
            self.add(parent)
            self._values[node] = self._values[parent][position]
            return
        results = self._apply_rule(node)
        self._values[node] = results[0] if isinstance(node.meta["val"], torch.Tensor) else results
        roots = [_stored(result) for result in results if result is not None]
        for made in postorder(roots, lambda x: () if x in self.origins else x.operands):
            if not isinstance(made, Input | Constant):
                self.origins.setdefault(made, node)
        if node.target is aten.copy_.default:
            destination = node.args[0]
            assert isinstance(destination, fx.Node)
            self._written[node] = self._inputs[destination]
            self._values[destination] = results[0]

    def finish(self, outputs: Sequence[fx.Node]) -> Conversion:
        """The fusion that gives `outputs`, and after them does the writes into inputs that are not among them."""
        stores = [
            Output(_stored(self._values[node]), self._stored_strides(node.meta["val"]), self._written.get(node))
            for node in (*outputs, *(node for node in self._written if node not in outputs))
        ]
        roots = [node for store in stores for node in (store.value, store.into) if node is not None]
        nodes = postorder(roots, lambda node: node.operands)
        live = set(nodes)

        # A rule may have wanted only the shape of an operand. That operand is no argument.
        used = {source: old for source, old in self._inputs.items() if old in live}
        inputs = tuple(Input(x.shape, x.dtype, (), position, x.strides) for position, x in enumerate(used.values()))
        new: dict[Any, Any] = _replace(nodes, dict(zip(used.values(), inputs, strict=True)))
        stores = [Output(new[store.value], store.strides, new.get(store.into)) for store in stores]

        missing = _free_symbols(nodes, stores)
        given = {symbol: source for symbol, source in self._sizes.nodes.items() if symbol in missing}
        arguments = tuple(dict.fromkeys((*used, *given.values())))
        sizes = tuple((symbol, arguments.index(source)) for symbol, source in given.items())
        origins = {new[node]: origin for node, origin in self.origins.items() if node in live}
        return Conversion(Fusion(inputs, tuple(stores), sizes), arguments, origins)

    def _stored_strides(self, tensor: torch.Tensor) -> Shape:
        strides = self._sizes.shape(tensor.stride())
        return pair_strides(strides) if tensor.is_complex() else strides

    def _apply_rule(self, node: fx.Node) -> list[Value | Complex | None]:
        target, traced = node.target, node.meta["val"]
        assert isinstance(target, OpOverload)
        arguments = self._bind(target, node)
        results = tuple(
            None if x is None else Result(self._sizes.shape(x.shape), x.dtype.to_real(), x.is_complex())
            for x in ([traced] if isinstance(traced, torch.Tensor) else traced)
        )
        made: Any = [0] * len(results)
        if any(0 not in result.shape for result in results if result):
            call = Call(results, self._exact_math, is_inside_compound(node), self._deterministic)
            made = (COMPLEX_RULES if is_complex(node) else RULES)[target](call, *arguments)
            made = [made] if isinstance(traced, torch.Tensor) else made
        return [_fit(value, result) if result else None for value, result in zip(made, results, strict=True)]

    def _bind(self, target: OpOverload, node: fx.Node) -> list[Any]:
        given = named_arguments(node)
        return [self._argument(given[formal.name], formal) for formal in rule_parameters(target)]

    def _argument(self, actual: Any, formal: torch.Argument) -> Any:
        if isinstance(actual, list | tuple):
            return [self._argument(element, formal) for element in actual]
        if not isinstance(actual, fx.Node):
            known = not isinstance(actual, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)
            require(known, f"its argument {formal.name} is a {type(actual).__name__}")
            return actual
        traced = actual.meta["val"]
        if isinstance(traced, torch.Tensor):
            return self._tensor(actual, traced)
        if type(traced) not in _NUMBER_DTYPES:
            return self._argument(traced, formal)
        if isinstance(traced, torch.SymInt) and (str(formal.type) in _SIZE_TYPES or traced.node.expr.is_Integer):
            return self._sizes.index(traced)
        require("bool" not in str(formal.type), f"its argument {formal.name} is known only at run time")
        number = self._inputs.setdefault(actual, build.scalar_input(len(self._inputs), _NUMBER_DTYPES[type(traced)]))
        return Operand(number, on_host=True, is_number=True)

    def _tensor(self, source: fx.Node, traced: torch.Tensor) -> Operand | Complex:
        on_host = traced.device.type != self._device_type
        shape, strides = self._sizes.shape(traced.shape), self._sizes.shape(traced.stride())
        if source not in self._values:
            self._values[source] = self._input(source, traced, shape, on_host)

        def described(x: Value) -> Operand:
            return Operand(x.node, strides, fixed_offset(source), on_host)

        value = self._values[source]
        return value.map(described) if isinstance(value, Complex) else described(value)

    def _input(self, source: fx.Node, traced: torch.Tensor, shape: Shape, on_host: bool) -> Value | Complex:
        position, strides = len(self._inputs), self._stored_strides(traced)
        if traced.is_complex():
            require(not on_host, "it takes a complex number from a CPU tensor")
            self._inputs[source] = build.tensor_input(position, (*shape, 2), strides, traced.dtype.to_real())
            stored = from_pairs(Value(self._inputs[source]))
            return stored.conj() if traced.is_conj() else stored
        self._inputs[source] = (
            build.scalar_input(position, traced.dtype)
            if on_host
            else build.tensor_input(position, shape, strides, traced.dtype)
        )
        return Value(self._inputs[source])


def is_complex(node: fx.Node) -> bool:
    """Whether the node takes or gives a complex tensor or number."""
    if any(isinstance(x, complex) for x in (*node.args, *node.kwargs.values())):
        return True
    return any(tensor.is_complex() for source in (node, *node.all_input_nodes) for tensor in tensors_of(source))


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    if isinstance(value := node.meta.get("val"), torch.Tensor):
        return [value]
    return [x for x in value if isinstance(x, torch.Tensor)] if isinstance(value, list | tuple) else []


def fixed_offset(node: fx.Node) -> int | None:
    """The tensor's place in its storage, if every call has the same. Nothing guards that of a graph input."""
    offset = node.meta["val"].storage_offset()
    while is_view(node) and isinstance(node.args[0], fx.Node):
        node = node.args[0]
    return offset if node.op == "call_function" and isinstance(offset, int) else None


def _stored(value: Value | Complex) -> Node:
    return (value.pairs() if isinstance(value, Complex) else value).node


def _fit(value: Any, result: Result) -> Value | Complex:
    if result.is_complex:
        z = lift_complex(value, result.dtype)
        return Complex(_fit_real(z.real, result), _fit_real(z.imag, result))
    return _fit_real(value, result)


def _fit_real(value: Any, result: Result) -> Value:
    if 0 in result.shape:
        return Value(build.constant(0, result.dtype, result.shape))
    typed = lift(value, result.dtype)
    return (typed.reshape if typed.rank > len(result.shape) else typed.expand)(result.shape)


def _replace(nodes: Sequence[Node], replacements: dict[Node, Node]) -> dict[Node, Node]:
    """What each of `nodes`, operands first, becomes when some are replaced."""
    new = dict(replacements)
    for node in nodes:
        operands = tuple(new[operand] for operand in node.operands)
        if operands != node.operands:
            rest = [getattr(node, field.name) for field in fields(node)[3:]]
            new[node] = type(node)(node.shape, node.dtype, operands, *rest)
        new.setdefault(node, node)
    return new


def _free_symbols(nodes: Sequence[Node], stores: Sequence[Output]) -> set[Symbol]:
    """The symbols in use that cannot be read off an input's sizes. Its strides may not be the traced ones."""
    used: set[Index] = {stride for store in stores for stride in store.strides}
    shown: set[Index] = set()
    for node in nodes:
        used.update(node.shape)
        match node:
            case Input(strides=strides):
                shown.update(node.shape)
                used.update(strides or ())
            case Reindex(index=index):
                used.update(index)
            case Iota(value=value):
                used.add(value)
    return {symbol for x in used | shown for symbol in ix.symbols(x) if symbol.expr not in shown}
