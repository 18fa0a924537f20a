"""The user's source as the program saw it: syntax trees, and small questions about them."""

from __future__ import annotations

import ast
import builtins
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from drygpu.findings import Location
from drygpu.protocol.site import Caller, CallStack, Site

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Loop = ast.For | ast.AsyncFor | ast.While

MAX_LISTED = 5  # candidates for a cause; a reader would not go through a longer list
_MAX_ALIASES = 8  # ends a cycle of imports; real chains of aliases have two or three links


class Sources:
    """Parsed on demand. A file that is missing or does not parse is treated as having no nodes."""

    def __init__(self, texts: Mapping[str, str]):
        self.texts = texts
        self._trees: dict[str, ast.Module | None] = {}
        self._modules: dict[str, str | None] = {}
        self._dotted = {_dotted(file): file for file in texts}

    def tree(self, file: str) -> ast.Module | None:
        if file not in self._trees:
            self._trees[file] = _parse(self, file) if file in self.texts else None
        return self._trees[file]

    def nodes(self, mentioning: str = "") -> Iterator[ast.AST]:
        """Every node of the files whose text has `mentioning` in it."""
        for file, text in self.texts.items():
            if mentioning in text and (tree := self.tree(file)):
                yield from everything_in(tree)

    def module(self, dotted: str) -> ast.Module | None:
        """The user's file that an import names. `import torch` does not mean a `torch.py` inside a package."""
        if dotted not in self._modules:
            roots = [path.removesuffix(f".{dotted}") for path in self._dotted if path.endswith(f".{dotted}")]
            root = min((root for root in roots if root not in self._dotted), key=len, default=None)
            self._modules[dotted] = None if root is None else self._dotted[f"{root}.{dotted}"]
        return self.tree(self._modules[dotted] or "")

    def named(self, name: str) -> list[ast.AST]:
        """The attributes, calls, functions and classes of that name."""
        trees = (self.tree(file) for file, text in self.texts.items() if name in text)
        return [node for tree in trees if tree for node in _by_name(tree).get(name, ())]

    def calls(self, *names: str) -> list[ast.Call]:
        return calls_among(node for name in names for node in self.named(name))

    def functions(self, name: str) -> list[ast.FunctionDef]:
        return [node for node in self.named(name) if isinstance(node, ast.FunctionDef)]

    def classes(self, name: str) -> list[ast.ClassDef]:
        return [node for node in self.named(name) if isinstance(node, ast.ClassDef)]

    def stores(self, name: str) -> list[ast.Attribute]:
        """The attributes of that name that are assigned to."""
        return [node for node in self.named(name) if isinstance(node, ast.Attribute) and is_store(node)]

    def statements(self, stack: CallStack) -> list[ast.AST]:
        """The statements that a stack is running, innermost first."""
        return [each for frame in reversed(stack.frames) if (each := self.statement(frame))]

    def on_line(self, place: Site | Caller | Location | None) -> list[ast.AST]:
        """The nodes of the statement on a line, without the statements inside it."""
        return header(self.statement(place))

    def statement(self, place: Site | Caller | Location | None) -> ast.AST | None:
        """The innermost statement that covers a line."""
        if not place or not (tree := self.tree(place.file)):
            return None
        nodes = reversed(everything_in(tree))  # inner nodes come last
        return next((node for node in nodes if isinstance(node, ast.stmt) and covers(node, place.line)), None)

    def at(self, site: Site | None) -> ast.AST | None:
        """The expression at a site. If its columns are unknown, the main one of its statement."""
        if not site or not (tree := self.tree(site.file)):
            return None
        if site.column is None:
            statement = self.statement(site)
            return getattr(statement, "value", None) or statement
        spanning = (node for node in everything_in(tree) if isinstance(node, ast.expr) and _spans(node, site))
        return next(spanning, None) or self.statement(site)

    def candidates(self, site: Site | None) -> list[ast.AST]:
        """The nodes that a site may mean: that of `at` and, if the columns are unknown, the other calls on the line."""
        if not site or (main := self.at(site)) is None:
            return []
        if site.column is not None:
            return [main]
        calls = calls_among(everything_in(statement_of(main)))
        return [main, *(call for call in calls if call is not main and covers(call, site.line))]


def _spans(node: ast.expr, site: Site) -> bool:
    if end(node) != (site.end_line, site.end_column):
        return False
    # Python starts a method call that is spread over lines at the method's name.
    method = node.func if isinstance(node, ast.Call) else node
    spread = isinstance(method, ast.Attribute) and node.lineno != method.end_lineno == site.line
    return spread or start(node) == (site.line, site.column)


def _dotted(file: str) -> str:
    return file.removesuffix(".py").removesuffix(f"{os.sep}__init__").replace(os.sep, ".")


