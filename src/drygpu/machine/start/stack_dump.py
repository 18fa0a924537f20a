"""Lets the launcher see where a process is when it stalls or dies of a signal.

faulthandler writes from C, so this works while the GIL is held and after a segmentation fault.
"""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import os
import signal
import sys

from drygpu.settings import Settings

# Ignored by default, so asking can never kill a process, even one that has since called exec.
REQUEST = signal.SIGURG
SUFFIX = ".stack"

_descriptor: int | None = None


def stop_at_exit() -> None:
    """Dumping the threads of an interpreter that is being torn down crashes it.

    Call this early. Exit handlers run in reverse, so a stall in one that is registered later can still be seen.
    """
    atexit.register(faulthandler.unregister, REQUEST)


def install(settings: Settings) -> None:
    global _descriptor
    folder = settings.folder
    if folder is None or _descriptor is not None:
        return
    try:
        _descriptor = descriptor = _open(folder)
    except OSError:  # then no record can be written either, which the launcher reports
        return
    with contextlib.suppress(ValueError):  # torch was imported by a thread
        signal.signal(REQUEST, _flush_output)
    faulthandler.register(REQUEST, descriptor, chain=True)
    if not faulthandler.is_enabled():
        faulthandler.enable(descriptor)
    os.register_at_fork(after_in_child=lambda: _move_to_own_file(folder, descriptor))


def _open(folder: str) -> int:
    return os.open(os.path.join(folder, f"{os.getpid()}{SUFFIX}"), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)


def _move_to_own_file(folder: str, descriptor: int) -> None:
    with contextlib.suppress(OSError):
        own = _open(folder)
        os.dup2(own, descriptor, inheritable=False)
        os.close(own)


def _flush_output(*_: object) -> None:
    """The launcher asks just before it kills, and what the program printed up to then should not be lost."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # the streams are the program's: closed, None or of its own making
            stream.flush()
