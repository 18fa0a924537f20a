"""The report as JSON: the format of `run --report` and `check --format json`."""

from __future__ import annotations

import json

from drygpu.findings import Finding, Location, Report

_VERSION = 1


def render(report: Report) -> str:
    """Pure ASCII, so that neither control characters nor undecodable file names reach a reader raw."""
    return json.dumps(report, default=_members, indent=2) + "\n"


def _members(record: object) -> dict[str, object]:
    """Each record of findings.py is written with its own fields, so a change to those changes the format."""
    members = dict(vars(record))
    if isinstance(record, Location) and record.note is None:
        del members["note"]
    if isinstance(record, Finding):
        members = dict.fromkeys(("kind", "severity", "ranks")) | members  # these come first
    if isinstance(record, Report):
        members = {"version": _VERSION, "outcome": None, "exercised": None} | members
        if record.fit is None:
            del members["fit"]
    return members
