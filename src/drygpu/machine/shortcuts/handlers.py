"""Whether the program is ready for an exception at the line that a frame has reached."""

from __future__ import annotations

import ast
import functools
import linecache
from types import FrameType

_CATCHING_CONTEXTS = ("suppress", "raises", "assertRaises", "assertRaisesRegex")


def catches(frame: FrameType, kind: type[BaseException]) -> bool:
    """A handler that may raise again, or that exits, is only on the error's way out."""
    names = {base.__name__ for base in kind.__mro__}
    return any(
        first <= frame.f_lineno <= last and not names.isdisjoint(caught)
        for first, last, caught in _guarded_lines(frame.f_code.co_filename)
        if first >= frame.f_code.co_firstlineno
    )


@functools.lru_cache(maxsize=256)
def _guarded_lines(file: str) -> list[tuple[int, int, set[str]]]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # the file has changed since it was imported
        return []
    found = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Try):
            caught = {name for handler in node.handlers if not _gives_up(handler) for name in _names(handler.type)}
        elif isinstance(node, ast.With):
            contexts = (_names(item.context_expr) for item in node.items)
            caught = {name for names in contexts if not names.isdisjoint(_CATCHING_CONTEXTS) for name in names}
        else:
            continue
        found.append((node.body[0].lineno, node.body[-1].end_lineno or node.lineno, caught))
    return found


def _names(node: ast.AST | None) -> set[str]:
    if node is None:
        return {"BaseException"}
    return {getattr(each, "id", None) or getattr(each, "attr", "") for each in ast.walk(node)}


def _gives_up(handler: ast.ExceptHandler) -> bool:
    calls = (each.func for each in ast.walk(handler) if isinstance(each, ast.Call))
    exits = any(not _names(function).isdisjoint(("exit", "_exit")) for function in calls)
    return exits or any(isinstance(each, ast.Raise) for each in ast.walk(handler))
