"""The HTML report: one file with inline SVG, no script, and nothing to fetch."""

import math
from html import escape

import numpy as np

from autodiff.check.report import CurvePoint, Report, Status
from autodiff.cli.results import Results
from autodiff.differences.problem import Array

WIDTH, HEIGHT, LEFT, BOTTOM, MARGIN = 640, 300, 64, 46, 16
MOST_CELLS = 48  # Along one side of a map; beyond that a cell stands for a block of entries.
MOST_MAPS = 12

STYLE = """
:root { color-scheme: light dark; --ink: #1d2430; --soft: #5b6675; --rule: #d9dee6; --paper: #fff; --curve: #1f62c4;
  --pass: #17753c; --fail: #c4291c; --inconclusive: #946200; --agrees: #cfe3d6; --unresolved: #e8c468; }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e8ee; --soft: #9aa5b4; --rule: #343c48; --paper: #14181e;
  --curve: #77abf7; --pass: #5fcf8b; --fail: #ff7569; --inconclusive: #e8c468; --agrees: #294435;
  --unresolved: #8a7029; } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper); max-width: 46rem;
  margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
h1 { font-size: 1.3rem; } h2 { font-size: 1.1rem; margin-top: 2.5rem; } h3 { font-size: 1rem; margin: 1.8rem 0 .3rem; }
.pass { color: var(--pass); } .fail { color: var(--fail); } .inconclusive { color: var(--inconclusive); }
.scroll { overflow-x: auto; } table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { padding: .25rem .6rem; border-bottom: 1px solid var(--rule); text-align: right; white-space: nowrap; }
th:first-child, td:first-child { text-align: left; padding-left: 0; }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .2rem 1rem; }
dt { font-weight: 600; } dd { margin: 0; }
figure { margin: .6rem 0; } figcaption, .note { color: var(--soft); font-size: .9rem; }
svg { max-width: 100%; height: auto; }
svg text { fill: var(--soft); font-size: 12px; } .grid { stroke: var(--rule); }
.curve { fill: none; stroke: var(--curve); stroke-width: 2; } circle { fill: var(--curve); }
.floor { fill: none; stroke: var(--soft); stroke-dasharray: 5 4; }
.AGREES { fill: var(--agrees); } .UNRESOLVED { fill: var(--unresolved); } .WRONG { fill: var(--fail); }
"""


def render(results: Results) -> str:
    body = [f"<h1>{escape(results.title)}</h1>", *(f'<p class="note">{escape(note)}</p>' for note in results.notes)]
    if results.brief:
        body.append(f'<p class="{results.verdict}"><strong>{escape(results.summary)}</strong></p>')
    body += [_section(heading, report) for heading, report in results.shown()]
    if results.brief:
        rows = [(name, r.verdict, f"{r.resolution:.1e}", str(r.evaluations)) for name, r in results.reports.items()]
        body += ["<h2>All checks</h2>", _table([("name", "verdict", "resolution", "evaluations"), *rows])]
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{results.verdict}: {escape(results.title)}</title><style>{STYLE}</style></head>\n"
        "<body>\n" + "\n".join(body) + "\n</body></html>"
    )


def _section(heading: str, report: Report) -> str:
    parts = [f"<h2>{escape(heading)}</h2>"] if heading else []
    parts.append(f'<p><strong class="{report.verdict}">{report.verdict.upper()}</strong>: {escape(report.reason)}</p>')
    if rows := report.rows():
        parts.append(_table(rows))
    parts.append("<dl>" + "".join(f"<dt>{name}</dt><dd>{escape(text)}</dd>" for name, text in report.facts()) + "</dl>")
    if len(curve := report.error_curve()) > 1:
        parts += ["<h3>Error against step size</h3>", _plot(curve)]
    if report.status:
        swatch = '<svg width="11" height="11"><rect class="{}" width="11" height="11"/></svg> {}'
        words = ["agrees", "not resolved" if report.verdict != "fail" else "not examined", "wrong"]
        legend = " &nbsp; ".join(swatch.format(status.name, word) for status, word in zip(Status, words))
        worst_first = sorted(report.status.items(), key=lambda item: -item[1].max(initial=0))
        maps = [_map(name, status) for name, status in worst_first[:MOST_MAPS] if status.size]
        parts += ["<h3>Map of the entries</h3>", f'<p class="note">{legend}</p>', *maps]
    return "<section>" + "\n".join(parts) + "</section>"


def _table(rows: list[tuple[str, str, str, str]]) -> str:
    lines = [
        "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"
        for tag, row in zip(["th", *["td"] * len(rows)], rows)
    ]
    return '<div class="scroll"><table>' + "\n".join(lines) + "</table></div>"


