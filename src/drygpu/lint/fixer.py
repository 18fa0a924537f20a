"""Carries out repairs on a concrete syntax tree, which keeps comments, layout, encoding and line ends."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import libcst as cst
from libcst.helpers import parse_template_expression
from libcst.metadata import CodeRange, MetadataWrapper, PositionProvider

from drygpu.lint.repairs import Repair, Span
from drygpu.lint.source import Source, Unreadable


class CannotFix(Exception):
    """The file is left as it is. The message says why."""


def repaired(source: Source, repairs: Iterable[Repair]) -> Source:
    """The file after the repairs."""
    original = source.text if source.notebook else source.content
    try:
        module = cst.parse_module(original)
        if (module.code if source.notebook else module.bytes) != original:
            raise CannotFix("its layout would not survive the edit")
        positions = MetadataWrapper(module, unsafe_skip_copy=True).resolve(PositionProvider)
        nodes = _expressions(positions)
        found = {nodes[repair.span]: repair for repair in repairs if repair.span in nodes}
        if not found:
            raise CannotFix("the expression to change could not be found")
        fixed = module.visit(_Editor(found))
        result = Source(source.path, source.notebook.with_code(fixed.code) if source.notebook else fixed.bytes)
        _ = result.tree  # raises Unreadable
    except (cst.ParserSyntaxError, cst.CSTValidationError, Unreadable, RecursionError, ValueError) as error:
        raise CannotFix(f"it cannot be edited safely ({type(error).__name__})") from error
    return result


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


def _expressions(positions: Mapping[cst.CSTNode, CodeRange]) -> dict[Span, cst.CSTNode]:
    nodes: dict[Span, cst.CSTNode] = {}
    for node, place in positions.items():
        if isinstance(node, cst.Tuple) and node.lpar:  # `ast` counts a tuple's brackets as part of it
            place = CodeRange(positions[node.lpar[-1]].start, positions[node.rpar[0]].end)
        if isinstance(node, cst.BaseExpression):
            nodes[place.start.line, place.start.column, place.end.line, place.end.column] = node
    return nodes


class _Editor(cst.CSTTransformer):
    def __init__(self, repairs: dict[cst.CSTNode, Repair]) -> None:
        super().__init__()
        self._repairs = repairs

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        repair = self._repairs.get(original_node)
        if repair is None:
            return updated_node
        if repair.is_argument:
            return _with_argument(updated_node, repair.code)
        return parse_template_expression(repair.code, it=updated_node)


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
