"""A fusion compiler for PyTorch: `torch.compile(model, backend="fx_fuser")`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fx_fuser.definition import DataType, FusionDefinition
    from fx_fuser.frontend.fuse import fuse
    from fx_fuser.options import Options
    from fx_fuser.report import Report, explain

__all__ = ["DataType", "FusionDefinition", "Options", "Report", "explain", "fuse"]

# Each name is imported on first use, so that one stage can be imported without the whole compiler and Dynamo.
_HOMES = {
    "DataType": "fx_fuser.definition",
    "FusionDefinition": "fx_fuser.definition",
    "Options": "fx_fuser.options",
    "Report": "fx_fuser.report",
    "explain": "fx_fuser.report",
    "fuse": "fx_fuser.frontend.fuse",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
