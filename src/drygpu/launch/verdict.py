"""From how a run ended and what its processes recorded, to its report and its exit status."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from drygpu.config import Config
from drygpu.findings import Exercised, Finding, Report
from drygpu.launch import gathering, stack_dumps
from drygpu.launch.session import Session
from drygpu.protocol import status
from drygpu.protocol.records import Record

_NO_TORCH = "No process imported torch under drygpu. A Python of another environment is not reached with -I, -E or -S."


@dataclass(frozen=True)
class Ending:
    status: int  # as Popen gives it: negative for a signal
    hung: bool = False
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()


def judge(session: Session, written: Sequence[Record], ending: Ending, config: Config) -> Report:
    notes = [*gathering.notes_in(written), *ending.notes]
    findings = ending.findings
    try:
        findings = gathering.presentable(_findings(session, written, ending), config)
    except Exception as error:  # the program's result stands, whatever goes wrong in explaining it
        notes.append(gathering.apology(error))
    notes += _changed_files(findings, session.started)
    if not (written or ending.status or ending.hung):
        notes.append(_NO_TORCH)
    gpus = gathering.gpus_in(written, session.settings.gpus)
    used = Exercised(gpus, session.arbiter.ranks, session.arbiter.collectives)
    outcome = gathering.outcome(findings, hung=ending.hung, failed=bool(ending.status))
    return Report(outcome, findings, used, tuple(notes))


def _findings(session: Session, written: Sequence[Record], ending: Ending) -> list[Finding]:
    diagnosed = gathering.diagnoses(gathering.without_expected_errors(written))
    crashes = stack_dumps.crash_findings(session.folder, written, ending.status) if ending.status else []
    return [*diagnosed, *crashes, *session.arbiter.findings(), *ending.findings]


def exit_status(report: Report, ending: Ending, *, strict: bool) -> int:
    if ending.hung:
        return status.HUNG
    if ending.status:
        return ending.status if ending.status > 0 else 128 - ending.status
    if strict and report.findings:
        return status.STRICT
    # The program caught a refusal and took a path that it would not take on a GPU: 0 would be a false pass.
    return status.CANNOT_WORK if any(finding.severity == "unsupported" for finding in report.findings) else 0


def _changed_files(findings: Iterable[Finding], since: float) -> list[str]:
    places = (place for finding in findings for place in (finding.cause, finding.crash, *finding.related) if place)
    notes = []
    for file in dict.fromkeys(place.file for place in places):
        with contextlib.suppress(OSError, ValueError):
            if os.stat(file).st_mtime > since:
                notes.append(f"{file} was written during the run, so the lines shown may not be those that ran.")
    return notes
