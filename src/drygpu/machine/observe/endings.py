"""Every way in which an error ends a process, a thread or a pool's task, or leaves the one that raised it.

An error that is only turned into text ends nothing. The diagnosis counts it if a fatal error quotes it, as those of
DataParallel and of loader workers do, or if its handler went on to end the process.
"""

from __future__ import annotations

import atexit
import concurrent.futures
import dis
import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from drygpu import machine
from drygpu.findings import Location
from drygpu.machine import core, patch
from drygpu.machine.libraries import missing
from drygpu.machine.observe import history, lost_parameters, snapshot
from drygpu.machine.start import children, lifetime
from drygpu.protocol import records
from drygpu.protocol.events import Broken, Ends, Failed, Retrieved
from drygpu.protocol.site import Site
from drygpu.protocol.snapshot import Snapshot
from drygpu.usercode import is_user_file

# A program that logs a thousand errors and goes on should not pay for a thousand snapshots.
_MAX_SURVIVED = 24
_MAX_REPEATS = 2
_PROCESS_ENTRIES = (("_bootstrap", "process.py"), ("_wrap", os.path.join("multiprocessing", "spawn.py")))
_FORWARDERS = ("parallel_apply.py", "worker.py", "pin_memory.py", "pool.py", "process.py")
_MACHINE = os.path.dirname(machine.__file__) + os.sep

_survived: list[object] = []
_last_fatal: object = None
_early: dict[object, Snapshot] = {}  # snapshots from before a handler began to tidy up
_busy = threading.local()


def install() -> None:
    patch.observe(sys, "excepthook", before=_uncaught)
    patch.wrap(threading, "_make_invoke_excepthook", _watching_threads)
    patch.observe(traceback.TracebackException, "__init__", before=_formatting)
    lifetime.exit_listeners.append(_exiting)
    atexit.register(_at_exit)
    future = concurrent.futures.Future
    patch.observe(future, "set_exception", before=lambda caller, task, exception: _task_failed(caller, exception))
    patch.observe(future, "_Future__get_result", before=lambda caller, task: _retrieved(task._exception))
    patch.observe(future, "exception", after=lambda caller, error, *arguments, **keywords: _retrieved(error))
    patch.when_imported("multiprocessing.pool", _watch_pool)
    patch.when_imported("torch.multiprocessing.spawn", _watch_spawn)
    patch.when_imported("torch.distributed.elastic.agent.server.api", _watch_torchrun)


def forget() -> None:
    global _last_fatal
    _survived.clear()
    _early.clear()
    _last_fatal = None


def record_failure(exception: BaseException, ends: Ends = "step") -> None:
    global _last_fatal
    if isinstance(exception, SystemExit) and exception.code and exception.__context__ is not None:
        exception = exception.__context__
    if isinstance(exception, Exception) and (_identity(exception), ends) != _last_fatal:
        _last_fatal = (_identity(exception), ends)
        if _is_own_bug(exception):
            records.write(Broken(f"an error in drygpu's own code stopped the program: {_headline(exception)}"))
        else:
            if core.peek_device_count():
                with records.guard("looking for missing GPU software behind an error"):
                    missing.review(exception)
            _write(exception, ends)


def moving(caller: FrameType, *arguments: Any, **keywords: Any) -> None:
    """Lightning, like many a `finally`, moves the model to the CPU on its way out, and the evidence with it."""
    exception = sys.exc_info()[1]
    if isinstance(exception, RuntimeError | TypeError | ValueError) and caller.f_code.co_name != "_apply":
        identity = _identity(exception)
        if identity not in _early:
            _early.clear()
            _early[identity] = snapshot.take(exception)


def _write(exception: BaseException, ends: Ends | None, handler: Site | None = None) -> None:
    if getattr(_busy, "flag", False):
        return
    _busy.flag = True
    on_gpu, taken = core.native.thread_used_gpu(), None
    with records.guard("taking the snapshot of an error"):
        lost_parameters.review()
        taken = _early.get(_identity(exception)) or snapshot.take(exception)
    crash = next((Location(*place) for place in reversed(_places(exception)) if is_user_file(place[0])), None)
    hook = getattr(threading.excepthook, "func", threading.excepthook)  # pytest's is a partial
    hooked = not str(getattr(hook, "__module__", None)).startswith(("_thread", "threading", "_pytest"))
    records.write(Failed(ends, _headline(exception), crash, taken, handler, on_gpu, hooked))
    _busy.flag = False


def _headline(exception: BaseException) -> str:
    return f"{type(exception).__name__}: {snapshot.first_line(exception)[:300]}".removesuffix(": ")


