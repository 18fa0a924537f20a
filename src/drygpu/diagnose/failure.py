"""A snapshot made ready for the rules: its objects are linked up, and its source is parsed on demand."""

from __future__ import annotations

import builtins
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from drygpu.diagnose.reporting import located
from drygpu.diagnose.source.syntax import Sources
from drygpu.findings import Finding, Location
from drygpu.protocol.events import Failed
from drygpu.protocol.records import Event, Record, of
from drygpu.protocol.site import Site
from drygpu.protocol.snapshot import Switch, Thing


@dataclass(eq=False)
class Value(Thing):
    """One object of the failed process."""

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
        return self.sort == "scalar" and self.value is None

    @property
    def on_gpu(self) -> bool:
        return self.device.startswith("cuda")

    @property
    def made(self) -> Site | None:
        """The user's innermost line that built this object."""
        return next(iter(self.history.made), None)

    def is_a(self, *names: str) -> bool:
        return any(name in self.bases for name in names)

    def registers(self, name: str) -> bool:
        return name in self.registered

    def scalar(self, name: str) -> Any:
        return self.members[name].value if name in self.members else None

    def same_memory(self, other: Value) -> bool:
        shared = self.storage is not None and self.storage == other.storage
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

    def weights(self) -> list[Value]:
        """A module's parameters and buffers."""
        return [tensor for _, tensor in self.state()]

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
    site: Site
    line: int
    function: str
    user: bool
    locals: dict[str, Value] = field(repr=False)

    @property
    def file(self) -> str:
        return self.site.file

    def location(self, note: str | None = None) -> Location:
        return Location(self.file, self.line, note)

    @property
    def module(self) -> Value | None:
        """The nn.Module whose method this is."""
        own = self.locals.get("self")
        return own if own and own.is_module else None

    def tensors(self) -> list[Value]:
        """The tensors in the variables other than `self`."""
        return [tensor for name, value in self.locals.items() if name != "self" for tensor in value.tensors()]


@dataclass
class Operator:
    """The GPU kernel that refused its arguments."""

    name: str
    message: str
    operands: list[tuple[str, Value]]
    site: Site | None


class Failure:
    """One error of a snapshot. `outer` is the error that carried it out of a thread or a worker."""

    def __init__(
        self, written: Record[Failed], run: Sequence[Record[Any]] = (), index: int = 0, outer: Failure | None = None
    ):
        assert written.event.snapshot is not None
        self.written, self.index, self.snapshot = written, index, written.event.snapshot
        self.pid, self.time, self.node, self.rank = written.pid, written.time, written.node, written.rank
        self.run = run  # every record of the run
        self.outer = outer
        self.objects = _linked(self.snapshot.things)
        self.type, self.message, frames, kernel, self.rule = self.snapshot.errors[index]
        own = [Frame(each.site, each.line, each.function, each.user, self._named(each.locals)) for each in frames]
        self.frames: list[Frame] = (outer.frames if outer else []) + own
        self.globals = {file: self._named(names) for file, names in self.snapshot.globals.items()}
        self.operator = None
        if kernel:
            operands = [(name, self.objects[position]) for name, position in kernel.operands]
            self.operator = Operator(kernel.name, kernel.message, operands, kernel.site)

    def _named(self, positions: dict[str, int]) -> dict[str, Value]:
        return {name: self.objects[position] for name, position in positions.items()}

    @cached_property
    def sources(self) -> Sources:
        return Sources({**(self.outer.sources.texts if self.outer else {}), **self.snapshot.sources})

    @cached_property
    def instances(self) -> dict[str, list[Value]]:
        """The objects and modules of the snapshot, by the name of each of their classes."""
        found: dict[str, list[Value]] = {}
        for value in self.objects:
            for base in value.bases:
                found.setdefault(base, []).append(value)
        return found

    @property
    def user_frames(self) -> list[Frame]:
        """Innermost first."""
        return [frame for frame in reversed(self.frames) if frame.user]

    @property
    def library_frames(self) -> list[Frame]:
        """The frames below the user's innermost one, innermost first."""
        return list(itertools.takewhile(lambda frame: not frame.user, reversed(self.frames)))

    @property
    def running_model(self) -> Value | None:
        """The outermost module on the stack."""
        return next((frame.module for frame in self.frames if frame.module), None)

    @property
    def operands(self) -> list[Value]:
        """The tensors that the failed kernel was given."""
        return [tensor for _, tensor in self.operator.operands] if self.operator else []

    @property
    def crash(self) -> Location | None:
        return next((frame.location() for frame in self.user_frames), None)

    @property
    def crash_site(self) -> Site | None:
        return next((frame.site for frame in self.user_frames), None)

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

    def switched(self, switch: Switch, note: str | None = None) -> Location | None:
        """The user's line that last set something for the whole process."""
        return located(next(reversed(self.snapshot.switches.get(switch, ())), None), note)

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
        frames = self.snapshot.errors[self.index].frames
        last = next((frame for frame in reversed(frames) if frame.user or frame.package), None)
        if last and not last.user and self.crash:
            related = [*related, Location(last.site.file, last.line, "the error is raised in this installed package")]
        shown = {(place.file, place.line) for place in (cause, self.crash) if place}
        others = {(place.file, place.line): place for place in related if place}
        kept = tuple(place for key, place in others.items() if key not in shown)
        ranks = () if self.rank is None else (self.rank,)
        return Finding(kind, "error", message, cause, self.crash, kept, fix, ranks, detail)


def _linked(things: Sequence[Thing]) -> list[Value]:
    objects = [Value(**vars(thing)) for thing in things]
    for holder in objects:
        for name, position in holder.links.items():
            holder.members[name] = objects[position]
            objects[position].holders.append((holder, name))
    return objects
