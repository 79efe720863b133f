"""The `torch.compile` backend. `frontend/captured.py` does its work."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from fx_fuser.compat.aot_cache import is_compiling_ahead
from fx_fuser.frontend.captured import compile_captured
from fx_fuser.frontend.graph import FusedGraph
from fx_fuser.frontend.observer import Observer
from fx_fuser.frontend.saved import compile_to_save
from fx_fuser.options import Options, Settings, parse_options


def backend(
    gm: fx.GraphModule, example_inputs: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    if is_compiling_ahead():
        return compile_to_save(gm, example_inputs, Settings.resolve(parse_options(mode, options)))
    return compile_module(gm, example_inputs, parse_options(mode, options))


def compile_module(
    gm: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Options,
    observe: Callable[[str, FusedGraph], None] | None = None,
) -> Callable[..., Any]:
    """`observe` is shown each graph once it is compiled, with its role: "inference", "forward" or "backward"."""
    return compile_captured(gm, example_inputs, Settings.resolve(options), Observer(observe) if observe else None)
