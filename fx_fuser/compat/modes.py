"""Stepping out of a tracer's modes. The IR needs this, so it imports nothing that loads a tracer."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def untraced() -> Iterator[None]:
    """Run ops for real, whatever modes a tracer has entered."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield
