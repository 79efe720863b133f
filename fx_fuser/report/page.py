"""A report as one page: the graph on the left, and on the right the card of the step that was clicked.

The page has no script, and its policy forbids any. All text goes through `escape` where it meets a tag.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from html import escape
from pathlib import Path, PurePath

from fx_fuser.report.steps import Fallback, GraphRun, KernelLaunch, LibraryCall, Step, steps_of
from fx_fuser.report.table import counted, size_text, summary

_ROW = 30  # pixels, as in page.css
_GUTTER = 64
_HUES = range(35, 305)  # no red, which marks a fallback
_HUE_STEP = 103  # about the golden section of the range, which keeps any number of hues apart
_NEAR = 8  # rows; longer edges are drawn faintly
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_TOKENS = re.compile(
    r"(?P<comment>//.*)|(?P<number>\b\d[\w.]*)"
    r"|(?P<keyword>#pragma.*|\b(?:auto|bool|const|double|else|extern|float|for|if|int|namespace|return|struct|void)\b)"
)


def page(title: str, graphs: Sequence[GraphRun]) -> str:
    names = dict.fromkeys(kernel.name for kernel in steps_of(graphs, KernelLaunch))
    hues = {name: _HUES[(180 + place * _HUE_STEP) % len(_HUES)] for place, name in enumerate(names)}
    alike: dict[Step, list[Step]] = {}
    for step in steps_of(graphs, Step):
        alike.setdefault(_identity(step), []).append(step)
    ids = {identity: f"step{number}" for number, identity in enumerate(alike)}
    style = Path(__file__).with_name("page.css").read_text()
    style += "".join(f"body:has(#{card}:target) .{card} {{ background: var(--chosen); }}\n" for card in ids.values())
    left = "".join(_graph(graph, ids, hues) for graph in graphs)
    right = "".join(_card(ids[identity], steps, hues) for identity, steps in alike.items())
    return (
        f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        f'<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{escape(title)} - fx_fuser</title>\n<style>\n{style}</style></head>\n"
        f"<body><header><h1>{escape(title)}</h1><p>{summary(graphs)}</p></header>\n"
        f"<nav>{left}</nav>\n<main>{right}</main></body></html>\n"
    )


def _identity(step: Step) -> Step:
    """What the same step of another layer has in common with this one. They share a card."""
    if isinstance(step, KernelLaunch):
        step = replace(step, microseconds=None, share_of_floor=None)
    return replace(step, after=())


def _paint(step: Step, hues: dict[str, int]) -> str:
    if isinstance(step, KernelLaunch):
        return f'data-kind="kernel" style="--hue: {hues[step.name]}"'
    return f'data-kind="{"fallback" if isinstance(step, Fallback) else "library"}"'


def _graph(graph: GraphRun, ids: dict[Step, str], hues: dict[str, int]) -> str:
    rows, marks = [], []
    for place, step in enumerate(graph.steps):
        card, paint = ids[_identity(step)], _paint(step, hues)
        rows.append(f'<a class="{card}" href="#{card}" {paint}>{_row(step)}</a>\n')
        marks += [_edge(source, place, _paint(graph.steps[source], hues)) for source in step.after]
        marks.append(f'<circle cx="{_GUTTER - 8}" cy="{_middle(place)}" r="5" {paint}/>')
    drawing = f'<svg width="{_GUTTER}" height="{_ROW * len(rows)}">{"".join(marks)}</svg>'
    ending = f'<p class="break">Graph break: {escape(graph.graph_break)}</p>' if graph.graph_break else ""
    return f'<h2>{graph.role}</h2><div class="graph">{drawing}<div>{"".join(rows)}</div></div>{ending}\n'


def _middle(place: int) -> int:
    return place * _ROW + _ROW // 2


def _edge(source: int, reader: int, paint: str) -> str:
    """Longer edges swing out further."""
    x, top, bottom = _GUTTER - 8, _middle(source), _middle(reader)
    bend = x - min(_GUTTER, 10 * (reader - source - 1))
    reach = "near" if reader - source <= _NEAR else "far"
    return f'<path class="{reach}" d="M{x} {top} C{bend} {top} {bend} {bottom} {x} {bottom}" {paint}/>'


def _row(step: Step) -> str:
    if not isinstance(step, KernelLaunch):
        assert isinstance(step, LibraryCall | Fallback)
        kind = "fallback" if isinstance(step, Fallback) else "library"
        return f'<span class="ops"><b>{escape(step.op)}</b></span><small>{kind}</small>'
    chips = "".join(f"<b>{escape(op)}</b>" for op in step.ops or ["copy"])
    time = "" if step.microseconds is None else f" · {step.microseconds:.1f} µs · {step.share_of_floor:.0%}"
    return f'<span class="ops">{chips}</span><small>{size_text(step.bytes)}{time}</small>'


def _card(card: str, steps: Sequence[Step], hues: dict[str, int]) -> str:
    step = steps[0]
    lines = "".join(
        f'<tr><th title="{escape(line.file)}">{escape(PurePath(line.file).name)}:{line.number}</th>'
        f"<td><code>{escape(line.text)}</code></td></tr>"
        for line in step.lines
    )
    where = f"<h3>Your lines</h3><table>{lines}</table>" if lines else ""
    runs = f"runs {counted(len(steps), 'time')}"
    match step:
        case KernelLaunch():
            figures = [step.scheduler, size_text(step.bytes), f"{step.blocks} &times; {step.threads} threads", runs]
            if step.microseconds is not None:
                figures += [f"{step.microseconds:.1f} µs", f"{step.share_of_floor:.0%} of the floor"]
            cuts = "".join(f"<li>{escape(cut)}</li>" for cut in step.cuts)
            schedules = "".join(f"<pre>{escape(schedule)}</pre>" for schedule in step.schedules)
            body = (
                f"<h2>{escape(step.name)}</h2><p>{' · '.join(figures)}</p>"
                f'<p class="ops">{"".join(f"<b>{escape(op)}</b> " for op in step.ops)}</p>{where}'
                f"<h3>Why it is cut here</h3><ul>{cuts}</ul><h3>Schedule</h3>{schedules}"
                f"<h3>CUDA</h3><pre>{_highlighted(step.source)}</pre>"
            )
        case Fallback():
            body = f"<h2>{escape(step.op)}</h2><p>Left to ATen: {escape(step.reason)} · {runs}</p>{where}"
        case LibraryCall():
            why = (
                f"Left to the library: {escape(step.reason)}" if step.reason else "A library call, which is never fused"
            )
            body = f"<h2>{escape(step.op)}</h2><p>{why} · {runs}</p>{where}"
    return f'<article id="{card}" {_paint(step, hues)}>{body}</article>\n'


def _highlighted(source: str) -> str:
    pieces, end = [], 0
    for token in _TOKENS.finditer(source):
        pieces += [escape(source[end : token.start()]), f'<i class="{token.lastgroup}">{escape(token[0])}</i>']
        end = token.end()
    return "".join(pieces) + escape(source[end:])
