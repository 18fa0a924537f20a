"""Gives each test the verdict on its own processes, and fails a test whose ranks hang or die unnoticed."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from drygpu.findings import Exercised, Report
from drygpu.launch.collect import Collector, Ending
from drygpu.launch.deaths import Death
from drygpu.protocol import records
from drygpu.report import terminal
from drygpu.testing.noticing import Noticing
from drygpu.testing.ranks import OnRanks, RankFailed
from drygpu.testing.summary import packed

if TYPE_CHECKING:
    from drygpu.launch.host import Host

    AnyReport = pytest.TestReport | pytest.CollectReport

_OBSERVERS = "drygpu.machine.observe"  # loaded only once a test has imported torch
_REASONS = {
    "hung": "drygpu proved that the ranks hang, and ended them.",
    "failed": "A process or a thread of this test died, and the test did not look.",
}


class Diagnosis:
    def __init__(self, collector: Collector, host: Host | None, noticing: Noticing, *, strict: bool) -> None:
        self._collector = collector
        self._host = host
        self._noticing = noticing
        self._strict = strict

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self) -> Generator[None, Any, None]:
        with self._host.step() if self._host else contextlib.nullcontext():
            yield

    pytest_runtest_setup = pytest_runtest_teardown = pytest_runtest_call

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
        """Outermost, so that it sees the outcome after xfail and unittest have changed it."""
        report = (yield).get_result()
        self._conclude(item, report, call.excinfo.value if call.excinfo else None)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, None]:
        report = (yield).get_result()
        if isinstance(collector, pytest.File):
            call = getattr(report, "call", None)
            self._conclude(collector, report, call.excinfo.value if call and call.excinfo else None)

    def last_report(self) -> Report:
        """The report on what has happened since the last test, and what the tests have left running."""
        if observers := sys.modules.get(_OBSERVERS):
            observers.peaks.report()
        unfinished = self._host.unfinished(self._collector) if self._host else ()
        return self._collector.collect(Ending(findings=unfinished), functools.partial(self._expects, None))

    def _conclude(self, node: Any, report: AnyReport, error: BaseException | None) -> None:
        observers = sys.modules.get(_OBSERVERS)
        ending = self._host.ending(failed=report.failed) if self._host else Ending(int(report.failed))
        if isinstance(error, RankFailed) and error.by_itself:
            ending = Ending(ending.status)  # the others only waited for the rank that failed
        if report.failed and not ending.stopped and error is not None and observers:
            observers.record_failure(error)
        expects = functools.partial(self._expects, node) if report.passed else lambda death: True
        result = self._collector.collect(ending, None if report.failed else expects)
        if ending.stopped or (result.outcome == "failed" and not report.failed):
            _fail(report, _REASONS[result.outcome])
        elif result.findings and report.passed and self._strict:
            _fail(report, "--drygpu-strict allows no finding.")
        if report.failed and result.findings:
            _attach(report, result)
        if result != Report("passed", exercised=Exercised(ranks=result.exercised.ranks)):
            report.__dict__["drygpu"] = packed(result)
        records.forget()
        if observers:
            observers.forget()

    def _expects(self, node: Any, death: Death) -> bool:
        """Whether a test that passed may have meant this to die."""
        if death.life.start.pid != os.getpid() and death.what == "process":
            return isinstance(node, OnRanks) or self._noticing.unnoticed.isdisjoint(death.life.family)
        if death.error is None or death.what in ("process", "step"):
            return True  # this process's own error, as in a nested pytest, or an exit that the test caught
        filters = [str(mark.args) for mark in node.iter_markers("filterwarnings")] if node else []
        ignored = any("ignore" in each and "UnhandledThreadException" in each for each in filters)
        return death.what == "thread" and (death.error.event.hooked or ignored)


def _fail(report: AnyReport, reason: str) -> None:
    report.outcome = "failed"
    report.longrepr = reason
    report.__dict__.pop("wasxfail", None)


def _attach(report: AnyReport, result: Report) -> None:
    """As part of the failure itself, so that it is in JUnit files and survives --show-capture=no."""
    text = terminal.render(Report(result.outcome, result.findings), colour=False, summary=False).rstrip("\n")
    if add_section := getattr(report.longrepr, "addsection", None):
        add_section("drygpu", text)
    else:
        report.longrepr = f"{report.longreprtext}\n\n{text}"
