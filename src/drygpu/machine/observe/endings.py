"""Every way in which an error ends a program, or leaves the thread or process that raised it.

An error that is only turned into text is recorded as not fatal. The diagnosis counts it if a fatal error quotes it,
as those of DataParallel and of loader workers do, or if its handler went on to end the process.
"""

from __future__ import annotations

import _sitebuiltins
import atexit
import contextlib
import os
import sys
import threading
import traceback
from types import FrameType
from typing import Any

from drygpu.machine import patch
from drygpu.machine.observe import history, lost_parameters, snapshot
from drygpu.protocol import records
from drygpu.usercode import is_user_file

# A program that logs a thousand errors and goes on should not pay for a thousand snapshots.
_MAX_SURVIVED = 24
_MAX_REPEATS = 2
_PROCESS_ENTRY = ("_bootstrap", os.path.join("multiprocessing", "process.py"))
_SPAWN_ENTRY = ("_wrap", os.path.join("multiprocessing", "spawn.py"))
_FORWARDERS = ("parallel_apply.py", "worker.py", "pin_memory.py", "pool.py", "process.py")

_survived: list[object] = []
_last_fatal: object = None
_early: dict[object, dict[str, Any]] = {}  # snapshots from before a handler began to tidy up
_busy = threading.local()


def install() -> None:
    patch.observe(sys, "excepthook", before=_uncaught)
    patch.observe(threading, "excepthook", before=_uncaught_in_thread)
    patch.observe(traceback.TracebackException, "__init__", before=_formatting)
    patch.observe(sys, "exit", before=_exiting)
    patch.observe(os, "_exit", before=_exiting)
    patch.observe(_sitebuiltins.Quitter, "__call__", before=_quitting)
    atexit.register(_at_exit)


def forget() -> None:
    global _last_fatal
    _survived.clear()
    _early.clear()
    _last_fatal = None


def record_failure(exception: BaseException) -> None:
    """This exception ended a test, a notebook cell, a thread or the process."""
    global _last_fatal
    if isinstance(exception, SystemExit) and exception.code and exception.__context__ is not None:
        exception = exception.__context__
    if isinstance(exception, Exception) and _identity(exception) != _last_fatal:
        _last_fatal = _identity(exception)
        _write(exception, fatal=True)


def _write(exception: BaseException, **fields: Any) -> None:
    if getattr(_busy, "flag", False):
        return
    _busy.flag = True
    with contextlib.suppress(Exception):
        lost_parameters.review()
        records.write("failure", **fields, **(_early.get(_identity(exception)) or snapshot.take(exception)))
    _busy.flag = False


def moving(caller: FrameType, *arguments: Any, **keywords: Any) -> None:
    """Lightning, like many a `finally`, moves the model to the CPU on its way out, and the evidence with it."""
    exception = sys.exc_info()[1]
    if isinstance(exception, RuntimeError | TypeError | ValueError) and caller.f_code.co_name != "_apply":
        identity = _identity(exception)
        if identity not in _early:
            _early.clear()
            _early[identity] = snapshot.take(exception)


def _identity(exception: BaseException) -> object:
    """An exception can be neither kept nor weakly referred to. Its traceback grows outwards, so the far end stays."""
    name, message, places = _signature(exception)
    return os.getpid(), id(exception), name, message, places[-1:]


def _signature(exception: BaseException) -> tuple[str, str, tuple[tuple[str, int], ...]]:
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(exception.__traceback__)]
    return type(exception).__name__, snapshot.text(exception)[:200], tuple(places[-3:])


def _uncaught(caller: FrameType | None, kind: type, exception: BaseException, *rest: Any) -> None:
    record_failure(exception)


def _uncaught_in_thread(caller: FrameType | None, arguments: Any) -> None:
    record_failure(arguments.exc_value)


def _formatting(caller: FrameType, formatter: Any, kind: Any, exception: Any, *rest: Any, **keywords: Any) -> None:
    if keywords.get("_seen") is not None or not isinstance(exception, Exception) or exception.__traceback__ is None:
        return
    catcher = exception.__traceback__.tb_frame
    code = catcher.f_code
    if any(code.co_name == name and code.co_filename.endswith(file) for name, file in (_PROCESS_ENTRY, _SPAWN_ENTRY)):
        record_failure(exception)
        return
    forwarded = code.co_filename.endswith(_FORWARDERS)
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(exception.__traceback__))
    if forwarded or (len(_survived) < _MAX_SURVIVED and any(map(is_user_file, files))):
        signature = _signature(exception)
        if _survived.count(signature) < _MAX_REPEATS:
            _survived.append(signature)
            _write(
                exception, fatal=False, handler=history.user_site(catcher) if is_user_file(code.co_filename) else None
            )


def _exiting(caller: FrameType, status: Any = None) -> None:
    if not status:
        return
    exception = sys.exc_info()[1]
    if exception is not None:
        record_failure(exception)
    elif _survived:
        records.write("exit", status=status if isinstance(status, int) else 1)


def _quitting(caller: FrameType, quitter: Any, code: Any = None) -> None:
    _exiting(caller, code)


def _at_exit() -> None:
    """Python leaves an uncaught exception here, even when the program has an `excepthook` of its own."""
    exception = getattr(sys, "last_value", None)
    link = getattr(exception, "__traceback__", None)
    interactive = sys.flags.interactive or hasattr(sys, "ps1")
    if exception is not None and link is not None and link.tb_frame.f_back is None and not interactive:
        record_failure(exception)
