"""Finds the project's own modules behind import statements. They are read, never imported."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from drygpu.lint.flow import signs
from drygpu.lint.flow.values import UNKNOWN, Import, Scope, Value, external
from drygpu.lint.source import Source, Unreadable

_KEPT_CHARACTERS = 10 << 20  # a syntax tree is some 25 times its text, so a large project's cannot all stay
_MAX_IMPORT_DEPTH = 8
_NEVER_FOLLOWED = frozenset({"torch", "numpy", "drygpu", *sys.stdlib_module_names})


@dataclass(eq=False)
class Namespace(Value):
    """A module or package of the project, by its path without the suffix."""

    stem: str


class Project:
    def __init__(self, run_module: Callable[[Project, Scope], None], contents: Mapping[Path, bytes]) -> None:
        self._contents = contents
        self._run_module = run_module
        self._sources: dict[str, Source] = {}
        self._scopes: dict[str, Scope | None] = {}
        self._depth = 0
        self._characters = 0
        self._is_file = functools.cache(os.path.isfile)
        self._is_folder = functools.cache(os.path.isdir)
        self._roots = functools.cache(self._find_roots)
        self._helpers = functools.cache(self._find_helpers)
        # The classes and functions that have been seen at work in a program, by file and line.
        self.exercised: set[tuple[Path, int]] = set()

    def source(self, path: Path) -> Source:
        known = self._sources.get(str(path))
        return known or (Source(path, self._contents[path]) if path in self._contents else Source.read(path))

    def done_with(self, source: Source) -> None:
        """Forget a file that has been walked, unless others import it. Call it between walks."""
        if self._sources.get(str(source.path)) is not source:
            source.release()
        self._characters += len(source.text) // 8  # for the values that the walk has left behind
        if self._characters > _KEPT_CHARACTERS:
            # All at once, because the imported files refer to each other.
            for imported in self._sources.values():
                imported.release()
            self._sources, self._scopes, self._characters = {}, {}, 0
            gc.collect()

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
            if self._exists(stem):
                return Namespace(stem)
        return value or (self.starred(scope, name) if scope else None)

    def starred(self, scope: Scope, name: str) -> Value | None:
        """What `from module import *` has brought into a scope."""
        if len(scope.stars) > _MAX_IMPORT_DEPTH or self._depth > _MAX_IMPORT_DEPTH:
            return None
        self._depth += 1
        try:
            for star in reversed(scope.stars):
                module = self.resolve(star)
                if isinstance(module, Namespace) and (value := self.member(module, name)):
                    return value
                if star.module == "torch.nn" and name[0].isupper():
                    return external(f"torch.nn.{name}")
            return None
        finally:
            self._depth -= 1

    def _module(self, name: Import) -> Namespace | None:
        parts = name.module.split(".") if name.module else []
        if name.level:
            folders = [str(parent) for parent in name.importer.path.parents[name.level - 1 : name.level]]
        elif parts[0] in _NEVER_FOLLOWED:
            return None
        else:
            folders = self._roots(name.importer.path.parent)
        for folder in folders:
            stem = os.path.join(folder, *parts)
            if self._exists(stem) and stem + ".py" != str(name.importer.path):
                return Namespace(stem)
        return None

    def cpu_helpers(self, importer: Source, level: int, module: str) -> frozenset[str]:
        found = self._module(Import(importer, module, level))
        return self._helpers(found.stem) if found else frozenset()

    def _find_helpers(self, stem: str) -> frozenset[str]:
        try:
            path = self._path(stem)
            return signs.cpu_helpers(Source.read(Path(path)).text) if path else frozenset()
        except Unreadable:
            return frozenset()

    def _path(self, stem: str) -> str | None:
        return next(filter(self._is_file, (os.path.join(stem, "__init__.py"), stem + ".py")), None)

    def _exists(self, stem: str) -> bool:
        return self._is_file(stem + ".py") or self._is_folder(stem)

    def _find_roots(self, folder: Path) -> list[str]:
        """Where an absolute import may start: beside the file, above its package, and at the project's top."""
        lineage = [folder, *folder.parents]
        above = next((parent for parent in lineage if not self._is_file(str(parent / "__init__.py"))), folder)
        marks = ("pyproject.toml", "setup.py", ".git")
        top = next((parent for parent in lineage if any(os.path.exists(parent / mark) for mark in marks)), Path.cwd())
        roots = [above, *([top, top / "src"] if top in lineage else []), folder]
        return list(dict.fromkeys(map(str, roots)))

    def _scope(self, stem: str) -> Scope | None:
        path = self._path(stem)
        if path is None:
            return None
        if path not in self._scopes and self._depth <= _MAX_IMPORT_DEPTH:
            self._scopes[path] = None
            self._depth += 1
            try:
                with contextlib.suppress(Unreadable):  # it is reported if it is among the files to check
                    source = self._sources[path] = self.source(Path(path))
                    self._characters += len(source.text)
                    scope = self._scopes[path] = Scope(source)
                    self._run_module(self, scope)
            finally:
                self._depth -= 1
        return self._scopes.get(path)
