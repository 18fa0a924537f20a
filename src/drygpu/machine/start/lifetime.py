"""Records that this process began and how it ends, so that the verdict does not depend on its parent."""

from __future__ import annotations

import _sitebuiltins
import atexit
import ctypes
import functools
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

from drygpu.machine.start import build, children
from drygpu.protocol import records
from drygpu.protocol.events import Ended, Started

# Each is called with the status given to `sys.exit` or `os._exit`, and whether the process ends at once.
exit_listeners: list[Callable[[object, bool], None]] = []


@functools.cache
def watch() -> None:
    if records.folder() is None:
        return
    _begin(forked=False)
    os.register_at_fork(after_in_child=functools.partial(_begin, forked=True))
    atexit.register(_note_interrupt)
    children.before(sys, "exit", _exiting)
    children.before(_sitebuiltins.Quitter, "__call__", lambda quitter, code=None: _exiting(code))
    children.before(os, "_exit", _exiting_at_once)
    for name in ("execv", "execve"):  # the program that replaces this one is recorded as a new process
        children.before(os, name, lambda *arguments, **keywords: records.write(Ended(0)))


def exit_instead_of_zero(status: int) -> None:
    """Turn a coming exit status of 0 into this one. A process that hosts its own run has no launcher to do that."""
    _library().drygpu_exit_instead_of_zero(status)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(build.ending().locate()))


def _begin(*, forked: bool) -> None:
    names = (f"{os.getpid()}{records.END_SUFFIX}", records.NONE_LOST)
    _library().drygpu_watch_ending(*(os.fsencode(f"{records.folder()}/{name}") for name in names))
    owner = os.environ.get(children.OWNER)
    records.write(Started(children.ancestors(), int(owner) if owner else None, forked))


def _exiting(status: object = None, at_once: bool = False) -> None:
    for listener in exit_listeners:
        listener(status, at_once)


def _exiting_at_once(status: Any) -> None:
    try:
        _exiting(status, at_once=True)
    finally:
        records.write(Ended(int(status) & 255))


def _note_interrupt() -> None:
    """After an uncaught KeyboardInterrupt, Python removes every handler of SIGINT and then dies of it."""
    if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        records.write(Ended(-signal.SIGINT))
