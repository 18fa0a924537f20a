"""A rank waits for a key of a store, and every rank that could set it waits too, or is gone."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence

from drygpu.diagnose.cluster import Call, Cluster, Knot
from drygpu.diagnose.hangs.rank_dependence import dependence
from drygpu.diagnose.reporting import Reason, line_of
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.branches import tests_before
from drygpu.diagnose.source.flow import Flow

_FIX = "Set the key on every path that leads another rank to wait for it, and before the next collective."
_SETTERS = ("set", "add", "append", "compare_set", "multi_set")


def explain(cluster: Cluster, knot: Knot) -> Reason | None:
    """Unless a test can skip the line that sets the key, the cause is the wait."""
    wait = knot.calls[0]
    if wait.part.channel.purpose != "key":
        return None
    flow, here = Flow(cluster.sources), line_of(wait.site)
    calls = [node for node in cluster.sources.on_line(here) if f"store.{syntax.called(node)}" == wait.part.call]
    setters = [call for call in cluster.sources.calls(*_SETTERS) if flow.may_run(call) and _naming(flow, call, wait)]
    related = [syntax.where(call, "this would set the key") for call in setters]
    # Where helpers set and get any key, the lines that matter are those that call them with this one.
    on_the_way = [node for call in setters for node in _naming(flow, call, wait) if _passed_to(flow, node, setters)]
    waits = cluster.sources.statements(wait.site)
    tests = [test for node in (*setters, *on_the_way) for test in _skipping(flow, node, waits)]
    outer = [node for call in calls for node in _naming(flow, call, wait) if syntax.statement_of(node) in waits]
    message = f"Rank {wait.rank} waits in {wait.title} for {wait.payload}, and no rank can go on to set it."
    cause, listed = syntax.sole(tests, "this can skip the line that sets the key")
    if not tests:
        cause = syntax.where(outer[0]) if outer else here
    elif cause:
        message += f" The likely reason is that `{syntax.text(tests[0].test)}` skipped the line that sets it."
    return Reason("store-key-never-set", message, cause, _FIX, (*listed, *related))


def _naming(flow: Flow, call: ast.AST, wait: Call) -> list[ast.AST]:
    """The strings that a call may pass as its key and that fit the awaited one. A computed part fits anything."""
    found = []
    for node in flow.upstream(*getattr(call, "args", ())[:1], through=lambda each: not isinstance(each, ast.JoinedStr)):
        parts = [syntax.literal(each) for each in (node.values if isinstance(node, ast.JoinedStr) else [node])]
        if any(isinstance(part, str) for part in parts):
            pattern = "".join(re.escape(part) if isinstance(part, str) else ".*" for part in parts)
            is_piece = isinstance(syntax.parent(node), ast.BinOp | ast.Attribute)  # of a sum, or of `format`
            if is_piece:
                pattern = ".*" + re.sub(r"\\\{.*?\\\}|%[sd]", ".*", pattern) + ".*"
            # A PrefixStore puts its prefix and a slash before the key.
            if any(re.fullmatch(f"(.*/)?{pattern}", key) for key in wait.part.signature.keys):
                found.append(node)
    return found


def _passed_to(flow: Flow, key: ast.AST, setters: Sequence[ast.AST]) -> bool:
    """Whether the statement that spells a key calls a helper that sets it."""
    helpers = set(map(syntax.scope_of, setters))
    calls = (node for node in syntax.ancestors(key) if isinstance(node, ast.Call))
    return any(helpers.intersection(flow.callees(call)) for call in calls)


def _skipping(flow: Flow, setter: ast.AST, waits: Sequence[ast.AST]) -> list[ast.If]:
    """The tests that can keep a rank from the setter. A test of the rank alone only picks the rank that sets."""

    def is_of_the_rank(test: ast.expr) -> bool:
        parts = test.values if isinstance(test, ast.BoolOp) else [test]
        return all(dependence(flow, part) == "rank" for part in parts)

    shared = [each for wait in waits for each in tests_before(wait)]
    return [each for each in tests_before(setter) if each not in shared and not is_of_the_rank(each.test)]
