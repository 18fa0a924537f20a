"""This process's connection to the arbiter. Any thread may post or wait; whichever is awake reads the replies."""

from __future__ import annotations

import contextlib
import itertools
import os
import select
import socket
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import torch.distributed as dist

from drygpu.machine.nccl import announcements, threads
from drygpu.machine.nccl.payloads import Outbox
from drygpu.machine.nccl.sites import Stack, is_python_thread
from drygpu.protocol import records, status, wire
from drygpu.protocol.site import Site
from drygpu.settings import Settings

How = Literal["host", "stream", "eager"]

_NAP = 0.02  # seconds between polls, which bounds the delay when another thread has read this one's reply
ROUTINE_WAIT = 0.1  # seconds; most waits are shorter, and not worth telling the arbiter about
_RECHECK = 0.5  # seconds between looks at the other threads during a wait; one look can take a tenth of a second

settings = Settings()
_link: Link | None = None
init_line: Site | None = None  # of the user's latest init_process_group


def configure(given: Settings) -> None:
    global settings
    settings = given
    os.register_at_fork(after_in_child=_close_in_child)


def current() -> Link:
    global _link
    if _link is None:
        _link = Link(settings.folder)
    return _link


def existing() -> Link | None:
    return _link


def _close_in_child() -> None:
    """A forked child is not the rank, and must not keep the rank's socket open after its death."""
    global _link
    if _link is not None and _link.socket is not None:
        _link.socket.close()
        _link.socket = None
    _link = None


class Operation:
    """A posted call. `payloads` arrive when it has matched."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.payloads: Sequence[Sequence[wire.Payload]] | None = None
        self.error: str | None = None

    @property
    def ended(self) -> bool:
        return self.payloads is not None or self.error is not None


class Link:
    def __init__(self, folder: str | None) -> None:
        self.socket = _connect(folder)
        self.outbox = Outbox(folder if self.socket else None)
        self._reader = wire.Reader(self.socket) if self.socket else None
        self._lock = threading.RLock()
        self._numbers = itertools.count(1)
        self._open: dict[int, Operation] = {}
        self._sites: dict[object, int] = {}
        self._posters: set[int] = set()  # the threads that have posted a call
        self._waiting: dict[int, bool] = {}  # thread: whether it is autograd's

    def send(self, message: tuple[Any, ...]) -> None:
        if self.socket is not None:
            with self._lock, contextlib.suppress(OSError):  # a lost launcher is noticed by the next wait
                self.socket.sendall(wire.encode(message), getattr(socket, "MSG_NOSIGNAL", 0))

    def note(self, observation: wire.Observation) -> None:
        self.send(wire.Note(observation))

    def post(self, parts: Sequence[wire.Part], stack: Stack, after: Sequence[Operation] = ()) -> Operation:
        operation = Operation(next(self._numbers))
        if self.socket is None:  # without a launcher, every group has one member
            sent = [part.payload for part in parts if part.call == "send"]
            operation.payloads = [(sent.pop(0) if part.call == "recv" and sent else part.payload,) for part in parts]
            return operation
        announcements.posted(parts)
        self._posters.add(threading.get_ident())
        via, error = stack.via, sys.exc_info()[1]
        with self._lock:
            if (key := (stack.lines, via)) not in self._sites:
                self._sites[key] = len(self._sites) + 1
                self.send(wire.Define(self._sites[key], stack.site()))
            self._open[operation.number] = operation
            earlier = tuple(other.number for other in after if not other.ended)
            labels = () if via else stack.labels()
            handling = None if error is None else type(error).__name__
            self.send(wire.Post(operation.number, tuple(parts), earlier, self._sites[key], labels, handling))
        return operation

    def poll(self) -> None:
        """Take in whatever the arbiter has said."""
        with self._lock:
            messages = self._reader.available() if self._reader and self.socket else []
            if messages is None:
                if not self._open:
                    return
                os._exit(status.CANNOT_WORK)  # the launcher was killed: nothing can release this rank, or end it
            for message in messages:
                if isinstance(message, wire.Free):
                    self.outbox.free(message.file)
                elif operation := self._open.pop(message.operation, None):
                    if isinstance(message, wire.Done):
                        operation.payloads = message.payloads
                    else:
                        operation.error = message.reason

    def wait_at_most(self, operation: Operation, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        self.poll()
        while not operation.ended and self.socket and (left := deadline - time.monotonic()) > 0:
            waiter = select.poll()
            waiter.register(self.socket, select.POLLIN)
            waiter.poll(1000 * min(left, _NAP))
            self.poll()
        return operation.ended

    def wait(self, operation: Operation, how: How) -> None:
        """Block until the arbiter ends the operation. If it never can, the arbiter ends the run."""
        if not self.wait_at_most(operation, ROUTINE_WAIT):
            # The rank may be killed here, and must not lose its output. The program may have closed the stream.
            with contextlib.suppress(AttributeError, OSError, RuntimeError, ValueError):
                sys.stdout.flush()
            with self.blocked(operation, how) as announcement:
                while not self.wait_at_most(operation, _RECHECK):
                    announcement = self.renew(announcement)
        if operation.error is not None:
            raise dist.DistBackendError(operation.error)

    @contextlib.contextmanager
    def blocked(self, operation: Operation, how: How, *, values: bool = True) -> Iterator[wire.Wait]:
        """Tell the arbiter that this thread waits for the operation, until the block ends."""
        thread = threading.get_ident()
        self._waiting[thread] = not is_python_thread()
        try:
            # Looking into other threads takes time, which a wait that ends at once should not cost.
            routine = len(sys._current_frames()) > 1 and self.wait_at_most(operation, ROUTINE_WAIT)
            alone = not routine and self._alone()
            announcement = wire.Wait(thread, operation.number, how, Stack().site(values=values), alone)
            self.send(announcement)
            yield announcement
        finally:
            self._waiting.pop(thread, None)
            self.send(wire.Resume(thread))

    def renew(self, announcement: wire.Wait) -> wire.Wait:
        """Tell the arbiter if a thread that could communicate has started or ended."""
        if announcement.alone != self._alone():
            announcement = announcement._replace(alone=not announcement.alone)
            self.send(announcement)
        return announcement

    def _alone(self) -> bool:
        waiting = dict(self._waiting)
        with records.guard("looking whether another thread could communicate"):
            return not threads.others_could_post(waiting, self._posters, for_backward=any(waiting.values()))
        return False


class _UntilDeath(socket.socket):
    """A socket that Python's shutdown leaves open, because the arbiter takes its closing for the process's death."""

    def __del__(self) -> None:
        self.detach()


def _connect(folder: str | None) -> socket.socket | None:
    if folder is None:
        return None
    connection = _UntilDeath(socket.AF_UNIX)
    try:
        connection.connect(wire.address(folder))
    except OSError:
        connection.close()
        return None
    connection.setblocking(True)  # whatever socket.setdefaulttimeout says
    return connection
