"""The report as one page: the verdict, the findings and each GPU's memory. It loads nothing and runs no script."""

from __future__ import annotations

import html
from collections.abc import Sequence

from drygpu.findings import GpuMemory, Report
from drygpu.report import memory, terminal

START = "<!doctype html>\n<!-- A report of drygpu's. -->\n"

_LEFT, _TOP, _WIDE, _HIGH = 72, 24, 820, 200  # of the plot, in the chart's own units
_STYLE = """
:root { color-scheme: light dark; --line: #8884; --dim: #777f88; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 58rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.3rem; } h2 { font-size: 1.15rem; margin-top: 2rem; border-bottom: 1px solid var(--line); }
h3 { font-size: 1rem; margin: 1.8rem 0 .5rem; } h3 span, caption { font-weight: normal; color: var(--dim); }
pre { white-space: pre-wrap; overflow-wrap: anywhere; padding: .6rem 1rem; background: #8881; font-size: 13px;
  border-left: 4px solid #d99a00; }
pre.error { border-color: #d33; } pre.unsupported { border-color: #a5c; } h1.passed { color: #2a8f4b; }
.bar { display: flex; height: 1.7rem; border: 1px solid var(--dim); }
.tables { display: flex; flex-wrap: wrap; gap: 0 3rem; align-items: start; margin: .6rem 0; }
caption { text-align: left; white-space: nowrap; } td { padding: 0 .8rem 0 0; overflow-wrap: anywhere; }
td:first-child { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums; }
i { display: inline-block; width: .8em; height: .8em; margin-right: .5em; }
.weights { background: #0072b2; } .gradients { background: #e69f00; } .optimizer { background: #009e73; }
.activations { background: #cc79a7; } .communication { background: #56b4e9; }
.cached { background: #8885; } .allowance { background: #888; }
svg { width: 100%; font-size: 12px; } text { fill: var(--dim); } line { stroke: var(--line); }
line.capacity { stroke: #d33; stroke-dasharray: 5 4; }
"""


def render(report: Report, command: Sequence[str] = ()) -> str:
    verdict = _text(terminal.last_line(report, colour=False))
    parts = [
        '<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
        f'<title>{verdict}</title><style>{_STYLE}</style><h1 class="{report.outcome}">{verdict}</h1>',
        f"<p><code>{_text(' '.join(command))}</code></p>",
    ]
    if report.findings:
        parts.append("<h2>Findings</h2>")
    for finding in report.findings:
        shown = terminal.render(Report(report.outcome, (finding,)), colour=False, summary=False)
        parts.append(f'<pre class="{finding.severity}">{html.escape(shown)}</pre>')
    if report.memory:
        parts += ["<h2>Peak memory</h2>", *map(_gpu, report.memory)]
    if report.not_run:
        parts += ["<h2>Not run</h2>", _list([f"{each.file}:{each.line} {each.function}" for each in report.not_run])]
    if report.notes:
        parts += ["<h2>Notes</h2>", _list(report.notes)]
    return START + "\n".join(parts) + "\n</html>\n"


def _text(text: str) -> str:
    return html.escape(terminal.plain(text))


def _list(items: Sequence[str]) -> str:
    return f"<ul>{''.join(f'<li>{_text(item)}</li>' for item in items)}</ul>"


def _gpu(gpu: GpuMemory) -> str:
    pieces = memory.pieces(gpu)
    bar = "".join(
        f'<div class="{kind}" style="width: {count / gpu.capacity:.2%}" title="{words}: {memory.size(count)}"></div>'
        for kind, _, words, count in pieces
    )
    by_role = [(count, f'<i class="{kind}"></i>{words}') for kind, _, words, count in pieces]
    by_line = [(each.bytes, _text(memory.place(each))) for each in gpu.lines[: len(pieces)]]
    return (
        f'<h3>{memory.name(gpu)} <span>{memory.headline(gpu)}</span></h3><div class="bar">{bar}</div>'
        f'<div class="tables">{_table("At the peak", by_role)}{_table("By the line that allocated it", by_line)}</div>'
        f"{_chart(gpu)}"
    )


def _table(caption: str, rows: Sequence[tuple[int, str]]) -> str:
    cells = "".join(f"<tr><td>{memory.size(count)}</td><td>{markup}</td></tr>" for count, markup in rows)
    return f"<table><caption>{caption}</caption>{cells}</table>"


def _chart(gpu: GpuMemory) -> str:
    """A job that fills little of its GPU is drawn to its own scale."""
    top = gpu.capacity if gpu.reserved * 4 > gpu.capacity else max(gpu.reserved, 1)
    bottom, right = _TOP + _HIGH, _LEFT + _WIDE

    def height(count: float) -> str:
        return f"{bottom - _HIGH * count / top:.1f}"

    def area(counts: Sequence[int], paint: str) -> str:
        step = _WIDE / max(len(counts), 1)
        edges = (f"V{height(each)}H{_LEFT + step * place:.1f}" for place, each in enumerate(counts, 1))
        return f'<path fill="{paint}" d="M{_LEFT} {bottom}{"".join(edges)}V{bottom}Z"/>'

    grid = "".join(
        f'<line x1="{_LEFT}" x2="{right}" y1="{height(level)}" y2="{height(level)}"'
        f' class="{"capacity" if level == gpu.capacity else "grid"}"/>'
        f'<text x="{_LEFT - 8}" y="{height(level)}" dy="4" text-anchor="end">{memory.size(level)}</text>'
        for level in (top * quarter / 4 for quarter in range(5))
    )
    allocated, reserved = [count for count, _ in gpu.timeline], [count for _, count in gpu.timeline]
    title = "Allocated (blue) and reserved (grey) memory, from the first allocation to the last"
    return (
        f'<svg viewBox="0 0 {right + 4} {bottom + 28}" role="img" aria-label="{title}">'
        f"{area(reserved, '#8885')}{area(allocated, '#0072b2')}{grid}"
        f'<text x="{_LEFT + _WIDE / 2}" y="{bottom + 20}" text-anchor="middle">{title}</text></svg>'
    )
