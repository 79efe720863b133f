"""Choosing among a segment's executables, on each call."""

from collections.abc import Sequence
from typing import Any

import torch

from fx_fuser.runtime.call import make_call
from fx_fuser.runtime.devices import Device, Launcher, Runner
from fx_fuser.runtime.executable import Executable


class Dispatcher:
    """`run(*arguments)` runs the oldest executable that fits, and calls `on_miss` if none does.

    The oldest wins so that a later, more general executable never displaces it. `guarded` callers vouch for the
    dtypes, devices and shapes.
    """

    def __init__(self, guarded: bool, on_miss: Runner) -> None:
        self.run = self._on_miss = on_miss
        self._guarded = guarded
        self._later: list[Runner] = []

    def add(self, executable: Executable, launchers: Sequence[Launcher], device: Device) -> None:
        if self.run is self._on_miss:
            first = make_call(executable, launchers, device, self._guarded, self._try_later)
            self.run = device.supervise(first, executable.guards.tensors)
        else:
            self._later.append(make_call(executable, launchers, device, self._guarded, _decline))

    def _try_later(self, *arguments: Any) -> tuple[torch.Tensor, ...]:
        for call in self._later:
            if (results := call(*arguments)) is not None:
                return results
        return self._on_miss(*arguments)


def _decline(*arguments: Any) -> Any:
    return None
