"""The end of a pytest session: the findings of tests that passed, what was exercised, and the JSON report."""

from __future__ import annotations

from typing import Any

import pytest

from drygpu.findings import Exercised, Finding, Report
from drygpu.launch import gathering
from drygpu.launch.report_file import ReportFile
from drygpu.protocol import status
from drygpu.report import json, terminal
from drygpu.settings import Settings

_MOST_SHOWN = 10


class Summary:
    def __init__(self, settings: Settings, file: ReportFile | None) -> None:
        self._settings = settings
        self._file = file
        self._of_failed: list[Finding] = []
        self._of_passed: dict[object, Finding] = {}
        self._used = Exercised()
        self._notes: dict[str, None] = {}
        self._hung = False

    def pytest_report_header(self) -> str:
        return f"drygpu: {terminal.counted(self._settings.gpus, 'virtual GPU')} ({self._settings.model.name})"

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        if hasattr(session.config, "workerinput"):
            self._file = None  # under xdist, the controller writes it
        if self._file:
            self._file.clear()

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        result = getattr(report, "drygpu", None)
        if result is None:
            return
        for finding in map(Finding.from_json, result["findings"]):
            if report.failed:
                self._of_failed.append(finding)
            else:
                self._of_passed.setdefault((finding.kind, finding.cause or finding.message), finding)
        used = result["exercised"]
        self._used = Exercised(
            tuple(sorted({*self._used.gpus, *used["gpus"]})),
            max(self._used.ranks, used["ranks"]),
            self._used.collectives + used["collectives"],
        )
        self._notes |= dict.fromkeys(result["notes"])
        self._hung |= result["outcome"] == "hung"

    pytest_collectreport = pytest_runtest_logreport

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        report = self._report(failed=bool(session.exitstatus))
        if report.outcome == "unsupported" and not session.exitstatus and not hasattr(session.config, "workerinput"):
            session.exitstatus = status.CANNOT_WORK
        if self._file:
            try:
                self._file.write(json.render(report))
            except status.Refusal as error:
                self._notes[str(error)] = None
                session.exitstatus = session.exitstatus or status.CANNOT_WORK

    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> None:
        if config.option.collectonly:
            return
        findings = gathering.gravest_first(self._of_passed.values())
        shown = findings if config.option.verbose > 0 else findings[:_MOST_SHOWN]
        report = Report("passed", shown, notes=tuple(self._notes))
        if report.findings or report.notes:
            terminalreporter.section("drygpu")
            terminalreporter.write(terminal.render(report, colour=terminalreporter.hasmarkup, summary=False))
        if hidden := len(findings) - len(shown):
            terminalreporter.write_line(f"{terminal.counted(hidden, 'more finding')} hidden; use -v to see all")
        terminalreporter.write_line(f"drygpu: {terminal.exercised(self._used)}", yellow=not self._used.gpus)

    def _report(self, *, failed: bool) -> Report:
        findings = gathering.gravest_first([*self._of_failed, *self._of_passed.values()])
        outcome = gathering.outcome(findings, hung=self._hung, failed=failed)
        return Report(outcome, findings, self._used, tuple(self._notes))
