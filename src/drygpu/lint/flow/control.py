"""Statements that branch: `if`, loops, `try`, `with` and `match`."""

from __future__ import annotations

import ast
import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any

from drygpu.lint.flow import containers
from drygpu.lint.flow.events import Divergence, Exit
from drygpu.lint.flow.expressions import MAX_UNROLLED, condition, note_fallback
from drygpu.lint.flow.interpreter import Attempt, Changes, Interpreter
from drygpu.lint.flow.names import bind
from drygpu.lint.flow.objects import Context
from drygpu.lint.flow.placed import CPU, Device, Object, Tensor, tensors_in
from drygpu.lint.flow.values import UNKNOWN, Const, Row, Unknown, Value, clock, constant, unknown
from drygpu.lint.source import SourceNode, statements_in, targets_of

# The context managers that are known to leave autograd and autocast as they are.
_KEEPS_GRAD = re.compile(r"open|tqdm|Temporary|record_function|profile|stream|state_dict_type")


def branch(it: Interpreter, node: ast.If) -> Exit:
    test, holds = condition(it, node.test)
    if holds is not None:
        note_fallback(it, test, it.site(node))
        return it.execute(node.body if holds else node.orelse)
    since, start = next(clock), len(it.collectives)
    for name, before in it.frame.carried.items():  # the test may be there to skip the first pass
        if it.frame.scope.names.get(name) is before:
            bind(it, name, UNKNOWN)
    breaks = it.frame.breaks

    def side(holds: bool) -> Exit:
        if not test.varies:  # otherwise both sides run, on different ranks
            it.turn(node, holds)
        with it.setting(on_some_ranks=True) if test.varies == "rank" else contextlib.nullcontext():
            return it.execute(node.body if holds else node.orelse)

    first = it.attempt(lambda: side(True))
    middle, may_break = len(it.collectives), it.frame.breaks > breaks
    second = it.attempt(lambda: side(False)) if node.orelse else Attempt(None, {})
    if bool(first.result) != bool(second.result) and not test.varies:
        it.turn(node, not first.result)
    flags = _flags_set_in(it, first.changes | second.changes) if test.varies else []
    exit = _rejoin(it, first, second, since)
    if exit is None:
        _keep_default(it, node.test, first)
        _keep_periodic_eval(it, node, first.changes)
    if test.varies:
        for name in flags:
            if isinstance(it.frame.scope.names.get(name), Unknown):
                bind(it, name, unknown(test.varies))
        first_exit: Exit = first.result or ("break" if may_break and not node.orelse else None)
        sides = it.collectives[start:middle], it.collectives[middle:]
        divergence = Divergence(it.site(node), test, sides, (first_exit, second.result), len(it.collectives))
        if first_exit == second.result or "raise" in divergence.exits:
            it.tell("divergence", divergence)
        else:
            it.frame.divergences.append(divergence)
    return exit


def _rejoin(it: Interpreter, first: Attempt, second: Attempt, since: int) -> Exit:
    for (exit, changes), (other_exit, other_changes) in ((first, second), (second, first)):
        if exit == "raise":
            it.apply(other_changes.values())
            return other_exit
        if exit == "return" and other_exit != "return":
            # The side that returns leaves no local variables behind, but the caller sees what it did to objects.
            names = it.frame.scope.names
            for place in [place for place, change in changes.items() if change.slots is names]:
                del changes[place]
            changes.update({place: change for place, change in other_changes.items() if change.slots is names})
    it.merge(first.changes, second.changes, since)
    # If both sides leave, the nearer exit counts. "break" and "continue" sort before "return".
    return min(first.result, second.result) if first.result and second.result else None


def _keep_default(it: Interpreter, test: ast.expr, taken: Attempt) -> None:
    """After `if state is None: state = torch.zeros(...)`, the default is the case to check."""
    if isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Is) and isinstance(test.left, ast.Name):
        default = taken.changes.get((id(it.frame.scope.names), test.left.id))
        if default and taken.result is None and any(tensor.device == CPU for tensor in tensors_in(default.value)):
            bind(it, test.left.id, default.value)


def _keep_periodic_eval(it: Interpreter, node: ast.If, changes: Changes) -> None:
    """`if step % 100 == 0:` is sure to be taken some time, and the mode that it leaves a model in lasts."""
    tested = getattr(node.test, "left", None)
    if isinstance(tested, ast.BinOp) and isinstance(tested.op, ast.Mod) and not node.orelse:
        it.apply(change for change in changes.values() if change.key == "eval")


def _flags_set_in(it: Interpreter, changes: Changes) -> list[str]:
    """The yes-or-no variables that a branch sets. If only some ranks take it, they differ between ranks."""
    names = it.frame.scope.names
    changed = ((name, value) for slots, name, value in changes.values() if slots is names)
    return [name for name, value in changed if bool in (type(constant(value)), type(constant(names.get(name))))]


