"""What processes tell the launcher: one JSON line per event, in a file per process.

Each record is written at once, because torchrun kills the siblings of a failed rank. Every record has `type`,
`pid`, `node`, `rank` (None outside a process group) and `time`. The general types:

    process   this process got the devices: `torch` (its version)
    gpu       it used a GPU: `index` (physical)
    finding   a finding that needs no further reasoning: `finding`
    note      something ran another way than on a GPU: `text`
    broken    drygpu could not work in this process: `message`
"""

from __future__ import annotations

import contextlib
import json
import os
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from drygpu.findings import Finding
from drygpu.settings import Settings

Record = dict[str, Any]

_settings = Settings()
_rank: int | None = None
_said: set[object] = set()


def start(settings: Settings) -> None:
    """Send this process's records to the run's folder."""
    global _settings
    _settings = settings


def set_rank(rank: int) -> None:
    global _rank
    _rank = rank


def rank() -> int | None:
    """This process's global rank: the process group's, or before there is one, the launcher's word."""
    given = os.environ.get("RANK", "")
    return int(given) if _rank is None and given.isdecimal() else _rank


def write(type: str, **fields: Any) -> bool:
    """Append a record. A full disk or a vanished folder never disturbs the program."""
    if _settings.folder is None:
        return False
    pid = os.getpid()
    record = {"type": type, "pid": pid, "node": _settings.node, "rank": rank(), "time": time.time(), **fields}
    with contextlib.suppress(OSError), open(Path(_settings.folder, f"{pid}.jsonl"), "ab", buffering=0) as file:
        file.write(json.dumps(record, default=str).encode() + b"\n")
        return True
    return False


def write_fault(what: str) -> None:
    """Call while handling an error of drygpu's own. The program goes on, and the run is "not fully checked"."""
    if _is_new(("fault", what)):
        write("fault", what=what, traceback=traceback.format_exc())


@contextlib.contextmanager
def guard(what: str) -> Iterator[None]:
    """Turn an error of drygpu's own into `write_fault(what)`."""
    try:
        yield
    except Exception:
        write_fault(what)


def write_finding(finding: Finding) -> None:
    """Report a finding, once for each kind and place."""
    if _is_new((finding.kind, finding.cause or finding.message)):
        write("finding", finding=finding.to_json())


def write_note(text: str) -> None:
    if _is_new(text):
        write("note", text=text)


def forget() -> None:
    """Let what was already said be said again: the next test or notebook cell has a report of its own."""
    _said.clear()


def _is_new(key: object) -> bool:
    new = key not in _said
    _said.add(key)
    return new


def read(folder: str | Path) -> list[Record]:
    """Every whole record in a run's folder, oldest first."""
    records = []
    for path in Path(folder).glob("*.jsonl"):
        for line in path.read_bytes().splitlines():
            with contextlib.suppress(ValueError):  # a killed process may leave half a line
                records.append(json.loads(line))
    return sorted(records, key=lambda record: record["time"])
