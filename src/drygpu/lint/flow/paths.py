"""Which branches exclude each other, so that no finding puts together lines that never run in one program."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from drygpu.lint.source import SourceNode, last_name

_NEGATIONS = {ast.NotEq: ast.Eq, ast.IsNot: ast.Is, ast.NotIn: ast.In, ast.LtE: ast.Gt, ast.GtE: ast.Lt}


class Turn(NamedTuple):
    """One way through a choice: whether the test of an `if` holds, or the number of a `match`'s case."""

    choice: SourceNode
    way: int


class _Claim(NamedTuple):
    """That `subject` is one of `values`, or else none of them."""

    subject: object
    values: frozenset[object]
    is_one: bool = True


Path = frozenset[Turn]  # the turns that lead to a line


def are_compatible(paths: Iterable[Path]) -> bool:
    """Whether one run can take all these turns."""
    claims = {claim for path in paths for choice, way in path for claim in choice.cached(_claims, way)}
    possible: dict[object, frozenset[object]] = {}
    for subject, values, is_one in sorted(claims, key=lambda claim: not claim.is_one):
        if is_one or subject in possible:
            possible[subject] = possible.get(subject, values) & values if is_one else possible[subject] - values
    return all(possible.values())


def _claims(choice: SourceNode, way: int) -> list[_Claim]:
    """What a turn implies about the program's settings, apart from variables that the `if` itself assigns to."""
    changed = {last_name(node) for node in ast.walk(choice.node) if isinstance(getattr(node, "ctx", None), ast.Store)}
    claims = () if isinstance(choice.node, ast.Match) else _claims_of_test(choice.node.test, bool(way), changed)
    return [_Claim(choice.node, frozenset([way])), *claims]


def _claims_of_test(test: ast.expr, holds: bool, changed: set[str]) -> Iterator[_Claim]:
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        yield from _claims_of_test(test.operand, not holds, changed)
    elif isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) == holds:
        for operand in test.values:
            yield from _claims_of_test(operand, holds, changed)
    elif isinstance(test, ast.Compare) and len(test.ops) == 1:
        left, right, comparison = _subject(test.left), test.comparators[0], type(test.ops[0])
        if comparison in _NEGATIONS:
            comparison, holds = _NEGATIONS[comparison], not holds
        options: list[Any] = getattr(right, "elts", [None]) if comparison is ast.In else [right]
        if left in changed:
            return
        if comparison in (ast.Eq, ast.Is, ast.In) and all(isinstance(option, ast.Constant) for option in options):
            values = frozenset(option.value for option in options)
            yield _Claim(left, values, holds)
            if holds:
                yield _Claim((bool, left), frozenset(map(bool, values)))
        else:
            yield _Claim((comparison, left, _subject(right)), frozenset([holds]))
    elif _subject(test) not in changed:
        yield _Claim((bool, _subject(test)), frozenset([holds]))


def _subject(node: ast.expr) -> str:
    """A setting keeps its name as it is passed around: `args.parallel`, `self.parallel`, `parallel`."""
    return last_name(node) if isinstance(node, (ast.Name, ast.Attribute)) else ast.unparse(node)
