"""Every pass over a graph, in the order in which it runs.

    Dynamo ► CAPTURED ► AOTAutograd, with `decompose` ► TRACED ► JOINT ► `recompute` splits off the backward
    each of the resulting graphs ► FUNCTIONAL ► `partition`, `convert`, `replace` ► HOST ► `emit`

The body of a branch, a loop or a nested region takes BODY, and then the second line.
An inference graph skips JOINT and the split. A pass edits its graph in place, and knows no more than its `Context`.
Under CUDA graphs, `device_ints` changes an inference graph's inputs before FUNCTIONAL, and wraps its call to match.
There `recordings` also cuts each graph into pieces after HOST.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from torch import fx

from fx_fuser.compat.aot_autograd import ReturnedView
from fx_fuser.options import Settings
from fx_fuser.passes.flex_attention import call_flex_kernels
from fx_fuser.passes.graph.bodies import call_directly
from fx_fuser.passes.host.body_inputs import lay_out_inputs
from fx_fuser.passes.host.check_foreign import check_foreign_results
from fx_fuser.passes.host.collapse_views import collapse_views
from fx_fuser.passes.host.tie_saved import tie_saved_tensors
from fx_fuser.passes.joint.attention import densify_masks, fold_constant_masks, share_masks
from fx_fuser.passes.joint.conjugates import fold_conjugates
from fx_fuser.passes.joint.even_bags import split_even_bags
from fx_fuser.passes.joint.grouped_heads import fold_repeated_heads, realign_unrepeated
from fx_fuser.passes.joint.known_counts import bound_bincounts
from fx_fuser.passes.joint.library import rewrite_library_calls
from fx_fuser.passes.joint.permutations import invert_permutations
from fx_fuser.passes.joint.random import bypass_dispatcher, split_random_ops
from fx_fuser.passes.joint.smaller_saves import offer_smaller_saves
from fx_fuser.passes.partition.mutations import write_in_place
from fx_fuser.passes.partition.returned_views import take_views_from_inputs

Role = Literal["inference", "forward", "backward", "body"]  # a body is a branch, a loop's or a nested region


@dataclass(frozen=True, slots=True)
class Context:
    """What a pass may know about its graph, besides the nodes."""

    settings: Settings
    role: Role = "inference"
    visible_outputs: int | None = None  # how many results reach the caller, if not all. Autograd saves the others.
    static_inputs: tuple[int, ...] = ()  # under CUDA graphs, the places of the inputs that keep their addresses
    returned_views: tuple[ReturnedView, ...] = ()


@dataclass(frozen=True, slots=True)
class Pass:
    """An edit of a graph, and when it applies."""

    run: Callable[[fx.Graph, Context], object]
    when: Callable[[Context], bool] = lambda context: True


def apply(passes: Sequence[Pass], graph: fx.Graph, context: Context) -> None:
    for step in passes:
        if step.when(context):
            step.run(graph, context)


def _may_approximate(context: Context) -> bool:
    return not context.settings.options.exact_math


def _is_only_run(context: Context) -> bool:
    return not context.settings.hands_graph_back


# On Dynamo's graph of calls to torch.
CAPTURED = (Pass(lambda graph, _: densify_masks(graph), _may_approximate),)

# On a body, whose forward and backward are already apart.
BODY = (
    Pass(lambda graph, context: split_random_ops(graph, context.settings.device_type, context.settings.replays)),
    Pass(lambda graph, context: rewrite_library_calls(graph, context.settings.device_type)),
    Pass(lambda graph, context: split_even_bags(graph, context.settings.device_type)),
    Pass(lambda graph, _: bound_bincounts(graph)),
    Pass(lambda graph, _: fold_conjugates(graph)),
    Pass(lambda graph, context: invert_permutations(graph, context.settings.device_type)),
)

# On the ATen graph, which for training holds both the forward and the backward. Attention must change in both.
TRACED = (
    *BODY,
    Pass(lambda graph, _: share_masks(graph)),
    Pass(lambda graph, _: fold_constant_masks(graph), _may_approximate),
    Pass(lambda graph, _: fold_repeated_heads(graph), _may_approximate),
)

# On a training graph, just before it is split.
JOINT = (Pass(lambda graph, _: offer_smaller_saves(graph)),)

# On an inference, forward or backward graph, just before it is cut into segments.
FUNCTIONAL = (
    Pass(lambda graph, context: call_flex_kernels(graph, _may_approximate(context))),
    Pass(lambda graph, context: write_in_place(graph, context.role)),
    Pass(lambda graph, context: take_views_from_inputs(graph, context.returned_views)),
)

# On the graph that runs, in which each segment is one call. First come those that keep it right, then the faster ways.
HOST = (
    Pass(lambda graph, _: lay_out_inputs(graph), lambda context: context.role == "body"),
    Pass(lambda graph, _: check_foreign_results(graph)),
    Pass(lambda graph, context: tie_saved_tensors(graph, context.visible_outputs)),
    Pass(lambda graph, _: call_directly(graph)),
    Pass(lambda graph, context: bypass_dispatcher(graph, context.role == "inference"), _is_only_run),
    Pass(
        lambda graph, context: collapse_views(graph, context.visible_outputs, context.role in ("inference", "forward")),
        _is_only_run,
    ),
    Pass(lambda graph, _: realign_unrepeated(graph)),  # last, since it would keep the views that it reads
)
