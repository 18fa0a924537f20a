"""What a program leaves running when it ends. drygpu waits for training, and ends the rest."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from drygpu.findings import Finding, not_checked
from drygpu.launch import processes
from drygpu.launch.collect import Collector, Ending
from drygpu.wording import counted

_GRACE = 1.0  # for a process to show that it is working, or to end by itself
_GRACE_AFTER_FAILURE = 10.0  # for the other ranks to fail too
_LONGEST_PREPARATION = 60.0  # for a process without torch to start training, so that the wait has an end
_BUSY = 0.05  # of one core: an idle server stays far below


class Background:
    def __init__(self, collector: Collector, find: processes.Finder, say: Callable[[str], None]) -> None:
        self._collector, self._find, self._say = collector, find, say
        self._started = self._last_training = self._last_work = time.monotonic()
        self._started_by_clock = time.time()
        self._failed_at: float | None = None
        self._said = False
        self._last_seen = self._living()
        self._left_by_program = set(self._last_seen)
        self._unfinished: Sequence[psutil.Process] = ()
        self._imports_torch: dict[psutil.Process, bool] = {}
        self._cpu: dict[psutil.Process, tuple[float, float]] = {}

    def is_over(self) -> bool:
        """Ask this a few times a second, until there is nothing left to wait for."""
        now, living = time.monotonic(), self._living()
        self._last_seen = living
        self._collector.refresh()
        if self._failed_at is None and self._collector.has_failed():
            self._failed_at = now
        if not living or (self._failed_at is not None and now > self._failed_at + _GRACE_AFTER_FAILURE):
            return True
        training = self._training(living)
        if training:
            self._last_training = now
        if working := training or self._preparing(living):
            if now > self._last_training + _LONGEST_PREPARATION:
                self._unfinished = () if self._failed_at else working
                return True
            self._last_work = now
            if not self._said and now > self._started + _GRACE:
                self._said = True
                self._say(f"waiting for {describe(working)}, which the program left in the background")
        return now > self._last_work + _GRACE

    def end(self, status: int) -> Ending:
        """End whatever is left, and say what that was.

        Only what the wait saw is judged. In a single new look, a helper that exits or a monitor that wakes would
        seem to be working.
        """
        have_ended = processes.wait(self._last_seen, _GRACE if status else 0) and not self._unfinished
        living = [] if have_ended else self._living()
        if not living:
            return Ending(status)
        findings = (cut_short(self._unfinished),) if self._unfinished else ()
        processes.send(living, signal.SIGTERM)
        processes.wait(living, _GRACE)
        note = f"The program left {'a process' if len(living) == 1 else f'{len(living)} processes'} running"
        return Ending(status, findings=findings, notes=(f"{note}, which drygpu ended.",))

    def _living(self) -> list[psutil.Process]:
        for _ in range(2):  # one look can miss a child whose parent starts it and ends during that look
            if living := [process for process in self._find() if not processes.removes_shared_memory(process)]:
                return living
        return []

    def _training(self, living: Sequence[psutil.Process]) -> list[psutil.Process]:
        """Those that have imported torch, or that run a script which is going to."""
        with_torch = {life.start.pid for life in self._collector.lives.running}
        for process in living:
            self._imports_torch[process] = self._imports_torch.get(process) or _script_imports_torch(process)
        return [each for each in living if each.pid in with_torch or (self._imports_torch[each] and not _listens(each))]

    def _preparing(self, living: Sequence[psutil.Process]) -> list[psutil.Process]:
        """Those that may yet lead to training: they compute, or are a pause that the script began with."""
        return [each for each in living if (self._is_busy(each) or self._is_pause(each)) and not _listens(each)]

    def _is_busy(self, process: psutil.Process) -> bool:
        with contextlib.suppress(psutil.Error):
            now, used = time.monotonic(), sum(process.cpu_times()[:2])
            then, used_then = self._cpu.get(process, (now, used))
            if now - then > _GRACE / 2 or process not in self._cpu:
                self._cpu[process] = (now, used)
            waits_for_its_turn = process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
            return waits_for_its_turn or used - used_then > _BUSY * _GRACE
        return False

    def _is_pause(self, process: psutil.Process) -> bool:
        """As in `(sleep 5; python train.py) &`. Later pauses do not count, or a monitor's loop would never end."""
        with contextlib.suppress(psutil.Error, ValueError):
            if process.create_time() < self._started_by_clock + _GRACE and process.parent() in self._left_by_program:
                command, seconds = process.cmdline()
                return os.path.basename(command) == "sleep" and float(seconds.rstrip("s")) <= _LONGEST_PREPARATION
        return False


def cut_short(living: Sequence[psutil.Process]) -> Finding:
    message = f"drygpu ended {describe(living)} while it was still working, so the rest of its work was not checked."
    return not_checked(message, "Make the program wait for it, or end it.")


def describe(living: Sequence[psutil.Process]) -> str:
    others = f" and {counted(len(living) - 1, 'other')}" if len(living) > 1 else ""
    command = processes.command_of(living[0])
    return f"`{command}`{others}" if command else f"process {living[0].pid}{others}"


def _script_imports_torch(process: psutil.Process) -> bool:
    """Judged from the text of `python -c` or of the script, because the import may not have happened yet."""
    with contextlib.suppress(psutil.Error, OSError):
        program, *words = process.cmdline() or [""]
        if os.path.basename(program).startswith("python"):
            scripts = [Path(process.cwd(), word) for word in words if word.endswith(".py")][:1]
            texts = words[1:2] if words[:1] == ["-c"] else [each.read_text(errors="replace") for each in scripts]
            return any(re.search(r"\b(import|from)\s[\w\s,]*\btorch\b", text) for text in texts)
    return False


def _listens(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        connections = getattr(process, "net_connections", None) or process.connections  # renamed in psutil 6
        return any(each.status == psutil.CONN_LISTEN for each in connections())
    return False
