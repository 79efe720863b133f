"""What a call of a module depends on, so that a graph traced from one call can tell which others it serves."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from fx_fuser.compat import modules
from fx_fuser.compat.modules import TreeSpec, tree_flatten
from fx_fuser.compat.tensors import is_strided_memory, is_transforming
from fx_fuser.runtime.layouts import is_lazy
from fx_fuser.target import VECTOR_BYTES

PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)
SETTINGS = (*PLAIN, tuple, list)


def as_called(gm: fx.GraphModule, args: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments as `gm` wants them: an exported module insists on the keywords that it was exported with."""
    keywords = modules.exported_keywords(gm)
    first = len(args) - len(keywords)
    return tuple(args[:first]), dict(zip(keywords, args[first:], strict=False))


@dataclass(frozen=True, slots=True)
class Inputs:
    """All that the result of a call depends on."""

    values: list[Any]  # the leaves of the arguments, then the module's attributes
    structure: TreeSpec
    attributes: list[str]

    @classmethod
    def of(cls, gm: nn.Module, args: Sequence[Any]) -> "Inputs":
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
            if isinstance(value, torch.Tensor) or (name[0] != "_" and isinstance(value, SETTINGS)):
                yield prefix + name, value


def _hooks(prefix: str, module: nn.Module | None) -> Iterator[tuple[str, Any]]:
    """A hook is no plain value, so no graph stands in for a module that has one."""
    return ((f"{prefix}hook{number}", hook) for number, hook in modules.forward_hooks(module))


def _describe(tensor: torch.Tensor) -> tuple[Any, ...]:
    if not is_ordinary(tensor):
        return ()
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.requires_grad


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether a tensor is plain aligned memory, as a kernel takes it."""
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and is_strided_memory(tensor)
    if not is_plain or tensor.is_quantized or is_lazy(tensor):
        return False
    return tensor.storage_offset() * tensor.itemsize % VECTOR_BYTES == 0  # eager's dropout mask depends on it
