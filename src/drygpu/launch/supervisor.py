"""Runs the command on each node until it ends, hangs or runs out of time, and leaves no process behind."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import errno
import functools
import math
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

import psutil

from drygpu.findings import Finding, not_checked
from drygpu.launch import cleanup, environment, processes, stack_dumps
from drygpu.launch.background import Background
from drygpu.launch.collect import Collector, Ending
from drygpu.launch.host_memory import HostMemory
from drygpu.launch.kept_files import KeptFiles
from drygpu.launch.progress import Activity, StatusLine
from drygpu.launch.session import Session
from drygpu.launch.signals import Relay
from drygpu.launch.unreached import Unreached
from drygpu.protocol import records
from drygpu.protocol.status import CANNOT_EXECUTE, NOT_FOUND, Refusal
from drygpu.settings import Settings
from drygpu.wording import spans

_TICK = 0.1
_GRACE_FOR_NODES = 10.0  # seconds for the other nodes to fail by themselves, and say why, after one has failed
_GRACE_FOR_STEPS = 5.0  # a rank that idles this long after another's last step is taken to be waiting for that rank
STALL = 30.0  # idle seconds before the user is told where the run stands. The run goes on, so a false alarm is cheap
_PR_SET_CHILD_SUBREAPER = 36


class Supervisor:
    def __init__(self, session: Session, relay: Relay, collector: Collector, say: Callable[[str], None]) -> None:
        self._session, self._relay, self._collector, self._say = session, relay, collector, say
        self._nodes: list[subprocess.Popen[bytes]] = []
        self._adopts = _adopt_orphans()
        self._unreached = Unreached(session.folder, self._living)
        self._host_memory = HostMemory(session.settings, self._living)
        self._activity, self._status_line, self._stalled = Activity(), StatusLine(), False

    def run(
        self, command: Sequence[str], timeout: float | None, keeper: Callable[[], KeptFiles] | None = None
    ) -> Ending:
        settings = self._session.settings
        if keeper is None and (settings.batches or settings.steps or _makes_up_files(settings)):
            keeper = functools.partial(KeptFiles, put_back=settings.shapes_only)
        kept = keeper() if keeper else None
        try:
            for variables in environment.for_nodes(settings):
                self._nodes.append(
                    _start(command, variables | (kept.environment if kept else {}), first=not self._nodes)
                )
            ending = self._watch(timeout)
        finally:
            self._status_line.hide()
            processes.kill(self._living)
            self._reap()
            notes = kept.hand_back() if kept else ()
        findings = (*ending.findings, *self._unreached.take())
        return Ending(ending.status, ending.stopped, findings, (*ending.notes, *notes), command)

    def _watch(self, timeout: float | None) -> Ending:
        deadline = time.monotonic() + (timeout or math.inf)
        nodes_deadline, status = math.inf, 0
        background: Background | None = None
        while True:
            self._reap()
            statuses = [node.poll() for node in self._nodes]
            if not status and any(statuses):
                status, nodes_deadline = next(filter(None, statuses)), time.monotonic() + _GRACE_FOR_NODES
            if self._session.arbiter.hung.is_set():
                # This makes the ranks flush their output. The wait is short, because one that is exiting never answers.
                stack_dumps.request(self._session.folder, self._living(), patience=0.25)
                return Ending(status, None if self._session.arbiter.broken else "hung")
            if None not in statuses:
                background = background or Background(self._collector, self._living, self._say)
                if status or background.is_over():
                    return background.end(status)
            elif time.monotonic() > nodes_deadline:
                return Ending(status, notes=("One node failed, so drygpu ended the others.",))
            if timeout and time.monotonic() > deadline:
                return Ending(status, "timed-out", (self._timeout_finding(timeout),))
            if self._session.settings.steps and (ending := self._after_the_last_step()):
                return dataclasses.replace(ending, status=status)
            if self._session.settings.may_restart and self._collector.needed_ranks():
                return Ending(status)
            if shortage := self._host_memory.shortage():
                return Ending(status, findings=(shortage,))
            self._unreached.look()
            if self._activity.is_due:
                self._show_progress()
            number, reached_program = self._relay.wait(_TICK)
            if number and background:  # the program has ended, so the signal is meant to stop drygpu's wait
                return background.end(-number)
            for node in self._nodes if number and not reached_program else ():
                node.send_signal(number)

    def _after_the_last_step(self) -> Ending | None:
        """The end of the run, once the ranks have made the steps of --steps or can only wait for those that have."""
        self._collector.refresh()
        running = self._collector.lives.running
        late = [life for life in running if life.used_gpu and life.rank is not None and not life.stopped]
        if not any(life.stopped for life in running) or (late and self._activity.idle_for < _GRACE_FOR_STEPS):
            return None
        note = f"--steps {self._session.settings.steps} ended the run, so what comes after that step was not checked."
        message = f"Not every rank reached that step: {spans(life.rank or 0 for life in late)} did not."
        gap = not_checked(message, "Run without --steps, to see whether the ranks hang.")
        return Ending(findings=(gap,) if late else (), notes=(note,))

    def _show_progress(self) -> None:
        collectives = self._session.arbiter.collectives
        self._activity.look(self._living(), collectives)
        self._collector.refresh()
        running = self._collector.lives.running
        self._status_line.show(max((life.steps for life in running), default=0), collectives, self._activity.memory)
        stalled = bool(running) and self._activity.idle_for >= STALL
        if stalled and not self._stalled:
            standing = self._timeout_finding(STALL).detail or ""
            if not re.search(r"\b[bp]db\.py:", standing):  # the user is debugging
                self._say(f"nothing has happened for {STALL:g} s. No hang is proved, so the run goes on.\n{standing}")
        self._stalled = stalled

    def _timeout_finding(self, seconds: float) -> Finding:
        dumps = stack_dumps.request(self._session.folder, self._living())
        written = records.read(self._session.folder)
        ranks = {record.pid: record.rank for record in written if record.rank is not None}
        return stack_dumps.timeout_finding(dumps, ranks, self._session.arbiter.waiting(), seconds)

    def _own_children(self) -> dict[int, subprocess.Popen[bytes]]:
        return {child.pid: child for child in (*cleanup.waiting, self._relay.witness)}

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


def _makes_up_files(settings: Settings) -> bool:
    return settings.shapes_only and sys.platform == "linux"  # elsewhere, torch.save and safetensors spare older files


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
    return bool(ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0)
