"""`fuse`: a graph module goes in, and one that calls kernels comes out.

The new module's graph is the old one functionalized and fused, for calls that are like the example and need no
gradient. Its first node checks that. Any other call goes through `torch.compile`, and so through AOTAutograd.
"""

import copy
import inspect
import io
import logging
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import wraps
from typing import Any

import torch
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

from fx_fuser.backend import backend
from fx_fuser.compat import modules
from fx_fuser.compat.dynamo_cache import with_own_cache
from fx_fuser.compat.internals import tree_leaves
from fx_fuser.compat.modules import TreeSpec, tree_flatten, tree_unflatten
from fx_fuser.compat.tensors import is_strided_memory, is_transforming
from fx_fuser.compile.failures import report_failure
from fx_fuser.compile.segment import CompiledSegment
from fx_fuser.frontend.archive import Archive, read_archive, write_archive
from fx_fuser.frontend.captured import refusal
from fx_fuser.frontend.tracing import Runnable, trace
from fx_fuser.options import Options, Settings, parse_options
from fx_fuser.passes.graph.aliases import written_places
from fx_fuser.passes.host.emit import Body
from fx_fuser.runtime.arguments import ArgumentError, is_lazy
from fx_fuser.runtime.checks import Unserved, WrittenInputs
from fx_fuser.target import VECTOR_BYTES

_log = logging.getLogger(__name__)

_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)
_SETTINGS = (*_PLAIN, tuple, list)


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
        graph, constants = _fused_graph(gm, tuple(example_inputs), chosen)
    except _NoSingleGraph as reason:
        _log.info("every call will go through torch.compile, because %s", reason)
        graph, constants = _delegating_graph(len(example_inputs)), {}
    return FusedModule(gm, graph, constants, chosen, _Examples.of(example_inputs))


def load_fused(archive: bytes, original: Any, examples: Sequence[Any], devices: Sequence[str]) -> Any:
    """A fused module from its pickle, which names this function. Its kernels are in `archive`, and are not built."""
    saved = read_archive(archive)
    gm = torch.export.load(io.BytesIO(saved.parts["exported"])).module() if original is None else original
    return fuse(gm, _Examples(examples, devices).allocated(), **asdict(saved.options))


@dataclass(frozen=True, slots=True)
class _Examples:
    """The example inputs without their data."""

    values: Sequence[Any]  # each tensor is on the meta device
    devices: Sequence[str]  # where each distinct one was

    @classmethod
    def of(cls, examples: Sequence[Any]) -> "_Examples":
        tensors = {id(x): x for x in tree_leaves(examples) if isinstance(x, torch.Tensor)}
        devices = [str(x.device) for x in tensors.values()]
        return cls(cls(examples, ["meta"] * len(devices)).allocated(), devices)

    def allocated(self) -> Sequence[Any]:
        leaves, structure = tree_flatten(self.values)
        tensors = {id(x): x for x in leaves if isinstance(x, torch.Tensor)}
        made = {key: _empty_like(x, device) for (key, x), device in zip(tensors.items(), self.devices, strict=True)}
        return tree_unflatten([made.get(id(x), x) for x in leaves], structure)


def _empty_like(x: torch.Tensor, device: str) -> torch.Tensor:
    """A tensor that is not strided never gets a graph of its own, so any example will do for it."""
    layout = (x.shape, x.stride()) if is_strided_memory(x) and not x.is_quantized else ((), ())
    dtype = torch.uint8 if x.is_quantized else x.dtype
    return torch.empty_strided(*layout, dtype=dtype, device=device, requires_grad=x.requires_grad)


class _NoSingleGraph(Exception):
    """A graph alone cannot do what the module does."""


class _Misfit(ArgumentError):
    """Reaches only those who run the graph without its module."""


class FusedModule(fx.GraphModule):
    """What `fuse` returns: a module that shares its state with the `original`, and runs it compiled."""

    original: fx.GraphModule
    compiled: Callable[..., Any]

    def __init__(
        self,
        original: fx.GraphModule,
        graph: fx.Graph,
        constants: Mapping[str, Any],
        options: Options,
        examples: _Examples,
    ):
        super().__init__(nn.Module(), fx.Graph(), "FusedModule")
        modules.share_state(self, original)
        vars(self).update(constants)
        vars(self).update(original=original, compiled=_compile(original, options))
        self._constants, self._options, self._examples = constants, options, examples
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
        return FusedModule(original, graph, self._constants, self._options, self._examples)

    def __reduce__(self) -> tuple[Any, ...]:
        """The original module as torch pickles it, and the kernels. Loading fuses it again, so any release can."""
        segments = [node.target.segment for node in self.graph.nodes if hasattr(node.target, "segment")]
        for body in (value for value in self._constants.values() if isinstance(value, Body)):
            segments += body.listing.find(CompiledSegment)
        parts = {"exported": _exported(self.original, self._examples)} if modules.is_exported(self.original) else {}
        archive = write_archive(Archive(self._options, {}, parts), segments)
        return load_fused, (archive, None if parts else self.original, self._examples.values, self._examples.devices)


