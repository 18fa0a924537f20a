"""`@pytest.mark.drygpu(ranks=N)`: the test is replaced by an item that runs it in N pytest processes.

Each rank collects the test and builds its fixtures itself, so nothing has to be pickled.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import pytest

from drygpu.launch import environment
from drygpu.settings import LOOPBACK, Settings
from drygpu.testing import rank

_TICK = 0.02
_GRACE = 2.0  # for the other ranks to fail too, and for fixtures to clean up


class RankFailed(Exception):
    """`by_itself` is false if the rank was killed, as after a hang."""

    def __init__(self, text: str, *, by_itself: bool) -> None:
        super().__init__(text)
        self.by_itself = by_itself


class Ranks:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        for index, item in enumerate(items):
            if marker := item.get_closest_marker("drygpu"):
                ranks = _ranks(marker, item)
                items[index] = OnRanks.from_parent(item.parent, name=item.name, test=item, ranks=ranks)  # type: ignore[arg-type]
                if ranks > self._settings.gpus:
                    items[index].add_marker(pytest.mark.skip(reason=f"needs {ranks} GPUs: use --drygpu {ranks}"))


def _ranks(marker: pytest.Mark, item: pytest.Item) -> int:
    given = [*marker.args, *marker.kwargs.values()]
    if len(given) != 1 or set(marker.kwargs) - {"ranks"} or type(given[0]) is not int or given[0] < 1:
        raise pytest.UsageError(f"{item.nodeid}: write the marker as drygpu(ranks=N), with a whole N of 1 or more.")
    return given[0]


class OnRanks(pytest.Item):
    def __init__(self, *, test: pytest.Item, ranks: int, **arguments: Any) -> None:
        super().__init__(nodeid=test.nodeid, **arguments)
        self._test = test
        self._ranks = ranks
        self.own_markers = list(test.own_markers)
        self.keywords.update(test.keywords)
        self.obj = getattr(test, "obj", None)  # skipif reads its globals

    def reportinfo(self) -> tuple[os.PathLike[str] | str, int | None, str]:
        return self._test.reportinfo()

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        return str(excinfo.value) if isinstance(excinfo.value, RankFailed) else super().repr_failure(excinfo, style)

    def runtest(self) -> None:
        with tempfile.TemporaryDirectory(prefix="drygpu-ranks-") as name:
            folder, port = Path(name).resolve(), environment.free_port()
            running: list[subprocess.Popen[bytes]] = []
            try:
                running.extend(self._start(number, folder, port) for number in range(self._ranks))
                statuses = _wait(running, folder)
            finally:
                for number, process in enumerate(running):
                    with contextlib.suppress(OSError):
                        os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
                    output = (folder / f"{number}.out").read_text(errors="replace")
                    self.add_report_section("call", f"output of rank {number}", output)
            _conclude(rank.results(folder), statuses)

    def _start(self, number: int, folder: Path, port: int) -> subprocess.Popen[bytes]:
        job = rank.Job(str(folder), str(self.path), self.nodeid)
        place = {"RANK": number, "LOCAL_RANK": number, "WORLD_SIZE": self._ranks, "LOCAL_WORLD_SIZE": self._ranks}
        variables = {**place, "MASTER_ADDR": LOOPBACK, "MASTER_PORT": port, rank.JOB: json.dumps(job)}
        # pytest-cov in a rank must not erase the session's data file. Under this name the session merges the rank's.
        variables["COVERAGE_FILE"] = f"{os.environ.get('COVERAGE_FILE', '.coverage')}.{folder.name}.{number}"
        invocation = self.config.invocation_params
        with (folder / f"{number}.out").open("wb") as output:
            return subprocess.Popen(
                [sys.executable, "-u", "-m", "pytest", "-s", *invocation.args],
                cwd=invocation.dir,
                env={"OMP_NUM_THREADS": "1", **os.environ, **{name: str(value) for name, value in variables.items()}},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )


def _wait(running: list[subprocess.Popen[bytes]], folder: Path) -> list[int | None]:
    deadline = None
    while None in (statuses := [process.poll() for process in running]):
        if deadline is None and (any(statuses) or any(result.outcome == "failed" for result in rank.results(folder))):
            deadline = time.monotonic() + _GRACE
        if deadline and time.monotonic() > deadline:
            break
        time.sleep(_TICK)
    return statuses


def _conclude(results: list[rank.Result], statuses: list[int | None]) -> None:
    """The first failure is the one to read: later ones are mostly its peers losing their connection."""
    if failed := [result for result in results if result.outcome == "failed"]:
        raise RankFailed(f"Rank {failed[0].rank} failed first.\n\n{failed[0].text}", by_itself=True)
    for result in results:
        if result.outcome != "passed":
            (pytest.xfail if result.outcome == "xfailed" else pytest.skip)(result.text)
    finished = {result.rank for result in results}
    for number, status in enumerate(statuses):
        if status or (status == 0 and number not in finished):
            how = f"died of {signal.strsignal(-status)!r}" if status < 0 else f"exited with status {status}"
            raise RankFailed(f"Rank {number} {how}. See its output.", by_itself=status != -signal.SIGKILL)
