"""One file of the user's: its text, its syntax tree, and the way back from a node to a line of the file."""

from __future__ import annotations

import ast
import bisect
import io
import re
import tokenize
import warnings
from collections.abc import Callable, Hashable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from drygpu.findings import Location
from drygpu.lint.notebook import Notebook, NotebookError
from drygpu.protocol.site import Site

MAX_CODE_BYTES = 2 << 20  # bounds the time and memory that one file, perhaps a generated one, can take
MAX_NOTEBOOK_BYTES = 64 << 20  # most of a large notebook is pictures, which are not parsed as code
_STRING = r"""(?P<quote>\"\"\"|'''|"|')[^"'\\]*(?:(?:\\[\s\S]|(?!(?P=quote))["'])[^"'\\]*)*(?P=quote)"""
_STRING_OR_COMMENT = re.compile(f"#.*|{_STRING}")
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)

T = TypeVar("T")


class Unreadable(Exception):
    """A file cannot be checked."""

    def __init__(self, path: Path, reason: str, line: int = 1, remedy: str = "Mend the file") -> None:
        super().__init__(path, reason, line, remedy)
        self.path, self.reason, self.line, self.remedy = path, reason, line, remedy


class Source:
    def __init__(self, path: Path, content: bytes) -> None:
        self.path = path
        self.content = content
        self.notebook: Notebook | None = None
        self._answers: dict[Hashable, Any] = {}
        if path.suffix.lower() == ".ipynb":
            try:
                self.notebook = Notebook(content)
            except NotebookError as error:
                raise Unreadable(path, str(error), error.line) from error
            self.text = self.notebook.code
        else:
            self.text = _decode(path, content)
        if len(self.text) > MAX_CODE_BYTES:
            raise Unreadable(path, f"it has more than {MAX_CODE_BYTES >> 20} MiB of code")

    def __reduce__(self) -> tuple[type[Source], tuple[Path, bytes]]:
        return Source, (self.path, self.content)  # parsing it again is faster than unpickling its tree

    @staticmethod
    def read(path: Path) -> Source:
        limit = MAX_NOTEBOOK_BYTES if path.suffix.lower() == ".ipynb" else MAX_CODE_BYTES
        try:
            if not path.is_file():
                raise Unreadable(path, "it is not a regular file")
            if path.stat().st_size > limit:
                raise Unreadable(path, f"it is larger than {limit >> 20} MiB")
            return Source(path, path.read_bytes())
        except OSError as error:
            raise Unreadable(path, error.strerror or str(error)) from error

    @cached_property
    def tree(self) -> ast.Module:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # odd escapes in the user's strings are not ours to report
                return ast.parse(self.text)
        except SyntaxError as error:
            place = self.locate(error.lineno or self.text.count("\n", 0, max(self.text.find("\0"), 0)) + 1)
            where = f" ({place.note})" if place.note else ""
            raise Unreadable(self.path, f"{error.msg}{where}", place.line) from error
        except ValueError as error:
            raise Unreadable(self.path, str(error)) from error
        except (RecursionError, MemoryError) as error:
            raise Unreadable(self.path, "it is nested too deeply") from error

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    @cached_property
    def code_lines(self) -> list[str]:
        """The lines without comments and docstrings, which must not change a verdict."""

        def blank(match: re.Match[str]) -> str:
            return "\n" * match[0].count("\n") if match[0].startswith(("#", '"""', "'''")) else match[0]

        return _STRING_OR_COMMENT.sub(blank, self.text).split("\n")

    @property
    def whole(self) -> SourceNode:
        return SourceNode(self, self.tree)

    def mentions(self, pattern: str) -> bool:
        return self.whole.mentions(pattern)

    def locate(self, line: int, note: str | None = None) -> Location:
        if self.notebook is not None:
            line, cell = self.notebook.locate(line)
            note = f"{note} ({cell})" if note else cell
        return Location(str(self.path), line, note)


