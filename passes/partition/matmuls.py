"""Putting large matmuls at the head of the segments that read them, where the plan can make those their epilogues.

The graph is first cut as if they were all the library's, so a matmul never holds back the work before it. It then
moves a few steps later at most, which keeps its operands alive hardly longer than eager does.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

from torch import Tensor, fx

from fx_fuser.compat.internals import OpOverload
from fx_fuser.passes.convert.matmuls import is_awkward
from fx_fuser.passes.graph.aliases import base_of, is_alias, is_unpacking, readers, written_by
from fx_fuser.passes.partition import Segment

Step = fx.Node | Segment

_FURTHEST = 4  # steps that a matmul may be put off by


def with_leading_matmuls(
    steps: Sequence[Step], may_tile: Callable[[fx.Node], bool], is_fusible: Callable[[fx.Node], bool]
) -> list[Step]:
    """The steps with each matmul that we `may_tile` moved into its first reader, if that is a segment.

    One that the library is slow at gets a segment of its own otherwise.
    """
    needed_at: dict[fx.Node, list[int]] = defaultdict(list)
    for place, step in enumerate(steps):
        for base in {base_of(source) for node in _nodes(step) for source in node.all_input_nodes}:
            needed_at[base].append(place)
    order = {node: place for step in steps[:1] for place, node in enumerate(_nodes(step)[0].graph.nodes)}
    result: dict[int, Step] = dict(enumerate(steps))
    for place, matmul in enumerate(steps):
        if isinstance(matmul, Segment) or not needed_at[matmul] or not may_tile(matmul):
            continue
        if not all(isinstance(x.meta.get("val"), Tensor | tuple | list) or x.op == "output" for x in readers(matmul)):
            continue  # its size is read, at a time that no step says
        first, *later = needed_at[matmul]
        own = (*(view for source in matmul.all_input_nodes for view in _views(source, is_fusible)), matmul)
        if isinstance(host := result[first], Segment) and _can_wait(matmul, steps[place + 1 : first + 1]):
            del result[place]
            nodes, outputs, where = {*own, *host.nodes}, {*host.outputs, *[matmul] * bool(later)}, first
        elif is_awkward(matmul):
            nodes, outputs, where = {*own}, {matmul}, place
        else:
            continue
        result[where] = Segment(*(tuple(sorted(x, key=order.__getitem__)) for x in (nodes, outputs)))
    return list(result.values())


def _nodes(step: Step) -> Sequence[fx.Node]:
    return step.nodes if isinstance(step, Segment) else (step,)


def _views(node: fx.Node, is_fusible: Callable[[fx.Node], bool]) -> list[fx.Node]:
    """The chain of views that ends in this node, as far back as a segment can make them."""
    return [node, *_views(node.all_input_nodes[0], is_fusible)] if is_alias(node) and is_fusible(node) else []


def _can_wait(matmul: fx.Node, steps: Sequence[Step]) -> bool:
    """Whether a matmul can run in the last of the steps that follow it.

    None may write to what it touches, or be anything but ATen's, such as a collective or a change of stream.
    """
    touched = {matmul, *map(base_of, matmul.all_input_nodes)}
    calls = [
        step for step in steps if isinstance(step, fx.Node) and step.op == "call_function" and not is_unpacking(step)
    ]
    is_plain = all(isinstance(x.target, OpOverload) and x.target.namespace in ("aten", "fx_fuser") for x in calls)
    written = (target for step in steps for node in _nodes(step) for target in written_by(node))
    return is_plain and len(calls) <= _FURTHEST and touched.isdisjoint(written)
