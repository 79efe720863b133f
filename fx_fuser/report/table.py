"""A report as text."""

from collections.abc import Sequence
from pathlib import PurePath

from fx_fuser.report.steps import Fallback, GraphRun, KernelLaunch, LibraryCall, Step, steps_of

_HEADINGS = ("#", "kind", "what", "bytes", "time", "of floor", "where", "")
_NUMERIC = {"#", "bytes", "time", "of floor"}


def table(graphs: Sequence[GraphRun]) -> str:
    rows = [[_row(number, step) for number, step in enumerate(graph.steps, 1)] for graph in graphs]
    filled = [max((len(row[c]) for group in rows for row in group), default=0) for c in range(len(_HEADINGS))]

    def line(row: Sequence[str]) -> str:
        cells = (
            (cell.rjust if heading in _NUMERIC else cell.ljust)(max(width, len(heading)))
            for cell, heading, width in zip(row, _HEADINGS, filled, strict=True)
            if width
        )
        return ("  " + "  ".join(cells)).rstrip()

    lines = [summary(graphs)]
    for graph, group in zip(graphs, rows, strict=True):
        lines += ["", graph.role, *map(line, [_HEADINGS, *group] if group else [])]
        if graph.graph_break:
            lines.append(f"  graph break: {_printable(graph.graph_break)}")
    return "\n".join(lines)


def summary(graphs: Sequence[GraphRun]) -> str:
    kernels = steps_of(graphs, KernelLaunch)
    return (
        f"{counted(len(kernels), 'kernel')} ({len({kernel.name for kernel in kernels})} distinct) "
        f"moving {size_text(sum(kernel.bytes for kernel in kernels))}, "
        f"{counted(len(steps_of(graphs, LibraryCall)), 'library call')}, "
        f"{counted(len(steps_of(graphs, Fallback)), 'fallback')}"
    )


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + ("" if count == 1 else "s")


def size_text(count: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"


def _row(number: int, step: Step) -> list[str]:
    where = "".join(f"{PurePath(line.file).name}:{line.number}" for line in step.lines[-1:])
    cells = {"#": str(number), "where": where}
    match step:
        case KernelLaunch():
            cells |= {"kind": step.scheduler, "what": step.name, "bytes": size_text(step.bytes)}
            if step.microseconds is not None:
                cells |= {"time": f"{step.microseconds:.1f} us", "of floor": f"{step.share_of_floor:.0%}"}
        case LibraryCall():
            cells |= {"kind": "library", "what": step.op, "": step.reason or ""}
        case Fallback():
            cells |= {"kind": "FALLBACK", "what": step.op, "": step.reason}
    return [_printable(cells.get(heading, "")) for heading in _HEADINGS]


def _printable(text: str) -> str:
    """Keeps a name from breaking the line or steering the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