def _places(exception: BaseException) -> tuple[tuple[str, int], ...]:
    return tuple((frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(exception.__traceback__))


def _identity(exception: BaseException) -> object:
    """An exception can be neither kept nor weakly referred to. Its traceback grows outwards, so the far end stays."""
    return os.getpid(), id(exception), _headline(exception), _places(exception)[-1:]


def _is_worth_a_snapshot(exception: BaseException, how: str) -> bool:
    signature = (how, _headline(exception), _places(exception)[-3:])
    if _survived.count(signature) >= _MAX_REPEATS:
        return False
    _survived.append(signature)
    return True


def _is_own_bug(exception: Exception) -> bool:
    """drygpu's code asked for a name that is not there, as when torch has dropped one."""
    link = exception.__traceback__
    while link is not None and link.tb_next is not None:
        link = link.tb_next
    if link is None or not (code := link.tb_frame.f_code).co_filename.startswith(_MACHINE):
        return False
    instruction = dis.opname[code.co_code[link.tb_lasti]]
    if isinstance(exception, AttributeError):
        return isinstance(exception.obj, ModuleType | type) and instruction in ("LOAD_ATTR", "LOAD_METHOD")
    return isinstance(exception, NameError | ImportError) and instruction.startswith(("LOAD_", "IMPORT_"))


# ---- Processes


def _uncaught(caller: FrameType | None, kind: type, exception: BaseException, *rest: Any) -> None:
    record_failure(exception, "process" if caller is None else "exit")  # a program may call the hook only to print


def _formatting(caller: FrameType, formatter: Any, *given: Any, **keywords: Any) -> None:
    exception = given[1] if len(given) > 1 else keywords.get("exc_value")
    if keywords.get("_seen") is not None or not isinstance(exception, Exception) or exception.__traceback__ is None:
        return
    catcher = exception.__traceback__.tb_frame
    code = catcher.f_code
    if any(code.co_name == name and code.co_filename.endswith(file) for name, file in _PROCESS_ENTRIES):
        record_failure(exception, "process")
        return
    of_user = len(_survived) < _MAX_SURVIVED and any(is_user_file(file) for file, _ in _places(exception))
    if (of_user or code.co_filename.endswith(_FORWARDERS)) and _is_worth_a_snapshot(exception, "text"):
        _write(exception, None, history.user_site(catcher) if is_user_file(code.co_filename) else None)


def _exiting(status: object, at_once: bool) -> None:
    exception = sys.exc_info()[1]
    if status and exception is not None and _last_fatal != (_identity(exception), "process"):
        record_failure(exception, "exit")


def _at_exit() -> None:
    """Python leaves an uncaught exception here, even when the program has an `excepthook` of its own."""
    exception = getattr(sys, "last_value", None)
    link = getattr(exception, "__traceback__", None)
    interactive = sys.flags.interactive or hasattr(sys, "ps1")
    if exception is not None and link is not None and link.tb_frame.f_back is None and not interactive:
        record_failure(exception, "process")


def _watch_spawn(module: Any) -> None:
    def failed(caller: FrameType, error: Any, *arguments: Any, **keywords: Any) -> None:
        children.raised([arguments[2] if len(arguments) > 2 else keywords.get("error_pid") or keywords["pid"]])

    patch.observe(module.ProcessException, "__init__", before=failed)


def _watch_torchrun(module: Any) -> None:
    """The agent stands for its workers, which are all below it."""

    def ran(caller: FrameType, result: Any, *arguments: Any, **keywords: Any) -> None:
        if result is not None and result.is_failed():
            children.raised(failure.pid for failure in result.failures.values())

    def restarted(caller: FrameType, *arguments: Any, **keywords: Any) -> None:
        children.raised([os.getpid()], restart=True)

    patch.observe(module.SimpleElasticAgent, "_restart_workers", before=restarted)
    patch.observe(module.SimpleElasticAgent, "run", after=ran)


# ---- Threads and tasks


def _watching_threads(make_hook: Callable[[], Callable[[Any], None]]) -> Callable[[], Callable[[Any], None]]:
    """Each thread gets this when it is made, and it runs whatever the program does to `threading.excepthook`."""
    return lambda: functools.partial(_thread_died, make_hook())


def _thread_died(hook: Callable[[Any], None], thread: threading.Thread) -> None:
    # At exit, daemon threads lose the queues and the workers that they were serving.
    if (exception := sys.exc_info()[1]) and (threading.main_thread().is_alive() or not thread.daemon):
        record_failure(exception, "thread")
    hook(thread)


def _task_failed(caller: FrameType, exception: Any) -> None:
    of_pool = caller.f_globals.get("__name__", "").startswith(("concurrent.futures.", "multiprocessing.pool"))
    if not of_pool or not isinstance(exception, Exception):
        return
    # The first ones always, and later only those that are sure to matter.
    wanted = len(_survived) < _MAX_SURVIVED or core.native.thread_used_gpu()
    if wanted and _is_worth_a_snapshot(exception, "task"):
        _write(exception, "task")


def _retrieved(exception: object) -> None:
    if isinstance(exception, Exception) and records.is_new("retrieved", os.getpid(), type(exception).__name__):
        records.write(Retrieved(type(exception).__name__))


def _watch_pool(module: Any) -> None:
    def finished(caller: FrameType, task: Any, index: int, outcome: tuple[bool, Any]) -> None:
        if not outcome[0]:
            _task_failed(caller, outcome[1])
            if task._error_callback:
                _retrieved(outcome[1])

    def waited(caller: FrameType, result: None, task: Any, *arguments: Any, **keywords: Any) -> None:
        if caller.f_code.co_name == "get" and task.ready() and not task._success:
            _retrieved(task._value)

    def asked(caller: FrameType, succeeded: bool, task: Any) -> None:
        _retrieved(None if succeeded else task._value)

    for kind in (module.ApplyResult, module.MapResult):
        patch.observe(kind, "_set", before=finished)
    patch.observe(module.ApplyResult, "wait", after=waited)
    patch.observe(module.ApplyResult, "successful", after=asked)
