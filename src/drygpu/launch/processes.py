"""Finding and ending the processes of one run."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import time
from collections.abc import Callable, Iterable

import psutil

from drygpu.settings import VARIABLE

Finder = Callable[[], list[psutil.Process]]
_POLL = 0.01


def with_descendants(pids: Iterable[int]) -> list[psutil.Process]:
    """The living among these processes and all below them, parents first."""
    found = []
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            found += [process, *process.children(recursive=True)]
    return [process for process in dict.fromkeys(found) if is_alive(process)]


def of_run(folder: str) -> list[psutil.Process]:
    """The processes that were started with this run's settings, wherever they now are in the process tree."""
    mark = json.dumps(folder)
    marked = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.pid != os.getpid() and mark in process.environ().get(VARIABLE, ""):
                marked.append(process.pid)
    return with_descendants(marked)


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def wait(processes: list[psutil.Process], seconds: float) -> bool:
    """Whether they all ended in time."""
    deadline = time.monotonic() + seconds
    while any(map(is_alive, processes)):
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL)
    return True


def kill(find: Finder) -> None:
    """Kill all that `find` gives, and any that they start meanwhile.

    All are stopped first, so that none sees a peer die and prints an error that is only drygpu's doing.
    """
    for _ in range(5):
        processes = find()
        if not processes:
            return
        # multiprocessing's tracker removes the others' shared memory once they are gone, and then exits.
        first = [process for process in processes if not _is_resource_tracker(process)]
        if not first and wait(processes, 1):
            continue
        send(first, signal.SIGSTOP)
        send(first or processes, signal.SIGKILL)
        wait(first or processes, 2)


def _is_resource_tracker(process: psutil.Process) -> bool:
    try:
        return any("multiprocessing.resource_tracker" in word for word in process.cmdline())
    except psutil.Error:
        return False
