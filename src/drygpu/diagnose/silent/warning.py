"""What the checks share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from drygpu.diagnose.failure import located
from drygpu.findings import Finding, Location
from drygpu.protocol.records import Record


def each(records: Sequence[Record], type: str) -> Iterator[Record]:
    return (record for record in records if record["type"] == type)


def warning(
    record: Record, kind: str, message: str, site: Sequence[Any] | None, fix: str, related: Location | None = None
) -> Finding:
    ranks = () if record.get("rank") is None else (record["rank"],)
    return Finding(kind, "warning", message, located(site), None, (related,) if related else (), fix, ranks)
