"""Carries out repairs on a concrete syntax tree, which keeps comments, layout, encoding and line ends."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import libcst as cst
from libcst.helpers import parse_template_expression, parse_template_statement
from libcst.metadata import MetadataWrapper, PositionProvider

from drygpu.lint.edits import Edit, Repair, Span
from drygpu.lint.source import Source, Unreadable


class CannotFix(Exception):
    """The file is left as it is. The message says why."""


def repaired(source: Source, repairs: Iterable[Repair]) -> bytes:
    """The file's content after the repairs. Of two that overlap, the second waits for another round."""
    original = source.text if source.notebook else source.content
    try:
        module = cst.parse_module(original)
        if (module.code if source.notebook else module.bytes) != original:
            raise CannotFix("its layout would not survive the edit")
        positions = MetadataWrapper(module, unsafe_skip_copy=True).resolve(PositionProvider)
        nodes = _by_span(positions)
        changes: dict[cst.CSTNode, Edit] = {}
        for repair in repairs:
            wanted = {nodes.get((edit.span, edit.how, edit.is_statement)): edit for edit in repair.edits}
            parts_found = all((span, "replace", False) in nodes for edit in repair.edits for _, span in edit.parts)
            overlaps = any(_overlap(edit, other) for edit in repair.edits for other in changes.values())
            if None not in wanted and parts_found and not overlaps:
                changes.update(wanted)  # type: ignore[arg-type]
        fixed = module.visit(_Editor(changes, nodes))
        content = source.notebook.with_code(fixed.code) if source.notebook else fixed.bytes
        Source(source.path, content).check_syntax()
    except (cst.ParserSyntaxError, cst.CSTValidationError, Unreadable, RecursionError, ValueError) as error:
        raise CannotFix(f"it cannot be edited safely ({type(error).__name__})") from error
    return content


def write(path: Path, old: bytes, new: bytes) -> None:
    """Replace the file in one step, so that an interruption leaves either version whole."""
    path = path.resolve()  # a link stays a link
    try:
        if not os.access(path, os.W_OK):
            raise CannotFix("it is read-only")
        if path.read_bytes() != old:
            raise CannotFix("it changed while it was being checked")
        handle, temporary = tempfile.mkstemp(dir=path.parent, prefix=".drygpu-")
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(new)
                file.flush()
                os.fsync(handle)
            shutil.copymode(path, temporary)
            os.replace(temporary, path)
        finally:
            Path(temporary).unlink(missing_ok=True)
    except OSError as error:
        raise CannotFix(error.strerror or str(error)) from error


def _overlap(one: Edit, other: Edit) -> bool:
    if "insert before" in (one.how, other.how):
        return one.span == other.span
    return one.span[:2] < other.span[2:] and other.span[:2] < one.span[2:]


def _by_span(positions: Mapping[cst.CSTNode, Any]) -> dict[tuple[Span, str, bool], cst.CSTNode]:
    nodes: dict[tuple[Span, str, bool], cst.CSTNode] = {}
    for node, place in positions.items():
        span = (place.start.line, place.start.column, place.end.line, place.end.column)
        if isinstance(node, cst.BaseExpression):
            if isinstance(node, cst.Tuple) and node.lpar:  # `ast` counts a tuple's brackets as part of it
                start, end = positions[node.lpar[-1]].start, positions[node.rpar[0]].end
                span = (start.line, start.column, end.line, end.column)
            nodes[span, "replace", False] = nodes[span, "add argument", False] = node
        elif isinstance(node, cst.BaseSmallStatement):
            nodes[span, "replace", True] = node
        elif isinstance(node, cst.BaseStatement):
            nodes[span, "insert before", True] = node
    return nodes


class _Editor(cst.CSTTransformer):
    def __init__(self, changes: dict[cst.CSTNode, Edit], nodes: dict[tuple[Span, str, bool], cst.CSTNode]) -> None:
        super().__init__()
        self._changes, self._nodes = changes, nodes

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        edit = self._changes.get(original_node)
        if edit is None:
            return updated_node
        if edit.how == "add argument":
            return _with_argument(updated_node, edit.code)
        parts: dict[str, Any] = {name: self._nodes[span, "replace", False] for name, span in edit.parts}
        if not edit.is_statement:
            expression = parse_template_expression(edit.code, **parts)
            if any(part is original_node for part in parts.values()):
                return expression  # which holds the original's brackets
            return expression.with_changes(lpar=updated_node.lpar, rpar=updated_node.rpar)
        line: Any = parse_template_statement(edit.code, **parts)
        if edit.how == "replace":
            return line.body[0].with_changes(semicolon=updated_node.semicolon)
        return cst.FlattenSentinel([line, updated_node])


def _with_argument(call: cst.Call, code: str) -> cst.Call:
    """The call with one more argument, laid out like those before it."""
    new = cst.ensure_type(cst.parse_expression(f"f({code})"), cst.Call).args[0]
    if not call.args:
        return call.with_changes(args=[new])
    *others, last = call.args
    if isinstance(last.value, cst.GeneratorExp) and not last.value.lpar:
        last = last.with_changes(value=last.value.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()]))
    before = others[-1].comma.whitespace_after if others else call.whitespace_before_args  # type: ignore[union-attr]
    after = last.comma.whitespace_after if isinstance(last.comma, cst.Comma) else last.whitespace_after_arg
    if isinstance(before, cst.ParenthesizedWhitespace) and isinstance(after, cst.ParenthesizedWhitespace):
        # One argument a line: the comment at the end of the last one stays with it.
        gap: Any = before.with_changes(first_line=after.first_line, empty_lines=[])
        after = after.with_changes(first_line=cst.TrailingWhitespace())
    else:
        gap = cst.SimpleWhitespace(" ")
    if isinstance(last.comma, cst.Comma):
        new = new.with_changes(comma=last.comma.with_changes(whitespace_after=after))
    else:
        new = new.with_changes(whitespace_after_arg=after)
    last = last.with_changes(comma=cst.Comma(whitespace_after=gap), whitespace_after_arg=cst.SimpleWhitespace(""))
    return call.with_changes(args=[*others, last, new])
