"""The table and the chart of docs/performance.md, from yardstick.py's results.

python chart.py results.json ../docs/images/kernels.svg
"""

import json
import sys
from pathlib import Path
from xml.sax.saxutils import escape

SERIES = {"inductor": "#9aa0a6", "fx_fuser": "#1a66d2"}
LEFT, TOP, ROW, FULL = 200, 50, 17, 500  # pixels; FULL is the floor's speed


def share(row, backend):
    return row["floor_us"] / row[backend]["us"]


def table(rows):
    yield "| Workload | Floor | Inductor | fx_fuser | Gain |"
    yield "|---|--:|--:|--:|--:|"
    for name, row in rows.items():
        floor, theirs, ours = row["floor_us"], row["inductor"]["us"], row["fx_fuser"]["us"]
        yield f"| {name} | {floor:.0f} | {theirs:.0f} | {ours:.0f} | {theirs / ours:.2f} |"


def chart(rows, device):
    bottom = TOP + ROW * len(rows)
    font = 'font-family="sans-serif" font-size="12"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{bottom + 24}" {font}>'
    yield '<rect width="100%" height="100%" fill="white"/>'
    yield f'<text x="10" y="20" font-weight="bold">Share of the copy-bandwidth floor, {escape(device)}</text>'
    for place, (backend, colour) in enumerate(SERIES.items()):
        x = 420 + 110 * place
        yield f'<circle cx="{x}" cy="16" r="4" fill="{colour}"/><text x="{x + 9}" y="20">{backend}</text>'
    for percent in range(0, 101, 25):
        x = LEFT + FULL * percent // 100
        yield f'<path d="M{x} {TOP - 12}V{bottom - 6}" stroke="#ddd"/>'
        yield f'<text x="{x}" y="{bottom + 10}" text-anchor="middle">{percent}%</text>'
    for place, (name, row) in enumerate(sorted(rows.items(), key=lambda item: -share(item[1], "fx_fuser"))):
        y, xs = TOP + ROW * place, [round(LEFT + FULL * share(row, backend)) for backend in SERIES]
        yield f'<text x="{LEFT - 8}" y="{y + 4}" text-anchor="end">{escape(name)}</text>'
        yield f'<path d="M{min(xs)} {y}H{max(xs)}" stroke="#bbb"/>'
        for x, colour in zip(xs, SERIES.values(), strict=True):
            yield f'<circle cx="{x}" cy="{y}" r="4" fill="{colour}"/>'
    yield "</svg>"


if __name__ == "__main__":
    results = json.loads(Path(sys.argv[1]).read_text())
    print("\n".join(table(results["rows"])))
    Path(sys.argv[2]).write_text("\n".join(chart(results["rows"], results["device"])) + "\n")
