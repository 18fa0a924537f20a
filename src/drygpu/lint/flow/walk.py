"""Where walks start: a file's top level, then each module class and function that its program did not reach."""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from drygpu.findings import Location
from drygpu.idioms import GPU_WORDS
from drygpu.lint.flow import calls, modules, statements
from drygpu.lint.flow.definitions import Class, Function, Import, Scope
from drygpu.lint.flow.devices import FIRST
from drygpu.lint.flow.events import Call, Exit
from drygpu.lint.flow.expressions import EXPRESSIONS
from drygpu.lint.flow.interpreter import SHALLOW_BUDGET, Interpreter
from drygpu.lint.flow.names import is_module_class
from drygpu.lint.flow.placed import GUESS, HOME, PLACED, SURE, Module, Object, Tensor
from drygpu.lint.flow.project import Project
from drygpu.lint.flow.statements import STATEMENTS
from drygpu.lint.flow.values import UNKNOWN, Const, Value
from drygpu.lint.source import DEFINITIONS, Source, SourceNode, statements_in
from drygpu.protocol.site import Site

# Code that trains or runs a model is worth following deeply.
_PROGRAM = r"\.backward\(|Parallel\(|DDP\(|init_process_group\(|DataLoader\(|\.cuda\(|__main__"
_MAY_BE_ON_CPU = re.compile(r"len|size|shape|grid|idx|count|split")
_SETS_ATTRIBUTE = re.compile(r"\bself\.(\w+)(?:\[.*\])?(?::.*)? *[-+|]?=(?!=)")
# The methods that get a batch, and those that may run while the module is still on the CPU.
_STEP = re.compile(r"forward$|(training|validation|test|predict)_step$")
_BEFORE_THE_MOVE = re.compile(r"init|reset|load|build|setup|configure|create|make|convert|tie|resize")

Listen = Callable[[Interpreter], Callable[..., None]]  # gives the function through which a walk tells the rules


class Walk(Interpreter):
    def evaluate(self, node: ast.expr) -> Value:
        handler = EXPRESSIONS.get(type(node))
        return handler(self, node) if handler else UNKNOWN

    def execute(self, block: list[ast.stmt]) -> Exit:
        path, exit = self.path, None
        for statement in block:
            self.reach(statement)
            handler = STATEMENTS.get(type(statement))
            exit = handler(self, statement) if handler else None
            if exit:
                break
        self.path = path
        return exit

    def assign(self, target: ast.expr, value: Value) -> None:
        statements.assign(self, target, value)

    def call(self, callee: Value, call: Call) -> Value:
        return calls.invoke(self, callee, call)


class Usage(NamedTuple):
    """How programs use the project's classes. Where that is known, it replaces the guess from a class alone."""

    exercised: frozenset[Site] = frozenset()  # as in `Project`
    cpu_only: frozenset[Path] = frozenset()  # the files of programs that never use a GPU


class Walked(NamedTuple):
    """What the walks of one file have shown, apart from findings."""

    usage: Usage
    may_use_gpu: bool
    imports: list[Path]
    limits: dict[str, Location]
    lines: int


def walk_file(path: Path, contents: Mapping[Path, Source], usage: Usage, listen: Listen) -> Walked:
    project = Project(_import, contents)
    project.exercised, project.is_cpu_only = set(usage.exercised), path in usage.cpu_only
    source = project.read(path)
    walker = _FileWalker(project, source, listen)
    walker.walk()
    names = [value for value in walker.scope.names.values() if isinstance(value, Import)]
    imports = [file for name in (*names, *walker.scope.stars) for file in project.files_behind(name)]
    imports += [used.path for used in project.sources]
    is_script = source.mentions("__main__") or bool(walker.top.methods)
    # If the top level was seen to run a model, the functions that it never calls are no part of the program.
    places_on_gpu = walker.top.uses_gpu or (walker.uses_gpu and walker.top.methods <= {"__init__"})
    may_use_gpu = places_on_gpu or any(used.mentions(GPU_WORDS) for used in project.sources)
    cpu_only = [used.path for used in project.sources] if is_script and not may_use_gpu else []
    limits = {limit: site.location() for limit, site in project.limits.items()}
    shown = Usage(frozenset(project.exercised), frozenset(cpu_only))
    return Walked(shown, may_use_gpu, imports, limits, source.text.count("\n"))


def _import(project: Project, scope: Scope) -> None:
    scope.names["__name__"] = Const("imported")
    Walk(project, scope, deep=False).execute(scope.source.tree.body)


