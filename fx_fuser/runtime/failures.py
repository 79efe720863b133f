"""What happens when the compiler fails on a valid program."""

import warnings

from fx_fuser.errors import MissingCompilerError
from fx_fuser.ir.nodes import Fusion
from fx_fuser.options import is_strict


def report_failure(error: Exception, fusion: Fusion | None) -> None:
    """Raise in strict mode. Otherwise warn, and the caller leaves the work to ATen."""
    if is_strict() or isinstance(error, MissingCompilerError):
        raise error
    warnings.warn(f"fx_fuser left a segment to ATen after {type(error).__name__}: {error}", stacklevel=2)
