"""`fuse`: a graph module goes in, and one that calls kernels comes out.

The new module's graph is the old one functionalized and fused, for calls that are like the example and need no
gradient. Its first node checks that. Any other call goes through `torch.compile`, and so through AOTAutograd.
"""

import copy
import inspect
import logging
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import wraps
from types import FunctionType
from typing import Any, NoReturn

import torch
from torch import fx, nn
from torch._subclasses import fake_tensor
from torch.export._unlift import _StatefulGraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as pytree

from fx_fuser.backend import backend, compile_module
from fx_fuser.frontend.graph import FusedGraph
from fx_fuser.options import Options, parse_options
from fx_fuser.passes.graph.aliases import written_by
from fx_fuser.runtime.arguments import ArgumentError, is_lazy
from fx_fuser.target import VECTOR_BYTES

_log = logging.getLogger(__name__)

_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)
_SETTINGS = (*_PLAIN, tuple, list)
_NEEDS_DATA = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
    GuardOnDataDependentSymNode,
)


def fuse(gm: fx.GraphModule, example_inputs: Sequence[Any], **options: Any) -> fx.GraphModule:
    """A module that computes what `gm` does, and shares its parameters and buffers. The examples are not run.

    `example_inputs` are the arguments of `gm.forward`, in order. `options` are the fields of `Options`.
    """
    chosen = parse_options(options=options)
    if not isinstance(gm, fx.GraphModule):
        hint = "pass its .module()" if isinstance(gm, torch.export.ExportedProgram) else "trace it first"
        raise TypeError(f"fuse takes a GraphModule, but got a {type(gm).__name__}: {hint}")
    if not isinstance(example_inputs, list | tuple):
        raise TypeError(f"example_inputs must be a list or a tuple, not a {type(example_inputs).__name__}")
    if isinstance(gm, FusedModule):
        gm = gm.original
    try:
        return FusedModule(gm, *_fused_graph(gm, tuple(example_inputs), chosen), chosen)
    except _NoSingleGraph as reason:
        _log.info("every call will go through torch.compile, because %s", reason)
        return FusedModule(gm, _delegating_graph(len(example_inputs)), {}, chosen)


class _NoSingleGraph(Exception):
    """A graph alone cannot do what the module does."""


class _Misfit(ArgumentError):
    """Reaches only those who run the graph without its module."""


class FusedModule(fx.GraphModule):
    original: fx.GraphModule
    compiled: Callable[..., Any]

    def __init__(self, original: fx.GraphModule, graph: fx.Graph, constants: Mapping[str, Any], options: Options):
        super().__init__(nn.Module(), fx.Graph(), "FusedModule")
        # The very dictionaries are shared, so that either module sees a tensor that the other has replaced.
        shared = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules", "training")
        vars(self).update({name: vars(original)[name] for name in shared}, **constants)
        vars(self).update(original=original, compiled=_compile(original, options))
        self._constants, self._options = constants, options
        self.graph = graph

    def recompile(self) -> Any:
        code = super().recompile()
        run_graph = type(self).forward
        count = len(self.graph.find_nodes(op="placeholder"))

        @wraps(run_graph)
        def forward(self: FusedModule, *args: Any, **kwargs: Any) -> Any:
            if kwargs:
                bound = inspect.signature(self.original.forward).bind(*args, **kwargs)
                args, kwargs = bound.args, bound.kwargs
            if len(args) == count and not kwargs and not torch.compiler.is_compiling():
                with suppress(_Misfit):
                    return run_graph(self, *args)
            return self.compiled(*args, **kwargs)

        type(self).forward = forward  # type: ignore[method-assign]  # each GraphModule has a class of its own
        return code

    def __copy__(self) -> "FusedModule":
        return self._standing_for(self.original)

    def __deepcopy__(self, memo: dict[int, Any]) -> "FusedModule":
        return self._standing_for(copy.deepcopy(self.original, memo))

    def _standing_for(self, original: fx.GraphModule) -> "FusedModule":
        graph = fx.Graph()
        graph.output(graph.graph_copy(self.graph, {}))
        return FusedModule(original, graph, self._constants, self._options)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a fused module holds loaded kernels and cannot be pickled: save its state_dict instead")


