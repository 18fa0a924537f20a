"""The branches and jumps that can keep a program from a statement."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from drygpu.diagnose.source.syntax import (
    Loop,
    called,
    enclosing,
    first_line,
    last_line,
    loop_of,
    scope_of,
    start,
    statement_of,
    within,
)


def arm(node: ast.AST, line: int) -> int | None:
    """Which of a statement's blocks holds a line."""
    handlers = (handler.body for handler in getattr(node, "handlers", getattr(node, "cases", ())))
    blocks = (getattr(node, "body", []), getattr(node, "orelse", []), *handlers)
    inside = (
        index for index, block in enumerate(blocks) if block and first_line(block[0]) <= line <= last_line(block[-1])
    )
    return next(inside, None)


def guards(statement: ast.AST) -> Iterator[tuple[ast.If | ast.ExceptHandler, ast.AST]]:
    """Each `if` or `except` whose jump can keep the program from reaching a statement, or from reaching it again."""
    loops = [above for above in enclosing(statement) if isinstance(above, Loop)]
    for jump in reversed(within(scope_of(statement))):
        before, loop = start(jump) < start(statement), loop_of(jump)
        if isinstance(jump, ast.Return) or called(jump) in ("exit", "_exit", "quit") or _raises_exit(jump):
            skips = before or any(above in loops for above in enclosing(jump))
        elif isinstance(jump, ast.Break | ast.Continue):
            skips = loop in loops and (before or isinstance(jump, ast.Break))
        else:
            continue
        around = [above for above in enclosing(jump) if skips and isinstance(above, ast.If | ast.ExceptHandler)]
        around = [above for above in around if arm(above, first_line(jump)) != arm(above, first_line(statement))]
        # A test inside a handler only picks the errors to swallow.
        handler = next((place for place, above in enumerate(around) if isinstance(above, ast.ExceptHandler)), 0)
        yield from ((above, jump) for above in around[handler:])


def tests_before(node: ast.AST) -> list[ast.If]:
    """Each `if` that can keep the program from a node: those around it, innermost first, then those that jump."""
    found = [*enclosing(node), *(guard for guard, _ in guards(statement_of(node)))]
    return [each for each in found if isinstance(each, ast.If)]


def _raises_exit(node: ast.AST) -> bool:
    return isinstance(node, ast.Raise) and node.exc is not None and "SystemExit" in ast.unparse(node.exc)
