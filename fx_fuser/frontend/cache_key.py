"""The keys of compiled graphs, and the list of what a key can stand for.

A key that is made before tracing must name all that tracing reads, and that has no bound once foreign code runs: a
custom op's fake, its gradient, a function under `allow_in_graph`. So a graph is written out piece by piece, and each
piece must be of a kind that is listed here. Any other raises `NoKey`, which costs time and never an answer.
"""

import enum
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fx_fuser.compat import tracing
from fx_fuser.compat.internals import HigherOrderOperator, OpOverload, OpOverloadPacket, schema_of
from fx_fuser.compat.modes import without_modes
from fx_fuser.compat.tensors import is_strided_memory, view_base
from fx_fuser.options import Settings
from fx_fuser.passes.graph.foreign import is_built_in
from fx_fuser.passes.pipeline import Context
from fx_fuser.runtime.devices import device_of
from fx_fuser.runtime.layouts import is_lazy
from fx_fuser.toolchain import cache as disk

_SPELLED_BY_REPR = (
    *(type(None), type(...), bool, int, float, complex, str),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)
# The modules whose functions reach nothing but their arguments, built-in ops and the settings that the key names.
_CLOSED_MODULES = {
    *("torch", "torch._tensor", "torch.functional", "torch.nn.functional", "torch.nn.attention", "torch.nn.init"),
    *("torch.amp.autocast_mode", "torch.autograd.grad_mode", "torch._functorch.predispatch"),
    "torch.fx.experimental.symbolic_shapes",
}
_COMPILED_MODULES = ("torch", "_operator", "math", "builtins")
_CLASSES = (torch.Size, torch.Tensor, torch.autograd.function.FunctionCtx, int, float, bool, slice)
# The higher-order ops whose bodies are all in the graph.
_OPEN_OPS = {
    *("tag_activation_checkpoint", "autograd_function_apply", "wrap_with_autocast", "wrap_with_set_grad_enabled"),
    *("cond", "while_loop", "scan", "map_impl", "invoke_subgraph"),
}
_HISTORY = ("stack_trace", "seq_nr", "ac_graph_id", "creation_timestamp")  # in a node's meta: where it came from


class NoKey(Exception):
    """A key could not name all that the result depends on."""


@dataclass(frozen=True, slots=True)
class CapturedKey:
    """The key of one of Dynamo's graphs, but for its inputs, which AOTAutograd has yet to fake."""

    text: str
    has_floats: bool  # whether some float may change from call to call
    new_guards: Callable[[], bool]  # whether tracing has since relied on something that a saved entry would not check

    def with_inputs(self, inputs: Sequence[Any]) -> str:
        return disk.key("captured graph", self.text, _Writer().value(inputs))


def captured_key(gm: fx.GraphModule, examples: Sequence[Any], settings: Settings) -> CapturedKey:
    """The key that spares tracing. It serves only graphs of built-in ops on plain tensors."""
    if reason := tracing.foreign_influence():
        raise NoKey(reason)
    for example in examples:
        if type(example) not in (torch.Tensor, torch.nn.Parameter, torch.SymInt, int):
            raise NoKey(f"an input is a {type(example).__name__}")
        if isinstance(example, torch.Tensor) and not is_strided_memory(example):
            raise NoKey("an input is no plain strided tensor")
    writer = _CapturedWriter()
    texts = [*writer.graph(gm), writer.value(tracing.global_settings()), repr(shared_layouts(examples))]
    floats = [symbol for symbol in writer.symbols if not symbol.is_integer]

    def unrestorable_guards() -> tuple[object, ...]:
        return tracing.count_overlap_guards(), floats and tracing.guards_on(floats, writer.shape_env)

    before = unrestorable_guards()
    text = disk.key(*texts, *writer.surroundings(settings), repr(before[1]))
    return CapturedKey(text, bool(floats), lambda: unrestorable_guards() != before)


def traced_key(gm: fx.GraphModule, context: Context) -> str:
    """The key of all that follows tracing. Foreign code has run by then, and a custom op is only a name to call."""
    writer = _TracedWriter()
    modes = torch.get_default_dtype(), torch.get_deterministic_debug_mode(), torch.compiler.config.cache_key_tag
    texts = [*writer.graph(gm), repr(context), repr(modes), torch.backends.cuda.matmul.fp32_precision]
    return disk.key("traced graph", *texts, *writer.surroundings(context.settings))


