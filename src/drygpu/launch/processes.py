"""Finding and ending the processes of one run."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import textwrap
import time
from collections.abc import Callable, Iterable

import psutil

from drygpu.machine.start import children
from drygpu.machine.start.stack_dump import SUFFIX
from drygpu.settings import VARIABLE

Finder = Callable[[], list[psutil.Process]]
_POLL = 0.01
_SHARED_MEMORY_HELPERS = ("multiprocessing.resource_tracker", "torch_shm_manager")
_TIME_FOR_HELPERS = 3.0  # torch_shm_manager waits 2 s for new clients before it exits


def with_descendants(pids: Iterable[int]) -> list[psutil.Process]:
    """The living among these processes and all below them, parents first."""
    found = []
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            found += [process, *process.children(recursive=True)]
    return [process for process in dict.fromkeys(found) if is_alive(process)]


def of_run(folder: str) -> list[psutil.Process]:
    """This run's processes, wherever they now are in the process tree."""
    members = (process.pid for process in psutil.process_iter() if _belongs(process, folder))
    return with_descendants(pid for pid in members if pid != os.getpid())


def _belongs(process: psutil.Process, folder: str) -> bool:
    """It was started with the run's settings, or (a fork, or one that rewrote its title) holds its stack file open."""
    stack_file = os.path.join(folder, f"{process.pid}{SUFFIX}")
    try:
        if json.dumps(folder) in process.environ().get(VARIABLE, ""):
            return True
        return os.path.exists(stack_file) and stack_file in (file.path for file in process.open_files())
    except (psutil.Error, OSError):
        return False


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def send(processes: Iterable[psutil.Process], number: int) -> None:
    processes = list(processes)
    children.announce([process.pid for process in processes], number)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def command_of(process: psutil.Process) -> str:
    """Short enough for a message. Empty if the process is gone."""
    with contextlib.suppress(psutil.Error):
        if words := process.cmdline():
            return textwrap.shorten(" ".join([os.path.basename(words[0]), *words[1:]]), 80, placeholder=" ...")
    return ""


def wait(processes: list[psutil.Process], seconds: float) -> bool:
    """Whether they all ended in time."""
    deadline = time.monotonic() + seconds
    while any(map(is_alive, processes)):
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL)
    return True


def kill(find: Finder, *, wait_for_helpers: bool = True) -> None:
    """Kill all that `find` gives, and any that they start meanwhile.

    All are stopped first, so that none sees a peer die and prints an error that is only drygpu's doing.
    Helpers that remove shared memory are left to exit by themselves. One that also serves the caller cannot exit yet,
    so such a caller does not wait for them.
    """
    for _ in range(5):  # a limit, because a process that is stuck in the kernel never goes
        found = find()
        targets = [process for process in found if not removes_shared_memory(process)]
        if not targets:
            if not wait_for_helpers or wait(found, _TIME_FOR_HELPERS):
                return
            targets = found
        send(targets, signal.SIGSTOP)
        send(targets, signal.SIGKILL)
        wait(targets, 2)


def removes_shared_memory(process: psutil.Process) -> bool:
    """Whether it is a helper that removes the program's shared memory once the program is gone."""
    try:
        return any(name in word for word in process.cmdline() for name in _SHARED_MEMORY_HELPERS)
    except psutil.Error:
        return False
