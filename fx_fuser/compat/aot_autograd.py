"""What we ask of AOTAutograd beyond its defaults, and what it knows about the graphs that it hands us."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config
from torch._functorch._aot_autograd import runtime_wrappers
from torch._functorch._aot_autograd.descriptors import (
    InputMutationAOTOutput,
    SyntheticBaseAOTInput,
    ViewBaseAOTInput,
)
from torch._functorch._aot_autograd.schemas import OutputType
from torch._guards import TracingContext

from fx_fuser.compat.patches import patched
from fx_fuser.compat.tensors import is_autocasting
from fx_fuser.compat.tracing import is_faked_plain_tensor


class ReturnedView(NamedTuple):
    """A result that the program took as a view of an input."""

    result: int  # its place among the graph's results
    input: str  # the placeholder's name
    new_value: int | None  # the place of the result that the wrapper copies into that input, if there is one


def trace_and_compile(
    gm: fx.GraphModule, inputs: Sequence[Any], *, tangents_like_outputs: bool, **steps: Any
) -> Callable[..., Any]:
    """Run AOTAutograd with these compilers, decompositions and partitioner.

    A backward is compiled right after its forward, and so under the same settings. With `tangents_like_outputs`, each
    gradient is expected in its output's layout. By default torch 2.11 expects a standard one, and copies to get it.
    """
    with config.patch(force_non_lazy_backward_lowering=True, guess_tangent_strides_as_outputs=tangents_like_outputs):
        return aot_autograd(**steps, keep_inference_input_mutations=True)(gm, inputs)


def first_call_like_the_rest() -> AbstractContextManager[None]:
    """Have the wrappers that are made meanwhile run their first call under no dispatch mode.

    torch looks for custom ops that alias with one. Under it an op such as `pinv` loses the lazy conjugates that it
    makes inside, and gives a wrong answer.
    """
    return patched(runtime_wrappers._FirstInvocationContext, "__init__", lambda self: setattr(self, "_is_first", False))


def keep_saved_tensors() -> None:
    """Decline the buffers that backward may overwrite. We never do, and they would forbid `retain_graph=True`."""
    if (facts := _metadata()) and facts.bw_donated_idxs:
        facts.bw_donated_idxs.clear()


def count_visible_outputs(gm: fx.GraphModule, role: str) -> int:
    """How many of a graph's outputs, from the first, reach the caller. The others go to autograd."""
    if role == "forward" and (facts := _metadata()):
        return facts.num_forward
    return 0 if role == "backward" else len(_results(gm))


def returned_views(gm: fx.GraphModule, role: str) -> tuple[ReturnedView, ...]:
    """The results that AOTAutograd's wrapper will make again as views of the caller's tensors."""
    if role == "backward" or not (facts := _metadata()):
        return ()
    tokens, copied = len(facts.tokens), facts.mutated_inp_runtime_indices
    inputs = gm.graph.find_nodes(op="placeholder")[tokens:]
    new_values = {index: place for place, index in enumerate(copied, tokens)}
    return tuple(
        ReturnedView(place, inputs[result.base_idx].name, new_values.get(result.base_idx))
        for place, result in enumerate(facts.output_info, tokens + len(copied))
        if result.output_type is OutputType.alias_of_input and not facts.input_info[result.base_idx].mutates_metadata
    )


def is_outermost(traced: fx.Graph) -> bool:
    """False for the body of a higher-order op, which AOTAutograd also hands to the partitioner."""
    return "desc" in traced.output_node().meta


def inputs_written_by_wrapper(graph: fx.Graph) -> list[fx.Node]:
    """The inputs whose new values a graph returns, for AOTAutograd to copy in."""
    outputs = graph.output_node().meta.get("desc") or ()
    written = [output.mutated_input for output in outputs if isinstance(output, InputMutationAOTOutput)]
    return [node for node in graph.find_nodes(op="placeholder") if written and node.meta.get("desc") in written]


def has_synthetic_base(graph: fx.Graph) -> bool:
    """Whether the graph takes the base of some arguments that overlap, in their place, and makes them anew from it."""
    origins = (node.meta.get("desc") for node in graph.find_nodes(op="placeholder"))
    return any(isinstance(origin, SyntheticBaseAOTInput | ViewBaseAOTInput) for origin in origins)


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
        not all(is_faked_plain_tensor(value) or type(value) is torch.SymInt for value in values)
        or facts.num_mutated_inp_runtime_indices
        or facts.num_outputs_aliased
        or facts.num_intermediate_bases
        or facts.dynamic_outputs
        or facts.tokens
        or facts.grad_enabled_mutation is not None
    )
    return None if has_work else tuple(facts.mutated_graph_handled_indices_seen_by_autograd)


def would_act_on_ops(examples: Sequence[Any]) -> bool:
    """Whether autograd or autocast would act on a graph's ops, were it run without its wrapper. Dynamo guards both."""
    return is_autocasting() or (torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in examples))


def _results(gm: fx.GraphModule) -> Any:
    return gm.graph.output_node().args[0]


def _metadata() -> Any:
    """What AOTAutograd knows of the graph at hand. It tells only when Dynamo is the caller."""
    context = TracingContext.try_get()
    return context and context.fw_metadata
