"""The one place where a verdict is made, for a run, a test or a notebook cell, from all of its processes."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import signal
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, get_args

from drygpu import idioms
from drygpu.config import Config
from drygpu.diagnose import diagnose, faults, made_up, merged
from drygpu.findings import (
    NOT_CHECKED,
    Exercised,
    Finding,
    GpuMemory,
    NotRun,
    Outcome,
    Report,
    Severity,
    gravest_first,
    not_checked,
)
from drygpu.launch import death_findings, host_memory
from drygpu.launch.deaths import Death, Lives
from drygpu.machine.start.children import is_running
from drygpu.protocol import records, status
from drygpu.protocol.events import Broken, Ended, Expected, Failed, Functions, Note, Signalled, Started, UsedGpu
from drygpu.protocol.records import Record
from drygpu.protocol.shapes import NeedsRanks
from drygpu.settings import Settings
from drygpu.usercode import short_location, short_path, with_short_paths

if TYPE_CHECKING:
    from drygpu.launch.arbiter.server import Arbiter

_LOST = not_checked(
    "A process could not write down what it saw, so findings may be missing.",
    "Make room in the temporary folder, or point TMPDIR at another, and do not remove its `drygpu-*` folder.",
)
_NO_TORCH = "No process imported torch under drygpu."
_KEEP_GOING = "`drygpu run --keep-going` goes on after such an error, and lists all of them in one run."
_SHORTENED = "With --batches a loader's len() is shortened too. If the error comes of that, give a larger number."
_HOST_IS_FULL = r"^MemoryError|DefaultCPUAllocator|std::bad_alloc"
_RESTARTED = "torchrun restarted the ranks after a failure, which is therefore not reported."


@dataclass(frozen=True)
class Ending:
    """How the command, the test or the cell itself ended, and what was seen from outside."""

    status: int = 0  # as Popen gives it: negative for a signal
    stopped: Literal["hung", "timed-out"] | None = None  # by drygpu
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()
    command: Sequence[str] = ()


class Collector:
    """`owner` is the process id of a pytest below `drygpu run`. Its collector sees only that pytest's processes."""

    def __init__(
        self, settings: Settings, wanted: Config, arbiter: Arbiter | None = None, owner: int | None = None
    ) -> None:
        self._settings, self._wanted, self._arbiter, self._owner = settings, wanted, arbiter, owner
        self._folder = settings.folder or ""
        self._reader = records.Reader(self._folder)
        self._family = {owner}
        self._unjudged: list[Record[Any]] = []
        self._lost = False
        self._since = time.time()
        self._collectives = 0
        self.lives = Lives()

    def refresh(self) -> None:
        """Take in the new records. A process that is gone and has recorded no end was killed."""
        self._read()
        gone = [life for life in self.lives.running if not is_running(life.start.pid)]
        if gone:
            self._read()
        self._lost |= self._owner is None and self._reader.take_loss()
        for life in gone:
            life.vanished, life.judged = True, life.judged or (self._lost and life.end is None)

    def needed_ranks(self) -> tuple[int, ...]:
        """The live ranks with which a process wants the job to be started again, if one does."""
        self._read()
        return next((each.event.ranks for each in records.of(NeedsRanks, self._unjudged)), ())

    def has_failed(self) -> bool:
        return any(death.matters and not death.excuse for death in self.lives.deaths())

    def collect(self, ending: Ending, expects: Callable[[Death], bool] | None = None) -> Report:
        """The report on all that happened since the last call. `expects` picks the deaths that a test provoked."""
        self.refresh()
        written, self._unjudged, deaths = self._unjudged, [], self.lives.deaths()
        self.lives.forget(deaths)
        if expects:
            written, deaths = self._without_expected(written, deaths, expects)
        written = [record for record in written if not self.lives.is_expected(record)]
        broken = [each.event.message for each in records.of(Broken, written)]
        # What dies after drygpu has given up on a process is no fault of the program's.
        failed = not broken and (bool(ending.status) or any(each.matters and not each.excuse for each in deaths))
        with faults.collected() as found:
            with faults.guard("explaining the run"):
                found += self._findings(written, deaths, ending, failed=failed)
            found += [not_checked(f"drygpu could not work: {reason}", None) for reason in broken]
            found += [*ending.findings, *[_LOST] * self._lost]
        self._lost = False
        findings = gravest_first(found)
        shown = tuple(map(with_short_paths, self._wanted.keep(findings)))
        notes = [each.event.text for each in records.of(Note, written)]
        notes += [_RESTARTED for death in deaths if death.excuse == "restarted"]
        notes += [*ending.notes, *_changed_files(shown, self._since)]
        self._since = time.time()
        outcome = _outcome(findings, ending.stopped, failed=failed)
        left_out = made_up.summary(written, short_location) if self._settings.shapes_only else None
        notes += made_up.notes(left_out) if left_out else []
        used, hidden = self._exercised(written), len(findings) - len(shown)
        memory = _peaks(_with_short_lines(each.event) for each in records.of(GpuMemory, written))
        return Report(outcome, shown, used, tuple(dict.fromkeys(notes)), hidden, memory=memory, shapes_only=left_out)

    def conclude(self, ending: Ending) -> Report:
        """The report on a whole run."""
        self.refresh()
        written = list(self._unjudged)
        report = whole([self.collect(ending)], self._settings)
        notes = [_NO_TORCH] if report.outcome == "unchecked" and not (report.findings or self.lives.any_began) else []
        if report.outcome == "failed":
            notes += _advice(report, written, self._settings)
        with faults.collected() as found, faults.guard("listing the functions that never ran"):
            report = dataclasses.replace(report, not_run=self._not_run(written, ending))
        if found:
            report = whole([report, Report("unchecked", tuple(found))], self._settings)
        return dataclasses.replace(report, notes=(*report.notes, *notes))

    def _not_run(self, written: Sequence[Record[Any]], ending: Ending) -> tuple[NotRun, ...]:
        """The functions that never ran. None are listed if a process was killed before it recorded what it ran."""
        reports, on_gpus = records.of(Functions, written), {each.pid for each in records.of(UsedGpu, written)}
        scripts = [word for word in ending.command if word.endswith(".py")] if ending.status and not on_gpus else []
        if not on_gpus <= {each.pid for each in reports} or not (
            scripts or any(each.event.not_run for each in reports)
        ):
            return ()
        from drygpu.launch import untried

        return tuple(
            NotRun(short_path(each.file), each.line, each.function, tuple(map(with_short_paths, each.unconfirmed)))
            for each in untried.not_run([each.event for each in reports], scripts, self._wanted)
        )

    def _read(self) -> None:
        new = self._reader.read()
        if self._owner is not None:
            self._family |= {each.pid for each in records.of(Started, new) if each.event.owner == self._owner}
            # Whoever sends a signal may not have imported torch, and so has no owner.
            new = [record for record in new if record.pid in self._family or isinstance(record.event, Signalled)]
        self.lives.add(new)
        self._unjudged += new

    def _without_expected(
        self, written: list[Record[Any]], deaths: list[Death], expects: Callable[[Death], bool]
    ) -> tuple[list[Record[Any]], list[Death]]:
        meant = [death for death in deaths if death.excuse or expects(death)]
        errors = [each for each in records.of(Finding, written) if each.event.severity == "error"]
        if self._owner is not None and (meant or errors):  # the launcher must not report them either
            keys = [(each.pid, each.time) for each in (*errors, *(death.error for death in meant)) if each]
            records.write(Expected(tuple(keys), tuple(each.life.start.pid for each in meant if each.what == "process")))
        return [each for each in written if each not in errors], [each for each in deaths if each not in meant]

    def _findings(
        self, written: list[Record[Any]], deaths: list[Death], ending: Ending, *, failed: bool
    ) -> list[Finding]:
        facts = [record for record in written if not _ends_something(record)]
        unexcused = [death for death in deaths if not death.excuse]
        found = diagnose(_in_order(facts, unexcused))
        failed = failed or _has_error(found)
        found += self._crashes(unexcused, ending, failed=failed)
        # The arbiter cannot know that a rank's error was caught or expected.
        of_ranks = self._arbiter.findings() if self._arbiter else []
        found += [each for each in of_ranks if failed or ending.stopped or each.severity != "error"]
        if failed and not ending.stopped and not _has_error(found):
            found += made_up.doubts(written)
        explained = any(each.severity != "warning" and each.kind != NOT_CHECKED for each in (*found, *ending.findings))
        if not failed:
            found += self._survived(facts, deaths)
        elif not ending.status and not explained and (counted := [each for each in unexcused if each.matters]):
            # The later deaths are mostly peers that lose their connection.
            same = [each for each in counted if _headline(each) == _headline(counted[0])]
            first = death_findings.unexplained(counted[0], "error")
            found.append(dataclasses.replace(first, ranks=death_findings.ranks_of(same)))
        return found

    def _crashes(self, deaths: Sequence[Death], ending: Ending, *, failed: bool) -> list[Finding]:
        found = []
        for death in deaths:
            if crash := death_findings.crash_of(death, self._folder):
                severity: Severity = "error" if failed else "warning"
                found.append(dataclasses.replace(crash, severity=severity, ranks=death_findings.ranks_of([death])))
        killed = ending.status == 128 + signal.SIGKILL and any(death.life.vanished for death in deaths)
        own = death_findings.crash(-signal.SIGKILL if killed else ending.status)
        return merged(found or filter(None, [own]))

    def _survived(self, facts: list[Record[Any]], deaths: Sequence[Death]) -> list[Finding]:
        """Warnings for the deaths that fail nothing: caught ones, and those of helpers that used no GPU."""
        caught = [death for death in deaths if death.excuse == "caught"]
        found = [each for each in diagnose(_in_order(facts, caught)) if each.severity == "error"] if caught else []
        crashes = (death_findings.crash_of(death, self._folder) for death in caught)
        warnings = [
            dataclasses.replace(each, severity="warning", message=f"{each.message} {death_findings.SURVIVED}")
            for each in (*found, *filter(None, crashes))
        ]
        if not warnings:
            warnings += [death_findings.unexplained(death, "warning") for death in caught if death.matters][:1]
        helpers = (death for death in deaths if not death.excuse and death.what != "task")
        warnings += [
            death_findings.unexplained(each, "warning") for each in helpers if each.error and each.error.event.crash
        ]
        return merged(warnings)

    def _exercised(self, written: Sequence[Record[Any]]) -> Exercised:
        """The GPUs are numbered on from one node to the next."""
        gpus = {each.node * self._settings.gpus + each.event.gpu for each in records.of(UsedGpu, written)}
        ranks, total = (self._arbiter.ranks, self._arbiter.collectives) if self._arbiter else (0, 0)
        new, self._collectives = total - self._collectives, total
        return Exercised(tuple(sorted(gpus)), ranks, new)


