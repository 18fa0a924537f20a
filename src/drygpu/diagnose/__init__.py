"""From a run's records to its findings. Nothing here imports torch.

There are two ways to plug in. A *cause* is a function from a `Failure` (see failure.py) to a finding, or None if
the failure is not of its kind; the first one in `causes.CAUSES` that answers wins. A *check* is a function from all
the records to findings, for bugs that raise nothing; every one in `checks.CHECKS` runs.
"""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from drygpu.diagnose import fatal
from drygpu.diagnose.errors import CAUSES
from drygpu.diagnose.failure import Failure
from drygpu.diagnose.silent import CHECKS
from drygpu.findings import Finding
from drygpu.protocol.records import Record

_log = logging.getLogger(__name__)
_IMPORTANCE = {"error": 0, "unsupported": 1, "warning": 2}


def diagnose(records: Sequence[Record]) -> list[Finding]:
    """Every finding of a run, once for all ranks, the most important first. It never raises."""
    findings = []
    for chain in _attempt(fatal.chains, records):
        findings += _explained(chain)
    for record in records:
        findings += _attempt(_reported, record)
    for check in CHECKS:
        findings += _attempt(check, records)
    return sorted(_merged(findings), key=lambda finding: (_IMPORTANCE.get(finding.severity, 0), not finding.cause))


def _attempt(step: Callable[[Any], Iterable[Any]], argument: Any) -> list[Any]:
    """What a step yields before it ends or breaks: a fault in one rule must not cost the user the others."""
    results = []
    try:
        for result in step(argument):
            results.append(result)
    except Exception:
        _log.debug("a step of the diagnosis failed", exc_info=True)
    return results


def _explained(chain: list[Failure]) -> list[Finding]:
    for failure in chain:
        if failure.message.startswith("drygpu cannot emulate"):
            break  # not the user's bug, and it has a finding of its own
        for cause in CAUSES:
            try:
                if finding := cause(failure):
                    return [finding]
            except Exception:
                _log.debug("a rule of the diagnosis failed", exc_info=True)
    return []


def _reported(record: Record) -> Iterable[Finding]:
    if record["type"] == "finding":
        finding = Finding.from_json(record["finding"])
        rank = record.get("rank")
        yield finding if finding.ranks or rank is None else dataclasses.replace(finding, ranks=(rank,))


def _merged(findings: list[Finding]) -> list[Finding]:
    """One finding for each kind and place. An error comes first, so it absorbs the warning that foretold it."""
    merged: dict[object, Finding] = {}
    for finding in findings:
        place = finding.cause or finding.crash
        key = (finding.kind, (place.file, place.line) if place else finding.message)
        first = merged.setdefault(key, finding)
        if first.severity == finding.severity:
            lowest = min(first, finding, key=lambda each: each.ranks)
            merged[key] = dataclasses.replace(lowest, ranks=tuple(sorted({*first.ranks, *finding.ranks})))
    return list(merged.values())
