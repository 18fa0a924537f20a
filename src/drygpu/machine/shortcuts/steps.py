"""`--steps N`: a process stops after its Nth optimizer step, and the launcher ends the run when all have."""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from typing import Any

from drygpu.machine import optimizer_step
from drygpu.machine.start import lifetime
from drygpu.protocol import records
from drygpu.protocol.events import Stopped


def install(limit: int) -> None:
    counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def stepped(optimizer: Any) -> None:
        counts[optimizer] = counts.get(optimizer, 0) + 1
        if counts[optimizer] >= limit:
            _stop()

    optimizer_step.after.listeners.append(stepped)


def _stop() -> None:
    """An exit would let the program's handlers, and the rest of its script, run on results that were never made."""
    for listener in lifetime.exit_listeners:
        listener(0, True)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    records.write(Stopped())
    threading.Event().wait()
