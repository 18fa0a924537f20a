"""Devices, and the values that lie on them: tensors and modules."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NamedTuple

from drygpu.lint.flow.definitions import Class
from drygpu.lint.flow.values import Mapping, Sequence, Slots, Unknown, Value, Varies, leaves
from drygpu.lint.source import SourceNode


class Built(Unknown):
    """What a builder or a registry returned. It counts as `candidate` once it is seen to be a module."""

    def __init__(self, candidate: Module) -> None:
        self.candidate = candidate


class Part(Unknown):
    """Something inside a model, such as `getattr(model, name)`. A layer that is set into it joins the model."""

    def __init__(self, whole: Module) -> None:
        self.whole = whole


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
        """Whether it is the device of an unknown tensor, and so may be the CPU in every run."""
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

How = Literal["factory", "loader", "move", "layer", "weight", "load", "none"]  # "none" is a `.to(None)`


class Origin(NamedTuple):
    """Why a tensor is on its device."""

    how: How
    site: SourceNode
    receiver: Value | None = None  # the `self` of the method that made it, or the module whose weight it is
    holder: Holder | None = None


class Holder(NamedTuple):
    """A plain attribute of a module, which `.to()` does not look into."""

    module: Module
    name: str
    site: SourceNode


class Pass(NamedTuple):
    """A call of a module that autograd recorded."""

    module: Module
    site: SourceNode
    outermost: bool
    eval_site: SourceNode | None  # the `.eval()` that was in force


# How sure it is that a value is a tensor. A guess is an argument of `forward`: if it is a tensor, it is on the
# module's device. A placed value was moved or came out of a module: a tensor, a batch of them, or a module.
GUESS, PLACED, SURE = range(3)
# What a rule needs to know about a tensor besides its device. "strided" is not contiguous, "ragged" is padded to a
# length of the replica's own, "in flight" is still being copied to the CPU, "scattered" is a replica's share of an
# input, "gathered" is a loss with one number for each replica, and "gathered outputs" may hold such a loss.
Mark = Literal[
    "scalar", "strided", "ragged", "leaf", "copy of a leaf", "in flight", "scattered", "gathered", "gathered outputs"
]


@dataclass(eq=False)
class Tensor(Value):
    device: Device | None = None
    dims: int = 0  # at least this many; CUDA accepts a CPU tensor that has none
    origin: Origin | None = None
    dtype: str | None = None
    typed_at: SourceNode | None = None
    graph: frozenset[Pass] = frozenset()
    varies: Varies = None
    evidence: int = SURE
    site: SourceNode | None = None  # the last operation
    role: Literal["parameter", "buffer"] | None = None
    mark: tuple[Mark, SourceNode] | None = None  # with the place where it became so

    @property
    def on_gpu(self) -> bool:
        return self.device is not None and self.device.is_gpu

    def but(self, **changes: Any) -> Tensor:
        copy = object.__new__(Tensor)
        copy.__dict__ = {**self.__dict__, "role": None, "known_module": None, **changes}
        return copy

    @property
    def placed_at(self) -> SourceNode | None:
        return self.origin.site if self.origin else None

    def comes_from(self, *hows: How) -> bool:
        return self.origin is not None and self.origin.how in hows

    @property
    def layer(self) -> Module | None:
        """The module whose parameter or buffer it is."""
        owner = self.origin.receiver if self.origin and self.origin.how == "weight" else None
        return owner if isinstance(owner, Module) else None

    def marked(self, what: Mark) -> SourceNode | None:
        mark, site = self.mark or (None, None)
        return site if mark == what else None


@dataclass(eq=False)
class Object(Value):
    """An instance of one of the project's classes (`cls`), or of a library's (`type`)."""

    site: SourceNode
    _: KW_ONLY
    type: str = ""
    cls: Class | None = None
    attributes: Slots = field(default_factory=Slots)
    state: Slots = field(default_factory=Slots)  # what may differ between branches: see `Note`, "device" and "row"

    @property
    def name(self) -> str:
        return self.cls.node.name if self.cls else self.type.rpartition(".")[2]


Note = Literal["moved", "moved to None", "cast", "eval", "sharded", "synchronised"]


class Module(Object):
    """An nn.Module. The layers of an `opaque` one are not known."""

    opaque = False
    built = False  # whether it comes straight from a builder, which is taken to give it weights and not to move it
    frozen = False
    is_late = False  # whether it was set into a model that had been moved already
    is_watched = False  # whether the rules want to hear of each read of an attribute
    rivals: tuple[Module, ...] = ()  # the wrappers that other branches choose in this one's place
    ddp: Module | None = None  # the DistributedDataParallel that has wrapped it
    first_device: Device | None = None  # of a wrapper's `device_ids`
    scatters = False  # whether a wrapper moves its inputs
    weighted = False  # whether it is a layer with tensors of its own
    made: Any = None  # the Call of one of PyTorch's own classes that made it
    containers: dict[str, SourceNode] = {}  # noqa: RUF012 (replaced, never changed) its plain lists and dicts, by name

    @property
    def device(self) -> Device | None:
        device = self.state.get("device")
        return device if isinstance(device, Device) else None

    @property
    def on_gpu(self) -> bool:
        return self.device is not None and self.device.is_gpu

    @property
    def inner(self) -> Module | None:
        """What it wraps, if it is a wrapper such as DataParallel, or a class that is shaped like one."""
        inner = self.attributes.get("module")
        return inner if isinstance(inner, Module) else None

    @property
    def placed_at(self) -> SourceNode:
        return self.noted("moved") or self.site

    def any_weight(self) -> Tensor:
        return Tensor(self.device, 1, Origin("weight", self.site, self), role="parameter")

    def noted(self, what: Note) -> SourceNode | None:
        """Where it was last moved, cast and so on, if that is certain."""
        site = self.state.get(what)
        return site if isinstance(site, SourceNode) else None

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


def modules_in(*values: Value) -> list[Module]:
    return [module for value in values if (module := value if isinstance(value, Module) else value.known_module)]


def varies_in(values: Iterable[Value]) -> Varies:
    """How something that is computed from these values differs between ranks."""
    return next((value.varies for value in values if value.varies), None)


def tensors_in(*values: Value) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (Sequence, Mapping)):
            found += [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]
    return found


def map_tensors(value: Value, change: Callable[[Tensor], Tensor], depth: int = 2) -> Value:
    """A copy of a batch with `change` applied to each of its tensors. `depth` stops at a list that holds itself."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, Sequence) and depth:
        return Sequence(tuple(map_tensors(item, change, depth - 1) for item in value.row.items), value.row.exact)
    if isinstance(value, Mapping) and depth:
        return Mapping({key: map_tensors(item, change, depth - 1) for key, item in value.entries.items()})
    return value
