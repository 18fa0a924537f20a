"""`drygpu check`: its options, its output and its exit status."""

from __future__ import annotations

import argparse
import dataclasses
import difflib
import functools
import os
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import TextIO

from drygpu import config
from drygpu.findings import Finding, Location, Outcome, Report
from drygpu.lint import files
from drygpu.lint.checker import Result, check
from drygpu.lint.repairs import Repair
from drygpu.lint.rule import Problem
from drygpu.lint.source import Source, Unreadable
from drygpu.report import github, json, sarif, terminal
from drygpu.usercode import short_path, with_short_paths
from drygpu.wording import counted

CLEAN, FINDINGS, WRONG_CALL = 0, 1, 2
_MAX_ROUNDS = 10  # a round mends one finding of a kind on each line, and few lines have more
_RENDERERS = {"json": json.render, "sarif": sarif.render, "github": github.render}

ConfigOf = Callable[[Path], config.Config]


class _WrongCall(Exception):
    pass


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="Python files, notebooks, or folders of them")
    parser.add_argument("--format", choices=("text", *_RENDERERS), default="text", help="default: text")
    parser.add_argument("--fix", action="store_true", help="make the fixes that cannot harm a working program")
    parser.add_argument("--diff", action="store_true", help="show what --fix would change, and change nothing")
    parser.add_argument(
        "--change-keys", action="store_true", help="also mend crashes in ways that change checkpoint keys"
    )
    parser.add_argument("--select", action="append", metavar="KINDS", help="report only these kinds: a,b")
    parser.add_argument("--ignore", action="append", metavar="KINDS", default=[], help="do not report these kinds")
    parser.add_argument("--jobs", type=int, metavar="N", help="processes for a large project; default: up to 8")
    parser.epilog = (
        "examples:\n  drygpu check .\n  drygpu check --diff train.py\n"
        "  drygpu check --format sarif src > drygpu.sarif\n\n"
        "exit status: 0 clean, 1 findings or a file that could not be checked, 2 wrong call"
    )


def main(options: argparse.Namespace) -> int:
    try:
        return _check(options)
    except (_WrongCall, config.ConfigError) as error:
        print(f"drygpu check: {terminal.plain(str(error))}", file=sys.stderr)
        return WRONG_CALL


def _check(options: argparse.Namespace) -> int:
    if options.diff and options.format != "text":
        raise _WrongCall(f"--diff prints a patch, so it cannot be combined with --format {options.format}.")
    if options.change_keys and not (options.fix or options.diff):
        raise _WrongCall("--change-keys needs --fix or --diff.")
    if options.jobs is not None and options.jobs < 1:
        raise _WrongCall(f"--jobs must be at least 1, not {options.jobs}.")
    config_of = _configuration(options)
    paths, unreadable = _find(options.paths, config_of)
    result = check(paths, config_of, jobs=options.jobs)
    notes = [] if paths or unreadable else ["no Python files or notebooks were found, so nothing was checked"]
    if options.fix or options.diff:
        result = _fix(result, paths, config_of, options, notes)
    result.unreadable += unreadable
    notes += [_limit_note(limit, places) for limit, places in sorted(result.limits.items())]
    if result.cpu_only:
        first, more = short_path(min(result.cpu_only)), len(result.cpu_only) - 1
        names = f"{first} and {counted(more, 'other file')}" if more else first
        notes.append(f"the code in {names} is not run on a GPU, so it was not checked for one")
    findings = [_finding(group, options) for group in _groups(result.problems)]
    summary = _summary(len(findings), result)
    findings += map(_refusal, result.unreadable)
    findings.sort(key=lambda finding: ("error", "unsupported", "warning").index(finding.severity))
    outcome: Outcome = "failed" if result.problems else "unsupported" if findings else "passed"
    report = Report(outcome, tuple(map(with_short_paths, findings)), notes=tuple(notes))
    if options.format == "text":
        stream = sys.stderr if options.diff else sys.stdout
        text = terminal.render(report, colour=terminal.use_colour(stream), summary=False)
        _print(text + "\n" * bool(text) + summary, stream)
    else:
        _print(_RENDERERS[options.format](report), sys.stdout)
    return FINDINGS if findings else CLEAN


def _configuration(options: argparse.Namespace) -> ConfigOf:
    def kinds(lists: list[str], flag: str) -> frozenset[str]:
        return config.known_kinds((name.strip() for names in lists for name in names.split(",")), flag)

    select = kinds(options.select, "--select") if options.select else None
    ignore = kinds(options.ignore, "--ignore")

    @functools.cache
    def config_of(folder: Path) -> config.Config:
        found = config.load(folder)
        ignored = found.ignore - (select or frozenset()) | ignore
        return dataclasses.replace(found, select=select or found.select, ignore=ignored)

    return config_of


def _find(names: list[str], config_of: ConfigOf) -> tuple[list[Path], list[Unreadable]]:
    found: list[Path | Unreadable] = []
    for name in names:
        if not os.path.exists(name):
            raise _WrongCall(f"{name}: no such file or folder.")
        path = Path(os.path.abspath(name))
        found += files.find(path, config_of(path if path.is_dir() else path.parent))
    paths = dict.fromkeys(item for item in found if isinstance(item, Path))
    return list(paths), [item for item in found if isinstance(item, Unreadable)]


