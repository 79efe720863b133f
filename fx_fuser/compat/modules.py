"""The insides of traced and exported modules, which `fuse` takes apart."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import fx, nn
from torch._subclasses import fake_tensor
from torch.export._unlift import _StatefulGraphModule
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

__all__ = ["TreeSpec", "tree_flatten", "tree_unflatten"]

# What tracing raises where it would need a tensor's values.
NEEDS_DATA = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
    GuardOnDataDependentSymNode,
)


def share_state(module: nn.Module, original: nn.Module) -> None:
    """Give `module` the very dictionaries of `original`, so that either sees a tensor that the other has replaced."""
    shared = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules", "training")
    vars(module).update({name: vars(original)[name] for name in shared})


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """A module's parameters and buffers by name, without its children's."""
    yield from module._parameters.items()
    yield from module._buffers.items()


def forward_hooks(module: nn.Module | None) -> Iterator[tuple[int, Callable[..., Any]]]:
    """By number, the hooks around a module's forward, or with None around every module's.

    Export's own check of the inputs is left out, as it has no effect.
    """
    if module is None:
        tables = nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks
    else:
        tables = module._forward_pre_hooks, module._forward_hooks
    for table in tables:
        for number, hook in table.items():
            if getattr(hook, "__module__", None) != _StatefulGraphModule.__module__:
                yield number, hook


def is_exported(gm: nn.Module) -> bool:
    """Whether it is the `.module()` of an exported program."""
    return isinstance(gm, _StatefulGraphModule)


def exported_keywords(gm: fx.GraphModule) -> list[str]:
    """The keywords that a module was exported with, which it then insists on."""
    return gm._in_spec.child(1).context if isinstance(gm, _StatefulGraphModule) else []
