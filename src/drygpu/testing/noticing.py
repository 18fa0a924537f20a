"""Which children a test started without ever looking at how they ended. If such a child dies, nothing expected it."""

from __future__ import annotations

import dis
import functools
import multiprocessing.process
import subprocess
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import pytest

from drygpu.machine.start import children


class Noticing:
    def __init__(self, patches: pytest.MonkeyPatch) -> None:
        self.unnoticed: set[int] = set()
        children.failure_listeners.append(self.unnoticed.difference_update)
        process, popen = multiprocessing.process.BaseProcess, subprocess.Popen
        patches.setattr(process, "start", self._starting(process.start))
        patches.setattr(popen, "__init__", self._starting(popen.__init__))
        patches.setattr(process, "exitcode", property(self._asking(vars(process)["exitcode"].fget, _own_pid)))
        for name in ("wait", "poll", "communicate"):
            patches.setattr(popen, name, self._asking(getattr(popen, name), _own_pid))
        for name in ("call", "run", "getoutput", "getstatusoutput"):
            patches.setattr(subprocess, name, self._asking(getattr(subprocess, name), _last_waited))
        read = self._asking(lambda child: vars(child).get("returncode"), _own_pid)
        returncode = property(read, lambda child, value: vars(child).update(returncode=value))
        patches.setattr(popen, "returncode", returncode, raising=False)

    def _starting(self, start: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(start)
        def started(child: Any, *arguments: Any, **keywords: Any) -> None:
            __tracebackhide__ = True
            start(child, *arguments, **keywords)
            self.unnoticed.add(child.pid)

        return started

    def _asking(self, ask: Callable[..., Any], pid_of: Callable[..., int | None]) -> Callable[..., Any]:
        @functools.wraps(ask)
        def asked(*arguments: Any, **keywords: Any) -> Any:
            __tracebackhide__ = True
            answer = ask(*arguments, **keywords)
            if _uses_answer(sys._getframe(1)):
                self.unnoticed.discard(pid_of(*arguments) or 0)
            return answer

        return asked


def _own_pid(child: Any, *rest: Any) -> int | None:
    return getattr(child, "pid", None)


def _last_waited(*arguments: Any) -> int | None:
    return children.last_waited()


def _uses_answer(caller: FrameType) -> bool:
    """Whether the test uses the status that it asks for. A bare `child.wait()` does not, nor does a library's call."""
    if caller.f_globals.get("__name__", "").partition(".")[0] in ("subprocess", "multiprocessing", "drygpu"):
        return False
    following = (each for each in dis.get_instructions(caller.f_code) if each.offset > caller.f_lasti)
    return next((each.opname for each in following if each.opname != "CALL"), "") != "POP_TOP"
