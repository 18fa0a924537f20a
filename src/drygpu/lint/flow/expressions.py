"""One function for each kind of expression."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

from drygpu.idioms import COMPARISONS, GPU_SWITCHES, GPU_TEMPLATES
from drygpu.lint.flow import containers, distributed, tensors
from drygpu.lint.flow.calls import evaluate_call
from drygpu.lint.flow.conventions import by_name
from drygpu.lint.flow.definitions import Class, External, Function, Scope
from drygpu.lint.flow.devices import numbered_gpu
from drygpu.lint.flow.interpreter import Interpreter
from drygpu.lint.flow.joins import MAX_ITEMS, join
from drygpu.lint.flow.names import attribute, look_up
from drygpu.lint.flow.objects import Parameters
from drygpu.lint.flow.placed import GUESS, Device, Module, Object, Tensor, varies_in
from drygpu.lint.flow.values import (
    FALSE,
    NONE,
    SEVERAL,
    TRUE,
    UNKNOWN,
    Assumed,
    Const,
    Mapping,
    Rank,
    Row,
    Sequence,
    Unknown,
    Value,
    clock,
    constant,
    is_none,
    unknown,
)
from drygpu.lint.source import SourceNode, last_name

MAX_UNROLLED = 4  # the most items of a loop that are walked one by one; it is small because nested loops multiply
_MAX_WRITTEN_ITEMS = 4 * MAX_ITEMS  # of a list or dict that is written out; it bounds the work on long tables


def condition(it: Interpreter, node: ast.expr) -> tuple[Value, bool | None]:
    """The value of a test, and whether it holds, if that is known."""
    value = it.evaluate(node)
    if isinstance(value, Const):
        return value, bool(value.value)
    if value is UNKNOWN and it.deep and isinstance(node, (ast.Name, ast.Attribute)):
        switch = GPU_SWITCHES.get(last_name(node).lower())
        return (value, None) if switch is None else (Assumed(switch), switch)
    if isinstance(value, External):
        return value, True if value.name == "typing.TYPE_CHECKING" else None
    if value is SEVERAL or isinstance(value, (Device, Function, Class)):
        return value, True
    return value, None


def note_fallback(it: Interpreter, test: Value, site: SourceNode) -> None:
    if isinstance(test, Assumed) and site.mentions("cpu") and site.source.mentions("is_available"):
        it.remember(cpu_fallback=site)


def _constant(it: Interpreter, node: ast.Constant) -> Value:
    value = node.value
    return NONE if value is None else TRUE if value is True else FALSE if value is False else Const(value)


def _name(it: Interpreter, node: ast.Name) -> Value:
    value = it.frame.scope.names.get(node.id)
    if type(value) is Tensor or value is UNKNOWN:
        return value
    value = look_up(it, node.id)
    # After `if parallel: model = DataParallel(model)` the variable holds the wrapper, but not under `if not parallel`.
    while it.path and isinstance(value, Module) and value.inner and not it.can_follow(value.site):
        value = value.inner
    return value


def _attribute(it: Interpreter, node: ast.Attribute) -> Value:
    owner = it.evaluate(node.value)
    return attribute(it, owner.known_module or owner, node.attr, node)


def _subscript(it: Interpreter, node: ast.Subscript) -> Value:
    container, key = it.evaluate(node.value), it.evaluate(node.slice)
    if isinstance(container, Tensor):
        return tensors.index(it, container, key, node)
    if isinstance(container, External):
        return distributed.environment_variable(key, it.site(node)) if container.name == "os.environ" else UNKNOWN
    found = containers.item(it, container, key, node)
    return by_name(it, constant(key), it.site(node)) if found is UNKNOWN and type(constant(key)) is str else found


def _slice(it: Interpreter, node: ast.Slice) -> Value:
    bounds = [it.evaluate(bound) for bound in (node.lower, node.upper, node.step) if bound]
    return unknown("data" if varies_in(bounds) else None)


def combine(it: Interpreter, op: ast.operator, left: Value, right: Value, node: Any) -> Value:
    if (isinstance(left, Tensor) or isinstance(right, Tensor)) and not (
        isinstance(left, Sequence) or isinstance(right, Sequence) or isinstance(constant(left), str)
    ):
        return tensors.arithmetic(it, op, left, right, it.site(node))
    if left is UNKNOWN and right is UNKNOWN:
        return UNKNOWN
    if constant(left) in GPU_TEMPLATES:
        return numbered_gpu(it, right, node)
    if isinstance(left, Sequence) or isinstance(right, Sequence) or isinstance(left, Parameters):
        return _combine_lists(it, op, left, right)
    if isinstance(op, ast.Mod) and isinstance(left, Rank):
        return Rank("local")
    if isinstance(op, ast.Add) and isinstance(node, ast.BinOp):
        for rank, offset in ((left, node.right), (right, node.left)):
            is_product = isinstance(offset, ast.BinOp) and isinstance(offset.op, ast.Mult)
            if is_product and isinstance(rank, Rank) and rank.scope == "local":
                return Rank("global", it.site(node))  # node * gpus_per_node + local_rank
    return unknown(left.varies or right.varies)


def _combine_lists(it: Interpreter, op: ast.operator, left: Value, right: Value) -> Value:
    rows = [_spread(it, left), _spread(it, right)]
    if isinstance(op, ast.Add):
        row = containers.extended(*rows)
        return Sequence(row.items, row.exact and not it.frame.loops)
    if isinstance(op, ast.Mult):
        return Sequence(rows[0 if isinstance(left, Sequence) else 1].items, exact=False)
    return UNKNOWN


def _spread(it: Interpreter, value: Value) -> Row:
    """What a value adds to a new list. A module's parameters stay whole, so that an optimizer can tell their owner."""
    return Row((value,), False) if isinstance(value, Parameters) else containers.items_of(it, value)


