"""Records the error that a rank is handling when it calls a collective. If that hangs, the error is never printed."""

from __future__ import annotations

import sys
import traceback

from drygpu.findings import Location
from drygpu.machine.nccl import link
from drygpu.machine.observe import snapshot
from drygpu.protocol import records
from drygpu.protocol.events import Failed
from drygpu.protocol.observations import Handling
from drygpu.usercode import is_user_file

_MAX_SNAPSHOTS = 8  # a job that recovers from an error at every step should not pay for a snapshot each time

_latest: object = None
_taken = 0


def calling() -> None:
    global _latest, _taken
    error = sys.exc_info()[1]
    if not isinstance(error, Exception):
        return
    # `traceback.format_exception` is observed, as a sign that the program prints the error.
    stack = traceback.StackSummary.extract((frame, line) for frame, line, _ in snapshot.steps(error))
    headline = f"{type(error).__name__}: {snapshot.text(error).strip()}".removesuffix(": ")
    text = "".join(["Traceback (most recent call last):\n", *stack.format(), headline])
    if text == _latest:
        return
    _latest, _taken, taken = text, _taken + 1, None
    with records.guard("taking the snapshot of an error"):
        taken = snapshot.take(error) if _taken <= _MAX_SNAPSHOTS else None
    raised = next(
        (Location(each.filename, each.lineno or 0) for each in reversed(stack) if is_user_file(each.filename)), None
    )
    link.current().note(Handling(Failed(None, headline.partition("\n")[0], raised, taken), text))
