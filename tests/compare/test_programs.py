"""Each program in bugs/ differs on two GPUs for the marked reason, and its mended twin does not.

A line that ends in `# bug` is left out of the twin, and one that starts with `# fix:` is only in the twin. The cause
must be a line with `# bug` or `# cause`. A program in healthy/ or unlike/ has a header of `# name: value` lines:
`says` must be in the report, `runs` is how many runs it takes, and `ours`, `versus`, `gpus` and `alone` shape them.
"""

import importlib.util
import re
import shlex
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def programs(folder):
    return pytest.mark.parametrize("path", sorted((HERE / folder).glob("*.py")), ids=lambda path: path.stem)


def compare(server, workplace, source):
    header = re.findall(r"^# (\w+): (.*)", source, re.MULTILINE)
    given = dict(header)
    for package in re.findall(r"^(?:from|import) (accelerate|lightning|transformers)", source, re.MULTILINE):
        if not importlib.util.find_spec(package):
            pytest.skip(f"needs {package}")
    (program := workplace / "train.py").write_text(source)
    result = server.compare(
        program,
        workplace,
        gpus=int(given.get("gpus", 2)),
        ours=shlex.split(given.get("ours", "")),
        versus=shlex.split(given["versus"]) if "versus" in given else None,
        launches="alone" not in given,
    )
    return result, header


def check_header(result, header):
    for words in (value for name, value in header if name == "says"):
        assert words in result.story, result.story
    assert dict(header).get("runs", "any") in ("any", str(result.runs)), result.story


@programs("bugs")
def test_a_bug_is_told_with_its_cause(server, tmp_path, path):
    source = path.read_text()
    result, header = compare(server, tmp_path, source)
    marked = [number for number, line in enumerate(source.splitlines(), 1) if line.endswith(("# bug", "# cause"))]
    assert result.report.outcome == "failed", result.story
    first = result.report.findings[0]
    assert (first.cause and first.cause.line) in (marked if "# cause: unknown" not in source else [None]), result.story
    assert first.fix
    check_header(result, header)


@programs("bugs")
def test_its_twin_agrees(server, tmp_path, path):
    source = re.sub(r"(?m)^.*# bug\n", "", path.read_text()).replace("# fix: ", "")
    result, _ = compare(server, tmp_path, source)
    assert (result.report.outcome, result.report.findings) == ("passed", ()), result.story


@programs("healthy")
def test_a_healthy_program_is_the_same(server, tmp_path, path):
    result, header = compare(server, tmp_path, path.read_text())
    assert (result.report.outcome, result.report.findings) == ("passed", ()), result.story
    check_header(result, [("runs", "2"), *header])


@programs("unlike")
def test_runs_that_cannot_be_compared_get_the_reason(server, tmp_path, path):
    result, header = compare(server, tmp_path, path.read_text())
    assert result.report.outcome == "unchecked", result.story
    assert result.report.findings[0].message.startswith("The runs cannot be compared"), result.story
    check_header(result, header)