class SourceNode(NamedTuple):
    """A node of the syntax tree, with the file that it is in. Variables call it a site."""

    source: Source
    node: Any

    def at(self, node: ast.AST) -> SourceNode:
        return SourceNode(self.source, node)

    @property
    def whole_line(self) -> Site:
        """The node's first line. In a notebook it counts the lines of the code, not those of the JSON file."""
        return Site(str(self.source.path), getattr(self.node, "lineno", 0))

    def location(self, note: str | None = None) -> Location:
        return self.source.locate(self.node.lineno, note)

    @property
    def code(self) -> str:
        return ast.unparse(self.node)

    @property
    def brief(self) -> str:
        """The code, short enough for a sentence."""
        code = self.code.partition("\n")[0]
        return code if len(code) <= 60 else code[:57] + "..."

    @property
    def lines(self) -> str:
        """The code on the lines that the node touches. Searching it is much cheaper than walking the node."""
        first, last = getattr(self.node, "lineno", 1), getattr(self.node, "end_lineno", None)
        return "\n".join(self.source.code_lines[first - 1 : last])

    def cached(self, question: Callable[..., T], *details: object) -> T:
        """`question(self, *details)`, worked out once. Many findings in one function then cost no more than one."""
        answers, key = self.source._answers, (self.node, question, details)
        if key not in answers:
            answers[key] = question(self, *details)
        return answers[key]

    def mentions(self, pattern: str) -> bool:
        return self.cached(_mentions, pattern)

    def ancestors(self) -> list[Any]:
        """The nodes around this one, innermost first."""
        tree, found = self.source.tree, [self.node]
        if self.node is tree:
            return []
        top = tree.body[bisect.bisect_left(tree.body, _end(self.node), key=_end)]
        parents = self.at(top).cached(_parents)
        while found[-1] in parents:
            found.append(parents[found[-1]])
        return [*found[1:], tree]

    def enclosing(self, *kinds: type) -> Any:
        return next((node for node in self.ancestors() if isinstance(node, kinds)), None)

    def function(self) -> SourceNode:
        """The function that the node is in, or else the whole file."""
        return self.at(self.enclosing(ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.Module))

    def statement(self) -> SourceNode:
        return self if isinstance(self.node, ast.stmt) else self.at(self.enclosing(ast.stmt))

    def conditions(self) -> list[SourceNode]:
        """The `if` statements and expressions of this function that the node is under."""
        found = []
        for node in self.ancestors():
            if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
                break
            if isinstance(node, (ast.If, ast.IfExp)):
                found.append(self.at(node))
        return found

    def tests(self) -> list[str]:
        """The code of the tests of its `conditions`."""
        return [ast.unparse(choice.node.test) for choice in self.conditions()]


def last_name(node: ast.AST | None) -> str:
    """What an expression is called: `device` for `device`, `args.device`, `config["device"]` and `devices[0]`."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute):
        return node.attr
    if isinstance(node, ast.Call):
        return last_name(node.func)
    if isinstance(node, ast.Subscript):
        key = node.slice
        return key.value if isinstance(key, ast.Constant) and isinstance(key.value, str) else last_name(node.value)
    return ""


def targets_of(statement: ast.AST) -> list[Any]:
    """What a statement assigns to. It is empty unless the statement is an assignment."""
    if isinstance(statement, (ast.AugAssign, ast.AnnAssign)):
        return [statement.target]
    return statement.targets if isinstance(statement, ast.Assign) else []


def statements_in(block: list[Any]) -> Iterator[Any]:
    """The statements of a block and of its branches and loops, but not those inside a function or a class."""
    for statement in block:
        yield statement
        if not isinstance(statement, (ast.Expr, ast.Assign, *DEFINITIONS)):
            for part in ("body", "orelse", "handlers", "finalbody", "cases"):
                yield from statements_in(getattr(statement, part, []))


def _mentions(site: SourceNode, pattern: str) -> bool:
    return re.search(pattern, site.lines) is not None


def _end(node: Any) -> tuple[int, int]:
    return node.end_lineno, node.end_col_offset


def _parents(site: SourceNode) -> dict[ast.AST, ast.AST]:
    return {child: parent for parent in ast.walk(site.node) for child in ast.iter_child_nodes(parent)}


def _decode(path: Path, content: bytes) -> str:
    try:
        encoding, _ = tokenize.detect_encoding(iter(content.splitlines(keepends=True)[:2]).__next__)
    except SyntaxError as error:
        raise Unreadable(path, f"{error.msg}; save it as UTF-8") from error
    try:
        return io.StringIO(content.decode(encoding), newline=None).read()
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise Unreadable(path, f"it is not valid {encoding}; save it as UTF-8 or declare its encoding", line) from error
    except LookupError as error:
        raise Unreadable(path, f"{encoding} is not a text encoding") from error
