"""What the interpreter knows about a value."""

from __future__ import annotations

import ast
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from drygpu.lint.source import Site, Source

clock = itertools.count(1)

# Why a value differs between ranks: it is computed from the rank, or from the rank's own share of the data.
Varies = Literal["rank", "data"] | None


class Slots(dict[Any, Any]):
    """Mutable state. `born` lets a branch tell what it made from what it changed, and so has to undo."""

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


class Built(Unknown):
    """What a builder or a registry gave a constructor. It counts as `candidate` once it is seen to be a module."""

    def __init__(self, candidate: Module) -> None:
        self.candidate = candidate


class Part(Unknown):
    """Something inside a model, such as `getattr(model, name)`. A layer that is set into it joins the model."""

    def __init__(self, whole: Module) -> None:
        self.whole = whole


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


class Several(Value):
    """A count of GPUs or ranks, which is taken to be more than one."""


SEVERAL = Several()


@dataclass(eq=False)
class Rank(Value):
    """This process's number. `scope` is None where it may be either."""

    scope: Literal["global", "local"] | None
    site: Site | None = None
    varies: Varies = "rank"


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
    stars: tuple[Import, ...] = ()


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
    stored: Site | None = None  # the assignment that made it an attribute of a module

    @property
    def name(self) -> str:
        return getattr(self.node, "name", "<lambda>")

    @property
    def site(self) -> Site:
        return Site(self.scope.source, self.node)

    def bound(self, receiver: Value) -> Function:
        return Function(self.node, self.scope, self.decorators, self.owner, receiver)


@dataclass(eq=False)
class Class(Value):
    node: ast.ClassDef
    scope: Scope
    members: Slots
    lineage: list[Class | str] | None = None  # filled on first use: it may take other files to know the bases


@dataclass(frozen=True)
class Device(Value):
    """`some` is a device that the program chooses at run time, so it must be able to be a GPU.

    `index` is a number, "rank" for each rank's own GPU, "replica" for each DataParallel replica's, "current" for
    a bare "cuda" that has not been used yet, or None when it is not known.
    """

    type: Literal["cpu", "cuda", "some"]
    index: int | str | None = None
    label: str = field(default="", compare=False)

    def __str__(self) -> str:
        if self.type == "cpu":
            return "the CPU"
        if isinstance(self.index, int):
            return f"cuda:{self.index}"
        own = {"rank": "the rank's GPU", "replica": "the replica's GPU"}
        return own.get(self.index or "") or self.label or "the GPU"

    @property
    def is_gpu(self) -> bool:
        return self.type != "cpu"

    @property
    def is_borrowed(self) -> bool:
        """Whether it is the device of some unknown tensor, which may always be the CPU."""
        return self.type == "some" and not self.label

    def differs_from(self, other: Device) -> bool:
        """Whether the two are certain to be different devices, on some rank or replica."""
        if self.is_gpu != other.is_gpu:
            return True
        numbered = isinstance(self.index, int) or isinstance(other.index, int)
        return numbered and None not in (self.index, other.index) and self.index != other.index


CPU = Device("cpu")
REPLICA = Device("cuda", "replica")
HOME = Device("some", label="the module's device")  # of a module that is checked without its program


class Origin(NamedTuple):
    """Why a tensor is on its device."""

    how: Literal["factory", "loader", "move", "layer", "weight", "load", "none"]
    site: Site
    holder: Holder | None = None
    receiver: Value | None = None  # the `self` of the method that made it, or the module whose weight it is


class Holder(NamedTuple):
    """A plain attribute of a module, which `.to()` does not look into."""

    module: Module
    name: str
    site: Site


class Pass(NamedTuple):
    """A call of a module that autograd recorded."""

    module: Module
    site: Site
    outermost: bool
    eval_site: Site | None  # the `.eval()` that was in force
    callers: tuple[Site, ...]


# How sure it is that a value is a tensor. A guess is an argument of `forward`: if it is a tensor, it is on the
# module's device. A placed value was moved or came out of a module: a tensor, a batch of them, or a module.
GUESS, PLACED, SURE = range(3)


@dataclass(eq=False)
class Tensor(Value):
    device: Device | None = None
    dims: int = 0  # at least this many; CUDA accepts a CPU tensor that has none
    origin: Origin | None = None
    dtype: str | None = None
    typed_at: Site | None = None
    graph: frozenset[Pass] = frozenset()
    varies: Varies = None
    evidence: int = SURE
    site: Site | None = None  # the last operation
    role: Literal["parameter", "buffer"] | None = None
    mark: tuple[str, Site] | None = None  # such as "strided", "in flight" or "gathered", and where it became so

    def but(self, **changes: Any) -> Tensor:
        copy = object.__new__(Tensor)
        copy.__dict__ = {**self.__dict__, "role": None, "known_module": None, **changes}
        return copy

    @property
    def placed_at(self) -> Site | None:
        return self.origin.site if self.origin else None

    def marked(self, what: str) -> Site | None:
        return self.mark[1] if self.mark and self.mark[0] == what else None


