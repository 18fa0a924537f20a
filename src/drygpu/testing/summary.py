"""The end of a pytest session: the findings of tests that passed, the verdict on all, and the JSON report."""

from __future__ import annotations

import dataclasses
import pickle
from collections.abc import Callable
from typing import Any

import pytest

from drygpu.findings import Finding, Report, gravest_first
from drygpu.launch import collect
from drygpu.launch.report_file import ReportFile
from drygpu.protocol import status
from drygpu.report import json, terminal
from drygpu.settings import Settings
from drygpu.wording import counted

_MOST_SHOWN = 10  # without -v, so that the warnings do not push pytest's failures off the screen


class Summary:
    """It changes pytest's exit status only with `decides`. Below `drygpu run`, the launcher gives the status."""

    def __init__(
        self, settings: Settings, file: ReportFile | None, last_report: Callable[[], Report], *, decides: bool
    ) -> None:
        self._settings, self._file, self._last_report, self._decides = settings, file, last_report, decides
        self._parts: list[Report] = []
        self._of_passed: dict[object, Finding] = {}
        self._whole = Report("passed")

    def pytest_report_header(self) -> str:
        return f"drygpu: {counted(self._settings.gpus, 'virtual GPU')} ({self._settings.model.name})"

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        if hasattr(session.config, "workerinput"):
            self._file = None  # under xdist, the controller writes it
        if self._file:
            self._file.clear()

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if (result := getattr(report, "drygpu", None)) is not None:
            self._add(_unpacked(result), shown=report.failed)

    pytest_collectreport = pytest_runtest_logreport

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if result := getattr(node, "workeroutput", {}).get("drygpu"):
            self._add(_unpacked(result), shown=False)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        last = self._last_report()
        if hasattr(session.config, "workeroutput"):
            session.config.workeroutput["drygpu"] = packed(last)
            return
        self._add(last, shown=False)
        # A test that failed of what drygpu cannot emulate keeps that outcome.
        unexplained = session.exitstatus and all(part.outcome in ("passed", "unchecked") for part in self._parts)
        self._whole = collect.whole([*self._parts, Report("failed" if unexplained else "passed")], self._settings)
        if self._decides and not session.exitstatus and not _runs_no_tests(session.config):
            session.exitstatus = collect.exit_status(self._whole, 0)
        if self._file:
            try:
                self._file.write(json.render(self._whole))
            except status.Refusal as error:
                self._whole = dataclasses.replace(self._whole, notes=(*self._whole.notes, str(error)))
                session.exitstatus = session.exitstatus or status.CANNOT_WORK

    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> None:
        if _runs_no_tests(config):
            return
        findings = gravest_first(self._of_passed.values())
        shown = findings if config.option.verbose > 0 else findings[:_MOST_SHOWN]
        if shown or self._whole.notes:
            terminalreporter.section("drygpu")
            report = Report("passed", shown, notes=self._whole.notes)
            terminalreporter.write(terminal.render(report, colour=terminalreporter.hasmarkup, summary=False))
        if more := len(findings) - len(shown):
            terminalreporter.write_line(f"{counted(more, 'more finding')} hidden; use -v to see all")
        gaps = self._whole.outcome in ("unchecked", "unsupported")  # otherwise pytest's own last line says all
        terminalreporter.write_line(terminal.last_line(self._whole, colour=terminalreporter.hasmarkup, verdict=gaps))

    def _add(self, part: Report, *, shown: bool) -> None:
        """A warning that many passing tests give is kept once."""
        if not shown:
            keyed = {each.identity: each for each in part.findings}
            new = tuple(each for key, each in keyed.items() if self._of_passed.setdefault(key, each) is each)
            part = dataclasses.replace(part, findings=new)
        self._parts.append(part)


def packed(report: Report) -> str:
    """As text, because xdist carries only plain data from a worker to the process that writes the summary."""
    return pickle.dumps(report).hex()


def _unpacked(text: str) -> Report:
    report: Report = pickle.loads(bytes.fromhex(text))
    return report


def _runs_no_tests(config: pytest.Config) -> bool:
    names = ("collectonly", "showfixtures", "show_fixtures_per_test", "setupplan", "cacheshow")
    return any(getattr(config.option, name, None) for name in names)
