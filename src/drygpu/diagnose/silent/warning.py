"""What the checks share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from drygpu.diagnose.failure import located
from drygpu.findings import Finding, Location
from drygpu.protocol.records import Record


def warning(
    record: Record[Any], kind: str, message: str, site: Sequence[Any] | None, fix: str, related: Location | None = None
) -> Finding:
    ranks = () if record.rank is None else (record.rank,)
    return Finding(kind, "warning", message, located(site), None, (related,) if related else (), fix, ranks)
