"""The report as JSON: the format of `run --report` and `check --format json`."""

from __future__ import annotations

import json

from drygpu.findings import Report


def render(report: Report) -> str:
    """Pure ASCII, so that neither control characters nor undecodable file names reach a reader raw."""
    return json.dumps(report.to_json(), indent=2) + "\n"