def whole(parts: Sequence[Report], settings: Settings) -> Report:
    """One report from those of all the tests or cells. It passes only if a GPU was used, or the run has no GPUs."""
    used = Exercised(
        tuple(sorted({gpu for part in parts for gpu in part.exercised.gpus})),
        max((part.exercised.ranks for part in parts), default=0),
        sum(part.exercised.collectives for part in parts),
    )
    outcomes: list[Outcome] = [part.outcome for part in parts]
    outcomes.append("unchecked" if settings.gpus and not used.gpus else "passed")
    findings = gravest_first(finding for part in parts for finding in part.findings)
    notes = tuple(dict.fromkeys(note for part in parts for note in part.notes))
    outcome, hidden = min(outcomes, key=get_args(Outcome).index), sum(part.hidden for part in parts)
    memory = _peaks(gpu for part in parts for gpu in part.memory)
    left_out = (
        made_up.joined([part.shapes_only for part in parts if part.shapes_only]) if settings.shapes_only else None
    )
    return Report(outcome, findings, used, notes, hidden, memory=memory, shapes_only=left_out)


def _peaks(measured: Iterable[GpuMemory]) -> tuple[GpuMemory, ...]:
    """The highest peak of each rank and GPU. Of equal ones, the latest is taken."""
    highest = {(each.rank or 0, each.gpu): each for each in sorted(measured, key=lambda each: each.allocated)}
    return tuple(highest[key] for key in sorted(highest))


