"""The higher-order ops in which functionalization wraps a call that writes to its arguments.

Each clones what the call writes, makes the call, and returns the clones after the call's own results.
"""

from dataclasses import dataclass
from typing import Any

from torch import fx
from torch._higher_order_ops import auto_functionalize as auto
from torch._higher_order_ops.triton_kernel_wrap import triton_kernel_wrapper_functional, triton_kernel_wrapper_mutation

from fx_fuser.compat.internals import OpOverload, schema_of

TRITON_LAUNCH = triton_kernel_wrapper_mutation
WRAPPERS = (auto.auto_functionalized, auto.auto_functionalized_v2, triton_kernel_wrapper_functional)


@dataclass(frozen=True, slots=True)
class Written:
    """A written argument: one of the cloned tensors, or the view of it that `as_strided` gives for `window`."""

    key: int | str  # where the wrapper returns the clone
    window: tuple[Any, Any, Any] | None = None  # sizes, strides and offset, each number an int or a SymInt


@dataclass(frozen=True, slots=True)
class WrappedCall:
    """`target(**kwargs)`, with a `Written` in the place of each argument that it writes."""

    target: Any
    kwargs: dict[str, Any]
    cloned: dict[int | str, fx.Node]  # by key
    results: int  # how many the call itself has


def wrapped_call(node: fx.Node) -> WrappedCall | None:
    """The call inside a wrapper, if it is to a Triton kernel or to a custom op whose results are new tensors."""
    kwargs: dict[str, Any] = dict(node.kwargs)
    if node.target is triton_kernel_wrapper_functional:
        names, given = kwargs.pop("tensors_to_clone"), kwargs["kwargs"]
        kwargs.pop("tensor_bases", None)  # later releases clone a view through its base
        kwargs["kwargs"] = {name: Written(name) if name in names else x for name, x in given.items()}
        return WrappedCall(TRITON_LAUNCH, kwargs, {name: given[name] for name in names}, 0)
    op = node.args[0] if node.target in WRAPPERS else None
    if not isinstance(op, OpOverload) or any(result.alias_info for result in schema_of(op).returns):
        return None
    names, types = auto.get_mutable_args(op)
    results = len(schema_of(op).returns)
    first = max(results, 1)  # a call without results gives None
    if node.target is auto.auto_functionalized:
        if any(isinstance(kwargs[name], list | tuple) for name in names):
            return None
        keys = {name: key for key, name in enumerate(names, first) if kwargs[name] is not None}
        written = {name: Written(key) for name, key in keys.items()}
        return WrappedCall(op, kwargs | written, {key: kwargs[name] for name, key in keys.items()}, results)

    bases = kwargs.pop("_all_bases")
    for name, views in auto.read_view_information_from_args(names, types, kwargs, bases).items():
        each = [view and _written(view, bases, first) for view in (views if isinstance(views, list) else [views])]
        kwargs[name] = each if isinstance(views, list) else each[0]
    return WrappedCall(op, kwargs, dict(enumerate(bases, first)), results)


def _written(view: Any, bases: list[fx.Node], first: int) -> Written:
    def example(number: Any) -> Any:
        return fx.map_arg(number, lambda node: node.meta["val"])

    key, base = first + view.base_index, bases[view.base_index].meta["val"]
    if isinstance(view, auto.AsStridedViewInfo):
        return Written(key, example((view.size, view.stride, view.storage_offset)))
    if isinstance(view, auto.SliceViewInfo):  # its start counts from the start of the storage, not of the base
        axis, start, end = example((view.dim, view.start, view.end))
        sizes = (*base.shape[:axis], end - start, *base.shape[axis + 1 :])
        return Written(key, (sizes, base.stride(), start * base.stride(axis)))
    return Written(key)
