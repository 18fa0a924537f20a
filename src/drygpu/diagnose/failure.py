"""The snapshot in a `Failed` event: a process at the moment of an error, as plain data.

`machine.observe.snapshot` takes it. It has:

    errors     the exception, then the ones that it only wraps. Each has `type`, `message`,
               `frames` (outermost first) and `operator`: null, or {name, message, device_assert, operands}
    objects    what the frames can reach. Frames, operands and other objects refer to one by its position here
    globals    {file: {name: object}} for the user's files
    modules    every live nn.Module that no other one has registered
    sources    {file: text} for the user's files, less those that were edited while the program ran
    device     the index of the thread's current GPU, or null;  `gpus`: how many the process sees
    visible    CUDA_VISIBLE_DEVICES, or null
    memory     after running out of it: [{device, site, bytes, blocks}], largest first

A frame has `file`, `line`, `span` ([line, column, end line, end column] or null), `function`, `user` and
`locals`. An object has `sort`, `type`, `members` ({name: object}) and the facts of its sort:

    tensor     device, dtype, shape, storage (equal for views of one memory), origin (a site), parameter, grad_fn;
               after a device-side assert, low and high; after running out of memory, graph_nodes
    module     bases, registered (which members `.to()` reaches), history; for a DataParallel replica, replica and
               original; for an only child, offers (the names that its class defines)
    container  length, graphs (how many items hold an autograd graph), gpu_bytes
    scalar     value: None, a number, a string, or the text of a torch.device or torch.dtype
    object     bases, history, users (whether its class is the user's own; modules have this too)
    callable   its members are what it is bound to or closes over

A site is [file, line] or [file, line, column, end line, end column]. A history has `made` (the user's lines that
built the object, innermost first), `assigned` ({attribute: {site, clock}}), `moves` ([{site, clock, verb, device,
dtype}]) and `events` ({name: {site, clock, ...}}). Clocks order the entries of one process.
"""

from __future__ import annotations

import builtins
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from drygpu.diagnose.source.syntax import Sources
from drygpu.findings import Finding, Location
from drygpu.protocol.events import Failed
from drygpu.protocol.records import Event, Record, of

_NO_COLUMNS = (None, None, None)


def located(site: Sequence[Any] | None, note: str | None = None) -> Location | None:
    return Location(site[0], site[1], note) if site else None


@dataclass(eq=False)
class Value:
    """One object of the failed process."""

    sort: str
    type: str
    facts: dict[str, Any] = field(repr=False)
    members: dict[str, Value] = field(default_factory=dict, repr=False)
    holders: list[tuple[Value, str]] = field(default_factory=list, repr=False)

    @property
    def is_tensor(self) -> bool:
        return self.sort == "tensor"

    @property
    def is_module(self) -> bool:
        return self.sort == "module"

    @property
    def is_none(self) -> bool:
        return self.sort == "scalar" and self.facts["value"] is None

    @property
    def value(self) -> Any:
        return self.facts.get("value")

    @property
    def device(self) -> str:
        return self.facts.get("device", "")

    @property
    def on_gpu(self) -> bool:
        return self.device.startswith("cuda")

    @property
    def dtype(self) -> str:
        return self.facts.get("dtype", "")

    @property
    def shape(self) -> list[int]:
        return self.facts.get("shape", [])

    @property
    def origin(self) -> list[Any] | None:
        """The site of the user's expression that allocated this tensor's memory."""
        site = self.facts.get("origin")
        return [*site, *_NO_COLUMNS] if site and len(site) == 2 else site

    @property
    def history(self) -> dict[str, Any]:
        return self.facts.get("history") or {}

    def is_a(self, *names: str) -> bool:
        return any(name in self.facts.get("bases", ()) for name in names)

    def registers(self, name: str) -> bool:
        return name in self.facts.get("registered", ())

    def scalar(self, name: str) -> Any:
        return self.members[name].value if name in self.members else None

    def same_memory(self, other: Value) -> bool:
        storage = self.facts.get("storage")
        shared = storage is not None and storage == other.facts.get("storage")
        return self is other or (shared and self.origin == other.origin and self.device == other.device)

    def tensors(self, depth: int = 3) -> Iterator[Value]:
        """This tensor, or the tensors in this batch: a container, or an object with tensor fields."""
        if self.is_tensor:
            yield self
        elif self.sort in ("container", "object") and depth:
            for member in self.members.values():
                yield from member.tensors(depth - 1)

    def modules(self) -> list[Value]:
        """This module and all that it has registered. Nothing, if this is no module."""
        found = [self] if self.is_module else []
        for module in found:
            children = (child for name, child in module.members.items() if module.registers(name))
            found += [child for child in children if child.is_module and child not in found]
        return found

    def state(self, prefix: str = "", seen: set[Value] | None = None) -> Iterator[tuple[str, Value]]:
        """A module's parameters and buffers, by their dotted names."""
        seen = set() if seen is None else seen
        for name, member in self.members.items():
            if self.registers(name) and member not in seen:
                seen.add(member)
                if member.is_tensor:
                    yield prefix + name, member
                else:
                    yield from member.state(f"{prefix}{name}.", seen)


