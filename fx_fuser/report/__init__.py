"""What the compiler did with a function, as data, as a table and as a page."""

from collections.abc import Callable
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from fx_fuser.report.page import page
from fx_fuser.report.recording import Invocation, recording
from fx_fuser.report.steps import Fallback, GraphRun, KernelLaunch, LibraryCall, steps_of
from fx_fuser.report.table import table
from fx_fuser.report.timing import timed

__all__ = ["Fallback", "GraphRun", "KernelLaunch", "LibraryCall", "Report", "explain"]


@dataclass(repr=False)
class Report:
    """Everything that one call ran, in order. Printing it gives a table."""

    graphs: tuple[GraphRun, ...]
    _invocation: Invocation = field(compare=False)

    @property
    def kernels(self) -> list[KernelLaunch]:
        """One entry for each launch, so a kernel that serves twelve layers is here twelve times."""
        return steps_of(self.graphs, KernelLaunch)

    @property
    def library_calls(self) -> list[LibraryCall]:
        return steps_of(self.graphs, LibraryCall)

    @property
    def fallbacks(self) -> list[Fallback]:
        return steps_of(self.graphs, Fallback)

    def profile(self) -> "Report":
        """Call the function several more times on the GPU, give each kernel its time, and return this report."""
        self.graphs = timed(self._invocation, self.kernels)
        return self

    def html(self, path: str | PathLike[str]) -> None:
        """Write one page that needs no other file and runs no script."""
        text = page(self._invocation.name, self.graphs)
        Path(path).write_text(text, encoding="utf-8", errors="backslashreplace")

    def __repr__(self) -> str:
        return table(self.graphs)


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Compile `fn`, call it once, run its backward if a result requires a gradient, and report what ran.

    The call has its usual side effects. The backward has none: no `.grad` changes.
    """
    if not callable(fn):
        raise TypeError(f"explain takes a function or a module, then its arguments, but got a {type(fn).__name__}")
    invocation = Invocation(fn, args, kwargs)
    with recording(invocation) as run:
        return Report(run(), invocation)
