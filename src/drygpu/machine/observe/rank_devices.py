"""Which GPUs a rank touches, and from which line first."""

from __future__ import annotations

from typing import Any

from drygpu.machine import core
from drygpu.machine.nccl import announcements, link
from drygpu.machine.nccl.sites import Stack
from drygpu.machine.observe import sources, switches
from drygpu.protocol import observations as seen
from drygpu.protocol.snapshot import Switch

_unsent: list[seen.TouchedGpu] = []  # a rank may touch a GPU before it joins


def install() -> None:
    core.on_first_use(_first_use)
    switches.listeners.append(_switched)
    announcements.joined.listeners.append(_joined)
    announcements.connected.listeners.append(_connected)


def _switched(switch: Switch) -> None:
    if connection := link.existing():
        connection.note(seen.Switched(switch, tuple(switches.lines[switch])))


def _joined() -> None:
    from drygpu.machine.observe import training  # most programs never join a group

    link.current().note(seen.Joined(link.settings.gpus, list(sources.user_modules())))
    for switch in list(switches.lines):
        _switched(switch)
    while _unsent:
        link.current().note(_unsent.pop(0))
    training.joined()


def _connected(device: int) -> None:
    link.current().note(seen.OwnGpu(core.physical_index(device)))


def _first_use(device: int) -> None:
    stack = Stack()
    loading = stack.passes_through("/torch/serialization.py")
    how: Any = "allocation" if not loading else "object" if stack.passes_through("distributed_c10d.py") else "load"
    note = seen.TouchedGpu(core.physical_index(device), stack.site(values=False), how)
    if connection := link.existing():
        connection.note(note)
    else:
        _unsent.append(note)
