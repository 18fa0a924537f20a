"""Which statements may have given a name its value."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from drygpu.diagnose.source import syntax

_Position = tuple[int, int]


@dataclass(frozen=True)
class Binding:
    """`target` gets `value`, or with `loop` each of its items. `path` leads into it: (1,) for `b` in `a, b = v`."""

    target: ast.AST
    statement: ast.AST
    value: ast.expr | None
    path: tuple[int, ...] = ()
    loop: bool = False

    @property
    def position(self) -> _Position:
        """Where it takes effect: after its value, which may use the name's earlier meaning."""
        return syntax.end(self.value or self.target)


def binding_of(target: ast.AST) -> Binding:
    path: list[int] = []
    node, above = target, syntax.parent(target)
    while isinstance(above, ast.Tuple | ast.List | ast.Starred):
        if not isinstance(above, ast.Starred):
            path.insert(0, above.elts.index(node))  # type: ignore[arg-type]
        node, above = above, syntax.parent(above)
    if isinstance(above, ast.For | ast.AsyncFor | ast.comprehension):
        return Binding(target, above, above.iter, tuple(path), loop=True)
    if isinstance(above, ast.withitem):
        return Binding(target, above, above.context_expr)
    return Binding(target, above or target, getattr(above, "value", None), tuple(path))


def all_in(scope: ast.AST, name: str) -> list[Binding]:
    stores = (node for node in syntax.within(scope) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    found = [binding_of(node) for node in stores if node.id == name]
    return sorted(
        (each for each in found if not isinstance(each.statement, ast.comprehension)), key=lambda each: each.position
    )


def carried(use: ast.Name) -> list[Binding]:
    """The bindings further down a loop, which reach a use in the loop's next round."""
    found, certain = reaching(use)
    loops = {above for above in syntax.enclosing(use) if isinstance(above, syntax.Loop)}
    if certain:  # that binding overrides whatever the earlier rounds of its own loops left
        loops -= {found[-1].statement, *syntax.ancestors(found[-1].statement)}
    later = (each for each in all_in(syntax.scope_of(use), use.id) if each not in found)
    return [each for each in later if loops.intersection(syntax.ancestors(each.target))]


def of_global(module: ast.AST, name: str) -> list[Binding]:
    """The bindings of a file's global, latest first, with those of the functions that declare it `global`."""
    declared = (node for node in syntax.everything_in(module) if isinstance(node, ast.Global) and name in node.names)
    return [each for scope in (module, *map(syntax.scope_of, declared)) for each in all_in(scope, name)][::-1]


def in_comprehension(use: ast.Name) -> Binding | None:
    for above in syntax.ancestors(use):
        for generator in getattr(above, "generators", ()):
            if use not in ast.walk(generator.iter):
                for node in ast.walk(generator.target):
                    if isinstance(node, ast.Name) and node.id == use.id:
                        return binding_of(node)
    return None


def reaching(use: ast.Name) -> tuple[list[Binding], bool]:
    """The bindings of the use's own scope, latest first, and whether one of them must have run."""
    if inner := in_comprehension(use):
        return [inner], True
    found = []
    around = set(syntax.ancestors(use))
    for binding in reversed(all_in(syntax.scope_of(use), use.id)):
        if binding.position <= syntax.start(use) and not _in_other_branch(binding.statement, use, around):
            found.append(binding)
            block = binding.statement if binding.loop else syntax.parent(binding.statement)
            while isinstance(block, ast.With) and block not in around:
                block = syntax.parent(block)
            if block in around and not isinstance(binding.statement, ast.AugAssign):
                return found, True
    return found, False


def _in_other_branch(statement: ast.AST, use: ast.AST, around: set[ast.AST]) -> bool:
    lineage = {statement, *syntax.ancestors(statement)}
    branches = (above for above in around if isinstance(above, ast.If))
    return any(lineage.intersection(above.body) and around.intersection(above.orelse) for above in branches)


def parameter(function: ast.AST, name: str) -> ast.arg | None:
    arguments = getattr(function, "args", None)
    if not isinstance(arguments, ast.arguments):
        return None
    every = [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs, arguments.vararg, arguments.kwarg]
    return next((argument for argument in every if argument and argument.arg == name), None)


def argument_for(name: str, function: syntax.Function, call: ast.Call) -> list[ast.expr]:
    """What a call passes for a parameter. Behind `*` or `**`, everything that it might be."""
    if given := syntax.keyword(call, name):
        return [given]
    signature = function.args
    names = [argument.arg for argument in (*signature.posonlyargs, *signature.args)]
    defaults = dict(zip(reversed(names), reversed(signature.defaults), strict=False))
    defaults |= {
        each.arg: value for each, value in zip(signature.kwonlyargs, signature.kw_defaults, strict=True) if value
    }
    if names[:1] in (["self"], ["cls"]):
        names = names[1:]
    if signature.vararg and signature.vararg.arg == name:
        return call.args[len(names) :]
    if signature.kwarg and signature.kwarg.arg == name:
        return [given.value for given in call.keywords]
    for position, argument in enumerate(call.args if name in names else ()):
        if isinstance(argument, ast.Starred):
            return [argument.value]
        if position == names.index(name):
            return [argument]
    spread = [given.value for given in call.keywords if given.arg is None]
    return spread + ([defaults[name]] if name in defaults else [])
