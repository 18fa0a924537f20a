"""Where a value comes from, read from the source alone: in a hang there is no failure whose objects could be asked."""

from __future__ import annotations

import ast
import collections
import re
from collections.abc import Callable, Iterable, Iterator

from drygpu.diagnose.source.syntax import (
    Function,
    Sources,
    ancestors,
    called,
    class_of,
    keyword,
    literal,
    parent,
    receiver,
    scope_of,
    start,
    within,
)

_MOST_NODES = 1500
_GROWING = ("append", "extend", "add", "insert", "update", "setdefault")
_DATASET = ("__iter__", "__len__")


class Lineage:
    def __init__(self, sources: Sources, *, devices: bool = False) -> None:
        """`devices`: also follow the arguments that say where a tensor goes, which have no part in its values."""
        self.sources, self._devices = sources, devices

    def upstream(self, *roots: ast.AST, through: Callable[[ast.AST], bool] = lambda node: True) -> Iterator[ast.AST]:
        """The expressions that the roots are computed from, nearest first. `through` says which to look behind."""
        queue, seen = collections.deque(roots), set(roots)
        while queue and len(seen) < _MOST_NODES:
            yield (node := queue.popleft())
            for source in self._feeding(node) if through(node) else ():
                if source not in seen:
                    seen.add(source)
                    queue.append(source)

    def before_moves(self, node: ast.AST) -> ast.AST:
        """The expression that fixed a tensor's size and dtype, where `node` only copies it."""
        for _ in range(8):
            copies = called(node) in ("cuda", "clone", "contiguous", "detach")
            moves = called(node) == "to" and not re.search(
                r"dtype|torch\.(?!device)", "".join(map(ast.unparse, _arguments_of(node)))
            )
            inner = receiver(node) if copies or moves else None
            if isinstance(node, ast.Name):
                made = (self._bound(each) for each in self.bindings(node) if isinstance(parent(each), ast.Assign))
                values = (each[0] for each in made if each and node not in ast.walk(each[0]))
                inner = next((value for value in values if start(value) < start(node)), None)  # type: ignore[assignment]
            if inner is None:
                break
            node = inner
        return node

    def bindings(self, name: ast.Name) -> list[ast.AST]:
        """The targets and parameters that give a name its value, the likeliest first."""
        for above in ancestors(name):
            targets = (node for each in getattr(above, "generators", ()) for node in ast.walk(each.target))
            if found := [node for node in targets if isinstance(node, ast.Name) and node.id == name.id]:
                return [*found]
        for scope in (above for above in ancestors(name) if isinstance(above, Function | ast.Module)):
            stores = [node for node in within(scope) if _binds(node, name.id)]
            if stores:
                return sorted(stores, key=lambda node: (start(node) > start(name), -start(node)[0]))
        return []

    def definitions(self, call: ast.AST) -> list[ast.FunctionDef | ast.ClassDef]:
        """The user's functions and classes that a call may mean."""
        name, owner = called(call), receiver(call)
        if not name or (owner is not None and ast.unparse(owner).split(".")[0] in ("torch", "dist", "nn", "np", "os")):
            return []
        nodes = (node for word in ("def", "class") for node in self.sources.nodes(f"{word} {name}"))
        return list(
            {node: None for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name}
        )

    def _feeding(self, node: ast.AST) -> Iterable[ast.AST]:
        if isinstance(node, ast.Name):
            bindings = self.bindings(node)
            return [*(value for binding in bindings for value in self._bound(binding)), *self._growth(node, bindings)]
        if isinstance(node, ast.Attribute):
            stores = (each for each in self.sources.nodes(f".{node.attr}") if _stores_attribute(each, node))
            values = [value for store in stores for value in self._bound(store)]
            return values if _is_self(node.value) else [*values, node.value]
        if isinstance(node, ast.Call) and (definitions := self.definitions(node)):
            return [value for definition in definitions for value in _results(definition)]
        if isinstance(node, ast.Call):
            moves = called(node) in ("to", "cuda") and not self._devices
            positional = [
                each
                for each in node.args
                if not moves or (isinstance(each, ast.Attribute) and "device" not in each.attr)
            ]
            named = (
                given.value for given in node.keywords if self._devices or given.arg not in ("device", "device_ids")
            )
            return [*filter(None, [receiver(node)]), *positional, *named]
        return list(_expressions(node))

    def _bound(self, target: ast.AST) -> list[ast.AST]:
        if isinstance(target, ast.arg):
            return self._arguments(target)
        above, position = parent(target), None
        if isinstance(above, ast.Tuple | ast.List):
            position = [item is target for item in above.elts].index(True)
            above = parent(above)
        while isinstance(above, ast.Tuple | ast.List | ast.Starred):
            above, position = parent(above), None
        if isinstance(above, ast.For | ast.comprehension):
            return [above.iter]
        value = getattr(above, "context_expr", None) or getattr(above, "value", None)
        return [*self._element(value, position), *_conditions(target)] if value else []

    def _element(self, value: ast.AST, position: int | None) -> list[ast.AST]:
        if position is not None and isinstance(value, ast.Tuple | ast.List) and position < len(value.elts):
            return [value.elts[position]]
        if position is not None and (definitions := self.definitions(value)):
            results = (result for definition in definitions for result in _results(definition))
            return [each.elts[position] if len(getattr(each, "elts", ())) > position else each for each in results]  # type: ignore[attr-defined]
        return [value]

    def _arguments(self, parameter: ast.arg) -> list[ast.AST]:
        function = scope_of(parameter)
        if not isinstance(function, ast.FunctionDef):
            return []
        names = [each.arg for each in (*function.args.posonlyargs, *function.args.args)]
        defaults = dict(zip(reversed(names), reversed(function.args.defaults), strict=False))
        if names[:1] in (["self"], ["cls"]):
            names = names[1:]
        position = names.index(parameter.arg) if parameter.arg in names else None
        owner = class_of(function)
        values: list[ast.AST | None] = []
        for call in self.sources.calls(owner.name if owner and function.name == "__init__" else function.name):
            positional = call.args[position] if position is not None and position < len(call.args) else None
            values.append(keyword(call, parameter.arg) or positional or defaults.get(parameter.arg))
        for call, skipped in self.launches(function):
            given = getattr(keyword(call, "args") or next(iter(call.args[1:]), None), "elts", [])
            values += given[position - skipped :][:1] if position is not None and position >= skipped else []
        return [value for value in values if value is not None]

    def launches(self, function: ast.AST) -> Iterator[tuple[ast.Call, int]]:
        """The calls that start a function in new processes, each with how many leading arguments it supplies itself."""
        for call in self.sources.calls("spawn", "start_processes", "Process"):
            target = keyword(call, "fn") or keyword(call, "target") or next(iter(call.args), None)
            if getattr(target, "id", None) == getattr(function, "name", ""):
                yield call, int(called(call) != "Process")

    @staticmethod
    def _growth(name: ast.Name, bindings: list[ast.AST]) -> Iterator[ast.AST]:
        for node in within(scope_of(bindings[0])) if bindings else ():
            if called(node) in _GROWING and getattr(receiver(node), "id", None) == name.id:
                yield from (*node.args, *_conditions(node, loops=True))  # type: ignore[attr-defined]
            elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
                statement = parent(node)
                if getattr(node.value, "id", None) == name.id and isinstance(statement, ast.Assign | ast.AugAssign):
                    yield from (statement.value, *_conditions(node, loops=True))


