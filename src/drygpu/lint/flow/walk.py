"""Where walks start: a file's top level, then each module class and function that its program did not reach."""

from __future__ import annotations

import ast
import bisect
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from drygpu.lint.flow import calls, modules, signs, statements
from drygpu.lint.flow.devices import FIRST
from drygpu.lint.flow.events import Call
from drygpu.lint.flow.expressions import EXPRESSIONS
from drygpu.lint.flow.interpreter import Exit, Interpreter, Listener
from drygpu.lint.flow.names import is_module_class
from drygpu.lint.flow.project import Project
from drygpu.lint.flow.statements import STATEMENTS
from drygpu.lint.flow.values import (
    GUESS,
    HOME,
    PLACED,
    SURE,
    UNKNOWN,
    Class,
    Const,
    Function,
    Module,
    Object,
    Scope,
    Tensor,
    Value,
)
from drygpu.lint.source import Site, Source

_RELEVANT = ("torch", "cuda", ".to(", ".module", "accelerat", "lightning", "__main__")
_PROGRAM = (".backward(", "Parallel(", "DDP(", "init_process_group(", "DataLoader(", ".cuda(")
_STEP = re.compile(r"forward$|(training|validation|test|predict)_step$")
_BEFORE_THE_MOVE = re.compile(r"init|reset|load|build|setup|configure|create|make|convert|tie|resize")


class Walk(Interpreter):
    def evaluate(self, node: ast.expr) -> Value:
        handler = EXPRESSIONS.get(type(node))
        return handler(self, node) if handler else UNKNOWN

    def execute(self, block: list[ast.stmt]) -> Exit:
        self.fuel -= len(block)
        for statement in block:
            handler = STATEMENTS.get(type(statement))
            exit = handler and handler(self, statement)
            if exit:
                return exit
        return None

    def assign(self, target: ast.expr, value: Value) -> None:
        statements.assign(self, target, value)

    def call(self, callee: Value, call: Call) -> Value:
        return calls.invoke(self, callee, call)


def new_project(contents: Mapping[Path, bytes]) -> Project:
    return Project(_import, contents)


def is_program(text: str) -> bool:
    """Whether a text trains or runs a model, and so is worth following deeply."""
    return any(sign in text for sign in _PROGRAM) or ("__main__" in text and ("device" in text or "cuda" in text))


def walk_file(project: Project, source: Source, listen: Callable[[Interpreter], Listener]) -> None:
    lines: list[int] | None = []
    if is_program(source.text):
        lines = None
    elif any(word in source.text for word in _RELEVANT):
        lines = signs.lines_with_signs(source.text, lambda level, module: project.cpu_helpers(source, level, module))
    if lines == []:
        source.check_syntax()
    else:
        _FileWalker(project, source, listen, lines).walk()


def _import(project: Project, scope: Scope) -> None:
    scope.names["__name__"] = Const("imported")
    Walk(project, scope, deep=False).execute(scope.source.tree.body)


