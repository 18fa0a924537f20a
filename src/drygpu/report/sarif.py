"""The report as SARIF 2.1.0, which code scanning services and editors read."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from urllib.parse import quote

from drygpu import __version__
from drygpu.findings import Finding, Location, Report, explanation

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
Json = dict[str, object]  # an object of the output, which is written and never read

_LEVELS = {"error": "error", "warning": "warning", "unsupported": "warning"}


def render(report: Report) -> str:
    kinds = sorted({finding.kind for finding in report.findings})
    notes = [{"level": "note", "message": _message(note)} for note in report.notes]
    run = {
        "tool": {"driver": {"name": "drygpu", "version": __version__, "rules": [_rule(kind) for kind in kinds]}},
        "invocations": [{"executionSuccessful": True, "toolExecutionNotifications": notes}],
        "results": [_result(finding, kinds.index(finding.kind)) for finding in report.findings],
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _rule(kind: str) -> Json:
    rule: Json = {"id": kind}
    with contextlib.suppress(KeyError):
        page = explanation(kind)
        title, summary, *_ = page.split("\n\n")
        rule["shortDescription"] = {"text": title.lstrip("# ")}
        rule["fullDescription"] = {"text": " ".join(summary.split())}
        rule["help"] = {"text": page, "markdown": page}
    return rule


def _result(finding: Finding, rule_index: int) -> Json:
    main = finding.cause or finding.crash
    others = [(place, place.note) for place in finding.related]
    if finding.crash and finding.crash != main:
        others.insert(0, (finding.crash, "it fails here"))
    text = "\n".join(filter(None, (finding.message, finding.detail, finding.fix and f"Fix: {finding.fix}")))
    return {
        "ruleId": finding.kind,
        "ruleIndex": rule_index,
        "level": _LEVELS[finding.severity],
        "message": _message(text),
        "locations": [_location(main, main.note)] if main else [],
        "relatedLocations": [{"id": number, **_location(*other)} for number, other in enumerate(others)],
    }


def _location(place: Location, note: str | None) -> Json:
    path = Path(place.file)
    uri = path.as_uri() if path.is_absolute() else quote(os.fsencode(path.as_posix()))
    physical = {"artifactLocation": {"uri": uri}, "region": {"startLine": max(place.line, 1)}}
    return {"physicalLocation": physical, **({"message": _message(note)} if note else {})}


def _message(text: str) -> dict[str, str]:
    """In SARIF, `[text](target)` is a link and `{0}` a placeholder. The user's code must become neither."""
    for special in "\\[]":
        text = text.replace(special, "\\" + special)
    return {"text": text.replace("{", "{{").replace("}", "}}")}
