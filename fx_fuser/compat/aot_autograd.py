"""What we ask of AOTAutograd beyond its defaults. All of it is private to torch."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd as aot_autograd
from torch._functorch import config
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch._guards import TracingContext
from torch._subclasses import FakeTensor

from fx_fuser.runtime.arguments import may_overlap, resolved


class BackwardInputs:
    """No guard has seen them. A gradient may be lazy, and a hook may have narrowed a saved tensor."""

    def __init__(self, backward: fx.Graph, kernel_arguments: Collection[fx.Node]) -> None:
        inputs = enumerate(backward.find_nodes(op="placeholder"))
        values = ((place, node.meta["val"]) for place, node in inputs if node in kernel_arguments)
        self._dtypes = [(place, value.dtype) for place, value in values if isinstance(value, torch.Tensor)]
        self._tangents = list(tangent_inputs(backward))

    def conform(self, inputs: list[Any]) -> None:
        for place in self._tangents:
            inputs[place] = resolved(inputs[place])
        for place, dtype in self._dtypes:
            if inputs[place].dtype is not dtype:
                inputs[place] = inputs[place].to(dtype)


def tangents_like_outputs(gm: fx.GraphModule) -> AbstractContextManager[Any]:
    """Expect each gradient in its output's layout. By default torch 2.11 expects a standard one, and copies to get it.

    That version would also expect a gradient to be expanded where its output is, and could not make it so.
    """
    values = (node.meta.get("example_value") for node in gm.graph.output_node().all_input_nodes)
    tensors = (x for x in values if isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.is_nested)
    is_safe = not any(x.requires_grad and _may_overlap_itself(x) for x in tensors)
    return config.patch(guess_tangent_strides_as_outputs=is_safe)


def early_backward() -> AbstractContextManager[Any]:
    """Compile a backward right after its forward, and not at its first run."""
    return config.patch(force_non_lazy_backward_lowering=True)


def keep_saved_tensors() -> None:
    """Decline the buffers that backward may overwrite. We never do, and they would forbid `retain_graph=True`."""
    if (facts := _metadata()) and facts.bw_donated_idxs:
        facts.bw_donated_idxs.clear()


def count_visible_outputs(gm: fx.GraphModule, role: str) -> int:
    """How many of a graph's outputs, from the first, reach the caller. The others go to autograd."""
    if role == "forward" and (facts := _metadata()):
        return facts.num_forward
    return 0 if role == "backward" else len(_results(gm))


def is_outermost(traced: fx.Graph) -> bool:
    """False for the body of a higher-order op, which AOTAutograd also hands to the partitioner."""
    return "desc" in traced.output_node().meta


def inputs_written_by_wrapper(joint: fx.Graph) -> list[fx.Node]:
    """The inputs whose new values a forward graph returns, for AOTAutograd to copy in."""
    outputs = joint.output_node().meta.get("desc", ())
    written = [output.mutated_input for output in outputs if isinstance(output, InputMutationAOTOutput)]
    return [node for node in joint.find_nodes(op="placeholder") if node.meta.get("desc") in written]


def tangent_inputs(graph: fx.Graph) -> dict[int, fx.Node]:
    """By position, the gradients that a joint or backward graph is given."""
    inputs = enumerate(graph.find_nodes(op="placeholder"))
    return {place: node for place, node in inputs if "tangents" in str(node.target)}


def written_inputs(outer: fx.GraphModule, inner: fx.GraphModule) -> tuple[int, ...] | None:
    """The inputs that an inference graph changes, if counting those writes is all that AOTAutograd's wrapper does.

    `outer` is Dynamo's graph, and `inner` the ATen graph that was traced from it.
    """
    facts = _metadata()
    inputs, results = outer.graph.find_nodes(op="placeholder"), _results(outer)
    if not facts or not isinstance(results, list | tuple) or len(results) != len(_results(inner)):
        return None
    if len(inputs) != len(inner.graph.find_nodes(op="placeholder")) or [*outer.parameters(), *outer.buffers()]:
        return None
    values = [node.meta.get("example_value") for node in (*inputs, *outer.graph.output_node().all_input_nodes)]
    has_work = (
        any(type(value) not in (FakeTensor, torch.SymInt) for value in values)
        or facts.num_mutated_inp_runtime_indices
        or facts.num_outputs_aliased
        or facts.num_intermediate_bases
        or facts.dynamic_outputs
        or facts.tokens
        or facts.grad_enabled_mutation is not None
    )
    return None if has_work else tuple(facts.mutated_graph_handled_indices_seen_by_autograd)


def without_wrapper(
    run: Callable[[list[Any]], Any], written: Sequence[int], examples: Sequence[Any]
) -> Callable[..., Any] | None:
    """The graph as Dynamo calls it, unless autograd or autocast would act on its ops. Dynamo guards both."""
    has_gradients = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in examples)
    if has_gradients or torch._C._is_any_autocast_enabled():
        return None

    def call(*inputs: Any) -> Any:
        if written:
            torch.autograd.graph.increment_version([inputs[place] for place in written])
        return run([*inputs])

    return call


def _results(gm: fx.GraphModule) -> Any:
    return gm.graph.output_node().args[0]


def _metadata() -> Any:
    """What AOTAutograd knows of the graph at hand. It tells only when Dynamo is the caller."""
    context = TracingContext.try_get()
    return context and context.fw_metadata


def _may_overlap_itself(tensor: torch.Tensor) -> bool:
    """Symbolic layouts are never taken literally, so they do no harm."""
    return not tensor._has_symbolic_sizes_strides and may_overlap(tensor.shape, tensor.stride())