def _fix(
    result: Result, paths: list[Path], config_of: ConfigOf, options: argparse.Namespace, notes: list[str]
) -> Result:
    """Repair in memory until nothing is left to repair, then show or write each file once."""
    from drygpu.lint import fixer

    first, allowed = result, set(paths)
    originals: dict[Path, bytes] = {}
    repaired: dict[Path, Source] = {}
    for _ in range(_MAX_ROUNDS):
        pending = _repairs(result, allowed, options.change_keys)
        if not pending:
            break
        for path, repairs in pending.items():
            try:
                source = repaired.get(path) or Source.read(path)
                originals.setdefault(path, source.content)
                repaired[path] = fixer.repaired(source, repairs)
            except (fixer.CannotFix, Unreadable) as error:
                reason = getattr(error, "reason", error)
                notes.append(f"{short_path(path)} was not {'fully ' * (path in repaired)}fixed: {reason}")
                allowed.remove(path)
        result = check(paths, config_of, repaired, jobs=options.jobs)
    all_written = True
    for path, source in repaired.items():
        try:
            if options.diff:
                _print_patch(path, originals[path], source.content)
            else:
                fixer.write(path, originals[path], source.content)
                notes.append(f"fixed {short_path(path)}")
        except fixer.CannotFix as error:
            notes.append(f"{short_path(path)} was not fixed: {error}")
            all_written = False
    return first if options.diff else result if all_written else check(paths, config_of, jobs=options.jobs)


def _repairs(result: Result, allowed: set[Path], change_keys: bool) -> dict[Path, list[Repair]]:
    by_file = defaultdict(list)
    for problem in result.problems:
        if problem.repair and problem.path in allowed and (change_keys or not problem.repair.changes_keys):
            by_file[problem.path].append(problem.repair)
    return by_file


def _print_patch(path: Path, old: bytes, new: bytes) -> None:
    """The file's own bytes, so that `git apply` takes it. Only for a terminal is it made printable."""
    name = os.fsencode(short_path(path))
    sides = old.splitlines(keepends=True), new.splitlines(keepends=True)
    for line in difflib.diff_bytes(difflib.unified_diff, *sides, b"a/" + name, b"b/" + name):
        if sys.stdout.isatty():
            _print(terminal.plain(line.decode(errors="replace").rstrip("\r\n")) + "\n", sys.stdout)
        else:
            sys.stdout.buffer.write(
                line if line.endswith((b"\n", b"\r")) else line + b"\n\\ No newline at end of file\n"
            )


def _groups(problems: list[Problem]) -> list[list[Problem]]:
    """The places of one bug or idiom, together."""
    groups = defaultdict(list)
    for number, problem in enumerate(problems):
        groups[problem.finding.kind, problem.finding.severity, problem.group or number].append(problem)
    return list(groups.values())


def _finding(group: list[Problem], options: argparse.Namespace) -> Finding:
    finding, repairs = group[0].finding, [problem.repair for problem in group if problem.repair]
    where = "" if len(repairs) == len(group) else f" in {len(repairs)} of the {len(group)} places"
    if any(repair.changes_keys for repair in repairs) and not options.change_keys:
        hint = f"\nThat changes the keys of checkpoints, so --fix does it{where} only with --change-keys."
    else:
        hint = f"\n--fix does this{where}." if repairs and (options.diff or not options.fix) else ""
    causes = filter(None, (problem.finding.cause for problem in group[1:]))
    others = (dataclasses.replace(at, note="the same here" + (f" ({at.note})" if at.note else "")) for at in causes)
    return dataclasses.replace(finding, fix=f"{finding.fix}{hint}", related=(*finding.related, *others))


def _limit_note(limit: str, places: list[Location]) -> str:
    (file, line), *others = sorted({(short_path(place.file), place.line) for place in places})
    more = f" and in {counted(len(others), 'other place')}" if others else ""
    return f"gave up at {file}:{line}{more}: {limit}"


def _refusal(error: Unreadable) -> Finding:
    return Finding(
        "unreadable-file",
        "unsupported",
        f"{error.path.name} was not checked: {error.reason}.",
        Location(str(error.path), error.line),
        fix=f"{error.remedy}, or list the file under `exclude` in [tool.drygpu].",
    )


def _summary(findings: int, result: Result) -> str:
    count = counted(findings, "finding") if findings else "no findings"
    lines = f"{result.lines:,} line{'s' * (result.lines != 1)}"
    skipped = f"; {counted(len(result.unreadable), 'file')} not checked" if result.unreadable else ""
    skipped += "; some code was not followed" if result.limits else ""
    return f"drygpu check: {count} in {counted(result.files, 'file')} ({lines}){skipped}\n"


def _print(text: str, stream: TextIO) -> None:
    encoding = getattr(stream, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", file=stream)
