"""The arbiter's thread and socket."""

from __future__ import annotations

import contextlib
import os
import selectors
import socket
import threading
import time
from typing import Any

from drygpu.findings import Finding
from drygpu.launch.arbiter.jobs import Office, Process
from drygpu.protocol import wire

_TICK = 0.05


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
        self._office = Office()
        self._lock = threading.Lock()
        self._unsent: set[_Connection] = set()
        self._thread = threading.Thread(target=self._serve, name="drygpu-arbiter", daemon=True)
        self._fault: Finding | None = None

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
        with self._lock:
            return max((len(job.ranks) for job in self._office.jobs), default=0)

    @property
    def collectives(self) -> int:
        with self._lock:
            return sum(job.matched for job in self._office.jobs)

    def findings(self) -> list[Finding]:
        """The hang, if there is one, and then the warnings."""
        with self._lock:
            self._drain()
            found = [self._fault] if self._fault else []
            if self._office.jobs:
                from drygpu.launch.arbiter import export

                found += export.findings(self._office.jobs, self._office.verdicts)
            return found

    def waiting(self) -> str | None:
        """A table of where the ranks stand, if any of them waits for another."""
        with self._lock:
            jobs = [job for job in self._office.jobs if any(rank.waits for rank in job.ranks.values())]
            if not jobs:
                return None
            from drygpu.launch.arbiter import export

            return "\n\n".join(map(export.table, jobs))

    def reset(self) -> None:
        """Forget what has happened, for the next test. A call that is still blocked raises an error."""
        with self._lock:
            self._drain()
            self._office.reset()
            self._fault = None
            self.hung.clear()
            self._flush()

    def _serve(self) -> None:
        next_judgement = 0.0
        while True:
            with self._lock:
                timeout = 0.002 if self._unsent else _TICK if self._office.anyone_waits else None
            events = self._selector.select(timeout)
            with self._lock:
                try:
                    for key, _ in events:
                        if key.data is None and key.fileobj is not self._listener:
                            return
                        self._attend(key)
                    if (now := time.monotonic()) >= next_judgement and self._office.anyone_waits:
                        self._office.judge(now)
                        next_judgement = time.monotonic() + _TICK / 2
                except Exception as error:  # the ranks cannot go on without their arbiter, so the run must end
                    message = f"drygpu's arbiter failed with {error!r}, so the run was ended unchecked."
                    self._fault = Finding("unsupported", "unsupported", message, fix="Please report this as a bug.")
                self._flush()
                if self._office.hung or self._fault:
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
            self._office.died(connection.process)
        for message in messages or ():
            self._office.hear(connection.process, message, time.monotonic())
        return bool(messages)

    def _drain(self) -> None:
        """Read the ranks' last words, which the serving thread may not have come to yet."""
        for key in list((self._selector.get_map() or {}).values()):
            for _ in range(64 if key.data else 0):
                if not self._attend(key):
                    break
        self._flush()

    def _flush(self) -> None:
        for connection in list(self._unsent):
            connection.flush()
