"""Finds the branch that kept a layer from running, so that it got no gradient."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.branches import tests_before
from drygpu.diagnose.source.flow import Flow
from drygpu.findings import Location
from drygpu.protocol.site import Site


@dataclass
class Skip:
    cause: Location | None
    why: str  # a sentence, or nothing
    related: Sequence[Location] = ()


def explain(flow: Flow, path: Sequence[tuple[str, Site]], *, used_elsewhere: bool = False) -> Skip:
    """`path` has the attributes that lead to the layer, outermost first, each with the line that set it.

    If another rank has used the layer, the line that made it is not to blame.
    """
    names = [attribute for attribute, _ in path]
    for attribute, line in reversed(path):
        statement = flow.sources.statement(line)
        nodes = ast.walk(statement) if statement else ()
        store = next((node for node in nodes if isinstance(node, ast.Attribute) and node.attr == attribute), None)
        if store is None:
            continue  # a library's layer set it, on the way from this line
        made = syntax.where(store, "the layer is made here")
        is_item = attribute != names[-1]
        found = [_branch_around(use) or (_index(use) if is_item else None) for use in _uses(flow, store)]
        tests = [test for test in found if test]
        cause, listed = syntax.sole(tests, "this can skip the layer")
        why = f"Its use depends on `{syntax.text(tests[0])}`." if cause else ""
        if used_elsewhere or (tests and all(found) and not all(map(_is_a_setting, tests))):
            return Skip(cause, why, (*listed, made))
        related = [syntax.where(test, "this can skip the layer") for test in tests]
        return Skip(syntax.where(store), why if all(found) else "", related)
    return Skip(None, "")


def _uses(flow: Flow, store: ast.Attribute) -> Iterator[ast.AST]:
    """Where the class that sets an attribute uses it. For a loop over it, that is where the loop's variable is used."""
    for node in flow.sources.named(store.attr):
        if not isinstance(node, ast.Attribute) or not isinstance(node.ctx, ast.Load):
            continue
        if syntax.scope_of(node) is syntax.scope_of(store) or not flow.are_kin(node, store):
            continue
        if syntax.word(node.value) != "self" or syntax.called(syntax.parent(node)) == "len":
            continue
        statement = syntax.statement_of(node)
        if isinstance(statement, ast.For):
            names = set(map(syntax.word, ast.walk(statement.target)))
            yield from (
                each for each in ast.walk(statement) if syntax.word(getattr(each, "func", None)) in names - {""}
            )
        elif not isinstance(statement, ast.If):
            yield node


def _index(use: ast.AST) -> ast.expr | None:
    """`task` in `self.heads[task]`, which picks one item and leaves the others out."""
    above = syntax.parent(use)
    return above.slice if isinstance(above, ast.Subscript) and syntax.literal(above.slice) is None else None


def _is_a_setting(test: ast.AST) -> bool:
    """A test that reads only the module's own options comes out the same at every step, so the layer is never used."""
    names = {node.id for node in ast.walk(test) if isinstance(node, ast.Name)}
    return names == {"self"} and not any(isinstance(node, ast.Call) for node in ast.walk(test))


def _branch_around(use: ast.AST) -> ast.expr | None:
    """The test that is nearest before a use, of those that can keep the program from it."""
    tests = [each.test for each in tests_before(use)]
    tests += [above.test for above in syntax.enclosing(use) if isinstance(above, ast.IfExp)]
    return max(tests, key=syntax.start, default=None)