def _decades(logarithms: Array) -> range:
    """Round ticks that enclose the values."""
    low, high = math.floor(logarithms.min()), math.floor(logarithms.max()) + 1
    stride = math.ceil((high - low) / 8)
    return range(low, high + stride, stride)


def _plot(curve: list[CurvePoint]) -> str:
    steps, errors, floors = np.array(curve).T
    errors = np.where(errors > 0, errors, floors / 10)  # An exact zero has no logarithm.
    steps, errors, floors = np.log10(np.clip([steps, errors, floors], 1e-300, 1e300))
    across, up = _decades(steps), _decades(np.concatenate([errors, floors]))

    def x(value: float) -> float:
        return round(float(np.interp(value, [across[0], across[-1]], [LEFT, WIDTH - 2 * MARGIN])), 1)

    def y(value: float) -> float:
        return round(float(np.interp(value, [up[0], up[-1]], [HEIGHT - BOTTOM, MARGIN])), 1)

    parts = []
    for tick in across:
        parts.append(f'<path class="grid" d="M{x(tick)} {MARGIN}V{HEIGHT - BOTTOM}"/>')
        parts.append(f'<text x="{x(tick)}" y="{HEIGHT - BOTTOM + 17}" text-anchor="middle">1e{tick}</text>')
    for tick in up:
        parts.append(f'<path class="grid" d="M{LEFT} {y(tick)}H{x(across[-1])}"/>')
        parts.append(f'<text x="{LEFT - 7}" y="{y(tick) + 4}" text-anchor="end">1e{tick}</text>')
    for kind, values in (("floor", floors), ("curve", errors)):
        parts.append(f'<polyline class="{kind}" points="{" ".join(f"{x(s)},{y(v)}" for s, v in zip(steps, values))}"/>')
    parts += [
        f'<circle cx="{x(s)}" cy="{y(e)}" r="3"><title>step {point.step:.1e}: error {point.error:.1e}</title></circle>'
        for s, e, point in zip(steps, errors, curve)
    ]
    parts.append(f'<text x="{(WIDTH + LEFT) / 2}" y="{HEIGHT - 6}" text-anchor="middle">relative step</text>')
    turned = f'transform="translate(12 {(HEIGHT - BOTTOM) / 2}) rotate(-90)"'
    parts.append(f'<text {turned} text-anchor="middle">relative error</text>')
    return (
        f'<figure><svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="Error against step size">'
        f"{''.join(parts)}</svg>"
        "<figcaption>The gap between finite differences and the claim. For a right claim it falls to the dashed line "
        "of rounding error; for a wrong one it levels off above it.</figcaption></figure>"
    )


def _map(name: str, status: Array) -> str:
    """A matrix keeps its rows and columns; a long vector is wrapped. A block shows its worst entry."""
    caption = f"{name}, shape {status.shape}"
    if status.ndim < 2:
        grid, per_row = status.reshape(1, -1), MOST_CELLS
        block = 1, math.ceil(status.size / (MOST_CELLS * 16))
    else:
        grid = status.reshape(-1, status.shape[-1])
        block = math.ceil(grid.shape[0] / MOST_CELLS), math.ceil(grid.shape[1] / MOST_CELLS)
        per_row = math.ceil(grid.shape[1] / block[1])
    for axis in (0, 1):
        grid = np.maximum.reduceat(grid, np.arange(0, grid.shape[axis], block[axis]), axis)
    caption += f"; a cell is {math.prod(block)} entries" * (math.prod(block) > 1)
    columns, rows = min(per_row, grid.size), math.ceil(grid.size / per_row)
    side = min(26, WIDTH // max(columns, rows))
    cells = []
    for at, ((row, column), value) in enumerate(np.ndenumerate(grid)):
        first = (
            np.unravel_index(row * block[0] * status.shape[-1] + column * block[1], status.shape) if status.ndim else ()
        )
        label = f"{'from ' * (math.prod(block) > 1)}{name}{list(map(int, first)) or ''}"
        cells.append(
            f'<rect class="{Status(value).name}" x="{at % per_row * side}" y="{at // per_row * side}" '
            f'width="{side - 1}" height="{side - 1}"><title>{escape(label)}</title></rect>'
        )
    size = f'width="{columns * side}" viewBox="0 0 {columns * side} {rows * side}"'
    picture = f'<svg {size} role="img" aria-label="{escape(caption)}">{"".join(cells)}</svg>'
    return f"<figure>{picture}<figcaption>{escape(caption)}</figcaption></figure>"
