"""One rank of a test that is marked `drygpu`: a silent pytest that runs that test in a process group."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Generator
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from drygpu.machine import testgroup

JOB = "DRYGPU_RANK_JOB"
# The user's command line is repeated for its conftest options. These belong to the session as a whole.
_OVERRIDES = {
    **dict.fromkeys(("numprocesses", "xmlpath", "htmlpath", "report_log", "log_file", "pastebin")),
    **dict.fromkeys(("usepdb", "trace", "lf", "stepwise", "stepwise_skip", "cacheclear", "pyargs"), False),
    "dist": "no",
    "reruns": 0,
}


class Job(NamedTuple):
    """What a rank is to run. It is in the variable `JOB`, as JSON."""

    folder: str  # for the results of all the ranks
    path: str
    nodeid: str


class Result(NamedTuple):
    time: float
    rank: int
    outcome: str
    text: str


def results(folder: Path) -> list[Result]:
    """What the ranks have reported so far, oldest first."""
    return sorted(Result(*json.loads(path.read_text())) for path in folder.glob("*.result"))


class Rank:
    def __init__(self, job: str) -> None:
        self._job = Job(*json.loads(job))
        self._folder = Path(self._job.folder)
        self._rank = int(os.environ["RANK"])
        self._failed = False
        self._stdout = sys.stdout

    @pytest.hookimpl(hookwrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, None]:
        vars(config.option).update(_OVERRIDES, basetemp=str(self._folder / f"tmp{self._rank}"))
        config.args = [self._job.path]
        # pytest's reporter keeps the stream that it finds now. The test's own prints go to the real one.
        with open(os.devnull, "w") as sys.stdout:
            yield
        sys.stdout = self._stdout

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        sys.stdout = self._stdout
        session.config.pluginmanager.register(_SharedFolder(self._folder / "shared"))

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if item.nodeid == self._job.nodeid][:1]
        if not items and not self._failed:
            self._write("collect", "failed", "The test was not collected again. Its parameters must not vary by run.")
        for node in items[0].listchain() if items else ():  # the item that started the ranks applies xfail
            node.own_markers[:] = [marker for marker in node.own_markers if marker.name != "xfail"]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        testgroup.join(self._rank)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
        report = (yield).get_result()
        if report.failed:
            if call.excinfo:
                sys.modules["drygpu.machine.observe"].record_failure(call.excinfo.value, "process")
            self._write(call.when, "failed", report.longreprtext)
        elif hasattr(report, "wasxfail"):
            self._write(call.when, "xfailed", report.wasxfail.removeprefix("reason: "))
        elif report.skipped:
            self._write(call.when, "skipped", report.longrepr[2].removeprefix("Skipped: "))
        elif call.when == "call":
            self._write(call.when, "passed", "")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._write("collect", "failed", report.longreprtext)

    def pytest_runtest_logfinish(self) -> None:
        if self._failed:
            os._exit(1)  # like a crash, so that the ranks that wait for this one are not blamed for a hang
        testgroup.leave()

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        session.exitstatus = int(self._failed)  # overrules plugins, such as one that finds too little coverage

    def _write(self, phase: str, outcome: str, text: str) -> None:
        self._failed |= outcome == "failed"
        partial = self._folder / f"{self._rank}.partial"
        partial.write_text(json.dumps(Result(time.time(), self._rank, outcome, text)))
        partial.replace(self._folder / f"{self._rank}.{phase}.result")


class _SharedFolder:
    """Registered after pytest's own plugins, so that its fixture overrides theirs."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @pytest.fixture
    def tmp_path(self) -> Path:
        """One folder for all ranks, so that one can load what another saved."""
        self._path.mkdir(exist_ok=True)
        return self._path
