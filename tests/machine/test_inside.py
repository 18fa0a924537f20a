"""Runs the suites in inside/, which need virtual GPUs in the test process, each in a process of its own."""

import subprocess
import sys
from pathlib import Path

import pytest

SUITES = sorted(Path(__file__).with_name("inside").glob("check_*.py"))


@pytest.mark.parametrize("suite", SUITES, ids=lambda path: path.stem)
def test_suite_passes_on_virtual_gpus(suite, plain_environment):
    command = [sys.executable, "-m", "drygpu", "run", "--memory", "1GiB", "-m", "pytest", "-q", "-pno:cacheprovider"]
    done = subprocess.run([*command, str(suite)], env=plain_environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " passed" in done.stdout
