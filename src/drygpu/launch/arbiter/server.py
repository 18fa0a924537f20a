"""The arbiter's thread and socket."""

from __future__ import annotations

import contextlib
import os
import selectors
import socket
import threading
import time
from typing import Any

from drygpu.findings import Finding, own_fault
from drygpu.launch.arbiter import export
from drygpu.launch.arbiter.jobs import Jobs, Process
from drygpu.protocol import wire

_TICK = 0.05  # seconds between proofs while a rank waits; a small part of the delay before a hang is reported
_RETRY = 0.002  # before sending again to a rank whose socket was full, which may be waiting for that reply
_MOST_READS = 64  # from one rank in `_drain`, so that a rank that goes on sending cannot hold it up


class _Connection:
    """Never blocks: a rank that is busy computing reads its replies later."""

    def __init__(self, client: socket.socket, unsent: set[_Connection]) -> None:
        self.socket, self.reader = client, wire.Reader(client)
        self.process = Process(self._tell)
        self._outgoing = bytearray()
        self._unsent = unsent

    def _tell(self, message: tuple[Any, ...]) -> None:
        if self.socket.fileno() >= 0:
            self._outgoing += wire.encode(message)
            self._unsent.add(self)

    def flush(self) -> None:
        try:
            del self._outgoing[: self.socket.send(self._outgoing, getattr(socket, "MSG_NOSIGNAL", 0))]
        except BlockingIOError:
            pass
        except OSError:
            self._outgoing.clear()
        if not self._outgoing:
            self._unsent.discard(self)


class Arbiter:
    """Serves in a thread, on a socket in the run's private folder. `hung` is set when a hang is proved."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.hung = threading.Event()
        self._address = wire.address(folder)
        self._jobs = Jobs(os.fspath(folder))
        self._lock = threading.Lock()
        self._unsent: set[_Connection] = set()
        self._thread = threading.Thread(target=self._serve, name="drygpu-arbiter", daemon=True)
        self._faults: list[Finding] = []
        self._told: set[object] = set()  # the findings that have been returned
        self.broken = False  # whether the arbiter itself has failed; then `hung` is set without a proof

    def __enter__(self) -> Arbiter:
        self._pid = os.getpid()
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(self._address)
        self._listener.listen(socket.SOMAXCONN)
        self._stop, stopped = socket.socketpair()
        self._selector = selectors.DefaultSelector()
        for end in (self._listener, stopped):
            self._selector.register(end, selectors.EVENT_READ)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        if os.getpid() != self._pid:
            return
        self._stop.shutdown(socket.SHUT_WR)
        self._thread.join()
        for key in list(self._selector.get_map().values()):
            key.fileobj.close()  # type: ignore[union-attr]
        self._selector.close()
        self._stop.close()
        with contextlib.suppress(OSError):
            os.unlink(self._address)

    @property
    def ranks(self) -> int:
        """The most ranks that one job has had."""
        with self._lock:
            return self._jobs.most_ranks

    @property
    def collectives(self) -> int:
        with self._lock:
            return self._jobs.collectives

    def findings(self) -> list[Finding]:
        """Those that are new since the last call: the hang, if there is one, and then the warnings."""
        with self._lock:
            self._drain()
            hangs, healthy = self._jobs.take()
            faults, overdue, self._faults = self._faults, self._jobs.lateness.take(), []
        # The diagnosis reads files and takes time, so it works on copies, while the ranks are served.
        found = [*faults, *(each.finding() for each in overdue)]
        if hangs or healthy:
            from drygpu.diagnose import jobs

            found[:0] = jobs.findings(hangs, healthy)
        new = [each for each in found if each.identity not in self._told or each.severity == "error"]
        self._told.update(each.identity for each in found)
        return new

    def waiting(self) -> str | None:
        """A table of where the ranks stand, if any of them waits for another."""
        from drygpu.diagnose.hangs import table

        with self._lock:
            jobs = [job for job in self._jobs.jobs if any(rank.waits for rank in job.ranks.values())]
            clusters = [export.cluster(job, job.open) for job in jobs]
        return "\n\n".join(map(table.render, clusters)) or None

    def reset(self) -> None:
        """Forget what has happened, for the next test. A call that is still blocked raises an error."""
        with self._lock:
            self._drain()
            self._jobs.reset()
            self._told.clear()
            self.broken = False
            self.hung.clear()
            self._flush()

    def _serve(self) -> None:
        next_judgement = 0.0
        while True:
            with self._lock:
                timeout = _RETRY if self._unsent else _TICK if self._jobs.anyone_waits else None
            events = self._selector.select(timeout)
            with self._lock:
                try:
                    for key, _ in events:
                        if key.data is None and key.fileobj is not self._listener:
                            return
                        self._attend(key)
                    if (now := time.monotonic()) >= next_judgement and self._jobs.anyone_waits:
                        self._jobs.judge(now)
                        next_judgement = time.monotonic() + _TICK / 2
                except Exception:  # the ranks cannot go on without their arbiter, so the run must end
                    self._faults[:1], self.broken = [own_fault("matching the ranks' calls")], True
                self._flush()
                if self._jobs.hung or self.broken:
                    self.hung.set()

    def _attend(self, key: selectors.SelectorKey) -> bool:
        """Whether anything had arrived."""
        if key.fileobj is self._listener:
            client, _ = self._listener.accept()
            client.setblocking(False)
            self._selector.register(client, selectors.EVENT_READ, _Connection(client, self._unsent))
            return True
        connection = key.data
        if connection.socket.fileno() < 0:
            return False
        messages = connection.reader.available()
        if messages is None:
            self._selector.unregister(connection.socket)
            connection.socket.close()
            self._jobs.died(connection.process)
        for message in messages or ():
            self._jobs.hear(connection.process, message, time.monotonic())
        return bool(messages)

    def _drain(self) -> None:
        """Read the messages that have arrived and that the serving thread has not come to yet."""
        for key in list((self._selector.get_map() or {}).values()):
            for _ in range(_MOST_READS if key.data else 0):
                if not self._attend(key):
                    break
        self._flush()

    def _flush(self) -> None:
        for connection in list(self._unsent):
            connection.flush()
