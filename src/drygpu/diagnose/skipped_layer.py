"""The branch because of which a layer got no gradient."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from drygpu.diagnose.hangs.divergence import guards
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.flow import Flow
from drygpu.findings import Location
from drygpu.protocol.site import Site


@dataclass
class Skip:
    cause: Location | None
    why: str  # a sentence, or nothing
    related: Sequence[Location] = ()


def explain(flow: Flow, path: Sequence[tuple[str, Site]]) -> Skip:
    """`path` has the attributes that lead to the layer, outermost first, each with the line that set it."""
    for attribute, line in reversed(path):
        statement = flow.sources.statement(line)
        nodes = ast.walk(statement) if statement else ()
        store = next((node for node in nodes if isinstance(node, ast.Attribute) and node.attr == attribute), None)
        if store is None:
            continue  # a library's layer set it, on the way from this line
        made = syntax.where(store, "the layer is made here")
        branches = [_branch_around(use) for use in _uses(flow, store)]
        if not branches or None in branches:
            return Skip(syntax.where(store), "")
        cause, listed = syntax.sole(filter(None, branches), "this can skip the layer")
        why = f"Its use depends on `{syntax.text(branches[0].test)}`." if cause and branches[0] else ""
        return Skip(cause, why, (*listed, made))
    return Skip(None, "")


def _uses(flow: Flow, store: ast.Attribute) -> Iterator[ast.AST]:
    """Where the class that sets an attribute uses it. For a loop over it, that is where the loop's variable is used."""
    for node in flow.sources.named(store.attr):
        is_read = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)
        if not is_read or syntax.scope_of(node) is syntax.scope_of(store) or not flow.are_kin(node, store):
            continue
        if syntax.word(getattr(node, "value", None)) != "self" or syntax.called(syntax.parent(node)) == "len":
            continue
        statement = syntax.statement_of(node)
        if isinstance(statement, ast.For):
            names = set(map(syntax.word, ast.walk(statement.target)))
            yield from (
                each for each in ast.walk(statement) if syntax.word(getattr(each, "func", None)) in names - {""}
            )
        elif not isinstance(statement, ast.If):
            yield node


def _branch_around(use: ast.AST) -> ast.If | ast.IfExp | None:
    """The test that is nearest before a use, of those that can keep the program from it."""
    around = [above for above in syntax.enclosing(use) if isinstance(above, ast.If | ast.IfExp)]
    around += [guard for guard, _ in guards(syntax.statement_of(use)) if isinstance(guard, ast.If)]
    return max(around, key=syntax.start, default=None)
