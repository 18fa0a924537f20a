"""A fix, as plain data. `fixer` carries it out, so that checking alone never imports LibCST."""

from __future__ import annotations

import ast
from typing import NamedTuple

from drygpu.lint.source import Site

Span = tuple[int, int, int, int]  # line and column of the start and of the end; columns count characters


class Repair(NamedTuple):
    """A change to one expression. In `code`, `{it}` stands for the expression's own text, comments and all."""

    span: Span
    code: str
    is_argument: bool = False  # `code` is one more argument for the call
    changes_keys: bool = False  # checkpoints that were saved before it would no longer load


def wrap(site: Site, code: str, *, changes_keys: bool = False) -> Repair:
    return Repair(_span(site), code, changes_keys=changes_keys)


def add_argument(call: Site, code: str) -> Repair:
    return Repair(_span(call), code, is_argument=True)


def spelling_of_nn(file: Site) -> str | None:
    """How this file can say `torch.nn` without a new import."""
    spellings = []
    for node in file.node.body:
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
