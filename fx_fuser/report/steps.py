"""What a report is made of. It is plain data, which keeps no graph and no tensor alive."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar


@dataclass(frozen=True, slots=True)
class SourceLine:
    """A line of the user's code."""

    file: str
    number: int
    text: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    """One thing that a graph did when it ran."""

    lines: tuple[SourceLine, ...] = ()  # of the user's code
    after: tuple[int, ...] = ()  # the steps of the same graph whose results it reads


@dataclass(frozen=True, slots=True, kw_only=True)
class KernelLaunch(Step):
    """A launch of a generated kernel."""

    name: str
    scheduler: str  # those of a launch with parts of several kinds are joined by "+"
    source: str  # its CUDA
    bytes: int  # read and written, counting each element once
    ops: tuple[str, ...]
    schedules: tuple[str, ...]
    blocks: int
    threads: int
    cuts: tuple[str, ...]  # why its results go to memory, and why it shares no launch with the kernel before
    microseconds: float | None = None
    share_of_floor: float | None = None  # the time of its bytes or of its flops, whichever is longer, over its own
    flops: int = 0  # of the large matmuls in it


@dataclass(frozen=True, slots=True, kw_only=True)
class LibraryCall(Step):
    """An op that is a library's job, such as a large matmul."""

    op: str
    reason: str | None = None  # why it is not generated, if other calls of this op are


@dataclass(frozen=True, slots=True, kw_only=True)
class Fallback(Step):
    """An op that ran on ATen, and the reason why it is in no kernel."""

    op: str
    reason: str


@dataclass(frozen=True, slots=True)
class GraphRun:
    """One run of one graph."""

    # "inference", "forward" or "backward"; "body" for a branch, an iteration or a nested region; or "skipped"
    role: str
    steps: tuple[Step, ...]
    graph_break: str | None = None  # why Dynamo ended the graph before the function's end


S = TypeVar("S", bound=Step)


def steps_of(graphs: Iterable[GraphRun], kind: type[S]) -> list[S]:
    return [step for graph in graphs for step in graph.steps if isinstance(step, kind)]
