"""What `--fix` may change, and when that is safe. `fixer` carries it out, so that a check never imports LibCST.

A repair must leave every working program working, with the same numbers, also one that the checker has not seen.
"""

from __future__ import annotations

import ast
import re
from typing import NamedTuple

from drygpu.lint.flow.events import Call
from drygpu.lint.flow.interpreter import Interpreter
from drygpu.lint.flow.placed import SURE, Module, Tensor
from drygpu.lint.flow.values import Value
from drygpu.lint.source import SourceNode, last_name

_OWN_LOADING = r"def _?load_\w*state_dict|extra_state|state_dict\w*_hook"

Span = tuple[int, int, int, int]  # line and column of the start and of the end; columns count characters


class Repair(NamedTuple):
    """A change to one expression. In `code`, `{it}` stands for the expression's own text, comments and all."""

    span: Span
    code: str
    is_argument: bool = False  # `code` is one more argument for the call
    changes_keys: bool = False  # checkpoints that were saved before it would no longer load


def wrap(site: SourceNode, code: str, *, changes_keys: bool = False) -> Repair:
    return Repair(_span(site), code, changes_keys=changes_keys)


def add_argument(call: SourceNode, code: str) -> Repair:
    return Repair(_span(call), code, is_argument=True)


def is_always_tensor(site: SourceNode, value: Value | None) -> bool:
    """Whether an expression is a tensor for every caller of its function, and not only for the one that was seen."""
    if not isinstance(value, Tensor):
        return False
    if last_name(site.node) == "detach" or site.statement().mentions(rf"(?<![\w.]){re.escape(site.code)}\.size\("):
        return True
    placed = value.placed_at if value.evidence == SURE else None
    if placed is None or placed.function() != site.function():
        return False
    return all(isinstance(choice.node, ast.If) and choice in site.conditions() for choice in placed.conditions())


def is_seen_to_crash(it: Interpreter, *sites: SourceNode) -> bool:
    """Whether a script gets here whatever its settings are, so that it cannot be a working program."""
    tests = [test for site in (*sites, *it.callers()) for test in site.tests()]
    return it.is_script and not it.path and all("__main__" in test for test in tests)


def location_repair(load: SourceNode, call: Call) -> Repair | None:
    """`map_location="cpu"` is harmless if the checkpoint goes straight into a module that only copies from it."""
    model, given = call.receiver, call.node_of(0, "state_dict")
    while isinstance(given, ast.Subscript):
        given = given.value
    if not (isinstance(model, Module) and given is load.node) or call.get(2, "assign") is not None:
        return None
    parts = model.tree()
    sources = {load.source, *(part.cls.scope.source for part in parts if part.cls)}
    is_plain = not any(part.opaque for part in parts) and not any(file.mentions(_OWN_LOADING) for file in sources)
    return add_argument(load, 'map_location="cpu"') if is_plain and model.site.function() == load.function() else None


def spelling_of_nn(file: SourceNode) -> str | None:
    """How this file can say `torch.nn` without a new import."""
    spellings = []
    for node in file.node.body:
        for alias in node.names if isinstance(node, (ast.Import, ast.ImportFrom)) else ():
            imported = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            if imported in ("torch", "torch.nn"):
                spellings.append((alias.asname or alias.name) + ".nn" * (imported == "torch"))
    return min(spellings, key=len, default=None)


def _span(site: SourceNode) -> Span:
    def position(line: int, utf8_offset: int) -> tuple[int, int]:
        return line, len(site.source.lines[line - 1].encode()[:utf8_offset].decode())

    node = site.node
    return *position(node.lineno, node.col_offset), *position(node.end_lineno, node.end_col_offset)
