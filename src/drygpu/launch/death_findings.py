"""Findings for deaths that no rule of the diagnosis explains."""

from __future__ import annotations

import signal
from collections.abc import Sequence

from drygpu.findings import Finding, Location, Severity
from drygpu.launch import stack_dumps
from drygpu.launch.deaths import Death

FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT}
SURVIVED = "Its parent caught the failure and went on."

_FAULT_FIX = (
    "Look for a fault in compiled code that this line calls. If the program runs on the CPU without drygpu, "
    "the fault may be drygpu's: please report it."
)
_KILL_FIX = "If nobody killed it, the host ran out of memory: virtual GPUs use the host's. Try a smaller batch."
_FIXES = {
    "process": "Mend the error, and make the parent fail with its child: check `exitcode`, or use `set -eo pipefail`.",
    "thread": "Mend the error, and hand such errors to the main thread, as a `concurrent.futures` executor does.",
    "task": "Mend the error, and ask each task for its result, which raises the error.",
}


def crash(status: int | None, place: Location | None = None) -> Finding | None:
    """A finding if the status means SIGKILL or a fault."""
    if status == -signal.SIGKILL:
        return Finding("crash-signal", "error", "A process was killed by SIGKILL.", fix=_KILL_FIX)
    if status and -status in FAULTS:
        message = f"A process died of a signal: {signal.strsignal(-status)}."
        return Finding("crash-signal", "error", message, crash=place, fix=_FAULT_FIX)
    return None


def crash_of(death: Death, folder: str) -> Finding | None:
    """None for a helper that used no GPU and recorded no end, because it may only have called `exec`."""
    life = death.life
    if death.what != "process" or death.error or (life.vanished and not death.matters):
        return None
    return crash(life.status, stack_dumps.place_of_fault(folder, life.start.pid))


def unexplained(death: Death, severity: Severity) -> Finding:
    status = death.life.status or 0
    if death.error:
        how = f"died of {death.error.event.headline.rstrip('.')}"
    else:
        how = f"exited with status {status}" if status > 0 else f"died of a signal: {signal.strsignal(-status)}"
    after = SURVIVED if death.excuse else "The program went on without it."
    return Finding(
        "unnoticed-failure",
        severity,
        f"A {death.what} {how}. {after}",
        crash=death.error.event.crash if death.error else None,
        fix=None if death.excuse else _FIXES.get(death.what),
        ranks=ranks_of([death]),
    )


def ranks_of(deaths: Sequence[Death]) -> tuple[int, ...]:
    return tuple(sorted({death.life.rank for death in deaths if death.life.rank is not None}))
