"""What the arbiter knows about a job, as plain data."""

from __future__ import annotations

import linecache
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from drygpu.diagnose.source.syntax import Sources
from drygpu.protocol.observations import Joined, Switched
from drygpu.protocol.site import CallStack, Site
from drygpu.protocol.snapshot import Switch
from drygpu.protocol.wire import Part

Seen = TypeVar("Seen")


@dataclass
class Call:
    rank: int
    part: Part
    site: CallStack
    labels: dict[str, str]  # the strings in the caller's variables
    handling: str | None  # the exception that was in flight

    @property
    def name(self) -> str:
        """The function that the user called, if it was one of torch.distributed's."""
        return self.site.entry if self.site.entry and not self.site.via else self.part.call

    @property
    def title(self) -> str:
        return f"{self.name} (in {self.site.via})" if self.site.via else self.name

    @property
    def peer(self) -> int | None:
        members = self.part.channel.members
        return members[1 - self.part.seat] if self.part.call in ("send", "recv") and len(members) == 2 else None

    @property
    def payload(self) -> str:
        signature = self.part.signature
        if signature.keys:
            return ", ".join(map(repr, signature.keys[:3]))
        if not signature.dtype or self.part.call == "barrier":
            return ""
        counts = ", ".join(map(str, signature.counts[:8])) + (", ..." if len(signature.counts) > 8 else "")
        return f"{signature.dtype}[{counts}]"


@dataclass
class Standing:
    """Where a rank is. `state`: starting, running, waiting, left (its groups), exited, crashed or absent."""

    rank: int
    state: str
    node: int = 0
    call: Call | None = None  # the oldest that has not ended
    site: CallStack = field(default_factory=CallStack)  # where it waits, or where it left its groups
    # Every place from which it has made a call, with the values that the frames had the first time.
    visited: Mapping[tuple[Site, ...], CallStack] = field(default_factory=dict)
    notes: Mapping[type, Mapping[Any, Any]] = field(default_factory=dict)

    @property
    def position(self) -> CallStack:
        """The place of its oldest call, with the latest values of the frames that are still there."""
        if self.call is None:
            return self.site
        now = {(frame.file, frame.function): frame.values for frame in self.site.frames}
        frames = (f._replace(values=now.get((f.file, f.function)) or f.values) for f in self.call.site.frames)
        return self.call.site._replace(frames=tuple(frames))

    def switched(self, switch: Switch) -> tuple[Site, ...]:
        """The user's lines that set something for the whole process, the latest last."""
        known = self.noted(Switched).get(switch)
        return known.lines if known else ()

    def noted(self, kind: type[Seen]) -> Mapping[Any, Seen]:
        """The latest observations of a type, by their keys."""
        return self.notes.get(kind, {})


@dataclass
class Knot:
    """A call that can never end. `calls` are from the ranks that made it, and the `missing` ranks never will."""

    calls: list[Call]
    missing: list[int]
    mismatched: bool


@dataclass
class Cluster:
    ranks: dict[int, Standing]
    pairings: list[list[Call]]  # collectives that matched though the ranks stood at different places, oldest first
    buffered: list[Call]  # sends that ended only because a buffer took them
    lone: list[Call]  # sends and receives whose other end has not been posted

    @cached_property
    def sources(self) -> Sources:
        files = {
            file for rank in self.ranks.values() for joined in rank.noted(Joined).values() for file in joined.files
        }
        for rank in self.ranks.values():
            files |= {frame.file for site in (rank.site, *rank.visited.values()) for frame in site.frames}
        return Sources(_Files(files))


@dataclass
class Hang:
    cluster: Cluster
    knot: Knot
    certain: bool  # false if the ranks wait only because drygpu computes eagerly


class _Files(Mapping[str, str]):
    """Files that are read when they are first needed."""

    def __init__(self, names: Iterable[str]) -> None:
        self._texts: dict[str, str | None] = dict.fromkeys(sorted(name for name in names if not name.endswith(".so")))

    def __getitem__(self, name: str) -> str:
        if (text := self._texts[name]) is None:
            linecache.checkcache(name)
            text = self._texts[name] = "".join(linecache.getlines(name))
        return text

    def __iter__(self) -> Iterator[str]:
        return iter(self._texts)

    def __len__(self) -> int:
        return len(self._texts)
