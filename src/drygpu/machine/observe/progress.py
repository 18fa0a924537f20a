"""Tells the launcher now and then how many optimizer steps this process has made, for its status line."""

from __future__ import annotations

import itertools

from drygpu.machine import optimizer_step
from drygpu.protocol import records
from drygpu.protocol.events import Progress

_INTERVAL = 2.0  # seconds; often enough for a person who watches the line


def install() -> None:
    steps, due = itertools.count(1), 0.0

    def stepping(optimizer: object, closure: object) -> None:
        nonlocal due
        count = next(steps)
        if (now := records.now()) >= due:
            due = now + _INTERVAL
            records.write(Progress(count))

    optimizer_step.before.listeners.append(stepping)
