"""The operands of the last few kernels that failed. They are often temporaries, gone before anyone sees the error."""

from __future__ import annotations

import collections
import sys
import threading
from typing import Any, NamedTuple

from drygpu.machine import core
from drygpu.machine.observe import history, tensors
from drygpu.protocol import records
from drygpu.protocol.site import Site
from drygpu.protocol.snapshot import Thing

# A foreach operator may have thousands of operands, and a few from each device show which one is misplaced.
_MAX_OPERANDS, _MAX_ALIKE = 256, 16


class KernelError(NamedTuple):
    name: str
    message: str
    rule: str | None
    operands: list[tuple[str, Thing]]
    site: Site | None
    thread: int


# Enough for every replica of a DataParallel, and for the errors that a handler survives before it gives up.
_recent: collections.deque[KernelError] = collections.deque(maxlen=64)


def install() -> None:
    core.on_operator_error(_failed)


def forget() -> None:
    _recent.clear()


def _failed(error: core.OperatorError) -> None:
    with records.guard("describing the operands of an error"):
        operands = []
        for name, tensor in _sample(error.operands):
            facts = tensors.describe(tensor)
            facts.extremes = tensors.extremes(tensor) if error.rule == "device-assert" else None
            operands.append((name, facts))
        site = history.user_site(sys._getframe())
        _recent.append(KernelError(error.op, error.message, error.rule, operands, site, threading.get_ident()))


def _sample(operands: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    counts: collections.Counter[object] = collections.Counter()
    kept = []
    for name, tensor in operands:
        counts[name, tensor.device] += 1
        if counts[name, tensor.device] <= _MAX_ALIKE:
            kept.append((name, tensor))
    return kept[:_MAX_OPERANDS]


def behind(message: str, site: Site | None) -> KernelError | None:
    """The kernel error that became the exception with this message, raised under this line of the user's."""
    recent = list(_recent)
    if "device-side assert" in message:  # after one assert, every later call on that GPU fails too
        return next((error for error in reversed(recent) if error.rule == "device-assert"), None)
    matches = [
        error for error in recent if error.site in (site, None) and error.message.partition("\n")[0].strip() in message
    ]
    own = [error for error in matches if error.thread == threading.get_ident()]
    return next(reversed(own or matches), None)
