"""From evidence to findings. Nothing here imports torch, and the rules are imported only when there is work.

There are two ways to plug in. A *cause* is a function from a `Failure` (see failure.py) to a finding, or None if
the failure is not of its kind; the first one in `errors.CAUSES` that answers wins. A *check* is a function from all
the records to findings, for bugs that raise nothing; every one in `silent.checks.CHECKS` runs.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from drygpu.diagnose import faults
from drygpu.findings import Finding, gravest_first
from drygpu.protocol import events, observations
from drygpu.protocol.records import Record, of

if TYPE_CHECKING:
    from drygpu.diagnose.failure import Failure


def diagnose(records: Sequence[Record[Any]]) -> list[Finding]:
    """Every finding of a run, once for all ranks, the most important first. It never raises."""
    with faults.collected() as findings:
        if of(events.Failed, records):
            from drygpu.diagnose import fatal

            for record in of(events.Failed, records):
                with faults.guard("reading the snapshot of an error"):
                    findings += _explained(fatal.chain(record, records))
        for each in of(Finding, records):
            known = each.event.ranks or each.rank is None
            findings.append(each.event if known else dataclasses.replace(each.event, ranks=(each.rank or 0,)))
        if any(type(each.event).__module__ == observations.__name__ for each in records):
            from drygpu.diagnose.silent.checks import CHECKS

            for check in CHECKS:
                with faults.guard(f"checking with {check.__module__}"):
                    findings.extend(check(records))
    return list(gravest_first(sorted(merged(findings), key=lambda finding: not finding.cause)))


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """One finding for each kind and place. Errors come first, so a warning at the same place is dropped."""
    kept: dict[object, Finding] = {}
    for finding in findings:
        place = finding.cause or finding.crash
        key = (finding.kind, (place.file, place.line) if place else finding.message)
        first = kept.setdefault(key, finding)
        if first.severity == finding.severity:
            lowest = min(first, finding, key=lambda each: each.ranks)
            kept[key] = dataclasses.replace(lowest, ranks=tuple(sorted({*first.ranks, *finding.ranks})))
    return list(kept.values())


def _explained(chain: list[Failure]) -> list[Finding]:
    from drygpu.diagnose.errors import CAUSES

    for failure in chain:
        if failure.rule == "unsupported":
            break  # not the user's bug, and it has a finding of its own
        for cause in CAUSES:
            with faults.guard(f"explaining an error with {cause.__module__}"):
                if finding := cause(failure):
                    return [finding]
    return []
