"""A process at the moment of an error, as plain data. Objects refer to each other by position in `Snapshot.things`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from drygpu.protocol.site import Site

# What a line can do to the whole process. "cuda" is its first use of a GPU, and "fork" the fork that made it.
Switch = Literal["cuda", "fork", "default device", "current device", "seed", "rnn eval"]
Names = dict[str, int]  # variables or members, each with the position of its object


class Assignment(NamedTuple):
    site: Site | None  # the user's line
    clock: int  # orders the assignments and moves of one process
    inside: Site | None = None  # the line of an installed package through which the user's line did it


class Move(NamedTuple):
    """A call such as `module.to(...)`, `.cuda()` or `.half()`."""

    site: Site | None
    clock: int
    inside: Site | None
    verb: str
    device: str | None
    dtype: str | None


class Split(NamedTuple):
    """The latest call of a DataParallel. Arguments go by their position or keyword."""

    site: Site | None
    shapes: dict[int | str, tuple[int, ...] | None]  # None for an argument without a tensor
    origins: dict[int | str, Site | None]
    lists: list[int]  # the lengths of the arguments that are lists or tuples
    parts: int
    gpus: int


@dataclass
class History:
    """Where the user's code built, changed and moved a module, an optimizer or a loader."""

    made: list[Site] = field(default_factory=list)  # innermost first
    assigned: dict[str, Assignment] = field(default_factory=dict)
    moves: list[Move] = field(default_factory=list)
    loaded: Site | None = None  # an optimizer's state
    mode: Site | None = None  # the latest switch of an RNN between training and evaluation
    split: Split | None = None


@dataclass(eq=False)
class Thing:
    """One object. The members of a callable are what it is bound to or closes over."""

    sort: Literal["tensor", "module", "container", "scalar", "object", "callable"]
    type: str
    links: Names = field(default_factory=dict, repr=False)
    value: bool | int | float | str | None = None  # of a scalar; a torch.device or torch.dtype is its text
    # Tensors
    device: str = ""
    dtype: str = ""
    shape: list[int] = field(default_factory=list)
    storage: int | None = None  # equal for views of one memory
    origin: Site | None = None  # the user's expression that allocated the memory
    parameter: bool = False
    grad_fn: str = ""
    extremes: tuple[float, float] | None = None  # after a device-side assert
    graph_nodes: int = 0  # after running out of memory
    # Containers
    length: int = 0
    graphs: int = 0  # how many items hold an autograd graph
    gpu_bytes: int = 0
    # Modules and other objects
    bases: list[str] = field(default_factory=list)
    users: bool = False  # whether its class is the user's own
    history: History = field(default_factory=History, repr=False)
    registered: list[str] = field(default_factory=list)  # the members that `.to()` reaches
    offers: list[str] = field(default_factory=list)  # the names that its class defines, if it is an only child
    replica: bool = False  # of DataParallel
    original: int | None = None  # what a replica was copied from


class Frame(NamedTuple):
    site: Site  # the running expression
    line: int  # as a traceback shows it
    function: str
    user: bool
    locals: Names
    package: bool = False  # of an installed package other than torch


class Kernel(NamedTuple):
    """The GPU kernel that refused its arguments."""

    name: str
    message: str
    operands: list[tuple[str, int]]
    site: Site | None  # the user's line; after a device-side assert it is not the line that raised


class Error(NamedTuple):
    type: str
    message: str
    frames: list[Frame]  # outermost first
    kernel: Kernel | None = None
    rule: str | None = None  # the name of the rule, if drygpu itself raised the error


class Held(NamedTuple):
    """The live GPU memory that one line allocated."""

    device: int
    site: Site | None
    bytes: int
    blocks: int


@dataclass
class Snapshot:
    errors: list[Error]  # the exception, then the ones that it only wraps
    things: list[Thing] = field(default_factory=list)  # what the frames can reach
    globals: dict[str, Names] = field(default_factory=dict)  # of the user's files
    modules: list[int] = field(default_factory=list)  # every live nn.Module that no other one has registered
    sources: dict[str, str] = field(default_factory=dict)  # the user's files, less those edited during the run
    gpus: int = 0  # how many the process sees
    device: int | None = None  # the thread's current GPU
    visible: str | None = None  # CUDA_VISIBLE_DEVICES
    switches: dict[Switch, list[Site]] = field(default_factory=dict)  # the user's lines that set each, the latest last
    allocating: list[Site] = field(default_factory=list)  # the user's lines that have ever made a tensor
    memory: list[Held] = field(default_factory=list)  # only after running out of memory
