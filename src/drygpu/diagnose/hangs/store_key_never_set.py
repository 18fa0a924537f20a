"""A rank waits for a key of a store, and every rank that could set it waits too, or is gone."""

from __future__ import annotations

import ast

from drygpu.diagnose.cluster import Call, Cluster, line_of
from drygpu.diagnose.hangs.divergence import guards
from drygpu.diagnose.hangs.rank_dependence import dependence
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.flow import Flow
from drygpu.findings import Location

KIND = "store-key-never-set"
FIX = "Set the key on every path that leads another rank to wait for it, and before the next collective."
_SETTERS = ("set", "add", "append", "compare_set", "multi_set")


def explain(cluster: Cluster, wait: Call) -> tuple[Location | None, str, list[Location]]:
    """The cause, a sentence on it, and related lines. Unless a test can skip the key, the cause is the wait."""
    flow, here = Flow(cluster.sources), line_of(wait.site)
    statement = cluster.sources.statement(here)
    calls = [node for node in syntax.header(statement) if f"store.{syntax.called(node)}" == wait.part.call]
    wanted = {*wait.part.signature.keys, *(key for call in calls for key in _keys(flow, call))}
    setters = [call for call in cluster.sources.calls(*_SETTERS) if flow.may_run(call) and wanted & _keys(flow, call)]
    related = [syntax.where(call, "this would set the key") for call in setters]
    tests = [test for call in setters for test in _skipping(flow, call, statement)]
    if not tests:
        return here, "", related
    cause, listed = syntax.sole(tests, "this can skip the line that sets the key")
    why = f"The likely reason is that `{syntax.text(tests[0].test)}` skipped the line that sets it." if cause else ""
    return cause, why, [*listed, *related]


def _keys(flow: Flow, call: ast.AST) -> set[str]:
    """The keys that a call may name, with `{}` for each part that is computed."""
    found = set()
    for node in flow.upstream(*getattr(call, "args", ())[:1], through=lambda each: not isinstance(each, ast.JoinedStr)):
        parts = [syntax.literal(each) for each in (node.values if isinstance(node, ast.JoinedStr) else [node])]
        if any(isinstance(part, str) for part in parts):
            found.add("".join(part if isinstance(part, str) else "{}" for part in parts))
    return found


def _skipping(flow: Flow, setter: ast.AST, wait: ast.AST | None) -> list[ast.If]:
    """The tests that can keep a rank from the setter. One of the rank only chooses who sets and who waits."""

    def tests(node: ast.AST) -> list[ast.If]:
        around = [*syntax.enclosing(node), *(guard for guard, _ in guards(syntax.statement_of(node)))]
        return [each for each in around if isinstance(each, ast.If)]

    shared = tests(wait) if wait else []
    return [each for each in tests(setter) if each not in shared and dependence(flow, each.test) != "rank"]
