"""What the checks share."""

from __future__ import annotations

from typing import Any

from drygpu.diagnose.failure import located
from drygpu.findings import Finding, Location
from drygpu.protocol.records import Record
from drygpu.protocol.site import Site


def warning(
    record: Record[Any], kind: str, message: str, site: Site | None, fix: str, related: Location | None = None
) -> Finding:
    ranks = () if record.rank is None else (record.rank,)
    return Finding(kind, "warning", message, located(site), None, (related,) if related else (), fix, ranks)
