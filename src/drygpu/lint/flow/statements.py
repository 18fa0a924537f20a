"""One function for each kind of statement that does not branch."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

from drygpu.idioms import MOVES
from drygpu.lint.flow import containers, control, modules
from drygpu.lint.flow.definitions import Class, External, Function, Import, Scope
from drygpu.lint.flow.events import Assignment, Call, Exit
from drygpu.lint.flow.expressions import combine, condition
from drygpu.lint.flow.interpreter import Interpreter, VisibleDevices
from drygpu.lint.flow.names import bind, refine, set_attribute
from drygpu.lint.flow.placed import CPU, SURE, Module, Object, Origin, Part, Tensor
from drygpu.lint.flow.values import NONE, UNKNOWN, Mapping, Sequence, Slots, Value, constant
from drygpu.lint.source import SourceNode, last_name, targets_of

_EXITS = ("exit", "quit", "_exit", "abort")


def assign(it: Interpreter, target: ast.expr, value: Value) -> None:
    if type(target) is ast.Name:
        bind(it, target.id, value)
    elif isinstance(target, (ast.Tuple, ast.List)):
        for part, item in zip(target.elts, containers.unpack(it, value, len(target.elts)), strict=True):
            assign(it, part, item)
    elif isinstance(target, ast.Starred):
        assign(it, target.value, UNKNOWN)
    elif isinstance(target, ast.Attribute):
        _assign_attribute(it, target, value)
    elif isinstance(target, ast.Subscript):
        _assign_item(it, target, value)


def _assign_attribute(it: Interpreter, target: ast.Attribute, value: Value) -> None:
    owner = it.evaluate(target.value)
    if isinstance(value, Module) and isinstance(owner, Tensor) and (module := modules.as_module(it, owner, value.site)):
        refine(it, target.value, owner := module)
    if owner is UNKNOWN and isinstance(target.value, ast.Name) and value.varies:  # args.rank = ...
        refine(it, target.value, owner := Object(it.site(target)))
    if isinstance(owner, Object):
        set_attribute(it, owner, target.attr, value, it.site(target))
        if isinstance(owner, Module) and target.attr == "weight":
            _adopt_weight(it, owner, value)
    elif isinstance(owner, Tensor) and target.attr == "data":
        owner.device = value.device if isinstance(value, Tensor) else None
        layer = owner.layer
        if layer and isinstance(target.value, ast.Attribute):
            owner.origin = Origin("weight", it.site(target), layer)
            it.store(layer.attributes, target.value.attr, owner)
            _adopt_weight(it, layer, value)
        elif layer and owner.device != layer.device:  # moved by hand, one parameter at a time
            modules.relocate(it, layer, None, None)
    elif isinstance(value, Module):
        _assign_inside(it, owner, value, it.site(target))


def _adopt_weight(it: Interpreter, layer: Module, weight: Value) -> None:
    """A new layer that is given the weight of an old one is wherever that weight is."""
    if layer.weighted and layer.device == CPU and not (isinstance(weight, Tensor) and weight.device == CPU):
        it.store(layer.state, "device", None)


def _assign_inside(it: Interpreter, owner: Value, layer: Module, site: SourceNode) -> None:
    """`model.classifier[6] = layer`, where the insides of `model` are not known."""
    root = site.node.value
    while owner is UNKNOWN and isinstance(root, (ast.Attribute, ast.Subscript)):
        root = root.value
        owner = it.evaluate(root) if isinstance(root, (ast.Name, ast.Attribute)) else UNKNOWN
    if isinstance(owner, (Part, Tensor)):
        modules.insert(it, owner, layer, site)
    else:
        modules.escape(it, [layer])


def _assign_item(it: Interpreter, target: ast.Subscript, value: Value) -> None:
    container, key = it.evaluate(target.value), it.evaluate(target.slice)
    if isinstance(container, Module):
        name = constant(key)
        if isinstance(name, str):
            it.store(container.attributes, name, value)
        previous = containers.item(it, container, key, target)
        containers.set_item(it, container, key, value)
        it.tell("assignment", Assignment(it.site(target), container, "", value, previous))
    elif isinstance(container, (Sequence, Mapping)):
        containers.set_item(it, container, key, value)
    elif isinstance(container, Tensor):
        if container.evidence < SURE:  # a batch, of which one part has been replaced
            refine(it, target.value, UNKNOWN)
        elif isinstance(value, Tensor):
            container.graph |= value.graph
    elif isinstance(value, Module):
        _assign_inside(it, container, value, it.site(target))
    elif isinstance(container, External) and constant(key) == "CUDA_VISIBLE_DEVICES":
        numbers = constant(value) if isinstance(constant(value), str) else None
        it.remember(visible_devices=VisibleDevices(numbers, it.site(target)))


def _assignment(it: Interpreter, node: ast.Assign | ast.AnnAssign) -> None:
    if node.value is not None:
        value = it.evaluate(node.value)
        for target in targets_of(node):
            assign(it, target, value)


def _augmented(it: Interpreter, node: ast.AugAssign) -> None:
    old, more = it.evaluate(node.target), it.evaluate(node.value)
    if isinstance(old, (Sequence, Module)) and "row" in old.state and isinstance(node.op, ast.Add):
        containers.container_method(it, old, "extend", Call("", it.site(node), [more]))
        return
    new = combine(it, node.op, old, more, node)
    if isinstance(more, Tensor) and not isinstance(old, Tensor):
        it.tell("accumulation", more, it.site(node))
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        new.role = old.role
    assign(it, node.target, new)


def _expression(it: Interpreter, node: ast.Expr) -> Exit:
    if type(node.value) is ast.Constant:
        return None
    for part in node.value.elts if type(node.value) is ast.Tuple else [node.value]:
        value = it.evaluate(part)
        name = last_name(part) if type(part) is ast.Call else ""
        moved = getattr(getattr(part, "func", None), "value", None)
        if name in MOVES and moved and isinstance(value, Tensor):
            # Right for a module. For a tensor it is a bug, whose consequences need no findings of their own.
            it.tell("discarded", value, it.site(part))
            refine(it, moved, value)
    return "raise" if name in _EXITS else None


def _break(it: Interpreter, node: ast.Break) -> Exit:
    it.frame.breaks += 1
    return "break"


def _return(it: Interpreter, node: ast.Return) -> Exit:
    it.frame.returned.append(it.evaluate(node.value) if node.value else NONE)
    return "return"


def function_of(node: ast.FunctionDef | ast.AsyncFunctionDef, scope: Scope, owner: Class | None = None) -> Function:
    return Function(node, scope, tuple(map(last_name, node.decorator_list)), owner)


def _function(it: Interpreter, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
    bind(it, node.name, function_of(node, it.frame.scope))


def class_of(node: ast.ClassDef, scope: Scope) -> Class:
    cls = Class(node, scope, Slots())
    for item in node.body:
        if isinstance(item, (ast.FunctionDef, ast.AsyncFunctionDef)):
            method = function_of(item, scope, cls)
            if not {"setter", "deleter", "overload"}.intersection(method.decorators):
                cls.members[item.name] = method
        elif isinstance(item, ast.Assign):
            cls.members.update({last_name(target): UNKNOWN for target in item.targets})
    return cls


def _class(it: Interpreter, node: ast.ClassDef) -> None:
    bind(it, node.name, class_of(node, it.frame.scope))


def _import(it: Interpreter, node: ast.Import) -> None:
    for alias in node.names:
        module = alias.name if alias.asname else alias.name.partition(".")[0]
        bind(it, alias.asname or module, Import(it.frame.scope.source, module))


def _import_from(it: Interpreter, node: ast.ImportFrom) -> None:
    scope = it.frame.scope
    for alias in node.names:
        if alias.name == "*":
            scope.stars += (Import(scope.source, node.module or "", node.level),)
        else:
            bind(it, alias.asname or alias.name, Import(scope.source, node.module or "", node.level, alias.name))


def _declaration(it: Interpreter, node: ast.Global | ast.Nonlocal) -> None:
    it.frame.scope.outer_names |= set(node.names)


def _assertion(it: Interpreter, node: ast.Assert) -> None:
    # What fails an assertion here was set by code that is not followed, such as a hook.
    for name in ast.walk(node.test) if condition(it, node.test)[1] is False else ():
        if isinstance(name, ast.Name | ast.Attribute) and it.evaluate(name) is NONE:
            refine(it, name, UNKNOWN)


def _deletion(it: Interpreter, node: ast.Delete) -> None:
    for target in node.targets:
        assign(it, target, UNKNOWN)


STATEMENTS: dict[type, Callable[[Interpreter, Any], Exit]] = {
    ast.AnnAssign: _assignment,
    ast.Assert: _assertion,
    ast.Assign: _assignment,
    ast.AugAssign: _augmented,
    ast.Break: _break,
    ast.ClassDef: _class,
    ast.Continue: lambda it, node: "continue",
    ast.Delete: _deletion,
    ast.Expr: _expression,
    ast.If: control.branch,
    ast.Import: _import,
    ast.ImportFrom: _import_from,
    ast.Match: control.match,
    ast.Raise: lambda it, node: "raise",
    ast.Return: _return,
    **dict.fromkeys((ast.FunctionDef, ast.AsyncFunctionDef), _function),
    **dict.fromkeys((ast.Global, ast.Nonlocal), _declaration),
    **dict.fromkeys((ast.For, ast.AsyncFor, ast.While), control.loop),
    **dict.fromkeys((ast.Try, getattr(ast, "TryStar", ast.Try)), control.try_statement),
    **dict.fromkeys((ast.With, ast.AsyncWith), control.with_statement),
}
