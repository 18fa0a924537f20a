"""The values that stand for code: the project's functions and classes, and whatever is imported."""

from __future__ import annotations

import ast
import functools
from dataclasses import dataclass, field

from drygpu.lint.flow.values import Slots, Value
from drygpu.lint.source import Source, SourceNode


@dataclass(eq=False)
class External(Value):
    """Something imported from outside the project, by its canonical dotted name."""

    name: str


@functools.lru_cache(maxsize=1 << 14)
def external(name: str) -> External:
    """PyTorch exports most classes under several paths; all of them give the same value."""
    last = name.rpartition(".")[2]
    if last[:1].isupper() and last.isidentifier() and "lr_scheduler" not in name:
        for package in ("torch.nn.", "torch.utils.data.", "torch.optim.", "torch.distributed.fsdp."):
            if name.startswith(package) and name[len(package) : -len(last)].islower():
                return external(package + last)
    return External(name.replace(".distributed_c10d.", "."))


@dataclass(eq=False)
class Scope:
    source: Source
    parent: Scope | None = None
    names: Slots = field(default_factory=Slots)
    outer_names: frozenset[str] = frozenset()  # declared global or nonlocal
    stars: tuple[Import, ...] = ()  # from its `import *` lines

    def defining(self, name: str) -> Scope:
        """The nearest scope that has this name, or else the file's."""
        scope = self
        while scope.parent and name not in scope.names:
            scope = scope.parent
        return scope


@dataclass(eq=False)
class Import(Value):
    """A name that is looked up in another file only when it is used."""

    importer: Source
    module: str
    level: int = 0
    name: str | None = None
    resolved: Value | None = None


@dataclass(eq=False)
class Function(Value):
    node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
    scope: Scope
    decorators: tuple[str, ...] = ()
    owner: Class | None = None
    receiver: Value | None = None  # set once it is bound
    stored: SourceNode | None = None  # the assignment that made it an attribute of a module

    @property
    def name(self) -> str:
        return getattr(self.node, "name", "<lambda>")

    @property
    def site(self) -> SourceNode:
        return SourceNode(self.scope.source, self.node)

    def bound(self, receiver: Value) -> Function:
        return Function(self.node, self.scope, self.decorators, self.owner, receiver)


@dataclass(eq=False)
class Class(Value):
    node: ast.ClassDef
    scope: Scope
    members: Slots
    lineage: list[Class | str] | None = None  # filled on first use: it may take other files to know the bases

    @property
    def site(self) -> SourceNode:
        return SourceNode(self.scope.source, self.node)
