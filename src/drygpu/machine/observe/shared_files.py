"""The files that a rank overwrites, and how far its communication had come, which shows whether ranks take turns."""

from __future__ import annotations

import collections
import fcntl
import os
import re
from collections.abc import Sequence
from types import FrameType
from typing import Any

from drygpu.machine import patch
from drygpu.machine.nccl import link
from drygpu.machine.nccl.sites import Stack
from drygpu.machine.observe import files
from drygpu.protocol import wire
from drygpu.protocol.observations import FileWrite
from drygpu.protocol.site import Site

_WRITES = 16  # the most that are noted from one place, since a loop's later writes are like its first
# What the user's line calls. Whatever else a library writes, such as a cache, is that library's to look after.
_WRITERS = re.compile(r"^$|save|dump|write|export|copy|\bto_|\bopen$")
# These ask to be called on every rank.
_KNOW_OF_RANKS = (
    "/accelerate/",
    "lightning/",
    "/deepspeed/",
    "/megatron/",
    "/transformers/trainer",
    "/torch/distributed/",
)

_collectives: collections.Counter[tuple[int, ...]] = collections.Counter()  # by the group's members
_transfers = 0  # sends less receives, since the last collective
_writes: collections.Counter[tuple[Site, ...]] = collections.Counter()
_locked: set[int] = set()  # descriptors


def install() -> None:
    files.install()
    files.listeners.append(_writing)
    for name in ("flock", "lockf"):
        patch.observe(fcntl, name, after=_locking)


def forget() -> None:
    global _transfers
    _transfers = 0
    _collectives.clear()
    _writes.clear()


def see_calls(parts: Sequence[wire.Part]) -> None:
    global _transfers
    for part in parts:
        if part.call in ("send", "recv"):
            _transfers += 1 if part.call == "send" else -1
        else:
            _collectives[part.channel.members] += 1
            _transfers = 0


def _locking(caller: FrameType, result: Any, file: Any, operation: int, *rest: Any) -> None:
    descriptor = file if isinstance(file, int) else file.fileno()
    (_locked.discard if operation & fcntl.LOCK_UN else _locked.add)(descriptor)


def _holds_lock() -> bool:
    _locked.intersection_update([each for each in _locked if os.path.exists(f"/dev/fd/{each}")])
    return bool(_locked)


def _writing(caller: FrameType, path: str, replaces: bool) -> None:
    # Ranks can also take turns under a lock, or by passing a message along.
    if not replaces or (connection := link.existing()) is None or _transfers or _holds_lock():
        return
    stack = Stack()
    is_asked_for = stack.user and _WRITERS.search(stack.via) and not any(map(stack.is_inside, _KNOW_OF_RANKS))
    if is_asked_for and _writes[stack.lines] < _WRITES:
        _writes[stack.lines] += 1
        connection.note(FileWrite(path, tuple(_collectives.items()), stack.site(values=False)))
