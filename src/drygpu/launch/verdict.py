"""From how a run ended and what its processes recorded, to its report and its exit status."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from drygpu.config import Config
from drygpu.findings import Exercised, Finding, Location, Outcome, Report
from drygpu.launch import stacks, status
from drygpu.launch.session import Session
from drygpu.records import Record

_ORDER = {"error": 0, "unsupported": 1, "warning": 2}
_ROUTINE = {"process", "gpu", "note", "broken"}


@dataclass(frozen=True)
class Ending:
    status: int  # as Popen gives it: negative for a signal
    hung: bool = False
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()


def judge(session: Session, written: Sequence[Record], ending: Ending, config: Config) -> Report:
    found = [*diagnoses(written), *session.arbiter.findings(), *ending.findings]
    if ending.status:
        found += stacks.crash_findings(session.folder, written, ending.status)
    findings = presentable(found, config)
    notes = [*notes_in(written), *ending.notes, *_changed_files(findings, session.started)]
    used = Exercised(gpus_in(written, session.settings.gpus), session.arbiter.ranks, session.arbiter.collectives)
    return Report(_outcome(ending, findings), findings, used, tuple(notes))


def exit_status(report: Report, ending: Ending, *, strict: bool) -> int:
    if ending.hung:
        return status.HUNG
    if ending.status:
        return ending.status if ending.status > 0 else 128 - ending.status
    if strict and report.findings:
        return status.STRICT
    # The program caught a refusal and took a path that it would not take on a GPU: 0 would be a false pass.
    return status.CANNOT_WORK if any(finding.severity == "unsupported" for finding in report.findings) else 0


def diagnoses(written: Sequence[Record]) -> list[Finding]:
    if all(record["type"] in _ROUTINE for record in written):
        return []  # spares a clean run the import
    from drygpu.diagnose import diagnose

    return diagnose(list(written))


def presentable(findings: Iterable[Finding], config: Config) -> tuple[Finding, ...]:
    """Those that the user wants, the gravest first, with paths as short as the working folder allows."""
    kept = sorted(config.keep(dict.fromkeys(findings)), key=lambda finding: _ORDER[finding.severity])
    return tuple(
        dataclasses.replace(
            finding,
            cause=finding.cause and _relative(finding.cause),
            crash=finding.crash and _relative(finding.crash),
            related=tuple(map(_relative, finding.related)),
        )
        for finding in kept
    )


def notes_in(written: Iterable[Record]) -> list[str]:
    return list(dict.fromkeys(record["text"] for record in written if record["type"] == "note"))


def gpus_in(written: Iterable[Record], per_node: int) -> tuple[int, ...]:
    """The GPUs that were used, numbered on from one node to the next."""
    used = {record["node"] * per_node + record["index"] for record in written if record["type"] == "gpu"}
    return tuple(sorted(used))


def _outcome(ending: Ending, findings: Sequence[Finding]) -> Outcome:
    severities = {finding.severity for finding in findings}
    if ending.hung:
        return "hung"
    if "error" in severities:
        return "failed"
    if "unsupported" in severities:
        return "unsupported"
    return "failed" if ending.status else "passed"


def _relative(place: Location) -> Location:
    with contextlib.suppress(OSError):  # the working folder was removed
        return dataclasses.replace(place, file=place.file.removeprefix(os.path.join(os.getcwd(), "")))
    return place


def _changed_files(findings: Iterable[Finding], since: float) -> list[str]:
    places = (place for finding in findings for place in (finding.cause, finding.crash, *finding.related) if place)
    notes = []
    for file in dict.fromkeys(place.file for place in places):
        with contextlib.suppress(OSError, ValueError):
            if os.stat(file).st_mtime > since:
                notes.append(f"{file} was written during the run, so the lines shown may not be those that ran.")
    return notes
