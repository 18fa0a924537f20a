"""One file of the user's: its text, its syntax tree, and the way back from a node to a line of the file."""

from __future__ import annotations

import ast
import io
import symtable
import tokenize
import warnings
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from drygpu.findings import Location
from drygpu.lint.notebook import Notebook, NotebookError

MAX_CODE_BYTES = 2 << 20
MAX_NOTEBOOK_BYTES = 64 << 20  # mostly pictures


class Unreadable(Exception):
    """A file cannot be checked."""

    def __init__(self, path: Path, reason: str, line: int = 1) -> None:
        super().__init__(path, reason, line)
        self.path, self.reason, self.line = path, reason, line


class Source:
    def __init__(self, path: Path, content: bytes) -> None:
        self.path = path
        self.content = content
        self.notebook: Notebook | None = None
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

    @classmethod
    def read(cls, path: Path) -> Source:
        limit = MAX_NOTEBOOK_BYTES if path.suffix.lower() == ".ipynb" else MAX_CODE_BYTES
        try:
            if not path.is_file():
                raise Unreadable(path, "it is not a regular file")
            if path.stat().st_size > limit:
                raise Unreadable(path, f"it is larger than {limit >> 20} MiB")
            return cls(path, path.read_bytes())
        except OSError as error:
            raise Unreadable(path, error.strerror or str(error)) from error

    def check_syntax(self) -> None:
        """Raise Unreadable unless it parses. Building only a symbol table is twice as fast as building the tree."""
        if "tree" not in vars(self):
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    symtable.symtable(self.text, "", "exec")
            except (SyntaxError, ValueError, RecursionError, MemoryError):
                _ = self.tree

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

    def release(self) -> None:
        """Free most of the tree now. Cycles among a walk's values would keep it until the collector has scanned it."""
        blocks = [vars(self).pop("tree").body] if "tree" in vars(self) else []
        for block in blocks:
            blocks += [node.body for node in block if isinstance(node, (ast.ClassDef, ast.FunctionDef))]
            block.clear()

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    def locate(self, line: int, note: str | None = None) -> Location:
        if self.notebook is not None:
            line, cell = self.notebook.locate(line)
            note = f"{note} ({cell})" if note else cell
        return Location(str(self.path), line, note)


class Site(NamedTuple):
    """A node, with the file that it is in."""

    source: Source
    node: Any

    def at(self, node: ast.AST) -> Site:
        return Site(self.source, node)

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
        """The whole lines that the node touches. Searching these is much cheaper than walking the node."""
        return "\n".join(self.source.lines[self.node.lineno - 1 : self.node.end_lineno])

    def ancestors(self) -> list[Any]:
        """The nodes around this one, innermost first. Found on demand, since few nodes are ever asked."""
        return next(_paths(self.source.tree, self.node), [])

    def enclosing(self, *kinds: type) -> Any:
        return next((node for node in self.ancestors() if isinstance(node, kinds)), None)

    def statement(self) -> Site:
        return self if isinstance(self.node, ast.stmt) else self.at(self.enclosing(ast.stmt))

    def conditions(self) -> list[Site]:
        """The `if` statements and expressions of this function that the node is under."""
        found = []
        for node in self.ancestors():
            if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
                break
            if isinstance(node, (ast.If, ast.IfExp)):
                found.append(self.at(node))
        return found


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


def _paths(parent: ast.AST, target: Any) -> Iterator[list[Any]]:
    for child in ast.iter_child_nodes(parent):
        if child is target:
            yield [parent]
        elif getattr(child, "lineno", 0) <= target.lineno <= getattr(child, "end_lineno", target.lineno):
            for path in _paths(child, target):
                yield [*path, parent]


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