def _exported(gm: fx.GraphModule, examples: _Examples) -> bytes:
    """A module from `torch.export` in that one's own file, as it cannot be pickled. Its symbolic sizes stay so."""
    inputs, sizes, file = examples.allocated(), torch.export.ShapesCollection(), io.BytesIO()
    for x, node in zip(tree_leaves(inputs), gm.graph.find_nodes(op="placeholder"), strict=True):
        if isinstance(x, torch.Tensor):
            shape = enumerate(node.meta["val"].shape)
            sizes[x] = {axis: torch.export.Dim.AUTO for axis, size in shape if isinstance(size, torch.SymInt)}
    torch.export.save(torch.export.export(gm, *_call(gm, inputs), dynamic_shapes=sizes), file)  # type: ignore[arg-type]
    return file.getvalue()


def _call(gm: fx.GraphModule, args: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments as `gm` wants them: an exported module insists on the keywords that it was exported with."""
    keywords = modules.exported_keywords(gm)
    first = len(args) - len(keywords)
    return tuple(args[:first]), dict(zip(keywords, args[first:], strict=False))


def _compile(gm: fx.GraphModule, options: Options) -> Callable[..., Any]:
    def call(args: Any, kwargs: Any) -> Any:
        return gm(*args, **kwargs)

    compiled = torch.compile(with_own_cache(call), backend=backend, options=asdict(options))

    def run(*args: Any, **kwargs: Any) -> Any:
        return compiled(args, kwargs) if kwargs else compiled(*_call(gm, args))

    return run


@dataclass(frozen=True, slots=True)
class _Inputs:
    """All that the result of a call depends on."""

    values: list[Any]  # the leaves of the arguments, then the module's attributes
    structure: TreeSpec
    attributes: list[str]

    @classmethod
    def of(cls, gm: nn.Module, args: Sequence[Any]) -> "_Inputs":
        leaves, structure = tree_flatten(args)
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
        modes = torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled(), is_transforming()
        return described, self.structure, self.attributes, modes


def _attributes(gm: nn.Module) -> Iterator[tuple[str, Any]]:
    """The tensors of a module and its children, their settings, such as a dropout's `p`, and their hooks."""
    yield from _hooks("", None)
    for path, module in gm.named_modules():
        prefix = f"{path}." if path else ""
        yield prefix + "__class__", type(module).__name__ if path else None
        yield from _hooks(prefix, module)
        for name, value in (*modules.own_tensors(module), *vars(module).items()):
            if isinstance(value, torch.Tensor) or (name[0] != "_" and isinstance(value, _SETTINGS)):
                yield prefix + name, value


def _hooks(prefix: str, module: nn.Module | None) -> Iterator[tuple[str, Any]]:
    """A hook is no plain value, so no graph stands in for a module that has one."""
    return ((f"{prefix}hook{number}", hook) for number, hook in modules.forward_hooks(module))


def _describe(tensor: torch.Tensor) -> tuple[Any, ...]:
    if not _is_ordinary(tensor):
        return ()
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.requires_grad


def _is_ordinary(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and is_strided_memory(tensor)
    if not is_plain or tensor.is_quantized or is_lazy(tensor):
        return False
    return tensor.storage_offset() * tensor.itemsize % VECTOR_BYTES == 0  # eager's dropout mask depends on it


def _fused_graph(gm: fx.GraphModule, args: tuple[Any, ...], options: Options) -> tuple[fx.Graph, dict[str, Any]]:
    """The graph for calls like this one, and the constants that it names."""
    inputs = _Inputs.of(gm, args)
    if options.cuda_graphs or is_transforming():
        raise _NoSingleGraph("CUDA graphs, autocast or a function transform are on")
    if not all(isinstance(x, _SETTINGS) or (torch.is_tensor(x) and _is_ordinary(x)) for x in inputs.values):
        raise _NoSingleGraph("there is a hook, or an input that is neither an ordinary tensor nor a plain value")
    traced, results, structure = _trace(gm, inputs)
    examples = [node.meta["val"] for node in traced.graph.find_nodes(op="placeholder")]
    settings = replace(Settings.resolve(options), hands_graph_back=True)
    if reason := refusal(traced, examples, settings):
        raise _NoSingleGraph(reason)
    try:
        with torch.no_grad():
            (runnable,) = trace(traced, examples, settings, observer=None, use_cache=False).graphs
    except Exception as error:
        report_failure(error, None, what="a graph")
        raise _NoSingleGraph("it failed to compile") from error
    return _assemble(runnable, inputs, results, structure)


@dataclass(frozen=True, slots=True)
class _Result:
    """A result that the graph computes."""

    aliases: frozenset[int]  # the input tensors whose memory it shares


@dataclass(frozen=True, slots=True)
class _Returned:
    """An input tensor that is itself a result."""

    place: int


def _trace(gm: fx.GraphModule, inputs: _Inputs) -> tuple[fx.GraphModule, list[Any], TreeSpec]:
    """An ATen graph from the input tensors to the computed results, what each result is, and their structure."""
    tensors, count = inputs.tensors(), inputs.structure.num_leaves
    found: list[tuple[list[Any], TreeSpec]] = []

    def flat(*fakes: torch.Tensor) -> list[Any]:
        fake_of = dict(zip(map(id, tensors), fakes, strict=True))
        values = [fake_of.get(id(value), value) for value in inputs.values]
        state = {name: x for name, x in zip(inputs.attributes, values[count:], strict=True) if torch.is_tensor(x)}
        args, kwargs = _call(gm, tree_unflatten(values[:count], inputs.structure))
        leaves, structure = tree_flatten(torch.func.functional_call(gm, state, args, kwargs))
        results = [_classify(leaf, fakes) for leaf in leaves]
        found.append((results, structure))
        return [leaf for leaf, result in zip(leaves, results, strict=True) if isinstance(result, _Result)]

    try:
        with torch.set_grad_enabled(not any(tensor.requires_grad for tensor in tensors)):
            traced = make_fx(flat, tracing_mode="fake")(*tensors)
    except modules.NEEDS_DATA as error:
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
    runnable: Runnable, inputs: _Inputs, results: Sequence[Any], structure: TreeSpec
) -> tuple[fx.Graph, dict[str, Any]]:
    """Put the fused graph between a check of the arguments and the packing of the results."""
    fused = runnable.fused
    assert fused
    nodes = [step for step in fused.steps if isinstance(step, fx.Node)]
    source = nodes[-1].graph
    mutated = sorted(written_places(source))
    computed = [result for result in results if isinstance(result, _Result)]
    placeholders = fused.graph.find_nodes(op="placeholder")
    # AOTAutograd changes the graph's signature where it has work of its own to do around the call.
    if (len(placeholders), len(computed)) != (len(inputs.tensors()), len(tree_leaves(nodes[-1].args))) or any(
        result.aliases.intersection(mutated) for result in computed
    ):
        raise _NoSingleGraph("an input that it changes has aliases or a new shape")

    graph = fx.Graph()
    args = [graph.placeholder(f"arg{place}") for place in range(inputs.structure.num_children)]
    checker = _checker(inputs.assumptions(), runnable.graph.written)
    checked = graph.call_function(checker, (graph.get_attr("original"), *args))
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
        return tree_unflatten(leaves, structure)

    graph.output(leaves[0] if structure.is_leaf() else graph.call_function(pack, tuple(leaves)))
    constants: dict[str, Any] = {}
    for node in graph.find_nodes(op="get_attr")[1:]:
        name = f"fused_constant{len(constants)}"
        constants[name], node.target = operator.attrgetter(node.target)(source.owning_module), name
    return graph, constants


def _checker(assumptions: tuple[Any, ...], written: WrittenInputs | None) -> Callable[..., list[torch.Tensor]]:
    if_disjoint = written.checked(list) if written else list

    def checked_tensors(gm: nn.Module, *args: Any) -> list[torch.Tensor]:
        inputs = _Inputs.of(gm, args)
        tensors = inputs.tensors()
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            raise _Misfit("this graph computes no gradient: call its module, which does")
        if inputs.assumptions() != assumptions:
            raise _Misfit("this graph is for inputs like its examples: call its module, which takes any")
        try:
            return if_disjoint(tensors)
        except Unserved as reason:
            raise _Misfit(f"{reason}: call the graph's module, which allows that") from None

    return checked_tensors


def _delegating_graph(count: int) -> fx.Graph:
    graph = fx.Graph()
    args = [graph.placeholder(f"arg{place}") for place in range(count)]
    graph.output(graph.call_method("__call__", (graph.get_attr("compiled"), *args)))
    return graph