class _FileWalker:
    def __init__(self, project: Project, source: Source, listen: Listen) -> None:
        self.project, self.source, self.listen = project, source, listen
        self.uses_gpu = False  # in a function that the top level does not call
        self.scope = Scope(source)
        self.scope.names["__name__"] = Const("__main__")
        self.top = self._start(deep=True)
        self.top.is_script, self.top.world.current_device = True, FIRST
        self.visits = self.top.visits

    def walk(self) -> None:
        self.top.execute(self.source.tree.body)
        self.top.tell("finish")
        definitions = _definitions(self.source.tree.body)
        classes = [node for node in definitions if isinstance(node, ast.ClassDef)]
        functions = [node for node in reversed(definitions) if not isinstance(node, ast.ClassDef)]
        # Callers come first. In a program those are the last functions, and in a library the classes.
        self._walk_definitions(functions + classes[::-1] if self.source.mentions(_PROGRAM) else classes + functions)

    def _walk_definitions(self, definitions: list[Any]) -> None:
        for node in definitions:
            if isinstance(node, ast.ClassDef):
                self._class(node)
            else:
                self._function(statements.function_of(node, self.scope))

    def _start(self, *, deep: bool) -> Walk:
        it = Walk(self.project, self.scope, deep=deep)
        it.tell = self.listen(it)
        return it

    def _run(self, entry: Callable[[Walk], Any], *, deep: bool) -> None:
        it = self._start(deep=deep)
        vars(it.world).update(vars(self.top.world), current_device=None)

        def walk() -> None:
            entry(it)
            it.tell("finish")

        it.attempt(walk)
        self.visits.update(it.visits)
        self.uses_gpu |= it.uses_gpu

    def _function(self, function: Function) -> None:
        if function.node not in self.visits:
            self._run(lambda it: _enter(it, function), deep=function.site.mentions(_PROGRAM))
        self._nested(function)

    def _nested(self, function: Function) -> None:
        """Walk the functions and classes inside a function. The outer function's variables are unknown to them."""
        node = function.node
        if isinstance(node, ast.Lambda) or not _definitions(node.body):
            return
        outer, self.scope = self.scope, Scope(self.source, self.scope)
        for name in ast.walk(node):
            if isinstance(name, ast.arg) or (isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store)):
                self.scope.names[name.arg if isinstance(name, ast.arg) else name.id] = UNKNOWN
        self._walk_definitions(_definitions(node.body))
        self.scope = outer

    def _class(self, node: ast.ClassDef) -> None:
        cls = self.scope.names.get(node.name)
        if not (isinstance(cls, Class) and cls.node is node):
            cls = statements.class_of(node, self.scope)
        methods = [method for method in cls.members.values() if isinstance(method, Function)]
        if methods:
            self._run(lambda it: self._instance(it, cls, methods), deep=cls.site.mentions(_PROGRAM))
        for method in methods:
            self._nested(method)

    def _instance(self, it: Walk, cls: Class, methods: list[Function]) -> None:
        """Make an instance from unknown arguments, put it on a GPU if it is a module, and call its methods."""
        site = cls.site
        is_known = self.project.is_cpu_only or site.whole_line in self.project.exercised
        alone = not is_known and is_module_class(it, cls)
        pending = [method for method in methods if alone or method.node not in self.visits]
        if not pending:
            return
        it.alone = alone
        instance = calls.instantiate(it, cls, Call("", site, [], open=True), always=True)
        if not isinstance(instance, Object):
            instance = Object(site, cls=cls)
        _forget_changing(instance, site, methods)
        pending.sort(key=lambda method: not _STEP.match(method.name))
        for method in pending:
            if method.node not in it.visits or _STEP.match(method.name):
                it.budget = max(it.budget, SHALLOW_BUDGET)
                it.attempt(lambda: self._method(it, instance, method))  # noqa: B023

    def _is_constructor_helper(self, method: Function) -> bool:
        """Whether the file calls this method in constructors alone, which run before the model is moved."""
        if _STEP.match(method.name) or f".{method.name}(" not in self.source.text:
            return False
        return self.source.whole.cached(_calling_functions).get(method.name) == {"__init__"}

    def _method(self, it: Walk, instance: Object, method: Function) -> None:
        if "staticmethod" in method.decorators or "classmethod" in method.decorators:
            _enter(it, method)
        elif not isinstance(instance, Module):
            _enter(it, method.bound(instance))
        elif _BEFORE_THE_MOVE.search(method.name) or not it.alone or self._is_constructor_helper(method):
            modules.relocate(it, instance, None, None)
            _enter(it, method.bound(instance))
        else:
            if not any(part.noted("moved") and part.on_gpu for part in instance.tree()):
                modules.relocate(it, instance, HOME, instance.site)
            is_step = bool(_STEP.match(method.name))
            it.calling = [instance] if is_step else []
            _enter(it, method.bound(instance), _inputs(method) if is_step else ())
            it.calling = []


def _enter(it: Walk, function: Function, arguments: Iterable[Value] = ()) -> None:
    calls.follow(it, function, Call("", function.site, list(arguments), open=True))


def _calling_functions(file: SourceNode) -> dict[str, set[str]]:
    """For each method that a file calls, the names of the functions that call it."""
    found: dict[str, set[str]] = {}
    for function in (node for node in ast.walk(file.node) if isinstance(node, ast.FunctionDef)):
        for call in ast.walk(function):
            if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute):
                found.setdefault(call.func.attr, set()).add(function.name)
    return found


def _inputs(method: Function) -> Iterator[Value]:
    """The arguments of `forward`: whichever are tensors are on the module's device, but for lengths and sizes."""
    for number, parameter in enumerate((method.node.args.posonlyargs + method.node.args.args)[1:]):
        annotation = ast.unparse(parameter.annotation) if parameter.annotation else ""
        if _MAY_BE_ON_CPU.search(parameter.arg) or (annotation and "Tensor" not in annotation):
            yield UNKNOWN
        elif re.fullmatch(r"(Optional\[)?(torch\.)?\w*Tensor(\]| \| None)?", annotation):
            yield Tensor(HOME, evidence=SURE)
        else:
            yield Tensor(HOME, evidence=PLACED if number == 0 and not annotation else GUESS)


def _forget_changing(instance: Object, cls: SourceNode, methods: list[Function]) -> None:
    """Methods may be called in any order, so an attribute that is set in several places has no one value."""
    counts = Counter(_SETS_ATTRIBUTE.findall(cls.lines))
    later = _SETS_ATTRIBUTE.findall("\n".join(method.site.lines for method in methods if method.name != "__init__"))
    for name, value in instance.attributes.items():
        if counts[name] > 1 and name in later and not (isinstance(value, Module) or getattr(value, "role", None)):
            instance.attributes[name] = UNKNOWN


def _definitions(block: list[ast.stmt]) -> list[Any]:
    return [statement for statement in statements_in(block) if isinstance(statement, DEFINITIONS)]
