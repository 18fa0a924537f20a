"""Which processes, threads and tasks of a run died, and whether the program asked for it or dealt with it."""

from __future__ import annotations

import signal
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from drygpu.machine.start.children import is_running
from drygpu.protocol.events import (
    Ended,
    Expected,
    Failed,
    Progress,
    Raised,
    Retrieved,
    Signalled,
    Started,
    Stopped,
    UsedGpu,
)
from drygpu.protocol.records import Record

_REQUESTS_TO_END = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGKILL}

# "caught": a parent got it as an exception and survived. "restarted": torchrun started the ranks again.
Excuse = Literal["caught", "restarted"]


@dataclass(eq=False)
class Life:
    """One program in one process. `exec`, or a process id that is used again, begins another."""

    start: Record[Started]
    rank: int | None
    used_gpu: bool = False
    end: Record[Ended] | None = None
    vanished: bool = False  # it is gone and recorded no end, as after SIGKILL
    signals: list[Record[Signalled]] = field(default_factory=list)
    errors: list[Record[Failed]] = field(default_factory=list)  # those that have yet to be judged
    retrieved: set[str] = field(default_factory=set)
    judged: bool = False  # its end is in a report already, or cannot be known
    steps: int = 0
    stopped: bool = False  # by --steps

    @property
    def status(self) -> int | None:
        """As Popen gives it: negative for a signal, and None while it runs."""
        return self.end.event.status if self.end else -signal.SIGKILL if self.vanished else None

    @property
    def family(self) -> set[int]:
        return {self.start.pid, *self.start.event.ancestors}


@dataclass(frozen=True, eq=False)
class Death:
    what: Literal["process", "thread", "task", "step", "repaired"]
    life: Life
    time: float
    error: Record[Failed] | None
    matters: bool  # it had used a GPU, or was a rank
    excuse: Excuse | None = None

    @property
    def evidence(self) -> list[Record[Any]]:
        return [each for each in (self.error, self.life.end if self.what == "process" else None) if each]


class Lives:
    def __init__(self) -> None:
        self._current: dict[int, Life] = {}
        self._open: list[Life] = []
        self._raised: list[tuple[Life | None, Record[Raised]]] = []
        # A pool's worker meets a task's error, and its parent holds it. The error's headline ties the two together.
        self._met_by: dict[str, set[int]] = {}
        self._on_gpu: set[str] = set()
        self._expected: set[object] = set()

    @property
    def running(self) -> list[Life]:
        return [life for life in self._open if life.status is None]

    @property
    def any_began(self) -> bool:
        return bool(self._current)

    def add(self, records: Iterable[Record[Any]]) -> None:
        for record in records:
            event, life = record.event, self._current.get(record.pid)
            if isinstance(event, Started):
                self._current[record.pid] = life = Life(record, record.rank)
                self._open.append(life)
            elif isinstance(event, Signalled):
                for target in filter(None, map(self._current.get, event.targets)):
                    target.signals.append(record)
            elif isinstance(event, Raised):
                self._raised.append((life, record))
            elif isinstance(event, Expected):
                self._expected |= {*event.errors, *event.processes}
            elif life is not None:
                self._add_to(life, record)

    def _add_to(self, life: Life, record: Record[Any]) -> None:
        event = record.event
        life.rank = life.rank if record.rank is None else record.rank
        if isinstance(event, UsedGpu):
            life.used_gpu = True
        elif isinstance(event, Ended):
            life.end = record
        elif isinstance(event, Progress):
            life.steps = event.steps
        elif isinstance(event, Stopped):
            life.stopped = True
        elif isinstance(event, Retrieved):
            life.retrieved.add(event.error_type)
        elif isinstance(event, Failed):
            self._met_by.setdefault(event.headline, set()).add(record.pid)
            if event.on_gpu:
                self._on_gpu.add(event.headline)
            if event.ends:
                life.errors.append(record)

    def is_expected(self, record: Record[Any]) -> bool:
        return (record.pid, record.time) in self._expected

    def deaths(self) -> list[Death]:
        """The deaths since the last `forget`, oldest first. An end that the program asked for does not count."""
        found = [death for life in self._open for death in (*self._of_threads_and_tasks(life), *self._of_process(life))]
        return sorted(found, key=lambda death: death.time)

    def forget(self, deaths: Iterable[Death]) -> None:
        for death in deaths:
            death.life.judged |= death.what == "process"
        for life in self._open:  # an `exit` in a handler is judged once the status is known
            life.errors = [error for error in life.errors if error.event.ends == "exit"]
        self._open = self.running

    def _of_threads_and_tasks(self, life: Life) -> Iterator[Death]:
        for error in life.errors:
            event = error.event
            if self.is_expected(error) or event.ends not in ("thread", "task", "step", "repaired"):
                continue
            excuse = self._excuse(life)
            if event.ends == "task" and event.headline.partition(":")[0] in life.retrieved:
                if self._met_by[event.headline] == {error.pid}:
                    continue  # within one process, that is an ordinary `try`
                excuse = "caught"
            on_gpu = event.headline in self._on_gpu if event.ends == "task" else event.on_gpu
            if not self._was_asked(life, error.time):
                yield Death(event.ends, life, error.time, error, on_gpu or event.ends in ("step", "repaired"), excuse)

    def _of_process(self, life: Life) -> Iterator[Death]:
        fatal = ("process", "exit") if life.status else ("process",)
        error = next((each for each in life.errors if each.event.ends in fatal), None)
        if life.judged or life.start.pid in self._expected or not (error or life.status):
            return
        time = min((each.time for each in (error, life.end) if each), default=float("inf"))
        if not self._was_asked(life, time) and (error or not _was_asked_by_a_shell(life)):
            noticed = any(life.start.pid in record.event.children for _, record in self._raised)
            is_rank = life.rank is not None and not life.start.event.forked and not self._works_for_a_rank(life)
            matters = life.used_gpu or is_rank or (noticed and life.vanished)
            # A death by SIGKILL has no recorded time. It is put early, since it more often causes the others.
            time = time if error or life.end else life.start.time
            yield Death("process", life, time, error, matters, self._excuse(life))

    def _works_for_a_rank(self, life: Life) -> bool:
        """Whether it only inherited RANK from a rank above it, as a loader's worker does."""
        above = filter(None, map(self._current.get, life.start.event.ancestors))
        return any(other.rank == life.rank and other.start.time < life.start.time for other in above)

    def _was_asked(self, life: Life, time: float) -> bool:
        endings = {*_REQUESTS_TO_END, -(life.status or 0)}
        return any(sent.time < time and sent.event.number in endings for sent in life.signals)

    def _excuse(self, life: Life) -> Excuse | None:
        for parent, record in self._raised:
            if record.time > life.start.time and not life.family.isdisjoint(record.event.children):
                if record.event.restart and parent is not life:
                    return "restarted"
                if parent is not None and parent is not life and not record.event.restart and not _failed(parent):
                    return "caught"
        return None


def _failed(life: Life) -> bool:
    return bool(life.status) or any(error.event.ends in ("process", "step") for error in life.errors)


def _was_asked_by_a_shell(life: Life) -> bool:
    """Whether `kill $!` or `timeout` ended it, which leave no record. A sender that still runs is an outsider."""
    if life.end is None or -life.end.event.status not in _REQUESTS_TO_END:
        return False
    sender = life.end.event.sender
    return sender not in (0, life.start.pid) and not is_running(sender)