def machine(settings: Settings, devices: Iterable[torch.device]) -> str:
    """A key for the software and the GPUs. It is the same on another machine that has the same of each."""
    used = sorted((device for device in devices if device.type == settings.device_type), key=str)
    gpus = [(device_of(d).target, d.type == "cuda" and torch.cuda.get_device_name(d)) for d in used]
    build = torch.__version__, torch.version.git_version, sys.version_info[:2]
    return disk.key(_source_digest(), repr((build, settings, gpus)))


def shared_layouts(inputs: Sequence[Any]) -> list[list[tuple[Any, ...]]]:
    """Each group of inputs that share a storage, with where they and their bases lie in it.

    A write to one of them is traced as a write to their common base.
    """
    groups = defaultdict[torch.UntypedStorage, list[int]](list)
    for place, x in enumerate(inputs):
        if isinstance(x, torch.Tensor) and is_strided_memory(x):
            groups[x.untyped_storage()].append(place)
    return [[(place, *_position(inputs[place])) for place in group] for group in groups.values() if len(group) > 1]


def _position(x: torch.Tensor) -> tuple[Any, ...]:
    base = view_base(x)
    whole = x.untyped_storage().nbytes() if base is None else (*_position(base), base.dtype, base.requires_grad)
    return x.shape, x.stride(), x.storage_offset(), whole


class _Writer:
    """Writes graphs and values as text that is equal only for equal ones, and notes the symbols and devices in them."""

    def __init__(self) -> None:
        self.symbols: dict[Any, None] = {}
        self.shape_env: Any = None
        self._devices: set[torch.device] = set()
        self._numbers: dict[fx.Node, int] = {}
        self._expressions: dict[Any, str] = {}

    def graph(self, gm: fx.GraphModule) -> Iterator[str]:
        for node in gm.graph.nodes:
            self._numbers[node] = len(self._numbers)
            yield f"{node.op} {self.target(node, gm)} {self.value((node.args, node.kwargs))} {self.meta(node)}"

    def target(self, node: fx.Node, gm: fx.GraphModule) -> str:
        if node.op == "get_attr":
            return self.attribute(node, reduce(getattr, str(node.target).split("."), gm))
        if node.op == "call_method":
            return self.value(getattr(torch.Tensor, str(node.target), node))
        if node.op == "call_module":
            raise NoKey(f"it calls the module {node.target}")
        return self.value(node.target) if node.op == "call_function" else ""

    def attribute(self, node: fx.Node, value: Any) -> str:
        if isinstance(value, fx.GraphModule):
            return repr(list(self.graph(value)))
        raise NoKey(f"it holds a {type(value).__name__}")

    def meta(self, node: fx.Node) -> str:
        """The marks that torch or a pass has left on the node."""
        marks = {name: x for name, x in node.meta.items() if isinstance(x, int | float | str | enum.Enum)}
        return self.value([{name: marks[name] for name in marks if name not in _HISTORY}, node.meta.get("custom")])

    def value(self, x: Any) -> str:
        if type(x) in _SPELLED_BY_REPR:
            return repr(x)
        match x:
            case fx.Node() if x in self._numbers:
                return f"%{self._numbers[x]}"
            case list() | tuple():
                return f"{type(x).__name__}({', '.join(map(self.value, x))})"
            case dict():
                return "{" + ", ".join(f"{self.value(name)}: {self.value(item)}" for name, item in x.items()) + "}"
            case set() | frozenset():
                return str(sorted(map(self.value, x)))
            case slice():
                return f"slice{self.value((x.start, x.stop, x.step))}"
            case enum.Enum() | torch.nn.attention.SDPBackend():
                return f"{type(x).__name__}.{x.name}"
            case torch.SymInt() | torch.SymFloat() | torch.SymBool():
                return self._number(x)
            case torch.Tensor() if tracing.is_faked_plain_tensor(x) and x.layout == torch.strided and not x.is_nested:
                return self._tensor(x)
        return self.callable(x)

    def callable(self, x: Any) -> str:
        if isinstance(x, OpOverload | OpOverloadPacket) and is_built_in(x):
            return str(x)
        if isinstance(x, HigherOrderOperator) and x.name() in _OPEN_OPS:
            return x.name()
        if _is_torchs_own(x):
            return f"{getattr(x, '__module__', None)}.{x.__qualname__}.{x.__name__}"
        raise NoKey(f"it holds {getattr(x, '__name__', None) or f'a {type(x).__name__}'}")

    def surroundings(self, settings: Settings) -> list[str]:
        """The software, the GPUs and the symbols' ranges, for what has been written so far."""
        ranges = [f"{symbol} {tracing.value_range(symbol, self.shape_env)}" for symbol in self.symbols]
        return [machine(settings, self._devices), *ranges]

    def _tensor(self, x: torch.Tensor) -> str:
        self._devices.add(x.device)
        marks = x.dtype, x.device, x.requires_grad, x.is_leaf, x.is_inference(), is_lazy(x), x.is_neg(), x.is_conj()
        return f"{marks} {self.value((*x.shape, *x.stride(), x.storage_offset()))}"

    def _number(self, x: Any) -> str:
        expr = x.node.expr
        if expr not in self._expressions:
            self.shape_env = x.node.shape_env
            self.symbols |= dict.fromkeys(sorted(expr.free_symbols, key=str))
            value = f" = {x.node.hint!r}" if isinstance(x, torch.SymFloat) else ""
            self._expressions[expr] = f"{type(x).__name__}({expr}{value})"
        return self._expressions[expr]


