"""Which elements of its storage a traced view has, and which ones a `slice_scatter` or its like replaces."""

import math
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fx_fuser.passes.convert.sizes import expression, hint
from fx_fuser.passes.graph.aliases import aliases
from fx_fuser.passes.graph.schemas import named_arguments

aten = torch.ops.aten

SCATTERS = (aten.slice_scatter.default, aten.select_scatter.default, aten.diagonal_scatter.default)
_TAKE_OFFSETS = (aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default)


class Region(NamedTuple):
    """Sizes, strides and an offset, as ints or SymPy expressions. Row 2 of a 4 x 8 matrix is `((8,), (1,), 16)`."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]  # 0 along an axis of one element, so that equal regions compare equal
    offset: Any

    @staticmethod
    def of(shape: Any, strides: Any, offset: Any) -> "Region":
        sizes = tuple(map(expression, shape))
        steps = tuple(0 if size == 1 else expression(step) for size, step in zip(sizes, strides, strict=True))
        return Region(sizes, steps, expression(offset))


def region_of(node: fx.Node) -> Region:
    tensor = node.meta["val"]
    return Region.of(tensor.shape, tensor.stride(), tensor.storage_offset())


def replaced_by(scatter: fx.Node) -> Region | None:
    """The region of its first operand that one of the `SCATTERS` replaces, if its place needs no clamping."""
    given = named_arguments(scatter)
    parent, source = given["self"].meta["val"], given["src"].meta["val"]
    given = {name: x.meta["val"] if isinstance(x, fx.Node) else x for name, x in given.items()}
    strides, offset = list(parent.stride()), parent.storage_offset()
    if scatter.target is aten.diagonal_scatter.default:
        rows, columns, shift = given["dim1"] % parent.dim(), given["dim2"] % parent.dim(), given["offset"]
        offset += shift * strides[columns] if shift >= 0 else -shift * strides[rows]
        others = [step for axis, step in enumerate(strides) if axis not in (rows, columns)]
        return Region.of(source.shape, [*others, strides[rows] + strides[columns]], offset)
    axis, is_slice = given["dim"] % parent.dim(), scatter.target is aten.slice_scatter.default
    start = given["start" if is_slice else "index"]
    start = 0 if start is None else start
    if statically_known_true(start < 0):
        start += parent.shape[axis]
    if not statically_known_true(start >= 0):
        return None
    offset += start * strides[axis]
    strides[axis : axis + 1] = [strides[axis] * given["step"]] if is_slice else []
    return Region.of(source.shape, strides, offset) if source.dim() == len(strides) else None


def nested_axes(node: fx.Node) -> list[int] | None:
    """The axes of more than one element, outermost first, if each one's stride spans all of the next.

    Such a tensor has no two elements at one address, and dividing an address by the strides in turn gives its index.
    """
    tensor = node.meta["val"]
    axes = [axis for axis, size in enumerate(tensor.shape) if expression(size) != 1]
    axes.sort(key=lambda axis: -hint(tensor.stride(axis)))
    spans = [*(tensor.stride(axis) * tensor.shape[axis] for axis in axes[1:]), 1]
    return (
        axes
        if all(statically_known_true(tensor.stride(axis) >= span) for axis, span in zip(axes, spans, strict=False))
        else None
    )


def depends_on_offset(node: fx.Node) -> bool:
    """Whether something addresses the tensor's storage from its start, so that the tensor cannot move within it."""
    users = (user for alias in aliases(node) for user in alias.users)
    return any(user.target in _TAKE_OFFSETS and named_arguments(user)["storage_offset"] is not None for user in users)


def lay_out(node: fx.Node, example: torch.Tensor) -> bool:
    """Give a tensor the strides and the offset of an example, and trace its views anew, if they all still can be."""
    values = {node: example}
    try:
        with example.fake_mode:  # type: ignore[attr-defined]
            for view in aliases(node)[-2::-1]:
                args, kwargs = fx.map_arg((view.args, view.kwargs), lambda x: values.get(x, x.meta["val"]))
                values[view] = view.target(*args, **kwargs)  # type: ignore[operator]
    except (RuntimeError, ValueError):  # a `view` across a gap
        return False
    for changed, value in values.items():
        changed.meta["val"] = value
    return True


def count_of(shape: Any) -> int:
    """About how many elements a traced shape has."""
    return math.prod(map(hint, shape))


def is_plain(node: fx.Node) -> bool:
    """Whether the node is a strided tensor with some elements, whose memory holds its values."""
    x = node.meta.get("val")
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided or x.is_nested or x.is_quantized:
        return False
    return not (x.is_conj() or x.is_neg()) and count_of(x.shape) > 0
