"""The user's source as the program saw it: syntax trees, and small questions about them."""

from __future__ import annotations

import ast
import collections
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from drygpu.findings import Location

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Loop = ast.For | ast.AsyncFor | ast.While


class Sources:
    """Parsed on demand. A file that is missing or does not parse has no tree, and questions about it no answer."""

    def __init__(self, texts: Mapping[str, str]):
        self.texts = texts
        self._trees: dict[str, ast.Module | None] = {}

    def tree(self, file: str) -> ast.Module | None:
        if file not in self._trees:
            self._trees[file] = _parse(self.texts[file], file) if file in self.texts else None
        return self._trees[file]

    def nodes(self, mentioning: str = "") -> Iterator[ast.AST]:
        """Every node of the files whose text has `mentioning` in it."""
        for file, text in self.texts.items():
            if mentioning in text and (tree := self.tree(file)):
                yield from everything_in(tree)

    def named(self, name: str) -> list[ast.AST]:
        """The attributes, calls and functions of that name."""
        trees = (self.tree(file) for file, text in self.texts.items() if name in text)
        return [node for tree in trees if tree for node in vars(tree)["named"].get(name, ())]

    def calls(self, *names: str) -> list[ast.Call]:
        return [node for name in names for node in self.named(name) if isinstance(node, ast.Call)]

    def at(self, site: Sequence[Any] | None) -> ast.AST | None:
        """The statement on a line, or the expression at a span. If the columns are unknown, the line's main one."""
        if not site or not (tree := self.tree(site[0])):
            return None
        line, statement = site[1], None
        for node in everything_in(tree):  # outer nodes come first, so the last statement found is the innermost
            if isinstance(node, ast.expr) and len(site) == 5 and _spans(node, *site[1:]):
                return node
            if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or node.lineno):
                statement = node
        if len(site) == 5 and site[2] is None:
            return getattr(statement, "value", None) or statement
        return statement

    def candidates(self, site: Sequence[Any] | None) -> list[ast.AST]:
        """What `at` gives and, if the columns are unknown, the other calls on the line, any of which it may be."""
        if not site or (main := self.at(site)) is None:
            return []
        if len(site) == 5 and site[2] is not None:
            return [main]
        calls = (node for node in everything_in(statement_of(main)) if isinstance(node, ast.Call))
        return [main, *(call for call in calls if call is not main and call.lineno <= site[1] <= end(call)[0])]


def _spans(node: ast.expr, line: int, column: int | None, end_line: int | None, end_column: int | None) -> bool:
    if (node.end_lineno, node.end_col_offset) != (end_line, end_column):
        return False
    # Python starts a method call that is spread over lines at the method's name.
    method = node.func if isinstance(node, ast.Call) else node
    spread = isinstance(method, ast.Attribute) and node.lineno != method.end_lineno == line
    return spread or (node.lineno, node.col_offset) == (line, column)


def _parse(text: str, file: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return None
    named = vars(tree)["named"] = collections.defaultdict(list)
    for node in everything_in(tree):
        vars(node)["file"] = file
        if isinstance(node, ast.Attribute | ast.FunctionDef | ast.Call):
            named[called(node) or getattr(node, "attr", "") or getattr(node, "name", "")].append(node)
        for child in ast.iter_child_nodes(node):
            if child._fields or isinstance(
                child, ast.stmt
            ):  # operators and contexts are singletons, shared by every tree
                vars(child)["parent"] = node
    return tree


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


def where(node: ast.AST, note: str | None = None) -> Location:
    return Location(file_of(node), start(node)[0], note)


def scope_of(node: ast.AST) -> ast.AST:
    """The function that a node is in, or its module."""
    return next((above for above in ancestors(node) if isinstance(above, Function | ast.Module)), node)


def class_of(node: ast.AST) -> ast.ClassDef | None:
    return next((above for above in ancestors(node) if isinstance(above, ast.ClassDef)), None)


def statement_of(node: ast.AST) -> ast.AST:
    return next((above for above in (node, *ancestors(node)) if isinstance(above, ast.stmt)), node)


def loop_of(node: ast.AST) -> Loop | None:
    """The innermost loop around a node, within its function."""
    for above in ancestors(node):
        if isinstance(above, Loop | Function):
            return above if isinstance(above, Loop) else None
    return None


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


def called(node: ast.AST) -> str:
    """The last name of what a call calls: `zeros` for `torch.zeros(3)`. Empty for any other node."""
    function = node.func if isinstance(node, ast.Call) else None
    return function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", "")


def receiver(node: ast.AST) -> ast.expr | None:
    """`x` in `x.to(device)`."""
    return node.func.value if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) else None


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
