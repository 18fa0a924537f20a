"""The line that puts things into a container of the snapshot."""

from __future__ import annotations

import ast

from drygpu.diagnose.failure import Value
from drygpu.diagnose.reporting import located
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.flow import Flow


def store_into(flow: Flow, container: Value) -> ast.AST | None:
    """The container, on the line that stores into it. None if several lines may have stored its tensors.

    Where the line's function has returned, the container is known only by its name, so the stored value must also
    lead back to where one of its tensors was made.
    """
    origins = {located(tensor.origin) for tensor in container.tensors()}
    names = {name for _, name in container.holders}
    names |= {name for holder, _ in container.holders if holder.sort == "container" for _, name in holder.holders}
    stores = {node: stored for node in flow.sources.nodes() if (stored := _stored(node)) and flow.may_run(node)}
    certain = [node for node in stores if flow.value(node) is container]
    named = [node for node in stores if flow.value(node) is None and _last_name(node) in names]

    def leads_to_an_item(node: ast.AST) -> bool:
        return any(syntax.where(each) in origins for each in flow.upstream(*stores[node], entering=("forward",)))

    found = [node for node in certain if len(certain) == 1 or leads_to_an_item(node)]
    if not certain:  # a hook is handed its tensor by a library, so no walk leads from its line to the tensor
        found = list(filter(leads_to_an_item, named)) or [
            node for node in named if not flow.callers(syntax.scope_of(node))
        ]
    return found[0] if syntax.only_line(found) else None


def _last_name(node: ast.AST) -> str:
    return _last_name(node.value) if isinstance(node, ast.Subscript) else syntax.word(node)


def _stored(node: ast.AST) -> list[ast.expr]:
    """The values that a node's own statement puts into it, as `node.append(value)` does."""
    above = syntax.parent(node)
    outer = above and syntax.parent(above)
    if isinstance(above, ast.Attribute) and above.attr in ("append", "extend", "add", "setdefault"):
        return getattr(outer, "args", [])[-1:]
    if isinstance(above, ast.Subscript) and above.value is node and syntax.is_store(above):
        above = syntax.statement_of(above)
        return [above.value] if isinstance(above, ast.Assign | ast.AugAssign) else []
    return [above.value] if isinstance(above, ast.AugAssign) and above.target is node else []
