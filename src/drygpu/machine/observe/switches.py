"""The user's lines that change the whole process: its default and current device, its seed, and the start of CUDA."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from types import FrameType

import torch

from drygpu.machine import core, patch
from drygpu.machine.observe import history
from drygpu.protocol.site import Site
from drygpu.protocol.snapshot import Switch

_KEPT = 8  # different lines for each switch; a rule that finds more than one names none of them anyway

lines: dict[Switch, list[Site]] = {}  # the latest last
listeners: list[Callable[[Switch], None]] = []


def install() -> None:
    _watch(torch, "set_default_device", "default device")
    _watch(torch, "set_default_tensor_type", "default device")
    _watch(torch.cuda, "set_device", "current device")
    _watch(torch.cuda, "manual_seed_all", "seed")  # torch.manual_seed calls it
    core.on_first_use(lambda device: None if "cuda" in lines else note("cuda", sys._getframe()))
    os.register_at_fork(after_in_child=_forked)


def note(switch: Switch, frame: FrameType) -> None:
    known = lines.get(switch, [])
    if (line := history.user_site(frame)) and [line] != known[-1:]:
        lines[switch] = [*(each for each in known[-_KEPT:] if each != line), line]
        for listener in listeners:
            listener(switch)


def _watch(owner: object, name: str, switch: Switch) -> None:
    patch.observe(owner, name, after=lambda caller, *arguments, **keywords: note(switch, caller))


def _forked() -> None:
    line = history.user_site(sys._getframe())
    lines["fork"] = [line] if line else []
