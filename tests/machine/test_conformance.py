"""The quick suites of conformance/. docs/fidelity.md has the figures of all."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from drygpu.machine import compat

CHECKOUT = Path(__file__).parents[2]
ON_REFERENCE = pytest.mark.skipif(compat.find_torch().release != (2, 14), reason="the truth is that of torch 2.14")


@pytest.mark.parametrize(
    ("suite", "only"),
    [
        ("probes", ""),
        pytest.param("collectives", "", marks=ON_REFERENCE),
        pytest.param("attention-H100", "^(width|mask|layout)=", marks=ON_REFERENCE),
    ],
)
def test_drygpu_agrees_with_cuda(suite, only, plain_environment):
    command = [sys.executable, "-m", "conformance", suite, "--on=drygpu", f"--only={only}"]
    done = subprocess.run(command, cwd=CHECKOUT, env=plain_environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.findall(r": (\d+) of \d+$", done.stdout, re.MULTILINE)[-1]) > 100