@dataclass(eq=False)
class Frame:
    file: str
    line: int
    span: list[int] | None
    function: str
    user: bool
    locals: dict[str, Value] = field(repr=False)

    @property
    def site(self) -> list[Any]:
        return [self.file, *self.span] if self.span else [self.file, self.line, *_NO_COLUMNS]

    def location(self, note: str | None = None) -> Location:
        return Location(self.file, self.line, note)


@dataclass
class Operator:
    """The GPU kernel that refused its arguments."""

    name: str
    message: str
    device_assert: bool
    operands: list[tuple[str, Value]]
    site: list[Any] | None = None  # the user's line; after a sticky assert it is not the line that raised


class Failure:
    """One error of a `failure` record. `outer` is the error that carried it out of a thread or a worker."""

    def __init__(
        self, written: Record[Failed], run: Sequence[Record[Any]] = (), index: int = 0, outer: Failure | None = None
    ):
        self.record = record = written.event.snapshot or {}
        self.pid, self.time, self.node = written.pid, written.time, written.node
        self.run = run  # every record of the run
        self.outer = outer
        self.rank = written.rank
        self.objects = _objects(record.get("objects", ()))
        error = record["errors"][index]
        self.type: str = error["type"]
        self.message: str = error["message"]
        self.rule: str | None = error.get("rule")  # by which drygpu itself raised it
        self.own_frames = [Frame(**{**frame, "locals": self._named(frame["locals"])}) for frame in error["frames"]]
        self.frames: list[Frame] = (outer.frames if outer else []) + self.own_frames
        self.globals = {file: self._named(names) for file, names in record.get("globals", {}).items()}
        self.operator = None
        if operator := error.get("operator"):
            operands = [(name, self.objects[position]) for name, position in operator["operands"]]
            self.operator = Operator(**{**operator, "operands": operands})

    def _named(self, positions: dict[str, int]) -> dict[str, Value]:
        return {name: self.objects[position] for name, position in positions.items()}

    @cached_property
    def sources(self) -> Sources:
        return Sources({**(self.outer.sources.texts if self.outer else {}), **self.record.get("sources", {})})

    @cached_property
    def instances(self) -> dict[str, list[Value]]:
        """The objects and modules of the snapshot, by the name of each of their classes."""
        found: dict[str, list[Value]] = {}
        for value in self.objects:
            for base in value.facts.get("bases", ()):
                found.setdefault(base, []).append(value)
        return found

    @property
    def user_frames(self) -> list[Frame]:
        """Innermost first."""
        return [frame for frame in reversed(self.frames) if frame.user]

    @property
    def crash(self) -> Location | None:
        return next((frame.location() for frame in self.user_frames), None)

    @property
    def headline(self) -> str:
        """The error's own sentence, which TorchScript puts last."""
        lines = self.message.strip().splitlines() or [""]
        scripted = [line.partition(": ")[2] for line in lines if line.startswith("RuntimeError: ")]
        return scripted[-1] if "TorchScript interpreter" in lines[0] and scripted else lines[0].strip()

    def library_frame(self, file_ending: str, *functions: str) -> Frame | None:
        """The innermost frame in that library file, and in one of those functions if any are given."""
        for frame in reversed(self.frames):
            if frame.file.endswith(file_ending) and (not functions or frame.function in functions):
                return frame
        return None

    def instance(self, *classes: str) -> Value | None:
        """The innermost `self` on the stack that is an instance of one of the classes."""
        selves = (frame.locals.get("self") for frame in reversed(self.frames))
        return next((value for value in selves if value and value.is_a(*classes)), None)

    def records_of(self, kind: builtins.type[Event]) -> list[Record[Event]]:
        """The run's earlier records of a type, from every process."""
        return [record for record in of(kind, self.run) if record.time <= self.time]

    def finding(
        self,
        kind: str,
        message: str,
        cause: Location | None,
        fix: str | None,
        related: Sequence[Location | None] = (),
        detail: str | None = None,
    ) -> Finding:
        """An error with this failure's crash line and rank. Related lines that add nothing are dropped."""
        shown = {(place.file, place.line) for place in (cause, self.crash) if place}
        others = {(place.file, place.line): place for place in related if place}
        kept = tuple(place for key, place in others.items() if key not in shown)
        ranks = () if self.rank is None else (self.rank,)
        return Finding(kind, "error", message, cause, self.crash, kept, fix, ranks, detail)


def _objects(described: Sequence[dict[str, Any]]) -> list[Value]:
    objects = [Value(facts["sort"], facts["type"], facts) for facts in described]
    for holder in objects:
        for name, position in holder.facts.get("members", {}).items():
            holder.members[name] = objects[position]
            objects[position].holders.append((holder, name))
    return objects
