"""The report as workflow commands, which GitHub Actions shows as annotations on the lines of a pull request."""

from __future__ import annotations

from drygpu.findings import Finding, Location, Report
from drygpu.report.terminal import plain

_LEVELS = {"error": "error", "warning": "warning", "unsupported": "warning"}


def render(report: Report) -> str:
    lines = [*map(_annotation, report.findings), *(f"::notice title=drygpu::{_data(note)}" for note in report.notes)]
    return "".join(f"{line}\n" for line in lines)


def _annotation(finding: Finding) -> str:
    main = finding.cause or finding.crash
    properties = {"file": main.file, "line": str(main.line)} if main else {}
    properties["title"] = f"drygpu: {finding.kind}"
    text = [finding.message, finding.detail, main and main.note]
    if finding.crash and finding.crash != main:
        text.append(f"It fails at {_place(finding.crash)}")
    text += [f"See {_place(place)}" for place in finding.related]
    text.append(finding.fix and f"Fix: {finding.fix}")
    listed = ",".join(f"{name}={_property(value)}" for name, value in properties.items())
    message = "\n".join(part for part in text if isinstance(part, str) and part)
    return f"::{_LEVELS[finding.severity]} {listed}::{_data(message)}"


def _place(place: Location) -> str:
    return f"{place.file}:{place.line}" + (f": {place.note}" if place.note else "")


def _data(text: str) -> str:
    """One line, so that nothing in the user's text can start a command of its own."""
    return "%0A".join(plain(line).replace("%", "%25") for line in text.split("\n"))


def _property(text: str) -> str:
    return _data(text).replace(":", "%3A").replace(",", "%2C")
