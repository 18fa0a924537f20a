"""How events reach the launcher: each process appends them to a file of its own in the run's private folder.

Each is written at once, because torchrun kills the siblings of a failed rank.
"""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from drygpu.findings import Finding, own_fault
from drygpu.protocol.events import Ended, Note
from drygpu.settings import Settings

Event = TypeVar("Event", covariant=True)

SUFFIX = ".records"
END_SUFFIX = ".end"  # lines of "time status sender", which csrc/ending.cpp writes when Python no longer can
# A process that cannot write a record removes this file, which works on a full disk too.
NONE_LOST = "no-record-lost"
_HEADER = 4


@dataclass(frozen=True)
class Record(Generic[Event]):
    event: Event
    pid: int
    time: float  # on the machine's monotonic clock
    rank: int | None = None  # None outside a process group
    node: int = 0


def of(kind: type[Event], records: Iterable[Record[Any]]) -> list[Record[Event]]:
    return [record for record in records if type(record.event) is kind]


# ---- Writing

_settings = Settings()
_rank: int | None = None
_said: set[object] = set()


def start(settings: Settings) -> None:
    """Send this process's records to the run's folder."""
    global _settings
    _settings = settings


def folder() -> str | None:
    return _settings.folder


def set_rank(rank: int) -> None:
    global _rank
    _rank = rank


def rank() -> int | None:
    """This process's global rank: the process group's, or before there is a group, the value of RANK."""
    given = os.environ.get("RANK", "")
    return int(given) if _rank is None and given.isdecimal() else _rank


def now() -> float:
    return time.clock_gettime(time.CLOCK_MONOTONIC)  # which the libraries that fake the time leave alone


def write(event: Event) -> Record[Event] | None:  # type: ignore[misc]
    """Append a record. If that fails the program goes on, and the run is not fully checked."""
    if _settings.folder is None:
        return None
    record = Record(event, os.getpid(), now(), rank(), _settings.node)
    body = io.BytesIO()
    _PlainPickler(body, protocol=5).dump(record)
    data = body.tell().to_bytes(_HEADER, "little") + body.getvalue()
    with contextlib.suppress(OSError):
        descriptor = os.open(f"{_settings.folder}/{record.pid}{SUFFIX}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        try:
            if os.write(descriptor, data) == len(data):
                return record
        finally:
            os.close(descriptor)
    with contextlib.suppress(OSError):
        os.unlink(f"{_settings.folder}/{NONE_LOST}")
    return None


def write_finding(finding: Finding) -> None:
    """Report a finding, once for each kind and place."""
    if is_new(*finding.identity):
        write(finding)


def write_note(text: str) -> None:
    if is_new(text):
        write(Note(text))


def write_fault(what: str) -> None:
    """Call while handling an error of drygpu's own. The program goes on, and the run is not fully checked."""
    if is_new("fault", what):
        write(own_fault(what))


@contextlib.contextmanager
def guard(what: str) -> Iterator[None]:
    """Turn an error of drygpu's own into `write_fault(what)`."""
    try:
        yield
    except Exception:
        write_fault(what)


def is_new(*key: object) -> bool:
    """Whether this is the first time that this key is asked about."""
    new = key not in _said
    _said.add(key)
    return new


def forget() -> None:
    """Let what was already said be said again: the next test or notebook cell has a report of its own."""
    _said.clear()


class _PlainPickler(pickle.Pickler):
    """The reader must need neither torch nor the program's classes, so their objects become built-in ones."""

    def reducer_override(self, value: Any) -> Any:
        home = (value if isinstance(value, type) else type(value)).__module__
        if home == "builtins" or home.startswith("drygpu.") or getattr(value, "__module__", None) == "copyreg":
            return NotImplemented
        plain = next((kind for kind in (int, float, tuple, list, dict) if isinstance(value, kind)), None)
        return (plain, (plain(value),)) if plain else (str, (str(value)[:],))


# ---- Reading


class Reader:
    """Reads each record of a folder once, while processes are still writing."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = os.fspath(folder)
        self._offsets: dict[str, int] = {}
        self._damaged = False

    def read(self) -> list[Record[Any]]:
        """The whole records that are new since the last call, oldest first."""
        found: list[Record[Any]] = []
        try:
            with os.scandir(self._folder) as entries:
                for entry in entries:
                    offset = self._offsets.get(entry.name, 0)
                    if entry.name.endswith((SUFFIX, END_SUFFIX)) and entry.stat().st_size > offset:
                        with open(entry.path, "rb") as file:
                            file.seek(offset)
                            parse = self._records if entry.name.endswith(SUFFIX) else self._endings
                            self._offsets[entry.name] = offset + parse(file.read(), entry.name, found)
        except OSError:
            self._damaged = True
        return sorted(found, key=lambda record: record.time)

    def take_loss(self) -> bool:
        """Whether a record was lost since the last call."""
        marker = os.path.join(self._folder, NONE_LOST)
        lost, self._damaged = self._damaged or not os.path.exists(marker), False
        if lost:
            with contextlib.suppress(OSError):  # then the next call reports a loss too
                open(marker, "w").close()
        return lost

    def _records(self, data: bytes, name: str, found: list[Record[Any]]) -> int:
        """Returns how many bytes were used. A record that is still being written waits for the next call."""
        used = 0
        while (end := used + _HEADER + int.from_bytes(data[used : used + _HEADER], "little")) <= len(data):
            try:
                found.append(pickle.loads(data[used + _HEADER : end]))
            except Exception:  # damaged bytes can raise anything
                self._damaged = True
            used = end
        return used

    def _endings(self, data: bytes, name: str, found: list[Record[Any]]) -> int:
        used = data.rfind(b"\n") + 1
        for line in data[:used].splitlines():
            try:
                nanoseconds, status, sender = map(int, line.split())
                found.append(Record(Ended(status, sender), int(name.removesuffix(END_SUFFIX)), nanoseconds / 1e9))
            except ValueError:
                self._damaged = True
        return used


def read(folder: str | os.PathLike[str]) -> list[Record[Any]]:
    """Every whole record in a run's folder, oldest first."""
    return Reader(folder).read()