def _parse(sources: Sources, file: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(sources.texts[file])
    except (SyntaxError, ValueError, RecursionError):
        return None
    for node in everything_in(tree):
        for child in ast.iter_child_nodes(node):
            if child._fields or isinstance(child, ast.stmt):  # every tree shares its operators and contexts
                vars(child).update(parent=node, file=file, sources=sources)
    vars(tree).update(file=file, sources=sources)
    return tree


def _by_name(tree: ast.Module) -> dict[str, list[ast.AST]]:
    if "named" not in vars(tree):
        named = vars(tree)["named"] = {}
        for node in everything_in(tree):
            if isinstance(node, ast.Attribute | ast.Call | ast.FunctionDef | ast.ClassDef):
                named.setdefault(word(node) or getattr(node, "name", ""), []).append(node)
    return vars(tree)["named"]


def parent(node: ast.AST) -> ast.AST | None:
    return vars(node).get("parent")


def ancestors(node: ast.AST) -> Iterator[ast.AST]:
    above = parent(node)
    while above is not None:
        yield above
        above = parent(above)


def file_of(node: ast.AST) -> str:
    return vars(node)["file"]


def start(node: ast.AST) -> tuple[int, int]:
    return getattr(node, "lineno", 0), getattr(node, "col_offset", 0)


def end(node: ast.AST) -> tuple[int, int]:
    return getattr(node, "end_lineno", 0), getattr(node, "end_col_offset", 0)


def first_line(node: ast.AST) -> int:
    return getattr(node, "lineno", 0)


def last_line(node: ast.AST) -> int:
    return getattr(node, "end_lineno", 0)


def covers(node: ast.AST, line: int) -> bool:
    return first_line(node) <= line <= last_line(node)


def where(node: ast.AST, note: str | None = None) -> Location:
    return Location(file_of(node), first_line(node), note)


def sole(candidates: Iterable[ast.AST | Location], note: str) -> tuple[Location | None, list[Location]]:
    """The cause if the candidates are all on one line. If they are not, no cause, and their lines with that note."""
    places = [each if isinstance(each, Location) else where(each) for each in candidates]
    lines = list(dict.fromkeys((place.file, place.line) for place in places))
    return (places[0], []) if len(lines) == 1 else (None, [Location(*line, note) for line in lines[:MAX_LISTED]])


def only_line(candidates: Iterable[ast.AST | Location]) -> Location | None:
    """The line that all the candidates are on, if there is one."""
    cause, _ = sole(candidates, "")
    return cause


def scope_of(node: ast.AST) -> ast.AST:
    """The function that a node is in, or its module."""
    return next((above for above in ancestors(node) if isinstance(above, Function | ast.Module)), node)


def function_name(node: ast.AST | None) -> str:
    """The name of the function that a node is in. Empty in a lambda and outside any function."""
    return getattr(scope_of(node), "name", "") if node else ""


def class_of(node: ast.AST) -> ast.ClassDef | None:
    return next((above for above in ancestors(node) if isinstance(above, ast.ClassDef)), None)


def statement_of(node: ast.AST) -> ast.AST:
    return next((above for above in (node, *ancestors(node)) if isinstance(above, ast.stmt)), node)


def loop_of(node: ast.AST) -> Loop | None:
    """The innermost loop around a node, within its function."""
    return next((above for above in enclosing(node) if isinstance(above, Loop)), None)


def everything_in(whole: ast.AST) -> list[ast.AST]:
    """`ast.walk`, remembered: a diagnosis asks about the same file or class hundreds of times."""
    if "everything" not in vars(whole):
        vars(whole)["everything"] = list(ast.walk(whole))
    return vars(whole)["everything"]


def within(scope: ast.AST) -> list[ast.AST]:
    """The nodes of a function or module in source order, without the insides of what it defines."""
    if "within" not in vars(scope):
        found, pending = [], list(ast.iter_child_nodes(scope))
        while pending:
            found.append(node := pending.pop())
            if not isinstance(node, Function | ast.ClassDef):
                pending.extend(ast.iter_child_nodes(node))
        vars(scope)["within"] = sorted(found, key=start)
    return vars(scope)["within"]


def header(node: ast.AST | None) -> list[ast.AST]:
    """The nodes of an expression, or those of a statement without the statements inside it."""
    tops = [] if node is None else [node] if isinstance(node, ast.expr) else expressions(node)
    return [each for top in tops for each in ast.walk(top)]


def expressions(node: ast.AST) -> list[ast.AST]:
    """The expressions directly inside a node that it reads."""
    found: list[ast.AST] = []
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.comprehension | ast.withitem):
            found += expressions(child)
        elif isinstance(child, ast.expr) and not is_store(child):
            found.append(child)
    return found


def enclosing(node: ast.AST) -> Iterator[ast.AST]:
    """What a node is inside, innermost first, within its function."""
    for above in ancestors(node):
        if isinstance(above, Function | ast.ClassDef):
            return
        yield above


def imported(node: ast.AST | None, depth: int = 0) -> str:
    """What a dotted name means by the imports and aliases: `torch.zeros` for `pt.zeros`. Empty if it is no import."""
    if isinstance(node, ast.Attribute):
        holder = imported(node.value, depth)
        return holder and _reexported(node, f"{holder}.{node.attr}", depth)
    if not isinstance(node, ast.Name):
        return ""
    scopes = [above for above in ancestors(node) if isinstance(above, Function | ast.Module)]
    scope = next((scope for scope in scopes if node.id in _meanings(scope) or scope is scopes[-1]), None)
    return _meaning(scope, node.id, depth) if scope else ""


