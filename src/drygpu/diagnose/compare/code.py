"""Questions about the user's source that the causes of a difference share."""

from __future__ import annotations

import ast
import builtins
import re
from collections.abc import Callable, Iterable

from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.flow import Flow
from drygpu.protocol.site import CallStack, Site

_WORLD = re.compile(
    r"world|\bn_?gpus?\b|num_(gpus|devices|processes|replicas|ranks)|device_count|nprocs|\b[dt]p_size", re.I
)
_LOSS_METHODS = ("training_step", "compute_loss")  # where a trainer calls backward, the loss comes from these


def line_of(node: ast.AST) -> Site:
    return Site(syntax.file_of(node), syntax.first_line(node))


def behind(flow: Flow, line: Site | None) -> list[ast.AST]:
    """All that the values on a line may come from, nearest first."""
    return list(flow.upstream(*syntax.header(flow.sources.at(line)), entering=("forward",)))


def behind_loss(flow: Flow, backward: CallStack) -> list[ast.AST]:
    methods = [each for name in _LOSS_METHODS for each in flow.sources.functions(name)]
    returns = (each.value for method in methods for each in syntax.within(method) if isinstance(each, ast.Return))
    starts = [*returns, *syntax.header(flow.sources.at(backward.innermost))]
    found = list(flow.upstream(*starts, entering=("forward",)))
    names = {(syntax.scope_of(each), each.id) for each in found if isinstance(each, ast.Name)}
    changes = (each for scope in dict.fromkeys(scope for scope, _ in names) for each in syntax.within(scope))
    return found + [
        each
        for each in changes
        if isinstance(each, ast.AugAssign) and (syntax.scope_of(each), syntax.word(each.target)) in names
    ]


def made_by(flow: Flow, line: Site) -> Callable[[ast.AST], bool]:
    """A test for the expressions that the call on a line makes, or changes in place."""
    statement = flow.sources.at(line)
    if statement is None:
        return lambda node: False
    scope, calls = syntax.scope_of(statement), syntax.calls_among(syntax.header(statement))
    outermost = calls[0] if calls and isinstance(syntax.statement_of(statement), ast.Expr) else None
    place = int(syntax.called(outermost) in ("gather", "gather_object"))  # of the argument that gets the result
    changed = {syntax.text(each) for each in (outermost.args[place : place + 1] if outermost else ())}
    return lambda node: (
        node in calls
        or (
            isinstance(node, ast.Name | ast.Attribute)
            and syntax.text(node) in changed
            and syntax.scope_of(node) is scope
        )
    )


def feeds(flow: Flow, line: Site, upstream: Iterable[ast.AST]) -> bool:
    return any(map(made_by(flow, line), upstream))


def bypasses(flow: Flow, line: Site, collectives: Iterable[Site]) -> bool:
    """Whether a model's output can reach a line without going through one of the collectives."""
    tests = [made_by(flow, each) for each in collectives]
    starts = syntax.header(flow.sources.at(line))

    def is_open(node: ast.AST) -> bool:
        return not any(test(node) for test in tests)

    return any(is_open(each) and _calls_a_module(flow, each) for each in flow.upstream(*starts, through=is_open))


def _calls_a_module(flow: Flow, node: ast.AST) -> bool:
    if not isinstance(node, ast.Call) or syntax.is_library(node.func) or flow.callees(node):
        return False
    is_member = syntax.word(syntax.receiver(node)) == "self" or syntax.called(node) in ("module", "forward", "model")
    return is_member or (isinstance(node.func, ast.Name) and not hasattr(builtins, node.func.id))


def scaling_by(node: ast.AST) -> ast.AST | None:
    """What a node multiplies or divides by."""
    if isinstance(node, ast.BinOp | ast.AugAssign) and isinstance(node.op, ast.Mult | ast.Div):
        if isinstance(node, ast.AugAssign):
            return node.value
        return node.left if isinstance(node.op, ast.Mult) and _is_world(node.left) else node.right
    if isinstance(node, ast.Call) and syntax.called(node) in ("div", "div_", "mul", "mul_") and node.args:
        return node.args[-1]
    return None


def scalings_by_world(nodes: Iterable[ast.AST]) -> list[ast.AST]:
    """The nodes that multiply or divide by the number of GPUs, other than to find a rank's share of the data."""
    return [
        node
        for node in nodes
        if _is_world(scaling_by(node))
        and not re.search(r"rank|range\(|batch_size *=|DataLoader", syntax.text(syntax.statement_of(node), 400))
    ]


def _is_world(node: ast.AST | None) -> bool:
    return node is not None and bool(_WORLD.search(syntax.text(node, 200)))