def _with_short_lines(gpu: GpuMemory) -> GpuMemory:
    lines = tuple(dataclasses.replace(each, file=each.file and short_path(each.file)) for each in gpu.lines)
    return dataclasses.replace(gpu, lines=lines)


def exit_status(report: Report, own: int, *, strict: bool = False) -> int:
    """`own` is the program's status, as Popen gives it."""
    if report.outcome == "unchecked":
        return status.CANNOT_WORK
    if report.outcome in ("hung", "timed-out"):
        return status.STOPPED
    if own:
        return status.as_in_shell(own)
    if report.outcome == "failed" or (strict and report.findings):
        return status.FAILED
    return 0 if report.outcome == "passed" else status.CANNOT_WORK


def _advice(report: Report, written: Sequence[Record[Any]], settings: Settings) -> list[str]:
    fatal = [each.event for each in records.of(Failed, written) if each.event.ends]
    if any(re.search(_HOST_IS_FULL, each.headline) for each in fatal):
        return [f"This machine's own memory ran out. {host_memory.advice(settings)}"]
    if not _has_error(report.findings):
        return [_SHORTENED] if settings.batches and fatal else []
    repairable = any(re.search(idioms.REPAIRABLE_ERRORS, each.headline) for each in fatal)
    return [_KEEP_GOING] if repairable and not settings.keep_going else []


def _outcome(findings: Sequence[Finding], stopped: Outcome | None, *, failed: bool) -> Outcome:
    gaps = [finding for finding in findings if finding.severity == "unsupported"]
    if stopped:
        return stopped
    if _has_error(findings):
        return "failed"
    if any(gap.kind != NOT_CHECKED for gap in gaps):  # what drygpu could not emulate is the likely reason for a failure
        return "unsupported"
    return "failed" if failed else "unchecked" if gaps else "passed"


def _has_error(findings: Iterable[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


def _ends_something(record: Record[Any]) -> bool:
    return isinstance(record.event, Ended) or (isinstance(record.event, Failed) and record.event.ends is not None)


def _in_order(facts: Sequence[Record[Any]], deaths: Iterable[Death]) -> list[Record[Any]]:
    return sorted([*facts, *(record for death in deaths for record in death.evidence)], key=lambda record: record.time)


def _headline(death: Death) -> object:
    return death.error.event.headline if death.error else death.life.status


def _changed_files(findings: Iterable[Finding], since: float) -> list[str]:
    places = (place for finding in findings for place in (finding.cause, finding.crash, *finding.related) if place)
    notes = []
    for file in dict.fromkeys(place.file for place in places):
        with contextlib.suppress(OSError, ValueError):
            if os.stat(file).st_mtime > since:
                notes.append(f"{file} was written during the run, so the lines shown may not be those that ran.")
    return notes