def _binary(it: Interpreter, node: ast.BinOp) -> Value:
    return combine(it, node.op, it.evaluate(node.left), it.evaluate(node.right), node)


def _unary(it: Interpreter, node: ast.UnaryOp) -> Value:
    if isinstance(node.op, ast.Not):
        value, holds = condition(it, node.operand)
        return unknown(value.varies) if holds is None else type(value)(not holds) if isinstance(value, Const) else FALSE
    value = it.evaluate(node.operand)
    if isinstance(value, Tensor):
        return value.but(mark=None)
    if isinstance(node.op, ast.USub) and isinstance(constant(value), (int, float)):
        return Const(-constant(value))
    return unknown(value.varies)


def _boolean(it: Interpreter, node: ast.BoolOp) -> Value:
    decides = isinstance(node.op, ast.Or)
    undecided: list[Value] = []
    for operand in node.values:
        value, holds = condition(it, operand)
        if holds is None:
            undecided.append(value)
        elif holds is decides:
            if not undecided or (isinstance(value, Const) and isinstance(value.value, bool)):
                return value
            undecided.append(value)
            break
    if len(undecided) < 2:
        return undecided[0] if undecided else value
    if any(isinstance(option, Device) for option in undecided):
        return Device("some")
    return unknown(varies_in(undecided))


def _compare(it: Interpreter, node: ast.Compare) -> Value:
    left = it.evaluate(node.left)
    others = [it.evaluate(other) for other in node.comparators]
    op, right = node.ops[0], others[0]
    if isinstance(op, (ast.Is, ast.IsNot)):
        is_tensor = isinstance(left, Tensor) and left.device is not None and left.evidence > GUESS and it.deep
        if is_none(right) and (is_tensor or isinstance(left, (Const, Object, Device, Sequence, Mapping, Function))):
            return TRUE if is_none(left) == isinstance(op, ast.Is) else FALSE
        return UNKNOWN
    compare = COMPARISONS.get(type(op)) if len(others) == 1 else None
    if compare and (isinstance(left, Tensor) or isinstance(right, Tensor)):
        return tensors.arithmetic(it, op, left, right, it.site(node))
    if compare and isinstance(right, Const):
        if left is SEVERAL and (right.value in (0, 1) or (right.value == 2 and isinstance(op, (ast.GtE, ast.Lt)))):
            return Assumed(compare(2, right.value))
        if isinstance(left, Rank) and (right.value == -1 or (right.value == 0 and isinstance(op, (ast.GtE, ast.Lt)))):
            return UNKNOWN  # a rank of -1 stands for "not distributed", on every process alike
        if isinstance(left, Const):
            are_ordered = type(left.value) is type(right.value) and isinstance(left.value, (int, float, str))
            if are_ordered or isinstance(op, (ast.Eq, ast.NotEq)):
                return type(left)(compare(left.value, right.value))
    return unknown(left.varies or right.varies)


def _conditional(it: Interpreter, node: ast.IfExp) -> Value:
    test, holds = condition(it, node.test)
    if holds is not None:
        note_fallback(it, test, it.site(node))
        return it.evaluate(node.body if holds else node.orelse)
    since = next(clock)

    def side(holds: bool, part: ast.expr) -> Value:
        if not test.varies:
            it.turn(node, holds)
        it.reach(part)
        return it.evaluate(part)

    first, first_changes = it.attempt(lambda: side(True, node.body))
    second, second_changes = it.attempt(lambda: side(False, node.orelse))
    it.merge(first_changes, second_changes, since)
    result = join(first, second, since)
    return unknown(test.varies) if test.varies and isinstance(result, Unknown) else result


