"""`fuse`: a graph module goes in, and one that calls kernels comes out.

The new module's graph is the old one functionalized and fused, for calls that are like the example and need no
gradient. Its first node checks that. Any other call goes through `torch.compile`, and so through AOTAutograd.
"""

import copy
import inspect
import io
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import wraps
from typing import Any

import torch
from torch import fx, nn

from fx_fuser.backend import backend
from fx_fuser.compat import modules
from fx_fuser.compat.dynamo_cache import with_own_cache
from fx_fuser.compat.internals import tree_leaves
from fx_fuser.compat.modules import tree_flatten, tree_unflatten
from fx_fuser.compat.tensors import is_strided_memory
from fx_fuser.compile.segment import CompiledSegment
from fx_fuser.frontend.archive import Archive, read_archive, write_archive
from fx_fuser.frontend.fuse.graph import Misfit, NoSingleGraph, delegating_graph, fused_graph
from fx_fuser.frontend.fuse.inputs import as_called
from fx_fuser.options import Options, parse_options
from fx_fuser.passes.host.emit import Body

_log = logging.getLogger(__name__)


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
        graph, constants = fused_graph(gm, tuple(example_inputs), chosen)
    except NoSingleGraph as reason:
        _log.info("every call will go through torch.compile, because %s", reason)
        graph, constants = delegating_graph(len(example_inputs)), {}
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
                with suppress(Misfit):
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
    torch.export.save(torch.export.export(gm, *as_called(gm, inputs), dynamic_shapes=sizes), file)  # type: ignore[arg-type]
    return file.getvalue()


def _compile(gm: fx.GraphModule, options: Options) -> Callable[..., Any]:
    def call(args: Any, kwargs: Any) -> Any:
        return gm(*args, **kwargs)

    compiled = torch.compile(with_own_cache(call), backend=backend, options=asdict(options))

    def run(*args: Any, **kwargs: Any) -> Any:
        return compiled(args, kwargs) if kwargs else compiled(*as_called(gm, args))

    return run
