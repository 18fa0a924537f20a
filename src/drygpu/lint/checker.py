"""From files to problems: walks each file with the rules listening, and drops what the user has switched off."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from drygpu.config import Config, Suppressions, suppressions
from drygpu.lint.files import is_excluded
from drygpu.lint.flow.walk import is_program, new_project, walk_file
from drygpu.lint.rule import Audience, Problem
from drygpu.lint.source import MAX_CODE_BYTES, Site, Unreadable

FILES_PER_BATCH = 32
_MAX_JOBS = 8


@dataclass
class Result:
    found: dict[tuple[str, int, str], Problem] = field(default_factory=dict)  # one for each file, line and kind
    unreadable: list[Unreadable] = field(default_factory=list)
    files: int = 0
    lines: int = 0

    @property
    def problems(self) -> list[Problem]:
        return [self.found[key] for key in sorted(self.found)]

    def add(self, other: Result) -> None:
        self.found = other.found | self.found
        self.unreadable += other.unreadable
        self.files += other.files
        self.lines += other.lines


def check(
    paths: Sequence[Path],
    config_of: Callable[[Path], Config],
    contents: Mapping[Path, bytes] | None = None,
    *,
    jobs: int | None = None,
) -> Result:
    """Check files, given by absolute paths. `contents` stands in for what is on disk."""
    checker = _Checker(config_of, contents or {})
    # Programs first: what they show about a class in another file outranks what is guessed from the class alone.
    programs = dict.fromkeys(filter(_is_program, paths))
    others = [path for path in paths if path not in programs]
    batches = [others[start : start + FILES_PER_BATCH] for start in range(0, len(others), FILES_PER_BATCH)]
    jobs = min(jobs or min(_usable_cores(), _MAX_JOBS), len(batches) // 2)
    with _without_collections():
        result = checker.check(list(programs))
        if jobs > 1 and "fork" in multiprocessing.get_all_start_methods():
            with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork"), _adopt, (checker,)) as pool:
                parts = list(pool.map(_check_batch, batches))
        else:
            parts = [checker.check(others)]
    for part in parts:
        result.add(part)
    return result


class _Checker:
    def __init__(self, config_of: Callable[[Path], Config], contents: Mapping[Path, bytes]) -> None:
        self._config_of = config_of
        self._project = new_project(contents)
        self._suppressions: dict[str, Suppressions] = {}
        self._result = Result()

    def check(self, paths: list[Path]) -> Result:
        result = self._result = Result()
        for path in paths:
            try:
                source = self._project.source(path)
                walk_file(self._project, source, lambda it: Audience(it, self._keep))
            except Unreadable as error:
                result.unreadable.append(error)
            except RecursionError:
                result.unreadable.append(Unreadable(path, "it is nested too deeply"))
            except Exception as error:  # one file must not end the run, and must not pass for clean either
                reason = f"drygpu itself failed on it, which is a bug in drygpu ({error!r})"
                result.unreadable.append(Unreadable(path, reason))
            else:
                result.files += 1
                result.lines += source.text.count("\n")
                self._project.done_with(source)
        return result

    def _keep(self, problem: Problem, cause: Site) -> None:
        path = cause.source.path
        config, key = self._config_of(path.parent), (str(path), cause.node.lineno, problem.finding.kind)
        is_new = key not in self._result.found and not is_excluded(path, config)
        if is_new and config.keep([problem.finding], self._suppressions_of):
            self._result.found[key] = problem

    def _suppressions_of(self, file: str) -> Suppressions:
        if file not in self._suppressions:
            source = self._project.source(Path(file))
            by_line = suppressions(source.text)
            self._suppressions[file] = {source.locate(line).line: kinds for line, kinds in by_line.items()}
        return self._suppressions[file]


_inherited: list[_Checker] = []  # in a forked worker: the parent's, with what it learnt from the programs


def _adopt(checker: _Checker) -> None:
    _inherited.append(checker)


def _check_batch(paths: list[Path]) -> Result:
    return _inherited[0].check(paths)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _is_program(path: Path) -> bool:
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open(encoding="utf-8", errors="replace") as file:
                return is_program(file.read(MAX_CODE_BYTES))
    return False


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Syntax trees are millions of small objects, which the collector would otherwise scan again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.freeze()  # which makes them old, so that the next young collection passes over them
            gc.enable()
            gc.unfreeze()