class _CapturedWriter(_Writer):
    """Writes the key of a graph as Dynamo captured it, before any tracing."""

    def graph(self, gm: fx.GraphModule) -> Iterator[str]:
        named = {node.target for node in gm.graph.find_nodes(op="get_attr")}
        if unnamed := [name for name, _ in gm.named_children() if name not in named]:  # such as saved-tensor hooks
            raise NoKey(f"it holds the module {unnamed[0]}")
        if tracing.has_checkpoint_policy(gm):
            raise NoKey("a checkpoint has a policy")
        return super().graph(gm)

    def meta(self, node: fx.Node) -> str:
        example = node.meta.get("example_value")
        if tracing.is_faked_plain_tensor(example):
            self._devices.add(example.device)  # type: ignore[union-attr]
        return super().meta(node) + (self.value(example) if isinstance(example, _NUMBERS) else "")


class _TracedWriter(_Writer):
    """Writes the key of an ATen graph that has been traced."""

    def attribute(self, node: fx.Node, value: Any) -> str:
        """A literal, such as `torch.tensor([2.0])`. Any other tensor could be changed by whoever else holds it."""
        is_literal = all(user.target is torch.ops.aten.lift_fresh_copy.default for user in node.users)
        if type(value) is not torch.Tensor or not is_literal or not is_strided_memory(value) or value.is_meta:
            return super().attribute(node, value)
        with without_modes():
            return value.cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes().hex()

    def meta(self, node: fx.Node) -> str:
        op = node.meta.get("original_aten")
        origins = op.name() if isinstance(op, HigherOrderOperator) else op, node.meta.get("desc")
        example = node.meta.get("val")
        return f"{super().meta(node)} {origins} {'' if isinstance(example, fx.GraphModule) else self.value(example)}"

    def callable(self, x: Any) -> str:
        if isinstance(x, OpOverload):
            return str(x) if is_built_in(x) else f"{schema_of(x)} {sorted(map(str, x.tags))}"
        return x.name() if isinstance(x, HigherOrderOperator) else super().callable(x)

    def _number(self, x: Any) -> str:
        return type(x).__name__ + str(x.node.expr) if isinstance(x, torch.SymFloat) else super()._number(x)


def _is_torchs_own(x: Any) -> bool:
    """Whether a callable is part of torch or of Python, and not one that only bears the name of such a function."""
    match x:
        case type():
            return x in _CLASSES
        case types.BuiltinFunctionType():
            return (x.__module__ or "").partition(".")[0] in _COMPILED_MODULES
        case types.MethodDescriptorType() | types.WrapperDescriptorType():
            return x.__objclass__ in torch.Tensor.__mro__
        case types.FunctionType():
            is_in_torch = x.__code__.co_filename.startswith(f"{Path(torch.__file__).parent}/")
            return is_in_torch and x.__module__ in _CLOSED_MODULES
    return False


@cache
def _source_digest() -> str:
    package = Path(__file__).parents[1]
    files = {path.resolve() for folder in (package, package / "passes") for path in folder.rglob("*.py")}
    return disk.key(*sorted(path.read_text(encoding="utf-8") for path in files))
