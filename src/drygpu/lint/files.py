"""Which files a call of `drygpu check` covers."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from drygpu.config import Config
from drygpu.lint.source import Unreadable

SUFFIXES = (".py", ".ipynb")
_NOT_SOURCE = frozenset({"__pycache__", "node_modules", "site-packages", "dist-packages"})
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")

Patterns = list[tuple[Path, GitIgnoreSpec]]  # outermost first, each with the folder that it is relative to


def find(path: Path, config: Config) -> Iterator[Path | Unreadable]:
    """A file that is named is checked even if git ignores it, but not if the configuration excludes it."""
    if is_excluded(path, config):
        return
    if not path.is_dir():
        yield path
        return
    above = [*reversed(path.parents)]
    top = next((number for number, folder in enumerate([*above, path]) if (folder / ".git").exists()), len(above))
    inherited = [patterns for folder in above[top:] for patterns in _gitignore(folder)]
    yield from _walk(path, [] if _ignored(path, True, inherited) else inherited, _exclusions(config))


def is_excluded(path: Path, config: Config) -> bool:
    return _ignored(path, path.is_dir(), _exclusions(config))


def _exclusions(config: Config) -> Patterns:
    return [(config.root, _spec(config.exclude))] if config.root and config.exclude else []


def _walk(folder: Path, gitignores: Patterns, exclusions: Patterns) -> Iterator[Path | Unreadable]:
    gitignores = gitignores + _gitignore(folder)
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        yield Unreadable(folder, error.strerror or str(error))
        return
    for entry in entries:
        path, is_folder = folder / entry.name, entry.is_dir(follow_symlinks=False)
        if entry.name.startswith(".") or not (is_folder or entry.name.lower().endswith(SUFFIXES)):
            continue
        if _ignored(path, is_folder, gitignores) or _ignored(path, is_folder, exclusions):
            continue
        if not is_folder:
            yield path
        elif entry.name not in _NOT_SOURCE and not any(os.path.exists(path / mark) for mark in _ENVIRONMENT_MARKS):
            yield from _walk(path, gitignores, exclusions)


def _gitignore(folder: Path) -> Patterns:
    try:
        lines = (folder / ".gitignore").read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError:
        return []
    return [(folder, _spec(tuple(lines)))]


def _spec(lines: tuple[str, ...]) -> GitIgnoreSpec:
    """Like git, it passes over a pattern that makes no sense."""
    patterns: list[Any] = []
    for line in lines:
        try:
            patterns += GitIgnoreSpec.from_lines([line]).patterns
        except ValueError:
            continue
    return GitIgnoreSpec(patterns)


def _ignored(path: Path, is_folder: bool, layers: Patterns) -> bool:
    for folder, spec in reversed(layers):  # the nearest list with a matching pattern decides
        if path.is_relative_to(folder):
            verdict = spec.check_file(path.relative_to(folder).as_posix() + "/" * is_folder).include
            if verdict is not None:
                return verdict
    return False
