"""The objects of PyTorch and Python, other than tensors and modules, that the interpreter keeps track of."""

from __future__ import annotations

from dataclasses import dataclass

from drygpu.lint.flow.definitions import Class
from drygpu.lint.flow.events import Call
from drygpu.lint.flow.placed import Device, Module, Object
from drygpu.lint.flow.values import Value
from drygpu.lint.source import SourceNode


@dataclass(eq=False)
class Parameters(Object):
    module: Module
    named: bool


@dataclass(eq=False)
class StateDict(Object):
    module: Module
    device: Device | None


@dataclass(eq=False)
class Checkpoint(Object):
    """What `torch.load` gives, or a part of that."""

    saved: Value | None  # what the program was seen to save
    mapped: bool  # whether it has a `map_location`, which is `onto` if that is known
    onto: Device | None
    per_rank: bool  # whether each rank loads a file of its own


@dataclass(eq=False)
class Optimizer(Object):
    call: Call
    modules: frozenset[Module]  # whose parameters it was given, as they were then


@dataclass(eq=False)
class Dataset(Object):
    sample: Value
    same_everywhere: bool = False  # on every rank


@dataclass(eq=False)
class DistributedSampler(Object):
    shuffles: bool


@dataclass(eq=False)
class Loader(Object):
    call: Call
    sample: Value


@dataclass(eq=False)
class Generator(Object):
    device: Device | None


@dataclass(eq=False)
class Context(Object):
    """A context manager that changes one setting of the `World`."""

    setting: str
    value: Value | SourceNode | None


@dataclass(eq=False)
class Partial(Object):
    call: Call


@dataclass(eq=False)
class Super(Object):
    instance: Value
    after: Class


@dataclass(eq=False)
class Pool(Object):
    forked: bool


class Scaler(Object):
    """A GradScaler that is enabled."""
