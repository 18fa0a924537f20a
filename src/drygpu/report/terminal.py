"""The report as a person reads it, laid out like a compiler's: what is wrong, the lines, the fix."""

from __future__ import annotations

import linecache
import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from typing import IO

from drygpu.findings import NOT_CHECKED, Exercised, Finding, Location, NotRun, Report
from drygpu.report import memory
from drygpu.wording import counted, numbered

_LONGEST_SOURCE_LINE = 200  # a generated line could fill the screen
_MOST_FUNCTIONS = 8  # a library may have hundreds that never ran; --report lists them all
_STYLES = {
    "error": "1;31",
    "warning": "1;33",
    "unsupported": "1;35",
    "failed": "1;31",
    "hung": "1;31",
    "timed-out": "1;33",
    "unchecked": "1;33",
    "passed": "1;32",
    "fix": "1;32",
    "margin": "1;34",
    "strong": "1",
    "weights": "34",
    "gradients": "33",
    "optimizer": "32",
    "activations": "35",
    "communication": "36",
}
_VERDICTS = {"unsupported": "not fully checked", "unchecked": "not fully checked", "timed-out": "timed out"}
_NOUNS = {"error": "error", "warning": "warning", "unsupported": "unsupported feature"}
# Controls, bidirectional overrides and the like, lone surrogates, and line and paragraph separators.
_INVISIBLE = {"Cc", "Cf", "Cs", "Zl", "Zp"}


def use_colour(stream: IO[str] | None) -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    if os.environ.get("FORCE_COLOR"):
        return True
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"


def render(report: Report, *, colour: bool, summary: bool = True, name_of: Callable[[str], str] = str) -> str:
    """Every finding, then the notes, then (with `summary`) one last line on what the run exercised.

    `name_of` gives the name by which the reader knows a file, such as a notebook cell's.
    """
    paint = _Painter(colour)
    blocks = [_finding(finding, paint, name_of) for finding in report.findings]
    blocks += _not_run(report.not_run, paint, name_of)
    blocks.append(memory.render(report, paint, lambda file: plain(name_of(file))))
    closing = [f"{paint('note:', 'strong')} {plain(note)}" for note in report.notes]
    if summary:
        closing.append(last_line(report, colour=colour))
    return "\n".join("".join(f"{line}\n" for line in block) for block in (*blocks, closing) if block)


def plain(text: str) -> str:
    """`text` on one line, with whatever a terminal would obey spelt out as an escape."""
    if text.isprintable():
        return text
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in _INVISIBLE else c for c in text.expandtabs(4))


def exercised(used: Exercised) -> str:
    """What a run used, or that it used nothing."""
    if not used.gpus:
        return "no GPU was used, so no GPU code was checked"
    parts = [numbered("GPU", used.gpus)]
    if used.ranks:
        parts += [counted(used.ranks, "rank"), counted(used.collectives, "collective")]
    return "exercised " + "; ".join(parts)


class _Painter:
    def __init__(self, colour: bool) -> None:
        self._colour = colour

    def __call__(self, text: str, style: str) -> str:
        """A style that has no colour, such as cached memory, leaves the text plain."""
        return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if self._colour and style in _STYLES else text


def _not_run(functions: Sequence[NotRun], paint: _Painter, name_of: Callable[[str], str]) -> list[list[str]]:
    shown = functions[:_MOST_FUNCTIONS]
    title = f"{paint('not run:', 'strong')} these functions work with GPUs or other ranks, and were not checked"
    rows = [f"  {plain(name_of(each.file))}:{each.line}  {plain(each.function)}" for each in shown]
    rows += [f"  and {len(functions) - len(shown)} more, which --report lists"] if len(shown) < len(functions) else []
    suspected = [_finding(finding, paint, name_of, "unconfirmed") for each in shown for finding in each.unconfirmed]
    return [[title, *rows], *suspected] if rows else []


def _finding(finding: Finding, paint: _Painter, name_of: Callable[[str], str], label: str = "") -> list[str]:
    title = paint(f"{label or finding.severity}[{plain(finding.kind)}]", finding.severity)
    if finding.ranks:
        title += f" on {numbered('rank', finding.ranks)}"
    first, *rest = _lines(finding.message)
    lines = [f"{title}: {paint(first, 'strong')}", *(f"  {line}" for line in rest)]
    if finding.detail:
        lines += ["", *(f"    {line}".rstrip() for line in _lines(finding.detail)), ""]
    places = _places(finding)
    width = max((len(str(place.line)) for _, place in places), default=0)
    for role, place in places:
        note = f"  {plain(place.note)}" if place.note else ""
        lines.append(f"  {paint(role + ':', 'margin')} {plain(name_of(place.file))}:{place.line}{note}")
        if source := _source(place):
            lines.append(f"    {paint(f'{place.line:>{width}} |', 'margin')} {source}")
    if finding.fix:
        first, *rest = _lines(finding.fix)
        lines += [f"  {paint('fix:', 'fix')} {first}", *(f"       {line}" for line in rest)]
    return lines if lines[-1] else lines[:-1]


def _places(finding: Finding) -> list[tuple[str, Location]]:
    cause, crash = finding.cause, finding.crash
    if cause and crash and (cause.file, cause.line) == (crash.file, crash.line):
        main = [("cause and crash", cause if cause.note else crash)]
    else:
        main = [(label, place) for label, place in (("cause", cause), ("crash", crash)) if place]
    return main + [("see", place) for place in finding.related]


def _lines(text: str) -> list[str]:
    return [plain(line) for line in text.rstrip("\n").split("\n")]


def _source(place: Location) -> str:
    try:
        text = linecache.getline(place.file, place.line).strip()
    except ValueError:  # not a possible file name
        return ""
    return plain(text if len(text) <= _LONGEST_SOURCE_LINE else text[:_LONGEST_SOURCE_LINE] + "...")


def last_line(report: Report, *, colour: bool, verdict: bool = True) -> str:
    """The verdict, how many findings there are, and what was exercised."""
    nothing_seen = not (report.exercised.gpus or report.findings or report.hidden)
    word = "nothing checked" if report.outcome == "unchecked" and nothing_seen else _VERDICTS.get(report.outcome)
    sorts = Counter("gap" if each.kind == NOT_CHECKED else _NOUNS[each.severity] for each in report.findings)
    counts = [counted(count, noun) for noun, count in sorts.items()]
    counts += [f"{counted(report.hidden, 'finding')} hidden by ignore or select"] if report.hidden else []
    tally = f" ({', '.join(counts)})" if counts else ""
    used = exercised(report.exercised) if report.exercised.gpus or nothing_seen else "no memory was put on a GPU"
    if left_out := report.shapes_only:
        used += "; shapes only"
        if live := left_out.live_ranks:
            used += f"; {numbered('rank', live)} of {left_out.world_size} ran"
    if not (verdict or report.hidden):
        return f"drygpu: {used}"
    return f"drygpu: {_Painter(colour)(word or report.outcome, report.outcome)}{tally}: {used}"