def is_library(node: ast.AST | None) -> bool:
    """Whether a dotted name was imported from outside the user's files."""
    parts = imported(node).split(".")
    prefixes = (".".join(parts[: count + 1]) for count in range(len(parts)))
    return bool(parts[0]) and not any(map(vars(node)["sources"].module, prefixes))


def _meaning(scope: ast.AST, name: str, depth: int) -> str:
    meanings = _meanings(scope).get(name, [])
    if depth > _MAX_ALIASES:
        return ""
    if dotted := next((each for each in meanings if isinstance(each, str)), None):
        return _reexported(scope, dotted, depth)
    if len(meanings) == 1 and isinstance(meanings[0], ast.AST):
        return imported(meanings[0], depth + 1)
    for starred in () if meanings or hasattr(builtins, name) else _meanings(scope).get("*", ()):
        module = vars(scope)["sources"].module(starred)
        if name in _meanings(module) if module else str(starred).startswith("torch"):
            return _reexported(scope, f"{starred}.{name}", depth)
    return ""


def _reexported(node: ast.AST, dotted: str, depth: int) -> str:
    """One of the user's files may only pass on a name that it has imported."""
    home, _, name = dotted.rpartition(".")
    module = vars(node)["sources"].module(home)
    return (module and _meaning(module, name, depth + 1)) or dotted


def _meanings(scope: ast.AST) -> dict[str, list[str | ast.AST | None]]:
    """For each name that a scope binds: the dotted name that it imports, the value that it assigns, or None."""
    if "meanings" not in vars(scope):
        found = vars(scope)["meanings"] = {}
        for node in within(scope):
            above, name = parent(node), getattr(node, "name", None)
            if isinstance(node, ast.alias) and isinstance(above, ast.ImportFrom):
                package = _dotted(os.sep.join(file_of(node).split(os.sep)[: -above.level])) if above.level else ""
                parts = (package.lstrip("."), above.module, node.name.strip("*"))
                found.setdefault(node.asname or name, []).append(".".join(filter(None, parts)))
            elif isinstance(node, ast.alias):
                top = node.name.partition(".")[0]
                found.setdefault(node.asname or top, []).append(node.name if node.asname else top)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                found.setdefault(node.id, []).append(above.value if isinstance(above, ast.Assign) else None)
            elif isinstance(node, ast.arg | ast.FunctionDef | ast.ClassDef):
                found.setdefault(name or getattr(node, "arg", ""), []).append(None)
    return vars(scope)["meanings"]


def called(node: ast.AST | None) -> str:
    """The last name of what a call calls, under any alias: `zeros` for `torch.zeros(3)`. Empty for other nodes."""
    function = node.func if isinstance(node, ast.Call) else None
    if isinstance(function, ast.Name):
        return imported(function).rpartition(".")[2] or function.id
    return function.attr if isinstance(function, ast.Attribute) else ""


def word(node: ast.AST | None) -> str:
    """The last name of a call, a variable or an attribute."""
    return called(node) or getattr(node, "id", "") or getattr(node, "attr", "")


def receiver(node: ast.AST) -> ast.expr | None:
    """`x` in `x.to(device)`."""
    return node.func.value if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) else None


def variable_at(node: ast.AST, name: str) -> ast.Name:
    """A use of a variable, as if it stood at the start of a node's statement."""
    statement = statement_of(node)
    use = ast.copy_location(ast.Name(name, ast.Load()), statement)
    vars(use).update(parent=statement, file=file_of(node), sources=vars(node)["sources"])
    return use


def is_store(node: ast.AST | None) -> bool:
    """Whether a name, an attribute or an item is assigned to."""
    return isinstance(getattr(node, "ctx", None), ast.Store)


def arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(given.value for given in call.keywords)]


def argument(call: ast.AST, position: int, name: str = "") -> ast.expr | None:
    """What a call passes under that keyword, or else at that position."""
    return keyword(call, name) or next(iter(call.args[position:] if isinstance(call, ast.Call) else ()), None)


def calls_among(nodes: Iterable[ast.AST]) -> list[ast.Call]:
    return [node for node in nodes if isinstance(node, ast.Call)]


def keyword(node: ast.AST, name: str) -> ast.expr | None:
    return next((given.value for given in getattr(node, "keywords", ()) if given.arg == name), None)


def literal(node: ast.AST | None) -> Any:
    """The value of a number or string, signed ones too. None for anything else."""
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        number = literal(node.operand)
        return -number if isinstance(number, int | float) else None
    return node.value if isinstance(node, ast.Constant) else None


def text(node: ast.AST, limit: int = 60) -> str:
    """A node's source, short enough for a sentence."""
    whole = ast.unparse(node).partition("\n")[0]
    return whole if len(whole) <= limit else whole[: limit - 3] + "..."