class _FileWalker:
    def __init__(
        self, project: Project, source: Source, listen: Callable[[Interpreter], Listener], signs: list[int] | None
    ) -> None:
        self.project, self.source, self.listen, self.signs = project, source, listen, signs
        self.scope = Scope(source)
        self.scope.names["__name__"] = Const("__main__")
        self.is_program = is_program(source.text)
        self.top = self._start(deep=self.is_program or "cuda" in source.text or "device" in source.text)
        self.top.world["current_device"] = FIRST
        self.visits = self.top.visits

    def walk(self) -> None:
        # Imported modules are shared between files, so what this one does to them is undone.
        self.top.attempt(self._walk_all)

    def _has_sign(self, node: Any) -> bool:
        if self.signs is None:
            return True
        following = bisect.bisect_left(self.signs, node.lineno)
        return following < len(self.signs) and self.signs[following] <= node.end_lineno

    def _walk_all(self) -> None:
        self.top.execute(self.source.tree.body)
        self.top.listener.tell("finish", None)
        definitions = list(filter(self._has_sign, _definitions(self.source.tree.body)))
        for node in definitions:  # in a script, a later function tends to call the earlier ones
            if isinstance(node, ast.ClassDef) and not self.is_program:
                self._class(node)
        for node in reversed(definitions):
            if not isinstance(node, ast.ClassDef):
                self._function(statements.function_of(node, self.scope))
        for node in reversed(definitions):
            if isinstance(node, ast.ClassDef) and self.is_program:
                self._class(node)

    def _start(self, *, deep: bool) -> Walk:
        it = Walk(self.project, self.scope, deep=deep)
        it.listener = self.listen(it)
        return it

    def _run(self, entry: Callable[[Walk], Any], *, deep: bool) -> None:
        it = self._start(deep=deep)
        it.world.update(self.top.world, current_device=None)

        def walk() -> None:
            entry(it)
            it.listener.tell("finish", None)

        it.attempt(walk)
        self.visits.update(it.visits)

    def _function(self, function: Function) -> None:
        if function.node not in self.visits and self._has_sign(function.node):
            deep = self.is_program and is_program(function.site.lines)
            self._run(lambda it: self._enter(it, function, []), deep=deep)
        self._nested(function)

    def _nested(self, function: Function) -> None:
        """Functions and classes inside a function, which were not reached. Its variables are not known to them."""
        node = function.node
        if isinstance(node, ast.Lambda) or not self._has_sign(node) or not any(_definitions(node.body)):
            return
        outer, self.scope = self.scope, Scope(self.source, self.scope)
        for name in ast.walk(node):
            if isinstance(name, ast.arg) or (isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store)):
                self.scope.names[name.arg if isinstance(name, ast.arg) else name.id] = UNKNOWN
        for inner in _definitions(node.body):
            if isinstance(inner, ast.ClassDef):
                self._class(inner)
            else:
                self._function(statements.function_of(inner, self.scope))
        self.scope = outer

    def _enter(self, it: Walk, function: Function, arguments: list[Value]) -> None:
        calls.follow(it, function, Call("", function.site, arguments, open=True))

    def _class(self, node: ast.ClassDef) -> None:
        cls = self.scope.names.get(node.name)
        if not (isinstance(cls, Class) and cls.node is node):
            cls = statements.class_of(node, self.scope)
        methods = [method for method in cls.members.values() if isinstance(method, Function)]
        if methods:
            deep = self.is_program and is_program(Site(self.source, node).lines)
            self._run(lambda it: self._instance(it, cls, methods), deep=deep)
        for method in methods:
            self._nested(method)

    def _instance(self, it: Walk, cls: Class, methods: list[Function]) -> None:
        """Make an instance from unknown arguments, put it on a GPU if it is a module, and call its methods."""
        site = Site(self.source, cls.node)
        alone = (self.source.path, cls.node.lineno) not in self.project.exercised and is_module_class(it, cls)
        pending = [method for method in methods if alone or method.node not in self.visits]
        if not (alone and any(method.name == "__init__" and self._has_sign(method.node) for method in methods)):
            inherits = alone and self.signs is not None and cls.node.lineno in self.signs
            pending = [method for method in pending if inherits or self._has_sign(method.node)]
        if self.signs is not None:
            pending = [method for method in pending if method.name != "_init_weights"]
        if not pending:
            return
        it.alone = alone
        instance = calls.instantiate(it, cls, Call("", site, [], open=True), always=True)
        if not isinstance(instance, Object):
            instance = Object("", site, cls)
        _forget_changing(instance, site)
        pending.sort(key=lambda method: not _STEP.match(method.name))
        for method in pending:
            if method.node not in it.visits or _STEP.match(method.name):
                it.fuel = max(it.fuel, 400)
                it.attempt(lambda: self._method(it, instance, method))  # noqa: B023

    def _method(self, it: Walk, instance: Object, method: Function) -> None:
        if "staticmethod" in method.decorators or "classmethod" in method.decorators:
            self._enter(it, method, [])
        elif not isinstance(instance, Module):
            self._enter(it, method.bound(instance), [])
        elif _BEFORE_THE_MOVE.search(method.name) or not it.alone:
            modules.relocate(it, instance, None, None)
            self._enter(it, method.bound(instance), [])
        else:
            if not any(part.noted("moved") and part.device and part.device.is_gpu for part in instance.tree()):
                modules.relocate(it, instance, HOME, instance.site)
            is_step = bool(_STEP.match(method.name))
            it.calling = [instance] if is_step else []
            self._enter(it, method.bound(instance), list(_inputs(method)) if is_step else [])
            it.calling = []


def _inputs(method: Function) -> Iterator[Value]:
    """The arguments of `forward`: whichever are tensors are on the module's device, but for lengths and sizes."""
    for number, parameter in enumerate((method.node.args.posonlyargs + method.node.args.args)[1:]):
        annotation = ast.unparse(parameter.annotation) if parameter.annotation else ""
        if re.search(r"len|size|shape|grid|idx|count|split", parameter.arg) or (
            annotation and "Tensor" not in annotation
        ):
            yield UNKNOWN
        elif re.fullmatch(r"(Optional\[)?(torch\.)?\w*Tensor(\]| \| None)?", annotation):
            yield Tensor(HOME, evidence=SURE)
        else:
            yield Tensor(HOME, evidence=PLACED if number == 0 and not annotation else GUESS)


def _forget_changing(instance: Object, site: Site) -> None:
    """Methods may be called in any order, so an attribute that is set in several places has no one value."""
    counts: dict[str, int] = {}
    for name in re.findall(r"\bself\.(\w+)(?:\[.*\])?(?::.*)? *[-+|]?=(?!=)", site.lines):
        counts[name] = counts.get(name, 0) + 1
    for name, value in instance.attributes.items():
        if (
            counts.get(name, 0) > 1
            and not (isinstance(value, Module) or getattr(value, "role", None))
            and not _set_only_in_init(instance, name)
        ):
            instance.attributes[name] = UNKNOWN


def _set_only_in_init(instance: Object, name: str) -> bool:
    others = (
        (method for method in instance.cls.members.values() if isinstance(method, Function)) if instance.cls else ()
    )
    pattern = re.compile(rf"\bself\.{name}(?:\[.*\])? *[-+|]?=(?!=)")
    return not any(pattern.search(method.site.lines) for method in others if method.name != "__init__")


def _definitions(block: list[Any]) -> Iterator[Any]:
    for statement in block:
        if isinstance(statement, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            yield statement
        elif not isinstance(statement, (ast.Expr, ast.Assign, ast.ImportFrom)):
            for part in ("body", "orelse", "handlers", "finalbody"):
                yield from _definitions(getattr(statement, part, []))
