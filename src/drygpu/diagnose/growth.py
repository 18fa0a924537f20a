"""The lines that put things into a container of the snapshot."""

from __future__ import annotations

import ast

from drygpu.diagnose.failure import Value
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.flow import Flow


def stores_into(flow: Flow, container: Value) -> list[ast.AST]:
    """The container as those lines spell it. Where their functions have returned, its name has to do."""
    grown = [
        node
        for node in flow.sources.nodes()
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and _is_grown(node)
    ]
    names = _names(container)
    certain: list[ast.AST] = [node for node in grown if flow.value(node) is container]
    return certain or [node for node in grown if flow.value(node) is None and _last_name(node) in names]


def _names(container: Value) -> set[str]:
    outer = {name for holder, _ in container.holders if holder.sort == "container" for _, name in holder.holders}
    return {name for _, name in container.holders} | outer


def _last_name(node: ast.AST) -> str:
    return _last_name(node.value) if isinstance(node, ast.Subscript) else getattr(node, "attr", getattr(node, "id", ""))


def _is_grown(node: ast.AST) -> bool:
    above = syntax.parent(node)
    if isinstance(above, ast.Attribute):
        return above.attr in ("append", "extend", "add", "setdefault")
    stored = isinstance(above, ast.Subscript) and above.value is node and isinstance(above.ctx, ast.Store)
    return stored or (isinstance(above, ast.AugAssign) and above.target is node)
