"""Code takes the model out of its wrapper under a test that misses this wrapper."""

from __future__ import annotations

import ast

from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.flow import Flow
from drygpu.findings import Finding

INNER = ("module", "_orig_mod")


def explain(flow: Flow, start: ast.AST, wrapper: str, situation: str) -> Finding | None:
    """On the way to `start`, code takes `.module` under a condition, and the model stayed wrapped all the same."""
    for node in flow.upstream(start):
        around = (node, *syntax.ancestors(node))
        choice = next((above for above in around if isinstance(above, ast.If | ast.IfExp | ast.While)), None)
        if isinstance(node, ast.Attribute) and node.attr in INNER and choice and _tests_for_wrapper(choice.test):
            why = f"The test `{syntax.text(choice.test, 90)}` lets this {wrapper} through still wrapped."
            fix = "Unwrap by structure instead of by class, and repeatedly: `drygpu.unwrap(model)` does both."
            return flow.failure.finding("incomplete-unwrap", f"{situation} {why}", syntax.where(choice.test), fix)
    return None


def _tests_for_wrapper(test: ast.AST) -> bool:
    return any(
        syntax.called(node) in ("isinstance", "type", "hasattr")
        or "parallel" in syntax.called(node).lower()
        or getattr(node, "attr", "") == "__class__"
        for node in ast.walk(test)
    )