def _sequence(it: Interpreter, node: ast.List | ast.Tuple | ast.Set) -> Value:
    items: list[Value] = []
    exact = len(node.elts) <= MAX_ITEMS
    if not exact and _is_literal(node.elts[0]) and _is_literal(node.elts[-1]):
        return Sequence.of(UNKNOWN)  # a table of data, which can be very long
    for element in node.elts:
        if type(element) is ast.Starred:
            row = _spread(it, it.evaluate(element.value))
            items += row.items
            exact = exact and row.exact
        else:
            items.append(it.evaluate(element))
    if len(node.elts) > MAX_ITEMS:
        kept: list[Value] = [item for item in items if isinstance(item, (Module, Tensor))]
        items = kept[:_MAX_WRITTEN_ITEMS] or [UNKNOWN]
    return Sequence(tuple(items), exact)


def _is_literal(node: ast.expr) -> bool:
    return type(node) is ast.Constant or (isinstance(node, (ast.Tuple, ast.List)) and all(map(_is_literal, node.elts)))


def _dict(it: Interpreter, node: ast.Dict) -> Value:
    entries: dict[Any, Value] = {}
    for key_node, value_node in zip(node.keys, node.values, strict=True):
        key, value = key_node and it.evaluate(key_node), it.evaluate(value_node)
        if key is None:
            entries |= value.entries if isinstance(value, Mapping) else dict.fromkeys((*entries, ...), UNKNOWN)
        elif len(entries) < _MAX_WRITTEN_ITEMS:
            entries[key.value if isinstance(key, Const) else ...] = value
        else:
            entries[...] = UNKNOWN
    return Mapping(entries)


def _comprehension(it: Interpreter, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp) -> Value:
    outer, first = it.frame.scope, node.generators[0]
    source = it.evaluate(first.iter)
    row = containers.items_of(it, source, first.iter)
    is_plain = len(node.generators) == 1 and not first.ifs
    exact = is_plain and row.exact and it.deep and len(row.items) <= MAX_UNROLLED and it.budget > 0
    it.budget -= max(len(row.items) - 1, 0) if exact else 0
    it.frame.scope = Scope(outer.source, outer)
    results = [_produce(it, node, item) for item in (row.items if exact else [containers.element(row)])]
    it.frame.scope = outer
    if isinstance(node, ast.DictComp):
        return Mapping({key.value if exact and isinstance(key, Const) else ...: value for key, value in results})
    takes_all = all(last_name(test) == "requires_grad" for test in first.ifs)
    if isinstance(source, Parameters) and isinstance(node.elt, ast.Name) and takes_all:
        return source
    return Sequence(tuple(value for _, value in results), exact)


def _produce(it: Interpreter, node: Any, item: Value) -> tuple[Value, Value]:
    """The key, if there is one, and the value that a comprehension makes from one item."""
    for number, clause in enumerate(node.generators):
        if number:
            item = containers.element(containers.items_of(it, it.evaluate(clause.iter), clause.iter))
        it.assign(clause.target, item)
        for test in clause.ifs:
            it.evaluate(test)
    if isinstance(node, ast.DictComp):
        return it.evaluate(node.key), it.evaluate(node.value)
    return NONE, it.evaluate(node.elt)


def _formatted(it: Interpreter, node: ast.JoinedStr) -> Value:
    values = [it.evaluate(part.value) for part in node.values if isinstance(part, ast.FormattedValue)]
    if len(node.values) == 2 and getattr(node.values[0], "value", None) == "cuda:":
        return numbered_gpu(it, values[0], node)
    return unknown("rank" if any(isinstance(value, Rank) for value in values) else None)


def _named(it: Interpreter, node: ast.NamedExpr) -> Value:
    value = it.evaluate(node.value)
    it.assign(node.target, value)
    return value


def _yield(it: Interpreter, node: ast.Yield | ast.YieldFrom) -> Value:
    value = it.evaluate(node.value) if node.value else NONE
    it.frame.yielded.append(
        value if isinstance(node, ast.Yield) else containers.element(containers.items_of(it, value))
    )
    return UNKNOWN


EXPRESSIONS: dict[type, Callable[[Interpreter, Any], Value]] = {
    ast.Attribute: _attribute,
    ast.Await: lambda it, node: it.evaluate(node.value),
    ast.BinOp: _binary,
    ast.BoolOp: _boolean,
    ast.Call: evaluate_call,
    ast.Compare: _compare,
    ast.Constant: _constant,
    ast.Dict: _dict,
    ast.IfExp: _conditional,
    ast.JoinedStr: _formatted,
    ast.Lambda: lambda it, node: Function(node, it.frame.scope),
    ast.Name: _name,
    ast.NamedExpr: _named,
    ast.Slice: _slice,
    ast.Subscript: _subscript,
    ast.UnaryOp: _unary,
    **dict.fromkeys((ast.List, ast.Tuple, ast.Set), _sequence),
    **dict.fromkeys((ast.ListComp, ast.SetComp, ast.GeneratorExp, ast.DictComp), _comprehension),
    **dict.fromkeys((ast.Yield, ast.YieldFrom), _yield),
}
