"""What the interpreter tells the rules."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from drygpu.lint.flow.placed import Device, Module, Origin, Pass, Tensor
from drygpu.lint.flow.values import UNKNOWN, Value
from drygpu.lint.source import SourceNode

Exit = Literal["return", "break", "continue", "raise"] | None  # how a block is left before its end


@dataclass(eq=False)
class Call:
    """A call. `name` is "torch.load" for a library's function, and ".numpy" for a method of `receiver`."""

    name: str
    site: SourceNode
    args: list[Value]
    kwargs: dict[str, Value] = field(default_factory=dict)
    receiver: Value = UNKNOWN
    open: bool = False  # it has `*` or `**` of unknown contents, so an argument that is not seen may be there
    result: Value = UNKNOWN

    def get(self, position: int | None, *names: str) -> Value | None:
        for name in names:
            if name in self.kwargs:
                return self.kwargs[name]
        if position is not None and position < len(self.args):
            return self.args[position]
        return UNKNOWN if self.open else None

    def node_of(self, position: int | None, *names: str) -> ast.expr | None:
        node = self.site.node
        if not isinstance(node, ast.Call):
            return None
        for keyword in node.keywords:
            if keyword.arg in names:
                return keyword.value
        return node.args[position] if position is not None and position < len(node.args) else None

    @property
    def subject(self) -> SourceNode:
        """The `x` of `x.method()`."""
        return self.site.at(getattr(getattr(self.site.node, "func", None), "value", self.site.node))

    @property
    def graph(self) -> frozenset[Pass]:
        """The calls of modules that autograd recorded for the receiver, as for the `loss` of `loss.backward()`."""
        return self.receiver.graph if isinstance(self.receiver, Tensor) else frozenset()

    @property
    def values(self) -> list[Value]:
        return [*self.args, *self.kwargs.values()]


class Placement(NamedTuple):
    """Something is moved to a device, or made there. `written` is None for `.cuda()`, which names none."""

    site: SourceNode
    subject: Value | None  # None for a new tensor
    device: Device
    written: ast.expr | None
    bare: bool  # "cuda" without a number


class Mismatch(NamedTuple):
    """An operation has operands on two devices. `stray` is the one that is in the wrong place."""

    site: SourceNode
    stray: Tensor | Module
    other: Tensor | Module

    @property
    def origin(self) -> Origin | None:
        """Why the stray is where it is, if it is a tensor."""
        return self.stray.origin if isinstance(self.stray, Tensor) else None

    @property
    def layer(self) -> Module | None:
        """The stray itself if it is a module, or else the module whose weight it is."""
        return self.stray if isinstance(self.stray, Module) else self.stray.layer

    @property
    def summary(self) -> str:
        other = "a layer" if isinstance(self.other, Module) else "a tensor"
        return f"is on {self.stray.device} but meets {other} on {self.other.device}"


class Forward(NamedTuple):
    """A module is about to be called."""

    module: Module
    call: Call
    outermost: bool


class Assignment(NamedTuple):
    """An attribute or an item of a module is set. `name` is empty for an item."""

    site: SourceNode
    owner: Module
    name: str
    value: Value
    previous: Value | None


class Lookup(NamedTuple):
    """An attribute is read from a module."""

    site: SourceNode
    module: Module
    name: str


class Collective(NamedTuple):
    """A collective, a send or a receive. `everyone` means that all ranks of the job are known to have to join it."""

    name: str
    site: SourceNode
    everyone: bool
    call: Call | None = None


def first_for_everyone(collectives: list[Collective]) -> Collective | None:
    return next((collective for collective in collectives if collective.everyone), None)


@dataclass(eq=False)
class Divergence:
    """Ranks take different sides of an `if`. A side that leaves early also misses the collectives in `skipped`."""

    site: SourceNode
    condition: Value
    sides: tuple[list[Collective], list[Collective]]
    exits: tuple[Exit, Exit]
    position: int  # in the interpreter's list of collectives, after the `if`
    skipped: list[Collective] = field(default_factory=list)

    @property
    def test(self) -> SourceNode:
        return self.site.at(self.site.node.test)
