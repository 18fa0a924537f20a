"""The user's functions that move tensors or communicate and never ran, with what the checker suspects in them."""

from __future__ import annotations

import ast
import dataclasses
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from drygpu import idioms
from drygpu.config import Config
from drygpu.findings import Finding, NotRun
from drygpu.protocol.events import Functions

_AMBIGUOUS = {"gather", "scatter", "reduce", "send", "recv"}  # tensors, functools and sockets have these too
_MOST_CHECKED = 400_000  # bytes of source, which the checker reads in about a second

Function = ast.FunctionDef | ast.AsyncFunctionDef


def not_run(reports: Sequence[Functions], unstarted: Sequence[str], wanted: Config) -> tuple[NotRun, ...]:
    """`unstarted`: the scripts of a program that failed before it used a GPU, of which nothing counts as run."""
    ran = {line for report in reports for line in report.ran}
    idle = {line for report in reports for line in report.not_run} - ran
    scripts = [os.path.abspath(script) for script in unstarted]
    # A file in which something ran is part of this job. The others are the rest of a library.
    active = {file for file, _ in ran}
    files = sorted(
        {*scripts, *(file for file, _ in idle)}, key=lambda file: (file not in scripts, file not in active, file)
    )
    trees = {file: tree for file in files if (tree := _parse(file))}
    suspected = _check(list(_within_budget(trees)), wanted)
    found = []
    for file, tree in trees.items():
        inside = [each for each in suspected if each.cause and os.path.abspath(each.cause.file) == file]
        lines = None if file in scripts else {line for each, line in idle if each == file}
        for name, function in _idle_functions(tree, "", lines):
            own = [each for each in inside if _holds(function, each)]
            inside = [each for each in inside if each not in own]
            if own or _uses_devices(function):
                found.append(NotRun(file, function.lineno, name, tuple(own)))
        if inside and file in scripts:
            found.append(NotRun(file, 1, "<module>", tuple(inside)))
    return tuple(sorted(found, key=lambda each: not each.unconfirmed))


def _within_budget(files: Iterable[str]) -> Iterable[str]:
    room = _MOST_CHECKED
    for file in files:
        if room > 0:
            room -= os.path.getsize(file)
            yield file


def _parse(file: str) -> ast.Module | None:
    try:
        return ast.parse(Path(file).read_bytes())
    except (OSError, SyntaxError, ValueError):  # it has changed since it ran, or is why the program cannot start
        return None


def _check(files: Sequence[str], wanted: Config) -> list[Finding]:
    if not files:
        return []
    from drygpu.lint.checker import check

    problems = check([Path(file) for file in files], lambda path: wanted, jobs=1).problems
    return [dataclasses.replace(problem.finding, severity="warning") for problem in problems]


def _idle_functions(node: ast.AST, prefix: str, lines: set[int] | None) -> Iterable[tuple[str, Function]]:
    """The outermost functions that begin on `lines` (None for any line). Decorators count as the start."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, Function) and (lines is None or [*child.decorator_list, child][0].lineno in lines):
            yield prefix + child.name, child
        elif isinstance(child, Function | ast.ClassDef):
            yield from _idle_functions(child, f"{prefix}{child.name}.", lines)
        elif not isinstance(child, ast.expr):
            yield from _idle_functions(child, prefix, lines)


def _holds(function: Function, finding: Finding) -> bool:
    lines = (place.line for place in (finding.cause, finding.crash) if place)
    return any(function.lineno <= line <= (function.end_lineno or 0) for line in lines)


def _uses_devices(function: Function) -> bool:
    for call in (node for node in ast.walk(function) if isinstance(node, ast.Call)):
        name = getattr(call.func, "attr", None) or getattr(call.func, "id", None)
        if name in _AMBIGUOUS and not ast.unparse(call.func).startswith(("dist.", "torch.distributed.")):
            continue
        if name in idioms.DEVICE_WORK or any(each.arg == "map_location" for each in call.keywords):
            return True
    return False
