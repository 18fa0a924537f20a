"""Runs whole programs cheaply: see forking.py."""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from drygpu import settings
from drygpu.diagnose import diagnose
from drygpu.protocol import records


@dataclass
class Outcome:
    status: int
    output: str
    records: list

    @property
    def findings(self):
        return diagnose(self.records)


def _setting(script, name, default):
    match = re.search(rf"^# {name}: (\d+)", script.read_text(), re.M)
    return int(match[1]) if match else default


@pytest.fixture(scope="session")
def run_all(tmp_path_factory):
    """run_all(scripts) -> {script: Outcome}. A script may ask for `# gpus: N` and `# memory: MiB`.

    `path` is a folder for PYTHONPATH.
    """

    def run_scripts(scripts, path=None):
        jobs = [
            {
                "folder": str(tmp_path_factory.mktemp("run")),
                "script": str(script),
                "gpus": _setting(script, "gpus", 2),
                "memory": _setting(script, "memory", 0),
            }
            for script in scripts
        ]
        driver = Path(__file__).with_name("forking.py").read_text()
        environment = {name: value for name, value in os.environ.items() if name != settings.VARIABLE}
        if path:
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), str(path)]))
        done = subprocess.run(
            [sys.executable, "-m", "drygpu", "run", "--gpus=4", "--", sys.executable, "-c", driver],
            input=json.dumps(jobs),
            env=environment | {"OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 125, done.stderr  # each program records in a folder of its own, so none is seen
        return {
            script: Outcome(status, Path(job["folder"], "output").read_text(), records.read(job["folder"]))
            for script, job, status in zip(scripts, jobs, json.loads(done.stdout), strict=True)
        }

    return run_scripts


@pytest.fixture(scope="session")
def outcomes(run_all):
    """Every program in bugs/, healthy/ and ordinary/, run once."""
    patterns = ("bugs/*.py", "bugs/*/main.py", "healthy/*.py", "ordinary/*.py")
    return run_all(sorted(script for pattern in patterns for script in Path(__file__).parent.glob(pattern)))
