"""The operands of the last few kernels that failed. They are often temporaries, gone before anyone sees the error."""

from __future__ import annotations

import collections
import sys
import threading
from typing import Any

from drygpu.machine import core
from drygpu.machine.observe import history, tensors
from drygpu.protocol import records

_MAX_OPERANDS = 256
_recent: collections.deque[dict[str, Any]] = collections.deque(maxlen=64)


def install() -> None:
    core.on_operator_error(_failed)


def forget() -> None:
    _recent.clear()


def _failed(error: core.OperatorError) -> None:
    with records.guard("describing the operands of an error"):
        operands = []
        for name, tensor in _sample(error.operands):
            facts = tensors.describe(tensor)
            operands.append((name, facts | tensors.value_range(tensor) if error.device_assert else facts))
        _recent.append(
            {
                "name": error.op,
                "message": error.message,
                "device_assert": error.device_assert,
                "operands": operands,
                "site": history.user_site(sys._getframe()),
                "thread": threading.get_ident(),
            }
        )


def _sample(operands: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """A list of a thousand tensors is cut down to a few from each device."""
    counts: collections.Counter[object] = collections.Counter()
    kept = []
    for name, tensor in operands:
        counts[name, tensor.device] += 1
        if counts[name, tensor.device] <= 16:
            kept.append((name, tensor))
    return kept[:_MAX_OPERANDS]


def behind(message: str, site: history.Site | None) -> dict[str, Any] | None:
    """The kernel error that became the exception with this message, raised under this line of the user's."""
    recent = list(_recent)
    if "device-side assert" in message:  # it sticks, so later calls fail for the first one's sake
        return next((error for error in reversed(recent) if error["device_assert"]), None)
    matches = [
        error
        for error in recent
        if error["site"] in (site, None) and error["message"].partition("\n")[0].strip() in message
    ]
    own = [error for error in matches if error["thread"] == threading.get_ident()]
    return (own or matches or [None])[-1]  # type: ignore[list-item]
