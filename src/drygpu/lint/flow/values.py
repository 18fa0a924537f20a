"""What the interpreter knows about a plain value: a constant, a rank, a list or a dict."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from drygpu.lint.source import SourceNode

if TYPE_CHECKING:
    from drygpu.lint.flow.placed import Module

clock = itertools.count(1)  # orders the making of objects and the starts of branches

# Why a value differs between ranks: it is computed from the rank, or from the rank's own share of the data.
Varies = Literal["rank", "data"] | None


class Slots(dict[Any, Any]):
    """Mutable state. `born` is the time of its making: a branch undoes changes only to slots older than itself."""

    __slots__ = ("born",)

    def __init__(self) -> None:
        self.born = next(clock)


class Value:
    __slots__ = ()
    varies: Varies = None
    known_module: Module | None = None  # the module that a value of an uncertain type has turned out to be


@dataclass(eq=False)
class Unknown(Value):
    varies: Varies = None


UNKNOWN = Unknown()
_UNKNOWNS = {None: UNKNOWN, "rank": Unknown("rank"), "data": Unknown("data")}


def unknown(varies: Varies) -> Unknown:
    return _UNKNOWNS[varies]


class Const(Value):
    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


class Assumed(Const):
    """An answer that holds on a machine with several GPUs, such as that of `torch.cuda.is_available()`."""


NONE, TRUE, FALSE = Const(None), Const(True), Const(False)
SEVERAL = Value()  # a count of GPUs or ranks, which is taken to be more than one


@dataclass(eq=False)
class Rank(Value):
    """This process's number. `scope` is None where it may be either."""

    scope: Literal["global", "local"] | None
    site: SourceNode | None = None
    varies: Varies = "rank"


@dataclass(eq=False)
class Row(Value):
    """The contents of a sequence. When not `exact`, each item stands for any number of similar ones."""

    items: tuple[Value, ...]
    exact: bool

    def has_position(self, position: object) -> bool:
        return self.exact and type(position) is int and -len(self.items) <= position < len(self.items)


class Sequence(Value):
    __slots__ = ("state",)

    def __init__(self, items: tuple[Value, ...] = (), exact: bool = True) -> None:
        self.state = Slots()
        self.state["row"] = Row(items, exact)

    @property
    def row(self) -> Row:
        return self.state["row"]

    @staticmethod
    def of(item: Value, *, keyed: bool = False) -> Sequence:
        """Any number of values like `item`. If `keyed`, each comes in a pair with its name, as from `dict.items`."""
        return Sequence((Sequence((UNKNOWN, item)) if keyed else item,), exact=False)


class Mapping(Value):
    """A dict. Values whose keys are not known are under `...`."""

    __slots__ = ("entries",)

    def __init__(self, entries: dict[Any, Value]) -> None:
        self.entries = Slots()
        self.entries.update(entries)


def is_none(value: Value | None) -> bool:
    return value is None or (isinstance(value, Const) and value.value is None)


def constant(value: Value | None, default: Any = None) -> Any:
    return value.value if isinstance(value, Const) else default


def leaves(value: Value, depth: int = 3) -> Iterator[Value]:
    """The value itself, or what its lists and dicts hold. `depth` stops at a list that holds itself."""
    if isinstance(value, (Sequence, Mapping)):
        if depth:
            for item in value.row.items if isinstance(value, Sequence) else tuple(value.entries.values()):
                yield from leaves(item, depth - 1)
    else:
        yield value
