"""Stepping out of a tracer's modes. The IR needs this, so it imports nothing that loads a tracer."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import _disable_current_modes

# Unlike `untraced`, this takes the modes off their stack, where saving and loading a tensor look for a fake one.
without_modes = _disable_current_modes


@contextmanager
def untraced() -> Iterator[None]:
    """Run ops for real, whatever modes a tracer has entered."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield
