"""Which GPUs a rank touches, and from which line first."""

from __future__ import annotations

import os
from typing import Any

from drygpu.machine import core
from drygpu.machine.nccl import link
from drygpu.machine.nccl.sites import Stack
from drygpu.protocol import wire

_unsent: list[wire.Note] = []  # a rank may touch a GPU before it joins
_init_site = wire.Site()


def install() -> None:
    core.on_first_use(_first_use)


def joined(site: wire.Site) -> None:
    global _init_site
    _init_site = site
    link.current().send(wire.Note("init", None, (site, link.settings.gpus)))
    while _unsent:
        link.current().send(_unsent.pop(0))


def communicates_on(device: int) -> None:
    link.current().send(wire.Note("own gpu", core.physical_index(device), device))


def facts() -> dict[str, Any]:
    """What the diagnosis of a collective on the wrong GPU needs to know."""
    innermost = _init_site.frames[-1:]
    return {
        "init": next(([frame.file, frame.line] for frame in innermost), None),
        "local": os.environ.get("LOCAL_RANK"),
    }


def _first_use(device: int) -> None:
    stack = Stack()
    loading = stack.passes_through("/torch/serialization.py")
    how = "allocation" if not loading else "object" if stack.passes_through("distributed_c10d.py") else "load"
    note = wire.Note("used gpu", core.physical_index(device), (stack.site(values=False), how))
    if connection := link.existing():
        connection.send(note)
    else:
        _unsent.append(note)
