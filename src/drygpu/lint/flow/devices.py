"""Reading the many ways to spell a device."""

from __future__ import annotations

import ast

from drygpu.idioms import DEVICE_NAMES
from drygpu.lint.flow.events import Placement
from drygpu.lint.flow.interpreter import Interpreter
from drygpu.lint.flow.placed import CPU, REPLICA, Device, Tensor
from drygpu.lint.flow.values import Const, Rank, Unknown, Value
from drygpu.lint.source import SourceNode, last_name

CURRENT = Device("cuda", "current")
FIRST = Device("cuda", 0)  # the current device until the program sets one; `is` tells it from a written "cuda:0"


def as_device(it: Interpreter, value: Value | None, node: ast.AST | None, *, sure: bool = True) -> Device | None:
    """The device that a value names. Without `sure`, an unknown value counts only if its name suggests a device."""
    if isinstance(value, Device):
        return value
    if isinstance(value, Tensor):
        return value.device
    if isinstance(value, Rank):
        if node is not None:
            it.tell("rank_as_device", value, it.site(node))
        return Device("cuda", "rank")
    if isinstance(value, Const):
        if type(value.value) is int:
            return Device("cuda", value.value) if value.value >= 0 else None
        kind, _, number = value.value.partition(":") if isinstance(value.value, str) else ("", "", "")
        if kind == "cuda":
            return Device("cuda", int(number)) if number.isdecimal() else CURRENT
        return CPU if kind == "cpu" else None
    if isinstance(value, Unknown) and not it.project.is_cpu_only:
        name = last_name(node)
        if "cpu" not in name.lower() and (sure or DEVICE_NAMES.search(name)):
            return Device("some", label=name)
    return None


def current_device(it: Interpreter) -> Device:
    if it.replicating:
        return REPLICA
    device = it.world.current_device
    return device if isinstance(device, Device) else Device("cuda")


def settle(it: Interpreter, device: Device, site: SourceNode, subject: Value | None, node: ast.expr | None) -> Device:
    """Put something on a device. This is when a bare "cuda" becomes the current device."""
    bare = device.index == "current"
    if bare:
        device = current_device(it)
    if device.is_gpu:
        it.remember(uses_gpu=site)
        it.uses_gpu |= not (device.is_borrowed or it.alone)
        it.tell("placement", Placement(site, subject, device, node, bare))
    return device


def default_device(it: Interpreter) -> Device | None:
    device = it.world.default_device
    if not isinstance(device, Device):
        return None
    return current_device(it) if device.index == "current" else device


def lose_track(it: Interpreter) -> None:
    """Code that is not followed has run, and may have chosen another current device."""
    if it.world.current_device is FIRST and not it.is_constructing:
        it.remember(current_device=None)


def numbered_gpu(it: Interpreter, number: Value, node: ast.AST) -> Device:
    """The value of "cuda:" with a number after it, however the two are joined."""
    device = as_device(it, number, node) if isinstance(number, (Rank, Const)) else None
    return device or Device("cuda")
