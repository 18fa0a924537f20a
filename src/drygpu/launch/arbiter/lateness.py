"""Ranks that keep others waiting past their group's timeout. Only idle time counts: a GPU would shorten the rest."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import psutil

from drygpu.findings import Finding, Location
from drygpu.launch import stack_dumps
from drygpu.launch.arbiter.matching import Job, Lines, Operation, Rank

_BUSY = 0.2  # of one core. Sleeping and uploading take far less, and computing far more
_LONGEST_GAP = 2.0  # between two looks; after more, the launcher itself was stopped


@dataclass
class _Watch:
    looked_at: float
    cpu: float
    idle: float = 0.0


class Overdue(NamedTuple):
    """A rank that kept a call waiting for too long. It refers to nothing that the arbiter goes on changing."""

    late: int
    waiter: int
    call: str
    lines: Lines  # of the call
    limit: float
    find_line: Callable[[], Location | None]  # at which the late rank stood

    def finding(self) -> Finding:
        message = (
            f"Rank {self.waiter} waited in {self.call} for more than its group's timeout of {self.limit:g} s while "
            f"rank {self.late} was not computing. A GPU does not shorten that, so the real job is aborted here."
        )
        place = self.find_line()
        cause = place and Location(place.file, place.line, f"rank {self.late} stood here")
        waits = tuple(line.location(f"rank {self.waiter} waits here") for line in self.lines[-1:])
        fix = "Do the slow work in the background, or give the group a longer `timeout=`."
        return Finding("nccl-timeout", "warning", message, cause, None, waits, fix, (self.late,))


class Lateness:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._watches: dict[tuple[Rank, Operation], _Watch] = {}
        self._overdue: dict[Lines, Overdue] = {}

    def look(self, jobs: Iterable[Job], now: float) -> None:
        """Call this a few times a second while any rank waits."""
        earlier, self._watches = self._watches, {}
        for late, operation, limit in (each for job in jobs for each in _awaited(job)):
            cpu, runnable = _cpu_use(late.pid)
            watch = self._watches[late, operation] = earlier.get((late, operation), _Watch(now, cpu))
            passed = now - watch.looked_at
            if not runnable and passed < _LONGEST_GAP and cpu - watch.cpu < _BUSY * passed:
                watch.idle += passed
            watch.looked_at, watch.cpu = now, cpu
            if watch.idle > limit and operation.lines not in self._overdue:
                call, find_line = operation.post.parts[0].call, stack_dumps.ask(self._folder, late.pid)
                overdue = Overdue(late.number, operation.rank.number, call, operation.lines, limit, find_line)
                self._overdue[operation.lines] = overdue

    def take(self) -> list[Overdue]:
        overdue, self._overdue = self._overdue, {}
        return list(overdue.values())


def _awaited(job: Job) -> Iterable[tuple[Rank, Operation, float]]:
    """Each rank that is not in a call while another waits for it, with the first such call and its group's timeout."""
    found: dict[Rank, tuple[Rank, Operation, float]] = {}
    for operation in job.open:
        for slot in operation.unmatched if operation.rank.waits else ():
            limit = operation.rank.timeouts.get(slot.channel.group)
            for late in filter(None, map(job.ranks.get, slot.missing)):
                if limit and not (late.waits or late.dead):
                    found.setdefault(late, (late, operation, limit))
    return found.values()


def _cpu_use(pid: int) -> tuple[float, bool]:
    """The CPU time of a process and its children, and whether one of them is ready to run just now."""
    cpu, runnable = 0.0, False
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        for each in (process, *process.children(recursive=True)):
            cpu += sum(each.cpu_times()[:4])
            runnable |= each.status() == psutil.STATUS_RUNNING
    return cpu, runnable