def _call(gm: fx.GraphModule, args: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments as `gm` wants them: an exported module insists on the keywords that it was exported with."""
    keywords = gm._in_spec.child(1).context if isinstance(gm, _StatefulGraphModule) else []
    first = len(args) - len(keywords)
    return tuple(args[:first]), dict(zip(keywords, args[first:], strict=False))


def _compile(gm: fx.GraphModule, options: Options) -> Callable[..., Any]:
    def call(args: Any, kwargs: Any) -> Any:
        return gm(*args, **kwargs)

    # Dynamo limits the compilations of each code object, so each module gets its own.
    own = FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
    compiled = torch.compile(own, backend=backend, options=asdict(options))

    def run(*args: Any, **kwargs: Any) -> Any:
        return compiled(args, kwargs) if kwargs else compiled(*_call(gm, args))

    return run


@dataclass(frozen=True, slots=True)
class _Inputs:
    """All that the result of a call depends on."""

    values: list[Any]  # the leaves of the arguments, then the module's attributes
    structure: pytree.TreeSpec
    attributes: list[str]

    @classmethod
    def of(cls, gm: nn.Module, args: Sequence[Any]) -> "_Inputs":
        leaves, structure = pytree.tree_flatten(args)
        attributes = dict(_attributes(gm))
        return cls([*leaves, *attributes.values()], structure, list(attributes))

    def tensors(self) -> list[torch.Tensor]:
        return list({id(value): value for value in self.values if isinstance(value, torch.Tensor)}.values())

    def assumptions(self) -> tuple[Any, ...]:
        """What a graph traced from these takes for granted."""
        places: dict[int, int] = {}
        described = [
            (places.setdefault(id(x), len(places)), *_describe(x)) if isinstance(x, torch.Tensor) else repr(x)
            for x in self.values
        ]
        modes = torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled(), _is_transforming()
        return described, self.structure, self.attributes, modes


def _attributes(gm: nn.Module) -> Iterator[tuple[str, Any]]:
    """The tensors of a module and its children, their settings, such as a dropout's `p`, and their hooks."""
    yield from _hooks("", nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks)
    for path, module in gm.named_modules():
        prefix = f"{path}." if path else ""
        yield prefix + "__class__", type(module).__name__ if path else None
        yield from _hooks(prefix, module._forward_pre_hooks, module._forward_hooks)
        for name, value in (*module._parameters.items(), *module._buffers.items(), *vars(module).items()):
            if isinstance(value, torch.Tensor) or (name[0] != "_" and isinstance(value, _SETTINGS)):
                yield prefix + name, value


def _hooks(prefix: str, *tables: Mapping[int, Callable[..., Any]]) -> Iterator[tuple[str, Any]]:
    """A hook is no plain value, so no graph stands in for a module that has one. Export's own check has no effect."""
    for number, hook in (entry for table in tables for entry in table.items()):
        if getattr(hook, "__module__", None) != _StatefulGraphModule.__module__:
            yield f"{prefix}hook{number}", hook


def _describe(tensor: torch.Tensor) -> tuple[Any, ...]:
    if not _is_ordinary(tensor):
        return ()
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.requires_grad


def _is_ordinary(tensor: torch.Tensor) -> bool:
    is_special = tensor.is_nested or tensor.is_quantized or is_lazy(tensor)
    if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.layout != torch.strided or is_special:
        return False
    return tensor.storage_offset() * tensor.itemsize % VECTOR_BYTES == 0  # eager's dropout mask depends on it


def _is_transforming() -> bool:
    """Whether autocast, forward-mode AD or `torch.func` is changing what ops do."""
    return (
        torch._C._is_any_autocast_enabled()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
    )


def _fused_graph(gm: fx.GraphModule, args: tuple[Any, ...], options: Options) -> tuple[fx.Graph, dict[str, Any]]:
    """The graph for calls like this one, and the constants that it names."""
    inputs = _Inputs.of(gm, args)
    if options.cuda_graphs or _is_transforming():
        raise _NoSingleGraph("CUDA graphs, autocast or a function transform are on")
    if not all(isinstance(x, _SETTINGS) or (torch.is_tensor(x) and _is_ordinary(x)) for x in inputs.values):
        raise _NoSingleGraph("there is a hook, or an input that is neither an ordinary tensor nor a plain value")
    traced, results, structure = _trace(gm, inputs)
    examples = [node.meta["val"] for node in traced.graph.find_nodes(op="placeholder")]
    assembled: list[tuple[fx.Graph, dict[str, Any]]] = []

    def observe(role: str, fused: FusedGraph) -> None:
        with suppress(_NoSingleGraph):
            assembled.append(_assemble(fused, inputs, results, structure))

    with torch.no_grad():
        compile_module(traced, examples, options, observe)
    if not assembled:
        raise _NoSingleGraph("there is no CUDA tensor, or an input that it changes has aliases or a new shape")
    return assembled[0]


@dataclass(frozen=True, slots=True)
class _Result:
    """A result that the graph computes."""

    aliases: frozenset[int]  # the input tensors whose memory it shares


@dataclass(frozen=True, slots=True)
class _Returned:
    """An input tensor that is itself a result."""

    place: int


def _trace(gm: fx.GraphModule, inputs: _Inputs) -> tuple[fx.GraphModule, list[Any], pytree.TreeSpec]:
    """An ATen graph from the input tensors to the computed results, what each result is, and their structure."""
    tensors, count = inputs.tensors(), inputs.structure.num_leaves
    found: list[tuple[list[Any], pytree.TreeSpec]] = []

    def flat(*fakes: torch.Tensor) -> list[Any]:
        fake_of = dict(zip(map(id, tensors), fakes, strict=True))
        values = [fake_of.get(id(value), value) for value in inputs.values]
        state = {name: x for name, x in zip(inputs.attributes, values[count:], strict=True) if torch.is_tensor(x)}
        args, kwargs = _call(gm, pytree.tree_unflatten(values[:count], inputs.structure))
        leaves, structure = pytree.tree_flatten(torch.func.functional_call(gm, state, args, kwargs))
        results = [_classify(leaf, fakes) for leaf in leaves]
        found.append((results, structure))
        return [leaf for leaf, result in zip(leaves, results, strict=True) if isinstance(result, _Result)]

    try:
        with torch.set_grad_enabled(not any(tensor.requires_grad for tensor in tensors)):
            traced = make_fx(flat, tracing_mode="fake")(*tensors)
    except _NEEDS_DATA as error:
        raise _NoSingleGraph(f"it cannot be traced without data: {error}") from error
    except (RuntimeError, TypeError, ValueError, AssertionError, IndexError) as error:
        raise ArgumentError(f"the module does not run on these example inputs: {error}") from error
    return traced, *found[0]


def _classify(result: Any, inputs: Sequence[torch.Tensor]) -> Any:
    if isinstance(result, _PLAIN):
        return result
    if not isinstance(result, torch.Tensor):
        raise _NoSingleGraph(f"it returns a {type(result).__name__}")
    for place, tensor in enumerate(inputs):
        if result is tensor:
            return _Returned(place)
    if result.requires_grad or result.layout != torch.strided:
        raise _NoSingleGraph("a result is sparse, or requires a gradient whatever the caller's mode")
    storage = result.untyped_storage()
    return _Result(frozenset(place for place, tensor in enumerate(inputs) if tensor.untyped_storage() is storage))


def _assemble(
    fused: FusedGraph, inputs: _Inputs, results: Sequence[Any], structure: pytree.TreeSpec
) -> tuple[fx.Graph, dict[str, Any]]:
    """Put the fused graph between a check of the arguments and the packing of the results."""
    nodes = [step for step in fused.steps if isinstance(step, fx.Node)]
    source = nodes[-1].graph
    written = {target for node in source.nodes for target in written_by(node)}
    mutated = [place for place, node in enumerate(source.find_nodes(op="placeholder")) if node in written]
    computed = [result for result in results if isinstance(result, _Result)]
    placeholders = fused.graph.find_nodes(op="placeholder")
    # AOTAutograd changes the graph's signature where it has work of its own to do around the call.
    if (len(placeholders), len(computed)) != (len(inputs.tensors()), len(pytree.tree_leaves(nodes[-1].args))) or any(
        result.aliases.intersection(mutated) for result in computed
    ):
        raise _NoSingleGraph

    graph = fx.Graph()
    args = [graph.placeholder(f"arg{place}") for place in range(inputs.structure.num_children)]
    checked = graph.call_function(_checker(inputs.assumptions()), (graph.get_attr("original"), *args))
    tensors = [
        graph.create_node("call_function", operator.getitem, (checked, place), name=f"input{place}")
        for place in range(len(placeholders))
    ]
    copied: Any = graph.graph_copy(fused.graph, dict(zip(placeholders, tensors, strict=True)))
    if mutated:  # kernels write through raw pointers, which autograd cannot see
        graph.call_function(torch.autograd.graph.increment_version, ([tensors[place] for place in mutated],))
    outputs = iter(copied)
    leaves = [
        next(outputs) if isinstance(x, _Result) else tensors[x.place] if isinstance(x, _Returned) else x
        for x in results
    ]

    def pack(*leaves: Any) -> Any:
        return pytree.tree_unflatten(leaves, structure)

    graph.output(leaves[0] if structure.is_leaf() else graph.call_function(pack, tuple(leaves)))
    constants: dict[str, Any] = {}
    for node in graph.find_nodes(op="get_attr")[1:]:
        name = f"fused_constant{len(constants)}"
        constants[name], node.target = operator.attrgetter(node.target)(source.owning_module), name
    return graph, constants


def _checker(assumptions: tuple[Any, ...]) -> Callable[..., list[torch.Tensor]]:
    def checked_tensors(gm: nn.Module, *args: Any) -> list[torch.Tensor]:
        inputs = _Inputs.of(gm, args)
        tensors = inputs.tensors()
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            raise _Misfit("this graph computes no gradient: call its module, which does")
        if inputs.assumptions() != assumptions:
            raise _Misfit("this graph is for inputs like its examples: call its module, which takes any")
        return tensors

    return checked_tensors


def _delegating_graph(count: int) -> fx.Graph:
    graph = fx.Graph()
    args = [graph.placeholder(f"arg{place}") for place in range(count)]
    graph.output(graph.call_method("__call__", (graph.get_attr("compiled"), *args)))
    return graph
