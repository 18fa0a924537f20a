"""A fix, as plain data. `fixer` carries it out, so that checking alone never imports LibCST."""

from __future__ import annotations

import ast
from typing import Literal, NamedTuple

from drygpu.lint.source import Site, Source

Span = tuple[int, int, int, int]  # line and column of the start and of the end; columns count characters


class Edit(NamedTuple):
    """`code` is Python in which `{name}` stands for the text of `parts[name]`, comments and all."""

    how: Literal["replace", "add argument", "insert before"]
    span: Span
    code: str
    parts: tuple[tuple[str, Span], ...] = ()
    is_statement: bool = False


class Repair(NamedTuple):
    edits: tuple[Edit, ...]
    changes_keys: bool = False  # checkpoints that were saved before it would no longer load


def replace(site: Site, code: str, **parts: ast.expr) -> Edit:
    spans = tuple((name, _span(site.at(part))) for name, part in parts.items())
    return Edit("replace", _span(site), code, spans, isinstance(site.node, ast.stmt))


def add_argument(call: Site, code: str) -> Edit:
    return Edit("add argument", _span(call), code)


def insert_before(statement: Site, code: str) -> Edit:
    return Edit("insert before", _span(statement), code, is_statement=True)


def spelling_of_nn(source: Source) -> str | None:
    """How this file can say `torch.nn` without a new import."""
    spellings = []
    for node in source.tree.body:
        for alias in node.names if isinstance(node, (ast.Import, ast.ImportFrom)) else ():
            imported = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            if imported == "torch.nn":
                spellings.append(alias.asname or alias.name)
            elif imported == "torch":
                spellings.append(f"{alias.asname or 'torch'}.nn")
    return min(spellings, key=len, default=None)


def _span(site: Site) -> Span:
    node, lines = site.node, site.source.lines

    def characters(line: int, utf8_offset: int) -> int:
        return len(lines[line - 1].encode()[:utf8_offset].decode())

    return (
        node.lineno,
        characters(node.lineno, node.col_offset),
        node.end_lineno,
        characters(node.end_lineno, node.end_col_offset),
    )
