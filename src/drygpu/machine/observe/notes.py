"""Records that a check judges after the run, each written once."""

from __future__ import annotations

from typing import Any

from drygpu.machine.observe import sources
from drygpu.protocol import records

_written: set[object] = set()


def is_new(*key: object) -> bool:
    new = key not in _written
    _written.add(key)
    return new


def write_with_source(type: str, files: list[str], **fields: Any) -> None:
    records.write(type, sources=sources.texts(files), **fields)


def forget() -> None:
    _written.clear()
