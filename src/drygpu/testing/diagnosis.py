"""Gives each test the findings of its own processes, and fails a test whose ranks hang."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from drygpu.config import Config
from drygpu.findings import Exercised, Finding, Report
from drygpu.launch import gathering
from drygpu.protocol import records
from drygpu.protocol.records import Record
from drygpu.report import terminal
from drygpu.settings import Settings
from drygpu.testing.ranks import RankFailed

if TYPE_CHECKING:
    from drygpu.launch.host import Host

    AnyReport = pytest.TestReport | pytest.CollectReport

_CAPTURE = "drygpu.machine.observe"  # loaded only once a test has imported torch


class Diagnosis:
    def __init__(self, settings: Settings, host: Host | None, wanted: Config, *, strict: bool) -> None:
        self._settings = settings
        self._host = host
        self._wanted = wanted
        self._strict = strict
        self._tail = gathering.Tail(settings.folder or "")
        self._family = {os.getpid()}
        self._machines: list[Record] = []
        self._collectives = 0

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self) -> Generator[None, Any, None]:
        with self._host.step() if self._host else contextlib.nullcontext():
            yield

    pytest_runtest_setup = pytest_runtest_teardown = pytest_runtest_call

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
        """Outermost, so that it sees the outcome after xfail and unittest have had their say."""
        report = (yield).get_result()
        self._conclude(report, call.excinfo.value if call.excinfo else None)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, None]:
        report = (yield).get_result()
        if isinstance(collector, pytest.File):
            call = getattr(report, "call", None)
            self._conclude(report, call.excinfo.value if call and call.excinfo else None)

    def _conclude(self, report: AnyReport, error: BaseException | None) -> None:
        try:
            self._diagnose(report, error)
        except Exception as fault:  # the test's result stands, whatever goes wrong in explaining it
            report.__dict__["drygpu"] = Report("failed", notes=(gathering.apology(fault),)).to_json()
        records.forget()
        if capture := sys.modules.get(_CAPTURE):
            capture.forget()

    def _diagnose(self, report: AnyReport, error: BaseException | None) -> None:
        hang = self._host.take_hang() if self._host else []
        if isinstance(error, RankFailed) and error.by_itself:
            hang = []  # the others only waited for the rank that failed
        if hang:
            _fail(report, "drygpu proved that the ranks hang, and ended them.")
        elif report.failed and error is not None and (capture := sys.modules.get(_CAPTURE)):
            capture.record_failure(error)
        written = self._take_records(failed=report.failed)
        found = [*gathering.diagnoses([*self._machines, *written]), *hang]
        if self._host:
            found += [each for each in self._host.take_findings() if report.failed or each.severity != "error"]
        self._machines += [record for record in written if record["type"] == "process"]
        findings = gathering.presentable(found, self._wanted)
        if findings and report.passed and self._strict:
            _fail(report, "--drygpu-strict allows no finding.")
        notes = [f"drygpu could not work in a child: {reason}" for reason in gathering.breakages_in(written)]
        if report.failed and (findings or notes):
            _attach(report, Report("failed", findings, notes=tuple(notes)))
        self._publish(report, findings, written, notes, hung=bool(hang))

    def _take_records(self, *, failed: bool) -> list[Record]:
        """This test's records. An error in a test that did not fail was expected, here and in the launcher's eyes."""
        new = self._tail.read()
        self._family |= {r["pid"] for r in new if r["type"] == "owner" and r["owner"] == str(os.getpid())}
        own = [
            record for record in new if record["type"] != "expected" and (self._host or record["pid"] in self._family)
        ]
        if failed:
            return own
        if expected := [(record["pid"], record["time"]) for record in own if gathering.is_error(record)]:
            records.write("expected", errors=expected)
        return [record for record in own if not gathering.is_error(record)]

    def _publish(
        self, report: AnyReport, findings: tuple[Finding, ...], written: list[Record], notes: list[str], *, hung: bool
    ) -> None:
        """As plain data on pytest's report, which xdist carries to the process that writes the summary."""
        ranks, total = (self._host.ranks, self._host.collectives) if self._host else (0, 0)
        used = Exercised(gathering.gpus_in(written, self._settings.gpus), ranks, total - self._collectives)
        self._collectives = total
        notes = [*gathering.notes_in(written), *notes]
        if findings or notes or hung or used.gpus or used.collectives:
            result = Report("hung" if hung else "failed" if report.failed else "passed", findings, used, tuple(notes))
            report.__dict__["drygpu"] = result.to_json()


def _fail(report: AnyReport, reason: str) -> None:
    report.outcome = "failed"
    report.longrepr = reason
    report.__dict__.pop("wasxfail", None)


def _attach(report: AnyReport, result: Report) -> None:
    """As part of the failure itself, so that it is in JUnit files and survives --show-capture=no."""
    text = terminal.render(result, colour=False, summary=False).rstrip("\n")
    if add_section := getattr(report.longrepr, "addsection", None):
        add_section("drygpu", text)
    else:
        report.longrepr = f"{report.longreprtext}\n\n{text}"
