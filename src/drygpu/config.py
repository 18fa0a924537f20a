"""Which findings a project wants: `[tool.drygpu]` in pyproject.toml, and `# drygpu: ignore[kind]` comments.

`drygpu run` imports this on every start, so whatever is slow to import is imported where it is needed.
"""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from drygpu.findings import Finding, kinds

# A suppression without brackets covers every kind, which is stored as an empty set.
Suppressions = Mapping[int, frozenset[str]]

_COMMENT = re.compile(r"#\s*drygpu:\s*ignore(?:\s*\[(?P<kinds>[^\]]*)\]|(?![\w\[-]))")
_OPTIONS = ("select", "ignore", "exclude")


class ConfigError(ValueError):
    """The configuration is wrong. The message names the file and the entry."""


@dataclass(frozen=True)
class Config:
    select: frozenset[str] | None = None  # None: every kind
    ignore: frozenset[str] = frozenset()
    exclude: tuple[str, ...] = ()  # .gitignore patterns, relative to `root`, that `drygpu check` skips
    root: Path | None = None

    def wants(self, kind: str) -> bool:
        return kind not in self.ignore and (self.select is None or kind in self.select)

    def keep(
        self, findings: Iterable[Finding], suppressions_of: Callable[[str], Suppressions] | None = None
    ) -> list[Finding]:
        """The findings that the user has not switched off, by kind or by a comment at their cause or crash.

        An `unsupported` finding is dropped only if its kind is named, so that no broad setting leads to a false pass.
        """
        read = functools.cache(suppressions_of or _file_suppressions)

        def is_off(finding: Finding) -> bool:
            by_name_only = finding.severity == "unsupported"
            if finding.kind in self.ignore or not (by_name_only or self.wants(finding.kind)):
                return True
            for place in filter(None, (finding.cause, finding.crash)):
                named = read(place.file).get(place.line)
                if named is not None and (finding.kind in named or not (named or by_name_only)):
                    return True
            return False

        return [finding for finding in findings if not is_off(finding)]


def load(start: Path) -> Config:
    """The `[tool.drygpu]` table of the nearest pyproject.toml that has one, at or above `start`."""
    start = start.absolute()
    for folder in (start, *start.parents):
        path = folder / "pyproject.toml"
        table = _table(path)
        if table is not None:
            return _from_table(table, path)
    return Config()


def known_kinds(names: Iterable[str], where: str) -> frozenset[str]:
    """`names` as a set. A misspelt kind would silently select or ignore nothing, so it is refused."""
    chosen, known = frozenset(names), kinds()
    for name in sorted(chosen.difference(known)):
        import difflib

        close = difflib.get_close_matches(name, known, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"The kinds are: {', '.join(known)}."
        raise ConfigError(f"{where}: {name!r} is not a kind of finding. {hint}")
    return chosen


def suppressions(source: str) -> Suppressions:
    """The kinds switched off on each line.

    A comment covers every line of the statement that it is in. On a line of its own it covers the next statement.
    """
    if not _COMMENT.search(source):
        return {}
    import io
    import tokenize

    found: dict[int, frozenset[str]] = {}
    pending: list[frozenset[str]] = []
    first = 0
    layout = (tokenize.NL, tokenize.INDENT, tokenize.DEDENT)
    try:
        for token in tokenize.generate_tokens(io.StringIO(source, newline=None).readline):
            if token.type == tokenize.COMMENT:
                for match in _COMMENT.finditer(token.string):
                    pending.append(frozenset(re.findall(r"[\w-]+", match["kinds"] or "")))
            elif token.type == tokenize.NEWLINE:
                if pending:
                    named = frozenset().union(*pending) if all(pending) else frozenset()
                    found.update(dict.fromkeys(range(first or token.start[0], token.start[0] + 1), named))
                pending, first = [], 0
            elif token.type not in layout:
                first = first or token.start[0]
    except (tokenize.TokenError, SyntaxError):
        pass  # the file changed since it ran; the comments before the damage still count
    return found


def _file_suppressions(path: str) -> Suppressions:
    import linecache

    return suppressions("".join(linecache.getlines(path)))


def _table(path: Path) -> Any:
    try:
        if not path.is_file():
            return None
        content = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from error
    if b"drygpu" not in content:
        return None
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        tools = tomllib.loads(content.decode("utf-8-sig")).get("tool")
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from error
    return tools.get("drygpu") if isinstance(tools, dict) else None


def _from_table(table: Any, path: Path) -> Config:
    where = f"{path}: [tool.drygpu]"
    if not isinstance(table, dict):
        raise ConfigError(f"{where} must be a table.")
    for name, value in table.items():
        if name not in _OPTIONS:
            raise ConfigError(f"{where} has no option {name!r}. The options are: {', '.join(_OPTIONS)}.")
        if not (isinstance(value, list) and all(isinstance(item, str) for item in value)):
            raise ConfigError(f"{where} {name} must be a list of strings, not {value!r}.")
    if table.get("select") == []:
        raise ConfigError(f"{where} select is empty, so nothing would be reported. Remove it, or name some kinds.")
    return Config(
        select=known_kinds(table["select"], f"{where} select") if "select" in table else None,
        ignore=known_kinds(table.get("ignore", ()), f"{where} ignore"),
        exclude=tuple(table.get("exclude", ())),
        root=path.parent,
    )
