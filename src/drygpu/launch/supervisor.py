"""Runs the command on each node until it ends, hangs or runs out of time, and leaves no process behind."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence

import psutil

from drygpu.launch import environment, processes, stack_dumps
from drygpu.launch.session import Session
from drygpu.launch.signals import Relay
from drygpu.launch.verdict import Ending
from drygpu.protocol import records
from drygpu.protocol.status import CANNOT_EXECUTE, NOT_FOUND, Refusal

_TICK = 0.1
_GRACE_FOR_NODES = 10.0  # after one node has failed
_GRACE_FOR_RANKS = 10.0  # for a rank that a shell script started in the background and did not wait for
_GRACE_FOR_OTHERS = 1.0
_PR_SET_CHILD_SUBREAPER = 36


class Supervisor:
    def __init__(self, session: Session, relay: Relay) -> None:
        self._session = session
        self._relay = relay
        self._nodes: list[subprocess.Popen[bytes]] = []
        self._adopts = _adopt_orphans()

    def run(self, command: Sequence[str], timeout: float | None) -> Ending:
        try:
            for variables in environment.for_nodes(self._session.settings):
                self._nodes.append(_start(command, variables, first=not self._nodes))
            return self._watch(timeout)
        finally:
            processes.kill(self._living)
            self._reap()

    def _watch(self, timeout: float | None) -> Ending:
        arbiter = self._session.arbiter
        deadline = time.monotonic() + (timeout or math.inf)
        last_call, status = math.inf, 0
        while True:
            self._reap()
            statuses = [node.poll() for node in self._nodes]
            if not status and any(statuses):
                status, last_call = next(filter(None, statuses)), time.monotonic() + _GRACE_FOR_NODES
            if arbiter.hung.is_set():
                # This makes the ranks flush their output. One that is already exiting never answers.
                stack_dumps.request(self._session.folder, self._living(), patience=0.25)
                return Ending(status, hung=True)
            if None not in statuses:
                return self._end_stragglers(status)
            if time.monotonic() > last_call:
                return Ending(status, notes=("One node failed, so drygpu ended the others.",))
            if timeout and time.monotonic() > deadline:
                stall = stack_dumps.timeout_finding(self._session, self._living(), timeout)
                return Ending(status, hung=True, findings=(stall,))
            if number := self._relay.wait(_TICK):
                for node in self._nodes:
                    node.send_signal(number)

    def _end_stragglers(self, status: int) -> Ending:
        living = self._stragglers()
        if living and status == 0:
            with_torch = {record["pid"] for record in records.read(self._session.folder)}
            processes.wait([process for process in living if process.pid in with_torch], _GRACE_FOR_RANKS)
        if self._session.arbiter.hung.is_set():
            return Ending(status, hung=True)
        if processes.wait(living, _GRACE_FOR_OTHERS):
            return Ending(status)
        living = self._stragglers()
        processes.send(living, signal.SIGTERM)
        processes.wait(living, _GRACE_FOR_OTHERS)
        count = "a process" if len(living) == 1 else f"{len(living)} processes"
        return Ending(status, notes=(f"The program left {count} running, which drygpu ended unchecked.",))

    def _stragglers(self) -> list[psutil.Process]:
        return [process for process in self._living() if not processes.is_janitor(process)]

    def _own_children(self) -> dict[int, subprocess.Popen[bytes]]:
        return {child.pid: child for child in (self._session.warden.process, self._relay.witness)}

    def _living(self) -> list[psutil.Process]:
        if not self._adopts:
            return processes.of_run(self._session.folder)
        own = {os.getpid(), *self._own_children()}
        return [process for process in processes.with_descendants([os.getpid()]) if process.pid not in own]

    def _reap(self) -> None:
        """Collect adopted orphans, without taking an exit status that a Popen is waiting for."""
        known = self._own_children() | {node.pid: node for node in self._nodes}
        with contextlib.suppress(ChildProcessError):
            while self._adopts and (dead := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
                child = known.get(dead.si_pid)
                if child is not None and child.returncode is None:
                    child.wait()
                else:
                    os.waitpid(dead.si_pid, 0)


def _start(command: Sequence[str], variables: dict[str, str], *, first: bool) -> subprocess.Popen[bytes]:
    """The program stays in the launcher's process group and inherits its files, so the terminal is its own."""
    try:
        return subprocess.Popen(command, env=variables, stdin=None if first else subprocess.DEVNULL, close_fds=False)
    except OSError as error:
        if error.errno == errno.ENOEXEC:  # a script with no #! line, which a shell would run itself
            return _start(["/bin/sh", "-c", '"$@"', "sh", *command], variables, first=first)
        if error.errno == errno.ENOENT:
            raise Refusal(f"{command[0]!r}: the interpreter on its #! line does not exist.", NOT_FOUND) from error
        raise Refusal(f"{command[0]!r} cannot run: {error.strerror}.", CANNOT_EXECUTE) from error


def _adopt_orphans() -> bool:
    """On Linux, keep every process below the launcher, even after its parent has died."""
    if sys.platform != "linux":
        return False
    import ctypes

    return bool(ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0)
