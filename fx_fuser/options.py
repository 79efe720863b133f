"""Everything a user can set: the fields of `Options`, and two environment variables. The toolchain reads its own."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, get_args

from fx_fuser.toolchain import CompilerName

_MODES: dict[str, dict[str, bool]] = {
    "default": {},
    "reduce-overhead": {"cuda_graphs": True},
    "max-autotune": {"autotune": True},
    "max-autotune-no-cudagraphs": {"autotune": True},
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    """What a user can choose about a compilation."""

    exact_math: bool = False  # no approximations inside compound ops such as GELU; matmuls and attention as eager's
    cuda_graphs: bool = False  # replay each graph from a recording
    autotune: bool = False  # time a few schedules for each kernel, and remember the best on disk
    verify: bool = False  # check every segment against ATen on its real inputs
    compiler: CompilerName = "auto"

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            allowed = (False, True) if field.type is bool else get_args(field.type)
            if value not in allowed:
                raise ValueError(f"fx_fuser's option {field.name} must be one of {list(allowed)}, not {value!r}")


@dataclass(frozen=True, slots=True)
class Settings:
    """All that one compilation is asked for. It is resolved once, so that no two stages can disagree."""

    options: Options
    device_type: str  # of the tensors that kernels work on: "cuda", or "cpu" for the emulator
    strict: bool
    hands_graph_back: bool = False  # as `fuse` does, whose user reads the graph and expects ATen's ops in it

    @classmethod
    def resolve(cls, options: Options) -> "Settings":
        return cls(options, "cpu" if is_emulating() else "cuda", is_strict())

    @property
    def replays(self) -> bool:
        """Whether graphs are recorded. `verify` has to see every call."""
        return self.options.cuda_graphs and not self.options.verify

    def without_replays(self) -> "Settings":
        return replace(self, options=replace(self.options, cuda_graphs=False))


def parse_options(mode: str | None = None, options: Mapping[str, Any] | None = None) -> Options:
    if mode is not None and mode not in _MODES:
        raise ValueError(f"fx_fuser has no mode {mode!r}; its modes are {', '.join(_MODES)}")
    known = [field.name for field in fields(Options)]
    for name in options or {}:
        if name not in known:
            raise ValueError(f"fx_fuser has no option {name!r}; its options are {', '.join(known)}")
    chosen: dict[str, Any] = {**_MODES[mode or "default"], **(options or {})}
    return Options(**chosen)


def is_strict() -> bool:
    """Whether an internal failure raises, where it would otherwise leave the segment to ATen."""
    return _flag("FX_FUSER_STRICT")


def is_emulating() -> bool:
    """Whether CPU tensors run the generated CUDA on the emulator."""
    return _flag("FX_FUSER_EMULATE")


def _flag(name: str) -> bool:
    value = os.environ.get(name, "")
    if value not in ("", "0", "1"):
        raise ValueError(f"{name} must be 0 or 1, not {value!r}")
    return value == "1"