@dataclass(eq=False)
class Row(Value):
    """The contents of a sequence. When not `exact`, each item stands for any number of its like."""

    items: tuple[Value, ...]
    exact: bool


class Sequence(Value):
    __slots__ = ("state",)

    def __init__(self, items: tuple[Value, ...] = (), exact: bool = True) -> None:
        self.state = Slots()
        self.state["row"] = Row(items, exact)

    @property
    def row(self) -> Row:
        return self.state["row"]


class Mapping(Value):
    """A dict. Values whose keys are not known are under `...`."""

    __slots__ = ("entries",)

    def __init__(self, entries: dict[Any, Value]) -> None:
        self.entries = Slots()
        self.entries.update(entries)


class Object(Value):
    """An instance of one of the project's classes (`cls`), or of a library's (`type`)."""

    def __init__(self, type: str, site: Site, cls: Class | None = None, **state: Any) -> None:
        self.type, self.site, self.cls = type, site, cls
        self.attributes = Slots()
        self.state = Slots()
        self.state.update(state)

    @property
    def name(self) -> str:
        return self.cls.node.name if self.cls else self.type.rpartition(".")[2]


class Module(Object):
    """An nn.Module. The insides of an `opaque` one were not seen."""

    opaque = False
    built = False  # whether a builder made it, which is taken to leave it on the CPU and to give it weights
    weighted = False  # whether it is a layer with tensors of its own
    made: Any = None  # the Call of one of PyTorch's own classes that made it
    containers: dict[str, Site] = {}  # noqa: RUF012 (replaced, never changed) its plain lists and dicts, by name

    @property
    def device(self) -> Device | None:
        device = self.state.get("device")
        return device if isinstance(device, Device) else None

    @property
    def inner(self) -> Module | None:
        """What it wraps, if it is a wrapper such as DataParallel, or a class that is shaped like one."""
        inner = self.attributes.get("module")
        return inner if isinstance(inner, Module) else None

    @property
    def placed_at(self) -> Site:
        return self.noted("moved") or self.site

    def noted(self, what: str) -> Site | None:
        """Where it was last "moved", "cast", set to "eval" and so on, if that is certain."""
        site = self.state.get(what)
        return site if isinstance(site, Site) else None

    def children(self) -> list[Module]:
        members = self.state["row"].items if "row" in self.state else ()
        return modules_in(*members, *self.attributes.values())

    def tree(self) -> list[Module]:
        """Itself and every module that is registered below it."""
        found, seen = [self], {self}
        for module in found:
            for child in module.children():
                if child not in seen:
                    seen.add(child)
                    found.append(child)
        return found

    def has_own_weights(self) -> bool:
        return self.weighted or any(isinstance(held, Tensor) and held.role for held in self.attributes.values())

    def has_weights(self) -> bool:
        return any(module.has_own_weights() for module in self.tree())


def is_none(value: Value | None) -> bool:
    return value is None or (isinstance(value, Const) and value.value is None)


def constant(value: Value | None, default: Any = None) -> Any:
    return value.value if isinstance(value, Const) else default


def is_a(value: Value | None, *types: str) -> bool:
    return isinstance(value, Object) and value.type in types


def leaves(value: Value, depth: int = 3) -> Iterator[Value]:
    """The value itself, or what its lists and dicts hold."""
    if isinstance(value, (Sequence, Mapping)):
        if depth:
            for item in value.row.items if isinstance(value, Sequence) else tuple(value.entries.values()):
                yield from leaves(item, depth - 1)
    else:
        yield value


def modules_in(*values: Value) -> list[Module]:
    return [module for value in values if (module := value if isinstance(value, Module) else value.known_module)]


def tensors_in(*values: Value) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (Sequence, Mapping)):
            found += [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]
    return found


def map_tensors(value: Value, change: Any, depth: int = 2) -> Value:
    """A copy of a batch with `change` applied to each of its tensors."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, Sequence) and depth:
        return Sequence(tuple(map_tensors(item, change, depth - 1) for item in value.row.items), value.row.exact)
    if isinstance(value, Mapping) and depth:
        return Mapping({key: map_tensors(item, change, depth - 1) for key, item in value.entries.items()})
    return value
