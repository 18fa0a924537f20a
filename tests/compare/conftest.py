"""Comparisons whose ranks are forked, so that a run costs no import of torch."""

import contextlib
import functools
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from drygpu import config
from drygpu.diagnose import diagnose
from drygpu.diagnose.compare.verdict import Terms
from drygpu.findings import Exercised, Report
from drygpu.launch.arbiter.server import Arbiter
from drygpu.launch.compare.comparison import Comparison, Contestant
from drygpu.launch.environment import free_port
from drygpu.protocol import records
from drygpu.report import terminal
from drygpu.settings import Settings


@dataclass
class Result:
    report: Report
    summary: str
    runs: int
    story: str  # for a failed assertion


class Server:
    def __init__(self, folder, arbiter, process):
        self.folder, self.arbiter, self.process = folder, arbiter, process
        self.runs = 0

    def compare(self, program, workplace, *, gpus=2, ours=(), versus=None, launches=True):
        """`ours` and `versus` are the arguments of the program and of the --vs command."""

        def contestant(where, arguments, count):
            request = {"command": [str(program), *arguments], "gpus": count, "ranks": count * launches}
            return Contestant(where, functools.partial(self._run, request | {"folder": str(workplace)}))

        if versus is None:
            sides = contestant(f"on {gpus} GPUs", ours, gpus), contestant("on 1 GPU", ours, 1)
        else:
            sides = contestant("in the program", ours, gpus), contestant("in the --vs command", versus, gpus)
        self.runs = 0
        with tempfile.TemporaryDirectory() as traces:
            report, summary = Comparison(*sides, Terms(versus is not None), config.load(workplace), traces).make()
        story = f"{(workplace / 'output').read_text()[-3000:]}\n{terminal.render(report, colour=False)}{summary}"
        return Result(report, summary, self.runs, story)

    def _run(self, request, trace, plan, purpose):
        self.runs += 1
        self.process.stdin.write(json.dumps(request | {"trace": trace, "port": free_port()}).encode() + b"\n")
        pids, statuses = json.loads(self.process.stdout.readline()), []
        while len(statuses) < len(pids) and not any(statuses) and not self.arbiter.hung.is_set():
            if select.select([self.process.stdout], [], [], 0.02)[0]:
                statuses.append(json.loads(self.process.stdout.readline()))
        has_passed = statuses == [0] * len(pids)
        for pid in () if has_passed else pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for _ in range(len(pids) - len(statuses)):
            self.process.stdout.readline()
        findings = diagnose(records.read(self.folder)) + self.arbiter.findings()
        self.arbiter.reset()
        for path in Path(self.folder).glob(f"*{records.SUFFIX}"):
            path.unlink()
        return Report("passed" if has_passed else "failed", tuple(findings), Exercised(tuple(range(request["gpus"]))))


@contextlib.contextmanager
def started():
    with tempfile.TemporaryDirectory() as folder, Arbiter(folder) as arbiter:
        environment = os.environ | Settings(gpus=4, folder=folder).to_environment() | {"OMP_NUM_THREADS": "1"}
        # From a file, its frames would count as the user's.
        command = [sys.executable, "-c", Path(__file__).with_name("forkserver.py").read_text()]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with subprocess.Popen(command, env=environment, **pipes) as process:
            yield Server(folder, arbiter, process)


@pytest.fixture(scope="session")
def server():
    with started() as running:
        yield running
