"""A rank waits for a key of a store, and every rank that could set it waits too, or is gone."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence

from drygpu.diagnose.cluster import Call, Cluster, Knot
from drygpu.diagnose.hangs.rank_dependence import dependence
from drygpu.diagnose.reporting import Reason, line_of
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.branches import guards
from drygpu.diagnose.source.flow import Flow
from drygpu.findings import Location

KIND = "store-key-never-set"
FIX = "Set the key on every path that leads another rank to wait for it, and before the next collective."
_SETTERS = ("set", "add", "append", "compare_set", "multi_set")


def _cause(cluster: Cluster, wait: Call) -> tuple[Location | None, str, list[Location]]:
    """The cause, a sentence on it, and related lines. Unless a test can skip the key, the cause is the wait."""
    flow, here = Flow(cluster.sources), line_of(wait.site)
    statement = cluster.sources.statement(here)
    calls = [node for node in syntax.header(statement) if f"store.{syntax.called(node)}" == wait.part.call]
    setters = [call for call in cluster.sources.calls(*_SETTERS) if flow.may_run(call)]
    setters = [call for call in setters if any(_fits(key, wait) for _, key in _spellings(flow, call))]
    related = [syntax.where(call, "this would set the key") for call in setters]
    # Where helpers set and get any key, the lines that matter are those that call them with this one.
    naming = [node for call in setters for node, key in _spellings(flow, call) if _fits(key, wait)]
    on_the_way = [node for node in naming if _passed_to(flow, node, setters)]
    waits = [cluster.sources.statement(frame) for frame in wait.site.frames]
    tests = [test for node in (*setters, *on_the_way) for test in _skipping(flow, node, waits)]
    named = (node for call in calls for node, key in _spellings(flow, call) if _fits(key, wait))
    outer = [node for node in named if syntax.statement_of(node) in waits]
    here = syntax.where(outer[0]) if outer else here
    if not tests:
        return here, "", related
    cause, listed = syntax.sole(tests, "this can skip the line that sets the key")
    why = f"The likely reason is that `{syntax.text(tests[0].test)}` skipped the line that sets it." if cause else ""
    return cause, why, [*listed, *related]


def _spellings(flow: Flow, call: ast.AST) -> Iterator[tuple[ast.AST, str]]:
    """The strings that a call may pass as its key, each with a pattern in which a computed part matches anything."""
    for node in flow.upstream(*getattr(call, "args", ())[:1], through=lambda each: not isinstance(each, ast.JoinedStr)):
        parts = [syntax.literal(each) for each in (node.values if isinstance(node, ast.JoinedStr) else [node])]
        if any(isinstance(part, str) for part in parts):
            pattern = "".join(re.escape(part) if isinstance(part, str) else ".*" for part in parts)
            is_piece = isinstance(syntax.parent(node), ast.BinOp | ast.Attribute)  # of a sum, or of `format`
            yield node, ".*" + re.sub(r"\\\{.*?\\\}|%[sd]", ".*", pattern) + ".*" if is_piece else pattern


def _fits(pattern: str, wait: Call) -> bool:
    """A PrefixStore puts its prefix and a slash before the key."""
    return any(re.fullmatch(f"(.*/)?{pattern}", key) for key in wait.part.signature.keys)


def _passed_to(flow: Flow, key: ast.AST, setters: Sequence[ast.AST]) -> bool:
    """Whether the statement that spells a key calls a helper that sets it."""
    helpers = set(map(syntax.scope_of, setters))
    calls = (node for node in syntax.ancestors(key) if isinstance(node, ast.Call))
    return any(helpers.intersection(flow.callees(call)) for call in calls)


def _skipping(flow: Flow, setter: ast.AST, waits: Sequence[ast.AST | None]) -> list[ast.If]:
    """The tests that can keep a rank from the setter. One of the rank alone only chooses who sets and who waits."""

    def tests(node: ast.AST) -> list[ast.If]:
        around = [*syntax.enclosing(node), *(guard for guard, _ in guards(syntax.statement_of(node)))]
        return [each for each in around if isinstance(each, ast.If)]

    def is_of_the_rank(test: ast.expr) -> bool:
        return all(
            dependence(flow, part) == "rank" for part in (test.values if isinstance(test, ast.BoolOp) else [test])
        )

    shared = [each for wait in waits if wait for each in tests(wait)]
    return [each for each in tests(setter) if each not in shared and not is_of_the_rank(each.test)]


def explain(cluster: Cluster, knot: Knot) -> Reason | None:
    wait = knot.calls[0]
    if wait.part.channel.purpose != "key":
        return None
    cause, why, related = _cause(cluster, wait)
    message = f"Rank {wait.rank} waits in {wait.title} for {wait.payload}, and no rank can go on to set it. {why}"
    return Reason(KIND, message.strip(), cause, FIX, tuple(related))
