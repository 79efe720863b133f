"""The graph of a fused module: a check of the arguments, the fused ATen graph, and the packing of the results."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

from fx_fuser.compat import modules
from fx_fuser.compat.internals import tree_leaves
from fx_fuser.compat.modules import TreeSpec, tree_flatten, tree_unflatten
from fx_fuser.compat.tensors import is_transforming
from fx_fuser.compile.failures import report_failure
from fx_fuser.frontend.captured import refusal
from fx_fuser.frontend.fuse.inputs import PLAIN, SETTINGS, Inputs, as_called, is_ordinary
from fx_fuser.frontend.tracing import Runnable, trace
from fx_fuser.options import Options, Settings
from fx_fuser.passes.graph.aliases import written_places
from fx_fuser.runtime.arguments import ArgumentError
from fx_fuser.runtime.checks import Unserved, WrittenInputs


class NoSingleGraph(Exception):
    """A graph alone cannot do what the module does."""


class Misfit(ArgumentError):
    """Reaches only those who run the graph without its module."""


def fused_graph(gm: fx.GraphModule, args: tuple[Any, ...], options: Options) -> tuple[fx.Graph, dict[str, Any]]:
    """The graph for calls like this one, and the constants that it names."""
    inputs = Inputs.of(gm, args)
    if options.cuda_graphs or is_transforming():
        raise NoSingleGraph("CUDA graphs, autocast or a function transform are on")
    if not all(isinstance(x, SETTINGS) or (torch.is_tensor(x) and is_ordinary(x)) for x in inputs.values):
        raise NoSingleGraph("there is a hook, or an input that is neither an ordinary tensor nor a plain value")
    traced, results, structure = _trace(gm, inputs)
    examples = [node.meta["val"] for node in traced.graph.find_nodes(op="placeholder")]
    settings = replace(Settings.resolve(options), hands_graph_back=True)
    if reason := refusal(traced, examples, settings):
        raise NoSingleGraph(reason)
    try:
        with torch.no_grad():
            (runnable,) = trace(traced, examples, settings, observer=None, use_cache=False).graphs
    except Exception as error:
        report_failure(error, None, what="a graph")
        raise NoSingleGraph("it failed to compile") from error
    return _assemble(runnable, inputs, results, structure)


@dataclass(frozen=True, slots=True)
class _Result:
    """A result that the graph computes."""

    aliases: frozenset[int]  # the input tensors whose memory it shares


@dataclass(frozen=True, slots=True)
class _Returned:
    """An input tensor that is itself a result."""

    place: int


def _trace(gm: fx.GraphModule, inputs: Inputs) -> tuple[fx.GraphModule, list[Any], TreeSpec]:
    """An ATen graph from the input tensors to the computed results, what each result is, and their structure."""
    tensors, count = inputs.tensors(), inputs.structure.num_leaves
    found: list[tuple[list[Any], TreeSpec]] = []

    def flat(*fakes: torch.Tensor) -> list[Any]:
        fake_of = dict(zip(map(id, tensors), fakes, strict=True))
        values = [fake_of.get(id(value), value) for value in inputs.values]
        state = {name: x for name, x in zip(inputs.attributes, values[count:], strict=True) if torch.is_tensor(x)}
        args, kwargs = as_called(gm, tree_unflatten(values[:count], inputs.structure))
        leaves, structure = tree_flatten(torch.func.functional_call(gm, state, args, kwargs))
        results = [_classify(leaf, fakes) for leaf in leaves]
        found.append((results, structure))
        return [leaf for leaf, result in zip(leaves, results, strict=True) if isinstance(result, _Result)]

    try:
        with torch.set_grad_enabled(not any(tensor.requires_grad for tensor in tensors)):
            traced = make_fx(flat, tracing_mode="fake")(*tensors)
    except modules.NEEDS_DATA as error:
        raise NoSingleGraph(f"it cannot be traced without data: {error}") from error
    except (RuntimeError, TypeError, ValueError, AssertionError, IndexError) as error:
        raise ArgumentError(f"the module does not run on these example inputs: {error}") from error
    return traced, *found[0]


def _classify(result: Any, inputs: Sequence[torch.Tensor]) -> Any:
    if isinstance(result, PLAIN):
        return result
    if not isinstance(result, torch.Tensor):
        raise NoSingleGraph(f"it returns a {type(result).__name__}")
    for place, tensor in enumerate(inputs):
        if result is tensor:
            return _Returned(place)
    if result.requires_grad or result.layout != torch.strided:
        raise NoSingleGraph("a result is sparse, or requires a gradient whatever the caller's mode")
    storage = result.untyped_storage()
    return _Result(frozenset(place for place, tensor in enumerate(inputs) if tensor.untyped_storage() is storage))


def _assemble(
    runnable: Runnable, inputs: Inputs, results: Sequence[Any], structure: TreeSpec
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
        raise NoSingleGraph("an input that it changes has aliases or a new shape")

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
        inputs = Inputs.of(gm, args)
        tensors = inputs.tensors()
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            raise Misfit("this graph computes no gradient: call its module, which does")
        if inputs.assumptions() != assumptions:
            raise Misfit("this graph is for inputs like its examples: call its module, which takes any")
        try:
            return if_disjoint(tensors)
        except Unserved as reason:
            raise Misfit(f"{reason}: call the graph's module, which allows that") from None

    return checked_tensors


def delegating_graph(count: int) -> fx.Graph:
    """The graph that hands every call to `torch.compile`."""
    graph = fx.Graph()
    args = [graph.placeholder(f"arg{place}") for place in range(count)]
    graph.output(graph.call_method("__call__", (graph.get_attr("compiled"), *args)))
    return graph
