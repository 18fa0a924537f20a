"""From files to problems: walks each file with the rules listening, and drops what the user has switched off."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from drygpu.config import Config, suppressions
from drygpu.lint.files import is_excluded
from drygpu.lint.flow.project import Project
from drygpu.lint.flow.walk import is_program, new_project, walk_file
from drygpu.lint.rule import Audience, Problem
from drygpu.lint.source import MAX_CODE_BYTES, Site, Unreadable

_FILES_PER_COLLECTION = 50


@dataclass
class Result:
    problems: list[Problem] = field(default_factory=list)
    unreadable: list[Unreadable] = field(default_factory=list)
    files: int = 0
    lines: int = 0


def check(
    paths: Sequence[Path], config_of: Callable[[Path], Config], contents: Mapping[Path, bytes] | None = None
) -> Result:
    """Check files, given by absolute paths. `contents` stands in for what is on disk."""
    result = Result()
    project = new_project(contents or {})
    found: dict[tuple[str, int, str], Problem] = {}

    def keep(problem: Problem, cause: Site) -> None:
        config = config_of(cause.source.path.parent)
        key = (str(cause.source.path), cause.node.lineno, problem.finding.kind)
        if key not in found and not is_excluded(cause.source.path, config):
            if config.keep([problem.finding], lambda file: _suppressions(project, Path(file))):
                found[key] = problem

    with _rare_collections():
        # Programs first: what they show about a class in another file outranks what is guessed from the class alone.
        for number, path in enumerate(sorted(paths, key=_is_not_program), 1):
            try:
                source = project.source(path)
                walk_file(project, source, lambda it: Audience(it, keep))
            except Unreadable as error:
                result.unreadable.append(error)
            except RecursionError:
                result.unreadable.append(Unreadable(path, "it is nested too deeply"))
            else:
                result.files += 1
                result.lines += source.text.count("\n")
                project.done_with(source)
            if number % _FILES_PER_COLLECTION == 0:
                gc.collect(0)
    result.problems = [found[key] for key in sorted(found)]
    return result


def _suppressions(project: Project, path: Path) -> dict[int, frozenset[str]]:
    source = project.source(path)
    return {source.locate(line).line: kinds for line, kinds in suppressions(source.text).items()}


def _is_not_program(path: Path) -> bool:
    try:
        if not path.is_file():
            return True
        with path.open(encoding="utf-8", errors="replace") as file:
            return not is_program(file.read(MAX_CODE_BYTES))
    except OSError:
        return True


@contextlib.contextmanager
def _rare_collections() -> Iterator[None]:
    """Syntax trees are millions of small objects, which the collector would otherwise scan again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
