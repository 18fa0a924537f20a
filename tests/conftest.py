"""Fixtures for tests that run a whole program under `drygpu run`."""

import json
import os
import socket
import subprocess
import sys
import textwrap
from dataclasses import dataclass

import pytest

from drygpu import settings

pytest_plugins = ["pytester"]


@dataclass
class Run:
    status: int
    stdout: str
    stderr: str
    report: dict | None

    @property
    def findings(self):
        return self.report["findings"]


@pytest.fixture
def plain_environment():
    """The environment of a user who is not already under drygpu."""
    return {name: value for name, value in os.environ.items() if name != settings.VARIABLE} | {"OMP_NUM_THREADS": "1"}


@pytest.fixture
def run(tmp_path, plain_environment):
    """run(source, *flags, ranks=0, env={}): write train.py and run it, under torchrun if `ranks` is given."""

    def run_program(source, *flags, ranks=0, env=None):
        (tmp_path / "train.py").write_text(textwrap.dedent(source).lstrip("\n"))
        report = tmp_path / "report.json"
        command = [sys.executable, "-m", "drygpu", "run", "--report", str(report), *flags, "--", sys.executable]
        if ranks:
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", 0))
                port = probe.getsockname()[1]
            command += ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
            command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
        done = subprocess.run(
            [*command, "train.py"],
            cwd=tmp_path,
            env=plain_environment | (env or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        return Run(
            done.returncode, done.stdout, done.stderr, json.loads(report.read_text()) if report.exists() else None
        )

    return run_program
