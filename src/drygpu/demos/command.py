"""`drygpu demo`: runs a bundled bug, shows the change that mends it, and runs the result."""

from __future__ import annotations

import argparse
import ast
import difflib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from drygpu.protocol import status

_HERE = Path(__file__).parent
DEFAULT = "ensemble"
_COMPARED = "silent"  # the demo whose bug raises no error, so that it needs `drygpu compare`


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = sorted(bug.parent.name for bug in _HERE.glob("*/bug.py"))
    parser.add_argument("name", nargs="?", default=DEFAULT, choices=names, metavar="NAME", help=f"default: {DEFAULT}")
    parser.epilog = "demos:\n" + "".join(f"  {name:<12}{_story(name)}\n" for name in names)


def main(options: argparse.Namespace) -> int:
    bug, fixed = (_HERE / options.name / name for name in ("bug.py", "fixed.py"))
    _say(f"{_story(options.name)}\nThe program is {bug}")
    verb = "compare" if options.name == _COMPARED else "run"
    exit_status, findings = _run(verb, bug)
    if exit_status >= status.CANNOT_WORK or not findings:
        _say("\nThe demo did not go as planned. `drygpu doctor` may say why.")
        return max(exit_status, status.CANNOT_WORK)
    changes = list(difflib.unified_diff(bug.read_text().splitlines(), fixed.read_text().splitlines(), n=1, lineterm=""))
    _say("\nThe fix:\n" + "\n".join(f"    {line}".rstrip() for line in changes[3:]))
    exit_status, findings = _run(verb, fixed)
    return exit_status or (status.CANNOT_WORK if findings else 0)


def _story(name: str) -> str:
    return ast.get_docstring(ast.parse((_HERE / name / "bug.py").read_text())) or ""


def _run(verb: str, program: Path) -> tuple[int, list[object]]:
    """A copy, in a folder of its own: the user's ignores do not apply, and nothing is written beside their files."""
    _say(f"\n$ drygpu {verb} train.py")
    with tempfile.TemporaryDirectory() as folder:
        shutil.copyfile(program, Path(folder, "train.py"))
        report = Path(folder, "report.json")
        command = [sys.executable, "-m", "drygpu", verb, "--report", str(report), "train.py"]
        exit_status = subprocess.run(command, cwd=folder).returncode
        findings = json.loads(report.read_text())["findings"] if report.exists() else []
    return status.as_in_shell(exit_status), findings


def _say(text: str) -> None:
    print(text, flush=True)