def loop(it: Interpreter, node: ast.For | ast.AsyncFor | ast.While) -> Exit:
    if isinstance(node, ast.While):
        row = containers.ANYTHING
    else:
        row = containers.items_of(it, it.evaluate(node.iter), node.iter)
    unrolled = row.exact and len(row.items) <= (MAX_UNROLLED if it.deep else 1) and it.budget > 0
    start, waiting = len(it.collectives), len(it.frame.divergences)
    it.loops.append(it.site(node))
    it.frame.loops += not unrolled
    breaks, carried = it.frame.breaks, it.frame.carried
    if unrolled:
        for value in row.items:
            it.budget -= len(node.body) if len(it.loops) > 1 else 0
            if _iterate(it, node, value) in ("break", "return", "raise"):
                break
    else:
        _repeat(it, node, row)
    it.frame.loops -= not unrolled
    it.frame.breaks, it.frame.carried = breaks, carried
    it.loops.pop()
    if row.items and row.items[0] is containers.UNEVEN:
        it.tell("uneven_loop", it.site(node), it.collectives[start:])
    for divergence in it.frame.divergences[waiting:]:
        leaves_loop = "break" in divergence.exits or "return" in divergence.exits
        divergence.position = start if leaves_loop else divergence.position
        if "return" not in divergence.exits:
            divergence.skipped = it.collectives[divergence.position :]
            it.frame.divergences.remove(divergence)
            it.tell("divergence", divergence)
    return None if not node.orelse else _execute_or_skip(it, node.orelse)


def _repeat(it: Interpreter, node: Any, row: Row) -> None:
    """Walk a loop's body once for all of its passes. The loop is assumed to run at least once."""
    names = it.frame.scope.names
    assigned = set(_assigned(node.body))
    changing = [name for name in assigned if isinstance(names.get(name), Const)]
    it.frame.carried = {name: names[name] for name in assigned if isinstance(names.get(name), Tensor)}
    for name in changing:
        bind(it, name, UNKNOWN)
    changes = it.attempt(lambda: _iterate(it, node, containers.element(row))).changes.values()
    it.apply(changes)
    if it.deep and len(it.loops) <= 2 and any(change.key == "eval" and change.value for change in changes):
        # A second pass starts in the eval mode that the first one left. Each level of nesting would double the work.
        _iterate(it, node, containers.element(row))
    for name in changing:
        if isinstance(names.get(name), Const):
            bind(it, name, UNKNOWN)


def _iterate(it: Interpreter, node: Any, value: Value) -> Exit:
    if isinstance(node, ast.While):
        it.evaluate(node.test)
    else:
        it.assign(node.target, value)
    return it.execute(node.body)


def _assigned(block: list[Any]) -> Iterator[str]:
    for statement in statements_in(block):
        for target in targets_of(statement):
            yield from (name.id for name in getattr(target, "elts", [target]) if isinstance(name, ast.Name))


def _execute_or_skip(it: Interpreter, block: list[ast.stmt]) -> Exit:
    since = next(clock)
    _rejoin(it, it.attempt(lambda: it.execute(block)), Attempt(None, {}), since)
    return None


def try_statement(it: Interpreter, node: ast.Try) -> Exit:
    exit = it.execute(node.body) or it.execute(node.orelse)
    for handler in node.handlers:
        if exit is None:
            _execute_or_skip(it, handler.body)
        else:
            exit = it.execute(handler.body)
    return it.execute(node.finalbody) or exit


def with_statement(it: Interpreter, node: ast.With | ast.AsyncWith) -> Exit:
    settings: dict[str, Value | SourceNode | None] = {}
    for item in node.items:
        manager = it.evaluate(item.context_expr)
        if isinstance(manager, Context):
            settings[manager.setting] = manager.value
        elif isinstance(manager, Device):
            settings["default_device"] = manager
        elif not _KEEPS_GRAD.search(ast.unparse(item.context_expr) if it.deep else ""):
            settings = {"grad": UNKNOWN, "autocast": UNKNOWN} | settings
        if item.optional_vars:
            it.assign(item.optional_vars, manager if isinstance(manager, Object) else UNKNOWN)
    with it.setting(**settings):
        return it.execute(node.body)


def match(it: Interpreter, node: ast.Match) -> Exit:
    it.evaluate(node.subject)
    since = next(clock)

    def case(number: int) -> None:
        it.turn(node, number)
        it.execute(node.cases[number].body)

    for _, changes in [it.attempt(functools.partial(case, number)) for number in range(len(node.cases))]:
        it.merge(changes, {}, since)
    return None
