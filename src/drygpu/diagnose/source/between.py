"""The code that can run between two places at which a rank was seen."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.flow import Flow
from drygpu.protocol.site import CallStack

_MAX_NODES = 20_000  # bounds the time spent in a large project

Reached = dict[ast.AST, ast.AST | None]  # each node, with the call through which its function was entered


def between(flow: Flow, earlier: CallStack, later: CallStack) -> Reached:
    """The code that may run after `earlier` and before `later`.

    If `later` is not further down, a loop has gone round. If it is empty, the program has ended.
    """
    depth = shared_depth(earlier, later)
    statements = [[flow.sources.statement(frame) for frame in site.frames] for site in (earlier, later)]
    after, before = ([each for each in side[depth:] if each] for side in statements)
    shared = after and before and syntax.scope_of(after[0]) is syntax.scope_of(before[0])
    nodes: list[ast.AST] = []
    if shared and syntax.start(after[0]) < syntax.start(before[0]):
        nodes += _part(after.pop(0), before.pop(0))
    elif later.frames and (shared or not after):
        around = [
            above for each in statements[1][: depth + 1] if each for above in reversed(list(syntax.enclosing(each)))
        ]
        outermost = next((above for above in around if isinstance(above, syntax.Loop)), None)
        nodes += ast.walk(outermost) if outermost else ()
    nodes += [node for each in after for node in _part(each, None)]
    nodes += [node for each in before for node in _part(None, each)]
    return with_callees(flow, nodes)


def with_callees(flow: Flow, starts: Iterable[ast.AST], but: str = "") -> Reached:
    """These nodes, and those of all the user's functions that they lead to, `but` for the functions of that name."""
    nodes = list(starts)
    reached: Reached = dict.fromkeys(nodes)
    for node in nodes:
        for function in flow.callees(node) if isinstance(node, ast.Call) and len(nodes) < _MAX_NODES else ():
            fresh = [each for each in syntax.within(function) if each not in reached and function.name != but]
            reached |= dict.fromkeys(fresh, node)
            nodes += fresh
    return reached


def _part(after: ast.AST | None, before: ast.AST | None) -> list[ast.AST]:
    """The nodes of one function that lie between two of its statements."""
    anchor = after or before
    nodes = syntax.within(syntax.scope_of(anchor)) if anchor else []
    nodes = [node for node in nodes if after is None or syntax.first_line(node) > syntax.first_line(after)]
    return [node for node in nodes if before is None or syntax.first_line(node) < syntax.first_line(before)]


def shared_depth(one: CallStack, other: CallStack) -> int:
    """How many outer frames two stacks share."""
    pairs = zip(one.lines, other.lines, strict=False)
    return next((depth for depth, (a, b) in enumerate(pairs) if a != b), min(len(one.frames), len(other.frames)))
