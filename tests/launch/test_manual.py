"""The parts of the manual that a machine can check."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from drygpu import explain
from drygpu.findings import Finding, Location, Report
from drygpu.report.json import render

DOCS = Path(__file__).parents[2] / "docs"


def block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[1]


def test_the_findings_page_is_current():
    current = (DOCS / "findings.md").read_text(encoding="utf-8") == explain.manual()
    assert current, "run: drygpu explain --all > docs/findings.md"


def test_every_option_of_run_is_described(here):
    options = set(re.findall(r"^  (--[\w-]+)", here.drygpu("run", "--help").stdout, re.MULTILINE))
    assert options == set(re.findall(r"^\| `(--[\w-]+)", (DOCS / "running.md").read_text(), re.MULTILINE))


def test_the_example_report_has_the_real_shape():
    example = json.loads(block("running.md", "json"))
    shown = example["findings"][0]
    places = {name: shown[name] and Location(**shown[name]) for name in ("cause", "crash")}
    written = json.loads(render(Report("failed", (Finding(**shown | places),))))
    assert (list(example), shown) == (list(written), written["findings"][0])


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_the_workflow_passes_actionlint():
    done = subprocess.run(["actionlint", "-"], input=block("ci.md", "yaml"), capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")
