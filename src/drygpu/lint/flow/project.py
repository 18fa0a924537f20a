"""Finds the project's own modules behind import statements. They are read, never imported."""

from __future__ import annotations

import ast
import functools
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from drygpu.lint.flow import paths
from drygpu.lint.flow.definitions import Import, Scope, external
from drygpu.lint.flow.values import UNKNOWN, Value
from drygpu.lint.source import Source, SourceNode, Unreadable
from drygpu.protocol.site import Site

_MAX_STARS = 32  # a package with more `import *` lines is a catalogue, and one unknown name would load all of it
_KEPT_FILES = 96  # a syntax tree is some 25 times the size of its text, so a large project's cannot all stay
_INSTALLED = ("site-packages", "dist-packages")
_NEVER_FOLLOWED = frozenset({"torch", "numpy", "drygpu", "os", *sys.builtin_module_names})

_read = functools.lru_cache(_KEPT_FILES)(Source.read)
_is_file, _is_folder = functools.cache(os.path.isfile), functools.cache(os.path.isdir)


def forget_files() -> None:
    """Empty the caches of what is on disk. They are shared by the walks of one check."""
    for cache in (_read, _is_file, _is_folder, _file_of, _roots):
        cache.cache_clear()


@dataclass(eq=False)
class Namespace(Value):
    """A module or package of the project, by its path without the suffix."""

    stem: str


class Project:
    """What the walks of one file share. Each file gets its own, so that the order of the files cannot matter."""

    def __init__(self, run_module: Callable[[Project, Scope], None], contents: Mapping[Path, Source]) -> None:
        self._contents = contents
        self._run_module = run_module
        self._scopes: dict[Path, Scope | None] = {}
        self._searching: set[Scope] = set()
        self.sources: list[Source] = []  # the file, and those that it has been seen to use
        self.exercised: set[Site] = set()  # the classes and lines that a program was seen to run on a GPU
        self.reached: dict[ast.AST, paths.Path] = {}  # the turns that were taken every time a statement ran
        self.blamed: dict[SourceNode | None, str] = {}  # the causes of the findings so far, with their severities
        self.is_cpu_only = False  # the file belongs to a program that never uses a GPU
        self.limits: dict[str, SourceNode] = {}  # where each limit first kept code from being followed

    def read(self, path: Path) -> Source:
        source = self._contents.get(path) or _read(path)
        _ = source.tree  # raises Unreadable
        self.sources.append(source)
        return source

    def files_behind(self, name: Import) -> list[Path]:
        """The files that an import statement runs, without reading them."""
        module = self._module(name)
        stems = [module.stem, os.path.join(module.stem, name.name or "")] if module else []
        return [path for path in map(_file_of, stems) if path]

    def resolve(self, name: Import) -> Value:
        if name.resolved is None:
            name.resolved = UNKNOWN  # an import that leads back to itself
            module = self._module(name)
            if isinstance(module, Namespace):
                name.resolved = self.member(module, name.name) or UNKNOWN if name.name else module
            elif not name.level:
                name.resolved = external(f"{name.module}.{name.name}" if name.name else name.module)
        return name.resolved

    def member(self, module: Namespace, name: str) -> Value | None:
        scope = self._scope(module.stem)
        value = scope.names.get(name) if scope else None
        if isinstance(value, Import):
            value = self.resolve(value)
        if value is None or value is UNKNOWN:
            stem = os.path.join(module.stem, name)
            if _exists(stem):
                return Namespace(stem)
        return value or (self.starred(scope, name) if scope else None)

    def starred(self, scope: Scope, name: str) -> Value | None:
        """What `from module import *` has brought into a scope."""
        if len(scope.stars) > _MAX_STARS:
            limit = f"names from a file with more than {_MAX_STARS} `import *` lines were not looked up"
            self.limits.setdefault(limit, SourceNode(scope.source, scope.source.tree.body[0]))
            return None
        if scope in self._searching:
            return None
        self._searching.add(scope)
        try:
            for star in reversed(scope.stars):
                module = self.resolve(star)
                if isinstance(module, Namespace) and (value := self.member(module, name)):
                    return value
                if star.module == "torch.nn" and name[0].isupper():
                    return external(f"torch.nn.{name}")
            return None
        finally:
            self._searching.remove(scope)

    def _module(self, name: Import) -> Namespace | None:
        parts = name.module.split(".") if name.module else []
        if name.level:
            folders = [str(parent) for parent in name.importer.path.parents[name.level - 1 : name.level]]
        elif parts[0] in _NEVER_FOLLOWED:
            return None
        elif parts[0] in sys.stdlib_module_names:  # a script's neighbour, such as trace.py, hides Python's own
            beside = name.importer.path.with_name(f"{parts[0]}.py")
            folders = [str(beside.parent)] if beside.is_file() and not _file_of(f"{beside.parent}/") else []
        else:
            folders = _roots(name.importer.path.parent, parts[0])
        for folder in folders:
            stem = os.path.join(folder, *parts)
            if _exists(stem) and stem + ".py" != str(name.importer.path):
                return Namespace(stem)
        return None

    def _scope(self, stem: str) -> Scope | None:
        path = _file_of(stem)
        if path and path not in self._scopes:
            try:
                scope = self._scopes[path] = Scope(self.read(path))
            except Unreadable as error:
                self._scopes[path] = None
                first = self.sources[0]
                limit = f"the imported file {path.name} was not followed ({error.reason})"
                self.limits.setdefault(limit, SourceNode(first, first.tree.body[0]))
            else:
                self._run_module(self, scope)
        return self._scopes[path] if path else None


@functools.cache
def _file_of(stem: str) -> Path | None:
    return next(map(Path, filter(_is_file, (os.path.join(stem, "__init__.py"), stem + ".py"))), None)


def _exists(stem: str) -> bool:
    return _is_file(stem + ".py") or _is_folder(stem)


@functools.cache
def _roots(folder: Path, package: str) -> list[str]:
    """Where an absolute import may start: above the file's package, at the project's top, and beside the file."""
    lineage = [folder, *folder.parents]
    above = next((parent for parent in lineage if not _is_file(f"{parent}/__init__.py")), folder)
    marks = ("pyproject.toml", "setup.py", ".git")
    top = next((parent for parent in lineage if any(os.path.exists(parent / mark) for mark in marks)), Path.cwd())
    if above.name in _INSTALLED and above != folder:
        return [str(above)] if package == folder.relative_to(above).parts[0] else []  # the rest are other projects
    roots = [above, *([top, top / "src"] if top in lineage else []), folder]
    return list(dict.fromkeys(map(str, roots)))