def tensor_argument(call: ast.AST) -> list[ast.expr]:
    """The arguments of a collective that may be its tensors."""
    named = (given.value for given in getattr(call, "keywords", ()) if given.arg not in _NOT_TENSORS)
    return [value for value in (*getattr(call, "args", ())[:2], *named) if literal(value) is None]


_NOT_TENSORS = ("group", "op", "src", "dst", "async_op", "tag", "device_ids", "output_device")


def header(statement: ast.AST | None) -> list[ast.AST]:
    """The nodes of a statement, without those of the statements inside it."""
    tops = _expressions(statement) if statement else ()
    return [node for top in tops for node in ast.walk(top)]


def _expressions(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.comprehension):
            yield from (child.iter, *child.ifs)
        elif isinstance(child, ast.withitem):
            yield child.context_expr
        elif isinstance(child, ast.expr) and not isinstance(getattr(child, "ctx", None), ast.Store):
            yield child


def _arguments_of(call: ast.AST) -> list[ast.AST]:
    return [*getattr(call, "args", ()), *getattr(call, "keywords", ())]


def _binds(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.arg):
        return node.arg == name
    if not isinstance(node, ast.Name) or node.id != name or not isinstance(node.ctx, ast.Store):
        return False
    return not any(isinstance(above, ast.comprehension) for above in ancestors(node))


def _is_self(node: ast.AST) -> bool:
    return getattr(node, "id", None) == "self"


def _stores_attribute(node: ast.AST, use: ast.Attribute) -> bool:
    if not isinstance(node, ast.Attribute) or node.attr != use.attr or not isinstance(node.ctx, ast.Store):
        return False
    mine, theirs = class_of(use), class_of(node)
    related = mine is theirs or mine is None or theirs is None or theirs.name in map(ast.unparse, mine.bases)
    return related or not (_is_self(use.value) and _is_self(node.value))


def _results(definition: ast.FunctionDef | ast.ClassDef) -> Iterator[ast.AST]:
    """What a function gives, and what decides how often. For a class: what iterating over one gives."""
    if isinstance(definition, ast.ClassDef):
        for method in definition.body:
            if isinstance(method, ast.FunctionDef) and method.name in _DATASET:
                yield from _results(method)
        return
    for node in within(definition):
        if isinstance(node, ast.Return | ast.Yield | ast.YieldFrom) and node.value is not None:
            yield node.value
            yield from _conditions(node, loops=not isinstance(node, ast.Return))
        if isinstance(node, ast.Continue | ast.Break):
            yield from _conditions(node)


def _conditions(node: ast.AST, *, loops: bool = False) -> Iterator[ast.AST]:
    for above in ancestors(node):
        if isinstance(above, Function):
            return
        if isinstance(above, ast.If) or (loops and isinstance(above, ast.While)):
            yield above.test
        elif loops and isinstance(above, ast.For):
            yield above.iter
